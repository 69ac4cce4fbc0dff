"""Keeps the blocks of a mask whose last ones overhang its shape.

An operator crops such a mask, which makes its blocks smaller and attention slower. So functions
that leave the matrices alone, and `&` and `|`, work on whole blocks and then restore the shape.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .._core.library import ops
from .._ragged.array import RaggedSparse, is_sparse
from .front import call_for_several


def overhangs(x: object) -> bool:
    return isinstance(x, RaggedSparse) and x._overhangs()


def with_matrices_of(result: RaggedSparse, sides: Sequence[int]) -> RaggedSparse:
    """`result`, which is in whole blocks, with these rows and columns."""
    return RaggedSparse._of(result._arguments()[:3], (*result.shape[:-2], *sides), result.layout)


def on_whole_blocks(mask: Any, function: Callable[[RaggedSparse], Any]) -> Any:
    """For a function that changes only the batch."""
    return with_matrices_of(function(mask._in_whole_blocks()), mask.shape[-2:])


def are_alike(masks: Sequence[Any]) -> bool:
    """Whether all overhang in one way."""
    return overhangs(masks[0]) and all(
        overhangs(each)
        and (each.shape[-2:], each.blocksize) == (masks[0].shape[-2:], masks[0].blocksize)
        for each in masks
    )


def enlarged_for(mask: RaggedSparse, other: Any) -> Any:
    """A second bool operand, as large as `mask` in whole blocks. None if there is no cheap way."""
    if getattr(other, "dtype", None) != torch.bool or not isinstance(other, (Tensor, RaggedSparse)):
        return None
    own, whole = mask.shape[-2:], mask._in_whole_blocks().shape[-2:]
    given = (1, 1, *other.shape)[-2:]
    if are_alike([mask, other]):
        return other._in_whole_blocks()  # type: ignore[union-attr]
    if not is_sparse(other) and all(n in (1, size) for n, size in zip(given, own, strict=True)):
        rows, columns = (0 if n == 1 else full - n for n, full in zip(given, whole, strict=True))
        return functional.pad(torch.atleast_2d(other), (0, columns, 0, rows))
    if isinstance(other, RaggedSparse) and given == own and other.dense_dim == 0:
        corner = [full - n for n, full in zip(own, whole, strict=True)]
        offsets = other.compressed_indices.new_zeros(corner[0] + 1)
        arrays = offsets, offsets[:0], other.values.new_zeros(0)
        empty = RaggedSparse._of(arrays, corner, torch.sparse_csr)
        return call_for_several("mask", ops._ragged.block_diag, (other, empty))
    return None
