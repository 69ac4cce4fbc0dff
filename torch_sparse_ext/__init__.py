"""Reshape, batch, multiply and train sparse tensors whose matrices differ in size."""

from . import _fakes, _vmap, nn  # noqa: F401
from ._compute import masked_matmul, matmul, softmax
from ._conversion import (
    from_triplets,
    stack,
    to_dense,
    to_ragged,
    to_sparse_bsc,
    to_sparse_bsr,
    to_sparse_coo,
    to_sparse_csc,
    to_sparse_csr,
)
from ._library import build_info
from ._ragged import RaggedSparse
from ._scipy import from_scipy, to_scipy
from ._shapes import flatten, permute, reshape, squeeze, transpose, unflatten, unsqueeze

__all__ = [
    "RaggedSparse",
    "build_info",
    "flatten",
    "from_scipy",
    "from_triplets",
    "masked_matmul",
    "matmul",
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
    "transpose",
    "unflatten",
    "unsqueeze",
]
