"""The diagonals and triangles of matrices. Dense dimensions stay last."""

import torch
from torch import Tensor

from .._core.arguments import run
from .._core.library import ops
from .._ragged.array import RaggedSparse
from .front import S, Sparse, call

__all__ = ["diag", "diagonal", "tril", "triu"]


def diagonal(s: Sparse, offset: int = 0) -> Tensor:
    """Each matrix's diagonal, strided. A positive `offset` is above the main one."""
    return call("diagonal", s, offset)


def diag(v: Tensor) -> RaggedSparse:
    """A CSR matrix with the last dimension of `v` as its diagonal, for each of the others."""
    return RaggedSparse._from_operator(run("diag", ops._ragged.diag, v), torch.sparse_csr)


def _triangle(name: str, s: S, diagonal: int) -> S:
    if isinstance(s, RaggedSparse):
        return s._call(name, ops._ragged.triangle, diagonal, name == "tril")
    return call(name, s, diagonal)


def tril(s: S, diagonal: int = 0) -> S:
    """Like `torch.tril`. Entries above the triangle go, and blocks on its edge get zeros."""
    return _triangle("tril", s, diagonal)


def triu(s: S, diagonal: int = 0) -> S:
    """Like `torch.triu`. Entries below the triangle go, and blocks on its edge get zeros."""
    return _triangle("triu", s, diagonal)
