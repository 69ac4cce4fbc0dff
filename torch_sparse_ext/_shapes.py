"""Changes of shape. Ragged in gives ragged out, and the layout is kept."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ._arguments import block_sides, integer, integers, run
from ._conversion import ragged_from, ragged_like
from ._formats import Blocksize
from ._front import S, Sparse, call, shape_of
from ._library import ops
from ._ragged import RaggedSparse

__all__ = [
    "flatten",
    "permute",
    "reshape",
    "squeeze",
    "stack",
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


def _wrapped(name: str, dim: int, rank: int) -> int:
    dim = integer(name, "a dimension", dim)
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
    dims = [dim1 if dim == dim0 else dim0 if dim == dim1 else dim for dim in range(rank)]
    return call("permute", input, dims, name="transpose")


def flatten(input: S, start_dim: int = 0, end_dim: int = -1) -> S:
    """Like `torch.flatten`."""
    shape = shape_of("flatten", "input", input)
    start, end = (_wrapped("flatten", dim, len(shape)) for dim in (start_dim, end_dim))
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
    dim = _wrapped("unflatten", dim, len(shape))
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
    dims = [_wrapped("squeeze", each, rank) for each in listed]
    if len(set(dims)) != len(dims):
        raise RuntimeError(f"sparse_ext::squeeze: expected dim without repeats, got {dim}")
    return _reshaped(
        "squeeze", input, [n for each, n in enumerate(input.shape) if n != 1 or each not in dims]
    )


def unsqueeze(input: S, dim: int) -> S:
    """Like `torch.unsqueeze`."""
    dim = _wrapped("unsqueeze", dim, len(shape_of("unsqueeze", "input", input)) + 1)
    return _reshaped("unsqueeze", input, _replaced(input.shape, dim, dim - 1, [1]))


def stack(matrices: Iterable[Sparse]) -> RaggedSparse:
    """A batch of sparse tensors of one shape and any NSEs. It works as a DataLoader's collate_fn.

    The first gives the layout and the block size; COO gives CSR. Vectors become a matrix's rows.
    """
    parts: list[RaggedSparse] = []
    for matrix in matrices:
        if not isinstance(matrix, (Tensor, RaggedSparse)) or matrix.layout == torch.strided:
            found = "a strided tensor" if isinstance(matrix, Tensor) else type(matrix).__name__
            raise TypeError(f"sparse_ext::stack: expected sparse matrices, got {found}")
        if not parts:
            shape = matrix.shape
        if matrix.shape != shape:
            raise RuntimeError(
                "sparse_ext::stack: expected matrices of one shape, "
                f"got {list(shape)} and {list(matrix.shape)}"
            )
        if len(shape) == 1:
            matrix = _reshaped("stack", matrix, (1, *shape))  # type: ignore[type-var]
        if not parts:
            matrix = ragged_like("stack", matrix)
        elif not (isinstance(matrix, RaggedSparse) and matrix.layout == parts[0].layout):
            matrix = ragged_from("stack", matrix, parts[0].layout, parts[0].blocksize)
        parts.append(matrix)
    if not parts:
        raise RuntimeError("sparse_ext::stack: expected at least one matrix, got none")
    result = run(
        "stack",
        ops._ragged.stack,
        [part.compressed_indices for part in parts],
        [part.plain_indices for part in parts],
        [part.values for part in parts],
        parts[0].shape,
        parts[0].layout,
    )
    batch = RaggedSparse._from_operator(result, parts[0].layout)
    return _reshaped("stack", batch, (len(parts), *shape)) if len(shape) == 1 else batch
