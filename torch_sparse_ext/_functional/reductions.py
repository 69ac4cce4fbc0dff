"""Reductions. Missing entries count as 0, unless `stored_only` skips them; then nothing gives 0.

The result is sparse if both matrix dimensions remain, and else strided.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.arguments import integers, run, takes_numpys_names
from .._core.errors import refuse
from .._core.library import ops
from .._ragged.array import RaggedSparse, Sparse, method
from .._ragged.methods import Function

Dims = int | Sequence[int] | None


def _reduced(name: str, s: Sparse, dim: Dims, keepdim: bool, stored_only: bool) -> Any:
    dims = None if dim is None else integers(name, "dim", dim)
    if isinstance(s, RaggedSparse):
        return s._call(name, ops._ragged.reduce, dims, keepdim, stored_only, name)
    return run(name, getattr(ops, name).default, s, dims, keepdim, stored_only=stored_only)


@takes_numpys_names
def sum(s: Sparse, dim: Dims = None, keepdim: bool = False, *, stored_only: bool = False) -> Sparse:
    """Like `torch.sum`."""
    return _reduced("sum", s, dim, keepdim, stored_only)


@takes_numpys_names
def mean(
    s: Sparse, dim: Dims = None, keepdim: bool = False, *, stored_only: bool = False
) -> Sparse:
    """Like `torch.mean`. With `stored_only`, the mean of the stored entries."""
    return _reduced("mean", s, dim, keepdim, stored_only)


@takes_numpys_names
def amax(
    s: Sparse, dim: Dims = None, keepdim: bool = False, *, stored_only: bool = False
) -> Sparse:
    """Like `torch.amax`. With `stored_only`, the largest stored entry."""
    return _reduced("amax", s, dim, keepdim, stored_only)


@takes_numpys_names
def amin(
    s: Sparse, dim: Dims = None, keepdim: bool = False, *, stored_only: bool = False
) -> Sparse:
    """Like `torch.amin`. With `stored_only`, the smallest stored entry."""
    return _reduced("amin", s, dim, keepdim, stored_only)


def _add_method(name: str, function: Function) -> None:
    """Unlike the function, the method takes torch's `dtype`."""

    @method(name, also=[getattr(torch, name)])
    def reduce(
        r: RaggedSparse, *arguments: Any, dtype: torch.dtype | None = None, **options: Any
    ) -> Sparse:
        if dtype is None:
            return function(r, *arguments, **options)
        return function(r.to(dtype), *arguments, **options).to(dtype)


def _add_extreme_of_all(name: str, function: Function) -> None:
    @method(name, also=[getattr(torch, name)])
    def extreme(r: RaggedSparse, *arguments: Any, **options: Any) -> Tensor:
        if arguments or options:
            refuse(f"{name} with arguments", f"a{name}, or {name}imum")
        return function(r)


for _function in (sum, mean, amax, amin):
    _add_method(_function.__name__, _function)
_add_extreme_of_all("max", amax)
_add_extreme_of_all("min", amin)
