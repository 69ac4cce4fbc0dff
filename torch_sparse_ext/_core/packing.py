"""The indices of a compact weight, which are format version 2. See docs/saving.md."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .formats import Format
from .library import ops

_MOST_SHORT = 2**16
_MOST_INT32 = 2**31 - 1


def is_packed(plain: Tensor) -> bool:
    return plain.dtype == torch.uint8


def has_short_indices(format: Format) -> bool:
    return format.width <= _MOST_SHORT


def packed(indices: Sequence[Tensor], format: Format) -> tuple[Tensor, Tensor]:
    """The same pattern in few bytes."""
    compressed, plain = indices
    nse = plain.shape[0]
    dtype = torch.int32 if max(nse, format.width) <= _MOST_INT32 else torch.int64
    lines, line_bytes = format.packed_shape(nse, as_bitmap=True)
    # Few tokens scan a whole bitmap, so it must save half of the short indices, which are faster.
    as_bitmap = lines * line_bytes < nse * (1 if has_short_indices(format) else dtype.itemsize)
    if as_bitmap or has_short_indices(format):
        return compressed.to(dtype), ops._pack.default(indices, format.encode(), as_bitmap)
    return compressed.to(dtype), plain.to(dtype)


def unpacked(indices: tuple[Tensor, Tensor], nse: int, format: Format) -> tuple[Tensor, Tensor]:
    """With ordinary plain indices. Damaged ones are refused."""
    if not is_packed(indices[1]):
        return indices
    plain = ops._unpack.default(indices, format.encode(), nse)
    compressed = indices[0].clone()  # Operators trust only arrays that no one else has had.
    if not torch.compiler.is_compiling():
        ops._own_pattern.default(compressed, plain)
    return compressed, plain
