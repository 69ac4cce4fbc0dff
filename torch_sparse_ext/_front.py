"""Sends a call to the operator for torch's sparse tensors, or to the one for RaggedSparse."""

from typing import Any, TypeVar

import torch
from torch import Tensor

from ._arguments import run
from ._library import ops
from ._ragged import RaggedSparse

Sparse = Tensor | RaggedSparse
S = TypeVar("S", Tensor, RaggedSparse)


def call(operator: str, s: Sparse, *arguments: Any, name: str = "", **options: Any) -> Any:
    """`options` are in the order of the schema. Errors give `name`, or else `operator`."""
    if isinstance(s, RaggedSparse):
        return s._call(
            name or operator, getattr(ops._ragged, operator), *arguments, *options.values()
        )
    return run(name or operator, getattr(ops, operator).default, s, *arguments, **options)


def shape_of(name: str, argument: str, tensor: Sparse) -> torch.Size:
    if not isinstance(tensor, (Tensor, RaggedSparse)):
        raise TypeError(
            f"sparse_ext::{name}: expected {argument} to be a tensor, got {type(tensor).__name__}"
        )
    return tensor.shape
