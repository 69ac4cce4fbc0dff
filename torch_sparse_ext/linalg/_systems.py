"""Sends a call on a square matrix of either kind to its operator."""

from typing import Any

import torch

from .._core.arguments import run
from .._core.library import ops
from .._functional.front import flattened, shape_of
from .._ragged.array import RaggedSparse, Sparse


def call(name: str, operator: Any, A: Sparse, *arguments: Any) -> Any:
    shape_of(name, "A", A)
    return run(name, operator, *flattened([A]), *arguments)


def snapshot(name: str, A: Sparse) -> RaggedSparse:
    """A as it is now, in CSR. Gradients reach A through it."""
    compressed, plain, values = call(name, ops._ragged.snapshot, A)
    return RaggedSparse(compressed, plain, values, A.shape, torch.sparse_csr)
