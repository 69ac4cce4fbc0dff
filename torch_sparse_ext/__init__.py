"""Reshape, batch, multiply and train sparse tensors whose matrices differ in size."""

from . import _migrations, linalg, nn  # noqa: F401
from ._core import fakes as _fakes  # noqa: F401
from ._core.library import build_info
from ._functional.arithmetic import add, mul
from ._functional.attention import attention, block_mask, document_mask, window_mask
from ._functional.conversion import (
    from_triplets,
    to_dense,
    to_ragged,
    to_sparse_bsc,
    to_sparse_bsr,
    to_sparse_coo,
    to_sparse_csc,
    to_sparse_csr,
)
from ._functional.diagonals import diag, diagonal, eye, tril, triu
from ._functional.extension import TorchExtension, extend_torch
from ._functional.indexing import index_select
from ._functional.joining import block_diag, cat, collate, stack
from ._functional.products import masked_matmul, matmul
from ._functional.reductions import amax, amin, mean
from ._functional.reductions import sum as sum
from ._functional.scipy import from_scipy, to_scipy
from ._functional.shapes import flatten, permute, reshape, squeeze, transpose, unflatten, unsqueeze
from ._functional.softmax import softmax
from ._functional.statistics import topk
from ._functional.triplets import TripletPlan
from ._ragged.array import RaggedSparse

__version__ = "0.3.0"

# Without `sum`, so that `import *` leaves Python's alone.
__all__ = [
    "RaggedSparse",
    "TorchExtension",
    "TripletPlan",
    "add",
    "amax",
    "amin",
    "attention",
    "block_diag",
    "block_mask",
    "build_info",
    "cat",
    "collate",
    "diag",
    "diagonal",
    "document_mask",
    "extend_torch",
    "eye",
    "flatten",
    "from_scipy",
    "from_triplets",
    "index_select",
    "linalg",
    "masked_matmul",
    "matmul",
    "mean",
    "mul",
    "nn",
    "permute",
    "reshape",
    "softmax",
    "squeeze",
    "stack",
    "to_dense",
    "to_ragged",
    "to_scipy",
    "to_sparse_bsc",
    "to_sparse_bsr",
    "to_sparse_coo",
    "to_sparse_csc",
    "to_sparse_csr",
    "topk",
    "transpose",
    "tril",
    "triu",
    "unflatten",
    "unsqueeze",
    "window_mask",
]
