"""Parts of the first batch dimension of a RaggedSparse. They share its values."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from . import _private
from ._arguments import integer, run
from ._formats import Format
from ._library import ops
from ._protocols import refuse

Arrays = Sequence[Tensor]  # compressed_indices, plain_indices, values

_NAME = "RaggedSparse[]"


def _bad_subscript(expected: str, found: object) -> IndexError:
    return IndexError(f"sparse_ext::{_NAME}: expected {expected}, got {found}")


def _lines_per_item(format: Format) -> int:
    return math.prod(format.batch_shape[1:]) * format.lines


def _check_rising(offsets: Sequence[int]) -> None:
    for before, after in itertools.pairwise(offsets):
        _private.require(
            before <= after, f"sparse_ext::{_NAME}: compressed_indices must rise from 0 to the NSE"
        )


def _clamped(bound: Any, size: int) -> int:
    """As `slice.indices` would, but a symbolic size stays so."""
    place = integer(_NAME, "a slice's bound", bound)
    return max(place + size, 0) if place < 0 else min(place, size)


def _bounds(index: Any, size: int) -> tuple[int, int]:
    if isinstance(index, slice):
        if index.step is not None and index.step != 1:
            raise _bad_subscript("a slice with step 1", index.step)
        start = 0 if index.start is None else _clamped(index.start, size)
        return start, size if index.stop is None else max(start, _clamped(index.stop, size))
    is_bool = isinstance(index, bool) or "bool" in str(getattr(index, "dtype", ""))
    if is_bool or getattr(index, "ndim", 0) > 0:
        refuse("an index that is an array or a bool", "an int, a slice, or to_dense()")
    if not isinstance(index, int) and not hasattr(index, "__index__"):
        raise _bad_subscript("an int or a slice", type(index).__name__)
    place = integer(_NAME, "an index", index)
    if not -size <= place < size:
        raise _bad_subscript(f"an index in the range [{-size}, {size - 1}]", place)
    start = place + size if place < 0 else place
    return start, start + 1


def part(arrays: Arrays, format: Format, index: Any) -> tuple[Arrays, Sequence[int]]:
    """The arrays and shape of `r[index]`."""
    if not format.batch_shape:
        raise _bad_subscript("a tensor with a batch", f"shape {list(format.shape)}")
    compressed, plain, values = arrays
    start, stop = _bounds(index, format.shape[0])
    lines = _lines_per_item(format)
    first, last = run(
        _NAME, ops._read_offsets.default, compressed, start * lines, stop * lines
    ).tolist()
    _check_rising([0, first, last, values.shape[0]])
    selected = (
        compressed[start * lines : stop * lines + 1] - first,
        plain.narrow(0, first, last - first),
        values.narrow(0, first, last - first),
    )
    return selected, ((stop - start,) if isinstance(index, slice) else ()) + format.shape[1:]


def items(arrays: Arrays, format: Format) -> list[Arrays]:
    """The arrays of each `r[i]`. One split serves all, so the backward pass is linear too."""
    if not format.batch_shape:
        refuse("iteration over one matrix", "to_dense()")
    compressed, plain, values = arrays
    count, lines = format.shape[0], _lines_per_item(format)
    if count == 0 or lines == 0:
        return [part(arrays, format, index)[0] for index in range(count)]
    starts = run(_NAME, ops._read_offsets.default, compressed, 0, count * lines, lines).tolist()
    _check_rising([0, *starts, values.shape[0]])
    _check_rising([starts[0], 0])
    _check_rising([values.shape[0], starts[-1]])
    sizes = [stop - start for start, stop in itertools.pairwise(starts)]
    offsets = compressed.unfold(0, lines + 1, lines)
    offsets = offsets - offsets[:, :1]
    return list(zip(offsets.unbind(), plain.split(sizes), values.split(sizes), strict=True))
