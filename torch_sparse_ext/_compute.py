"""Products and softmax. Positions that are not stored take no part."""

import torch
from torch import Tensor

from ._library import ops
from ._ragged import RaggedSparse, Sparse
from ._shapes import S


def matmul(a: Sparse, b: Sparse) -> Tensor:
    """Like `torch.matmul`, for one sparse and one strided operand on either side."""
    if isinstance(a, RaggedSparse):
        return a._multiply(b, True)  # type: ignore[arg-type]
    if isinstance(b, RaggedSparse):
        return b._multiply(a, False)
    return ops.matmul(a, b)


def masked_matmul(x: Tensor, y: Tensor, mask: S, *, scale: complex = 1.0, fill: complex = 0.0) -> S:
    """`scale * (x @ y)` at the positions that `mask` stores, in its layout and type.

    The mask's values are ignored unless they are bool: a stored False then gives `fill`. The three
    batches broadcast.
    """
    if not isinstance(mask, RaggedSparse):
        return ops.masked_matmul(x, y, mask, scale=scale, fill=fill)
    arrays = ops._ragged_masked_matmul(*mask._arguments(), x, y, scale, fill)
    shape = mask.shape
    if x.shape[:-2] != shape[:-2] or y.shape[:-2] != shape[:-2]:
        shape = torch.broadcast_shapes((*x.shape[:-2], 1, 1), (*y.shape[:-2], 1, 1), shape)
    return RaggedSparse._of(arrays, shape, mask.layout)


def softmax(s: S, dim: int = -1) -> S:
    """Softmax over the stored entries, padding included. A row of `-inf` gives zeros."""
    if isinstance(s, RaggedSparse):
        return s._with(ops._ragged_softmax(*s._arguments(), dim))
    return ops.softmax(s, dim)
