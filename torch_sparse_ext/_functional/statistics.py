"""Variances, norms, counts and ranks, as of the dense tensor. Results are strided, but for topk."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import functional

from .._core.arguments import integer, integers, takes_numpys_names
from .._core.errors import refuse
from .._core.library import ops
from .._ragged.array import RaggedSparse, method
from .._ragged.methods import implements
from .front import S, call
from .reductions import Dims, amax, amin


def _dims(name: str, dim: Dims) -> Sequence[int] | None:
    return None if dim is None else integers(name, "dim", dim)


def _add_moment(name: str) -> None:
    @method(name, also=[getattr(torch, name)])
    @takes_numpys_names
    def moment(
        r: RaggedSparse,
        dim: Any = None,
        unbiased: bool = True,
        keepdim: bool = False,
        *,
        correction: float | None = None,
    ) -> Tensor:
        if isinstance(dim, bool):  # torch's oldest form has no `dim`.
            dim, unbiased = None, dim
        options = float(unbiased) if correction is None else correction, keepdim, name == "std"
        return r._call(name, ops._ragged.var, _dims(name, dim), *options)


@implements(torch.linalg.vector_norm)
def _vector_norm(
    x: RaggedSparse,
    ord: float = 2,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    r = x if dtype is None else x.to(dtype)
    return r._call("vector_norm", ops._ragged.vector_norm, ord, _dims("norm", dim), keepdim)


@method("norm", also=[torch.norm])
@takes_numpys_names
def _norm(
    r: RaggedSparse,
    p: float | str | None = "fro",
    dim: Dims = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    if isinstance(p, str) and p != "fro":
        refuse(f"the norm {p!r}", "to_dense() first")
    return _vector_norm(r, 2 if p is None or isinstance(p, str) else p, dim, keepdim, dtype=dtype)


@implements(functional.normalize)
def _normalize(r: RaggedSparse, p: float = 2.0, dim: int = 1, eps: float = 1e-12) -> RaggedSparse:
    return r / _vector_norm(r, p, dim, keepdim=True).clamp_min(eps)


def _add_truth(name: str) -> None:
    @method(name, also=[getattr(torch, name)])
    @takes_numpys_names
    def truth(r: RaggedSparse, dim: Dims = None, keepdim: bool = False) -> Tensor:
        return r._call(name, ops._ragged.any, _dims(name, dim), keepdim, name == "all")


@method("count_nonzero", also=[torch.count_nonzero])
@takes_numpys_names
def _count_nonzero(r: RaggedSparse, dim: Dims = None) -> Tensor:
    return r._call("count_nonzero", ops._ragged.count_nonzero, _dims("count_nonzero", dim), False)


@method("nonzero", also=[torch.nonzero])
def _nonzero(r: RaggedSparse, *, as_tuple: bool = False) -> Tensor | tuple[Tensor, ...]:
    places = r._call("nonzero", ops._ragged.nonzero, as_tuple)
    return places.unbind() if as_tuple else places


@method("trace", also=[torch.trace])
def _trace(r: RaggedSparse) -> Tensor:
    if r.ndim != 2:
        refuse("trace of more than one matrix", "r.diagonal().sum(-1)")
    return r.diagonal().sum()


def _extremes(name: str, r: RaggedSparse, dim: int | None, keepdim: bool) -> tuple[Tensor, Tensor]:
    dim = None if dim is None else integer(name, "dim", dim)
    return r._call(name, ops._ragged.extreme, dim, keepdim, name.endswith("max"))


def _add_extremes(name: str, of_all: Any, of_two: Any, pair: Any) -> None:
    @method(name, also=[getattr(torch, name)])
    @takes_numpys_names
    def extreme(r: RaggedSparse, dim: Any = None, keepdim: bool = False) -> Any:
        if isinstance(dim, (Tensor, RaggedSparse)):
            return of_two(r, dim)
        return of_all(r) if dim is None else pair(_extremes(name, r, dim, keepdim))

    @method(f"arg{name}", also=[getattr(torch, f"arg{name}")])
    @takes_numpys_names
    def place(r: RaggedSparse, dim: int | None = None, keepdim: bool = False) -> Tensor:
        return _extremes(f"arg{name}", r, dim, keepdim)[1]


def topk(s: S, k: int, dim: int = -1, *, largest: bool = True) -> S:
    """Only the `k` largest, or smallest, stored entries of each line along `dim`.

    Of equal ones the first stay, and NaN is the largest. Blocks become single elements.
    """
    return call("topk", s, integer("topk", "k", k), integer("topk", "dim", dim), largest=largest)


@method("topk", also=[torch.topk])
def _torchs_topk(*arguments: Any, **options: Any) -> NoReturn:
    refuse("topk, whose result is strided,", "torch_sparse_ext.topk, which keeps a sparse one")


for _name in ("var", "std"):
    _add_moment(_name)
for _name in ("any", "all"):
    _add_truth(_name)
_add_extremes("max", amax, torch.maximum, torch.return_types.max)
_add_extremes("min", amin, torch.minimum, torch.return_types.min)
