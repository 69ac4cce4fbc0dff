"""Changes of shape. Ragged in gives ragged out, and the layout is kept."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from .._core.arguments import block_sides, integers, wrapped_dim
from .._core.formats import Blocksize
from .._ragged.array import RaggedSparse
from .front import S, Sparse, call, shape_of

__all__ = [
    "flatten",
    "permute",
    "reshape",
    "squeeze",
    "transpose",
    "unflatten",
    "unsqueeze",
]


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
    blocksize = block_sides(blocksize)
    return call("reshape", s, shape, layout=layout, blocksize=blocksize, dense_dim=dense_dim)


def permute(s: S, dims: Sequence[int]) -> S:
    """Like `torch.permute`, across batch, sparse and dense dimensions. It stores no new zeros."""
    return call("permute", s, dims)


def _reshaped(name: str, s: S, shape: Sequence[int]) -> S:
    return call("reshape", s, shape, name=name, layout=None, blocksize=None, dense_dim=None)


def _replaced(shape: Sequence[int], first: int, last: int, sizes: Sequence[int]) -> list[int]:
    return [*shape[:first], *sizes, *shape[last + 1 :]]


def transpose(input: S, dim0: int, dim1: int) -> S:
    """Like `torch.transpose`, but the layout is kept. `RaggedSparse.mT` flips it, for free."""
    rank = len(shape_of("transpose", "input", input))
    dim0, dim1 = wrapped_dim("transpose", dim0, rank), wrapped_dim("transpose", dim1, rank)
    dims = [dim1 if dim == dim0 else dim0 if dim == dim1 else dim for dim in range(rank)]
    return call("permute", input, dims, name="transpose")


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


def unsqueeze(input: S, dim: int) -> S:
    """Like `torch.unsqueeze`."""
    dim = wrapped_dim("unsqueeze", dim, len(shape_of("unsqueeze", "input", input)) + 1)
    return _reshaped("unsqueeze", input, _replaced(input.shape, dim, dim - 1, [1]))
