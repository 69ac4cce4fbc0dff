"""Changes of shape. Ragged in gives ragged out, and the layout is kept."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from ._formats import Blocksize
from ._library import ops
from ._ragged import RaggedSparse, Sparse, shape_of

S = TypeVar("S", Tensor, RaggedSparse)


def reshape(
    s: Sparse,
    shape: Sequence[int],
    *,
    layout: torch.layout | None = None,
    blocksize: Blocksize | None = None,
    dense_dim: int | None = None,
) -> Any:
    """Like `torch.reshape`. Batch, sparse and dense dimensions may all merge and split.

    The result is a RaggedSparse if `s` is one, unless `layout` is COO. By default each side of a
    block becomes its gcd with the new matrix side, and the dense part is as large as it can stay.
    """
    if isinstance(s, RaggedSparse):
        return s.reshape(shape, layout=layout, blocksize=blocksize, dense_dim=dense_dim)
    return ops.reshape(s, shape, layout=layout, blocksize=blocksize, dense_dim=dense_dim)


def permute(s: S, dims: Sequence[int]) -> S:
    """Like `torch.permute`, across batch, sparse and dense dimensions. It stores no new zeros."""
    if isinstance(s, RaggedSparse):
        arrays = ops._ragged_permute(*s._arguments(), dims)
        return RaggedSparse._of(arrays, [s.shape[dim] for dim in dims], s.layout)
    return ops.permute(s, dims)


def _wrapped(name: str, dim: int, rank: int) -> int:
    rank = max(rank, 1)  # As in torch, a scalar has a dimension 0.
    if not -rank <= dim < rank:
        raise IndexError(
            f"sparse_ext::{name}: expected a dimension in the range [{-rank}, {rank - 1}], "
            f"got {dim}"
        )
    return dim % rank


def _replaced(shape: Sequence[int], first: int, last: int, sizes: Sequence[int]) -> list[int]:
    return [*shape[:first], *sizes, *shape[last + 1 :]]


def transpose(input: S, dim0: int, dim1: int) -> S:
    """Like `torch.transpose`, but the layout is kept. `RaggedSparse.mT` flips it, for free."""
    rank = len(shape_of("transpose", "input", input))
    dim0, dim1 = _wrapped("transpose", dim0, rank), _wrapped("transpose", dim1, rank)
    return permute(input, [{dim0: dim1, dim1: dim0}.get(dim, dim) for dim in range(rank)])


def flatten(input: S, start_dim: int = 0, end_dim: int = -1) -> S:
    """Like `torch.flatten`."""
    shape = shape_of("flatten", "input", input)
    start, end = (_wrapped("flatten", dim, len(shape)) for dim in (start_dim, end_dim))
    if start > end:
        raise RuntimeError(
            f"sparse_ext::flatten: expected start_dim up to end_dim, got {start_dim} and {end_dim}"
        )
    return reshape(input, _replaced(shape, start, end, [math.prod(shape[start : end + 1])]))


def unflatten(input: S, dim: int, sizes: Sequence[int]) -> S:
    """Like `torch.unflatten`."""
    shape = shape_of("unflatten", "input", input)
    if not shape:
        raise IndexError("sparse_ext::unflatten: expected at least one dimension, got a scalar")
    dim = _wrapped("unflatten", dim, len(shape))
    size = shape[dim]
    parts = list(sizes)
    if parts.count(-1) == 1 and math.prod(parts) != 0:
        parts[parts.index(-1)] = size // -math.prod(parts)
    if not parts or min(parts) < 0 or math.prod(parts) != size:
        raise RuntimeError(
            f"sparse_ext::unflatten: expected sizes that multiply to {size}, got {list(sizes)}"
        )
    return reshape(input, _replaced(shape, dim, dim, parts))


def squeeze(input: S, dim: int | Sequence[int] | None = None) -> S:
    """Like `torch.squeeze`."""
    rank = len(shape_of("squeeze", "input", input))
    listed = range(rank) if dim is None else [dim] if isinstance(dim, int) else dim
    dims = [_wrapped("squeeze", each, rank) for each in listed]
    if len(set(dims)) != len(dims):
        raise RuntimeError(f"sparse_ext::squeeze: expected dim without repeats, got {dim}")
    return reshape(input, [n for each, n in enumerate(input.shape) if n != 1 or each not in dims])


def unsqueeze(input: S, dim: int) -> S:
    """Like `torch.unsqueeze`."""
    dim = _wrapped("unsqueeze", dim, len(shape_of("unsqueeze", "input", input)) + 1)
    return reshape(input, _replaced(input.shape, dim, dim - 1, [1]))
