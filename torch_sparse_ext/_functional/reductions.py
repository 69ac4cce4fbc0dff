"""Reductions. Missing entries count as 0, unless `stored_only` skips them; then nothing gives 0.

The result is sparse if both matrix dimensions remain, and else strided.
`layout=torch.sparse_coo` gives that, wherever the dimensions go.
"""

from collections.abc import Sequence
from typing import Any

import torch

from .._core.arguments import integers, run, takes_numpys_names
from .._core.library import ops
from .._ragged.array import RaggedSparse, Sparse, method
from .._ragged.methods import Function

Dims = int | Sequence[int] | None


def _reduced(
    name: str, s: Sparse, dim: Dims, keepdim: bool, stored_only: bool, layout: torch.layout | None
) -> Any:
    dims = None if dim is None else integers(name, "dim", dim)
    if isinstance(s, RaggedSparse):
        return s._call(name, ops._ragged.reduce, dims, keepdim, stored_only, name, layout)
    return run(
        name, getattr(ops, name).default, s, dims, keepdim, stored_only=stored_only, layout=layout
    )


@takes_numpys_names
def sum(
    s: Sparse,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    stored_only: bool = False,
    layout: torch.layout | None = None,
) -> Sparse:
    """Like `torch.sum`."""
    return _reduced("sum", s, dim, keepdim, stored_only, layout)


@takes_numpys_names
def mean(
    s: Sparse,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    stored_only: bool = False,
    layout: torch.layout | None = None,
) -> Sparse:
    """Like `torch.mean`. With `stored_only`, the mean of the stored entries."""
    return _reduced("mean", s, dim, keepdim, stored_only, layout)


@takes_numpys_names
def amax(
    s: Sparse,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    stored_only: bool = False,
    layout: torch.layout | None = None,
) -> Sparse:
    """Like `torch.amax`. With `stored_only`, the largest stored entry."""
    return _reduced("amax", s, dim, keepdim, stored_only, layout)


@takes_numpys_names
def amin(
    s: Sparse,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    stored_only: bool = False,
    layout: torch.layout | None = None,
) -> Sparse:
    """Like `torch.amin`. With `stored_only`, the smallest stored entry."""
    return _reduced("amin", s, dim, keepdim, stored_only, layout)


def _add_method(name: str, function: Function) -> None:
    """Unlike the function, the method takes torch's `dtype`."""

    @method(name, also=[getattr(torch, name)])
    def reduce(
        r: RaggedSparse, *arguments: Any, dtype: torch.dtype | None = None, **options: Any
    ) -> Sparse:
        if dtype is None:
            return function(r, *arguments, **options)
        return function(r.to(dtype), *arguments, **options).to(dtype)


for _function in (sum, mean, amax, amin):
    _add_method(_function.__name__, _function)
