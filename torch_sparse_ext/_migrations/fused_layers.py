"""Release 0.2 let transformers fuse layers, such as q, k and v, when it saved them. That joined
each of their arrays end to end, headers included.
"""

from collections.abc import Mapping

from torch import Tensor

from .._core import packing, stored
from .._core.formats import LAYOUTS, Format
from .._functional.joining import cat
from .._ragged.array import RaggedSparse

_HEADER = 4  # The version, the layout, and a matrix's shape.


def is_fused(arrays: Mapping[str, Tensor]) -> bool:
    header = arrays["format"]
    is_several = header.dim() == 1 and len(header) > _HEADER and len(header) % _HEADER == 0
    return is_several and arrays.keys() >= set(stored.KEYS)


def unfused(arrays: Mapping[str, Tensor]) -> RaggedSparse:
    """The layers' weights one below the other, as the dense ones would have been fused."""
    rest, weights = dict(arrays), []

    def take(key: str, count: int) -> Tensor:
        taken, rest[key] = rest[key][:count], rest[key][count:]
        return taken

    while len(rest["format"]):
        header = take("format", _HEADER)
        _, layout, *shape = header.tolist()
        format = Format.of_ragged(rest["values"], shape, LAYOUTS[layout])
        compressed = take("compressed_indices", format.offset_count)
        nse, plain = int(compressed[-1]), rest["plain_indices"]
        is_bitmap = packing.is_packed(plain) and plain.shape[1] != 2
        own = {
            "format": header,
            "compressed_indices": compressed,
            "plain_indices": take("plain_indices", format.lines if is_bitmap else nse),
            "values": take("values", nse),
        }
        weights.append(RaggedSparse(*stored.arguments(own, stored.COMPACT)))
    return cat(weights)
