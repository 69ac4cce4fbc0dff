"""Products. Positions that are not stored take no part."""

from typing import Any

import torch
from torch import Tensor

from .. import _internals as _private
from .._core.arguments import run
from .._core.formats import compressed_like
from .._core.library import ops
from .._ragged.array import RaggedSparse
from .._ragged.protocols import is_sparse
from .conversion import ragged_from
from .front import S, Sparse, call, call_for_several

__all__ = ["masked_matmul", "matmul"]


def matmul(a: Sparse, b: Sparse, *, reduce: str = "sum") -> Any:
    """Like `torch.matmul`. Two sparse operands give a sparse result, in the layout of the first.

    With a strided one, `reduce` may also be "mean", "amax" or "amin", over the terms of the stored
    entries. No terms give 0.
    """
    if not isinstance(a, RaggedSparse) and not isinstance(b, RaggedSparse):
        return call("matmul", a, b, reduce=reduce)
    if is_sparse(a) and is_sparse(b):
        if reduce != "sum":
            raise RuntimeError(
                f"sparse_ext::matmul: expected reduce='sum' for two sparse operands, got {reduce!r}"
            )
        return call_for_several("matmul", ops._ragged.sparse_matmul, (a, b))
    r, other = (a, b) if isinstance(a, RaggedSparse) else (b, a)
    if reduce == "sum":
        return call("matmul", r, other, r is a)
    return call("reduced_matmul", r, other, r is a, reduce, name="matmul")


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
