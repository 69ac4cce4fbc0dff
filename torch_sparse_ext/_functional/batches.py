"""Parts of the first batch dimension of a RaggedSparse. They share its values."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from .._core.arguments import integer, run
from .._core.formats import Arrays, Format
from .._core.library import ops
from .._internals import tensors

NAME = "RaggedSparse[]"


def bad_subscript(expected: str, found: object) -> IndexError:
    return IndexError(f"sparse_ext::{NAME}: expected {expected}, got {found}")


def _lines_per_item(format: Format) -> int:
    return math.prod(format.batch_shape[1:]) * format.lines


def _check_rising(offsets: Sequence[int]) -> None:
    for before, after in itertools.pairwise(offsets):
        tensors.require(
            before <= after, f"sparse_ext::{NAME}: compressed_indices must rise from 0 to the NSE"
        )


def _clamped(bound: Any, size: int) -> int:
    """As `slice.indices` would, but a symbolic size stays so."""
    place = integer(NAME, "a slice's bound", bound)
    return max(place + size, 0) if place < 0 else min(place, size)


def cut(index: int | slice, size: int) -> tuple[int, int, int]:
    """The start, the step and the length of what `index` takes of a dimension."""
    if isinstance(index, slice):
        step = 1 if index.step is None else integer(NAME, "a slice's step", index.step)
        if step <= 0:
            raise bad_subscript("a slice with a positive step", step)
        start = 0 if index.start is None else _clamped(index.start, size)
        stop = size if index.stop is None else max(start, _clamped(index.stop, size))
        if step == 1 or stop - start <= step:
            return start, 1, stop - start if step == 1 else min(stop - start, 1)
        return start, step, (stop - start + step - 1) // step
    if not -size <= index < size:
        raise bad_subscript(f"an index in the range [{-size}, {size - 1}]", index)
    return index + size if index < 0 else index, 1, 1


def is_part(index: Any) -> bool:
    if isinstance(index, slice):
        return index.step is None or index.step == 1
    return isinstance(index, (int, torch.SymInt))


def part(arrays: Arrays, format: Format, index: Any) -> tuple[Arrays, Sequence[int]]:
    """The arrays of `r[index]`, and what remains of the first dimension."""
    compressed, plain, values = arrays
    start, _, length = cut(index, format.shape[0])
    stop = start + length
    lines = _lines_per_item(format)
    first, last = run(
        NAME, ops._read_offsets.default, compressed, start * lines, stop * lines
    ).tolist()
    _check_rising([0, first, last, values.shape[0]])
    selected = (
        compressed[start * lines : stop * lines + 1] - first,
        plain.narrow(0, first, last - first),
        values.narrow(0, first, last - first),
    )
    return selected, (length,) if isinstance(index, slice) else ()


def items(arrays: Arrays, format: Format) -> list[Arrays]:
    """The arrays of each `r[i]`. One split serves all, so the backward pass is linear too."""
    compressed, plain, values = arrays
    count, lines = format.shape[0], _lines_per_item(format)
    if count == 0 or lines == 0:
        return [part(arrays, format, index)[0] for index in range(count)]
    starts = run(NAME, ops._read_offsets.default, compressed, 0, count * lines, lines).tolist()
    _check_rising([0, *starts, values.shape[0]])
    _check_rising([starts[0], 0])
    _check_rising([values.shape[0], starts[-1]])
    sizes = [stop - start for start, stop in itertools.pairwise(starts)]
    offsets = compressed.unfold(0, lines + 1, lines)
    offsets = offsets - offsets[:, :1]
    return list(zip(offsets.unbind(), plain.split(sizes), values.split(sizes), strict=True))
