"""Reductions. Missing entries count as 0, unless `stored_only` skips them; then nothing gives 0.

The result is sparse if both matrix dimensions remain, and else strided.
"""

from collections.abc import Sequence
from typing import Any

from .._core.arguments import integers, run
from .._core.library import ops
from .._ragged.array import RaggedSparse
from .front import Sparse

__all__ = ["amax", "amin", "mean", "sum"]

Dims = int | Sequence[int] | None


def _reduced(name: str, s: Sparse, dim: Dims, keepdim: bool, stored_only: bool) -> Any:
    dims = None if dim is None else integers(name, "dim", dim)
    if isinstance(s, RaggedSparse):
        return s._call(name, ops._ragged.reduce, dims, keepdim, stored_only, name)
    return run(name, getattr(ops, name).default, s, dims, keepdim, stored_only=stored_only)


def sum(s: Sparse, dim: Dims = None, keepdim: bool = False, *, stored_only: bool = False) -> Any:
    """Like `torch.sum`."""
    return _reduced("sum", s, dim, keepdim, stored_only)


def mean(s: Sparse, dim: Dims = None, keepdim: bool = False, *, stored_only: bool = False) -> Any:
    """Like `torch.mean`. With `stored_only`, the mean of the stored entries."""
    return _reduced("mean", s, dim, keepdim, stored_only)


def amax(s: Sparse, dim: Dims = None, keepdim: bool = False, *, stored_only: bool = False) -> Any:
    """Like `torch.amax`. With `stored_only`, the largest stored entry."""
    return _reduced("amax", s, dim, keepdim, stored_only)


def amin(s: Sparse, dim: Dims = None, keepdim: bool = False, *, stored_only: bool = False) -> Any:
    """Like `torch.amin`. With `stored_only`, the smallest stored entry."""
    return _reduced("amin", s, dim, keepdim, stored_only)
