"""Changes of shape. Ragged in gives ragged out, and the layout is kept."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from .._core.arguments import (
    block_sides,
    integers,
    is_sequence,
    run,
    takes_numpys_names,
    wrapped_dim,
)
from .._core.errors import refuse
from .._core.formats import Blocksize
from .._core.library import ops
from .._ragged.array import RaggedSparse, Sparse, method
from .._ragged.methods import implements
from . import masks
from .front import S, call, shape_of


def reshape(
    s: Sparse,
    shape: Sequence[int],
    *,
    layout: torch.layout | None = None,
    blocksize: Blocksize | None = None,
    dense_dim: int | None = None,
) -> Sparse:
    """Like `torch.reshape`. Batch, sparse and dense dimensions may all merge and split.

    The result is a RaggedSparse if `s` is one, unless `layout` is COO. By default each side of a
    block becomes its gcd with the new matrix side, and the dense part is as large as it can stay.
    """
    if isinstance(s, RaggedSparse):
        return s.reshape(shape, layout=layout, blocksize=blocksize, dense_dim=dense_dim)
    blocksize = block_sides(blocksize)
    return call("reshape", s, shape, layout=layout, blocksize=blocksize, dense_dim=dense_dim)


def permute(s: S, dims: Sequence[int]) -> S:
    """Like `torch.permute`, across batch, sparse and dense dimensions. It stores no new zeros."""
    return _permuted("permute", s, dims)


def _permuted(name: str, s: S, dims: Sequence[int]) -> S:
    if masks.overhangs(s) and [dim % s.ndim for dim in dims[-2:]] == [s.ndim - 2, s.ndim - 1]:
        return masks.on_whole_blocks(s, lambda mask: _permuted(name, mask, dims))
    return call("permute", s, dims, name=name)


def _keeps_overhang(s: Sparse, shape: Any) -> bool:
    return masks.overhangs(s) and is_sequence(shape) and tuple(shape[-2:]) == s.shape[-2:]


def _reshaped(name: str, s: S, shape: Sequence[int]) -> S:
    if _keeps_overhang(s, shape):
        return masks.on_whole_blocks(s, lambda m: _reshaped(name, m, [*shape[:-2], *m.shape[-2:]]))
    if name != "reshape" and len(shape) < 2 and s.layout != torch.sparse_coo:
        return run(name, reshape, s, shape, layout=torch.sparse_coo)
    return call("reshape", s, shape, name=name, layout=None, blocksize=None, dense_dim=None)


def _replaced(shape: Sequence[int], first: int, last: int, sizes: Sequence[int]) -> list[int]:
    return [*shape[:first], *sizes, *shape[last + 1 :]]


@method("transpose", also=[torch.transpose])
def transpose(input: S, dim0: int, dim1: int) -> S:
    """Like `torch.transpose`, but the layout is kept. `RaggedSparse.mT` flips it, for free."""
    rank = len(shape_of("transpose", "input", input))
    dim0, dim1 = wrapped_dim("transpose", dim0, rank), wrapped_dim("transpose", dim1, rank)
    dims = [dim1 if dim == dim0 else dim0 if dim == dim1 else dim for dim in range(rank)]
    return _permuted("transpose", input, dims)


@method("flatten", also=[torch.flatten])
def flatten(input: S, start_dim: int = 0, end_dim: int = -1) -> S:
    """Like `torch.flatten`."""
    shape = shape_of("flatten", "input", input)
    start, end = (wrapped_dim("flatten", dim, len(shape)) for dim in (start_dim, end_dim))
    if start > end:
        raise RuntimeError(
            f"sparse_ext::flatten: expected start_dim up to end_dim, got {start_dim} and {end_dim}"
        )
    return _reshaped(
        "flatten", input, _replaced(shape, start, end, [math.prod(shape[start : end + 1])])
    )


@method("unflatten", also=[torch.unflatten])
@takes_numpys_names
def unflatten(input: S, dim: int, sizes: Sequence[int]) -> S:
    """Like `torch.unflatten`."""
    shape = shape_of("unflatten", "input", input)
    if not shape:
        raise IndexError("sparse_ext::unflatten: expected at least one dimension, got a scalar")
    dim = wrapped_dim("unflatten", dim, len(shape))
    size = shape[dim]
    parts = integers("unflatten", "sizes", sizes)
    unknown = [place for place, part in enumerate(parts) if part == -1]
    if len(unknown) == 1 and math.prod(parts) != 0:
        parts[unknown[0]] = size // -math.prod(parts)
    if not parts or any(part < 0 for part in parts) or math.prod(parts) != size:
        raise RuntimeError(
            f"sparse_ext::unflatten: expected sizes that multiply to {size}, got {list(sizes)}"
        )
    return _reshaped("unflatten", input, _replaced(shape, dim, dim, parts))


@method("squeeze", also=[torch.squeeze])
@takes_numpys_names
def squeeze(input: S, dim: int | Sequence[int] | None = None) -> S:
    """Like `torch.squeeze`."""
    rank = len(shape_of("squeeze", "input", input))
    listed = range(rank) if dim is None else integers("squeeze", "dim", dim)
    dims = [wrapped_dim("squeeze", each, rank) for each in listed]
    if len(set(dims)) != len(dims):
        raise RuntimeError(f"sparse_ext::squeeze: expected dim without repeats, got {dim}")
    return _reshaped(
        "squeeze", input, [n for each, n in enumerate(input.shape) if n != 1 or each not in dims]
    )


@method("unsqueeze", also=[torch.unsqueeze])
@takes_numpys_names
def unsqueeze(input: S, dim: int) -> S:
    """Like `torch.unsqueeze`."""
    dim = wrapped_dim("unsqueeze", dim, len(shape_of("unsqueeze", "input", input)) + 1)
    return _reshaped("unsqueeze", input, _replaced(input.shape, dim, dim - 1, [1]))


@method("reshape")
def _reshape_method(
    self: RaggedSparse,
    *shape: int | Sequence[int],
    layout: torch.layout | None = None,
    blocksize: Blocksize | None = None,
    dense_dim: int | None = None,
) -> Sparse:
    """Like `torch_sparse_ext.reshape`. The shape is a sequence, or its sizes one by one."""
    sizes, sides = _one_or_several(shape), block_sides(blocksize)
    if (layout, sides, dense_dim) == (None, None, None) and _keeps_overhang(self, sizes):
        return _reshaped("reshape", self, sizes)
    if layout == torch.sparse_coo:
        return self._call("reshape", ops._ragged.reshape_to_coo, sizes, sides, dense_dim)
    return self._call(
        "reshape", ops._ragged.reshape, sizes, layout, sides, dense_dim, layout=layout
    )


@method("view")
def _view(self: RaggedSparse, *shape: int | Sequence[int]) -> Sparse:
    """Like `reshape`, so it copies where entries change their order. A vector is COO."""
    sizes = integers("view", "shape", _one_or_several(shape))
    return self.reshape(sizes, layout=torch.sparse_coo if len(sizes) < 2 else None)


def _one_or_several(arguments: tuple[Any, ...]) -> Any:
    """The sizes of `f(2, 3)` or of `f((2, 3))`."""
    return arguments[0] if len(arguments) == 1 and is_sequence(arguments[0]) else arguments


@method("permute", also=[torch.permute])
def _permute_method(
    self: RaggedSparse, *order: int | Sequence[int], dims: Sequence[int] = ()
) -> RaggedSparse:
    return permute(self, integers("permute", "dims", _one_or_several(order)) if order else dims)


@method("movedim", also=[torch.movedim])
def _movedim(self: RaggedSparse, source: int, destination: int) -> RaggedSparse:
    dims = list(range(self.ndim))
    moved = dims.pop(wrapped_dim("movedim", source, self.ndim))
    dims.insert(wrapped_dim("movedim", destination, self.ndim), moved)
    return permute(self, dims)


@method("t", also=[torch.t])
def _t(self: RaggedSparse) -> RaggedSparse:
    if self.ndim != 2:
        refuse("t() of more than one matrix", "mT")
    return self.mT


@method("expand", also=[torch.broadcast_to])
def _expand(self: RaggedSparse, *sizes: int | Sequence[int]) -> RaggedSparse:
    """Like `Tensor.expand`, but entries that repeat are copied."""
    shape = integers("expand", "sizes", _one_or_several(sizes))
    if self._overhangs() and (_keeps_overhang(self, shape) or shape[-2:] == [-1, -1]):
        return masks.on_whole_blocks(self, lambda mask: mask.expand(*shape[:-2], -1, -1))
    return self._call("expand", ops._ragged.expand, shape)


implements(torch.reshape)(lambda r, shape: r.reshape(shape))
