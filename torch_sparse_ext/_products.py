"""Products. Positions that are not stored take no part."""

import torch
from torch import Tensor

from . import _private
from ._arguments import run
from ._conversion import ragged_from
from ._formats import compressed_like
from ._front import S, Sparse, call
from ._library import ops
from ._ragged import RaggedSparse

__all__ = ["masked_matmul", "matmul"]


def matmul(a: Sparse, b: Sparse) -> Tensor:
    """Like `torch.matmul`, for one sparse and one strided operand on either side."""
    if isinstance(b, RaggedSparse):
        return b._multiply(a, False)
    return a._multiply(b, True) if isinstance(a, RaggedSparse) else call("matmul", a, b)


def masked_matmul(x: Tensor, y: Tensor, mask: S, *, scale: complex = 1.0, fill: complex = 0.0) -> S:
    """`scale * (x @ y)` at the positions that `mask` stores, in its layout and type.

    The mask's values are ignored unless they are bool: a stored False then gives `fill`. The three
    batches broadcast. torch's sparse tensors cannot carry what torch.func or forward mode attach to
    `x` or `y`, so there the result is a RaggedSparse.
    """
    if isinstance(mask, (Tensor, RaggedSparse)) and mask.dtype != torch.bool and fill != 0:
        # The operator's own warning would go to stderr, past Python's filters.
        _private.warn(
            "sparse_ext::masked_matmul: fill has no effect, because the mask's dtype is "
            f"{mask.dtype} and not bool. Every stored position gets the product, also the zeros "
            "that fill a block or pad a batch."
        )
        fill = 0
    pattern: Sparse = mask
    is_torchs = isinstance(mask, Tensor) and mask.layout != torch.strided
    if is_torchs and (_private.is_transformed(x) or _private.is_transformed(y)):
        pattern = ragged_from("masked_matmul", mask, compressed_like(mask.layout))
    if isinstance(pattern, RaggedSparse):
        return call("masked_matmul", pattern, x, y, scale, fill)
    return run("masked_matmul", ops.masked_matmul.default, x, y, mask, scale=scale, fill=fill)
