"""A pattern's identity as a few integers, the same on any device and in any process.

Optimizers save it with their state, so the formula must never change.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._core.formats import LAYOUTS

Fingerprint = list[int]  # Whether the indices are packed, the layout, and a hash of each array.

_CHUNK = 2**20


def _hash(index: Tensor) -> int:
    """The sum of each element times a number mixed from its place, modulo 2^64."""
    total = index.new_full((), index.numel(), dtype=torch.int64)
    for number, part in enumerate(index.flatten().split(_CHUNK)):
        mixed = torch.arange(len(part), device=part.device) + (number * _CHUNK + 1)
        for factor in (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D):
            mixed *= factor
            mixed ^= mixed >> 29
        total += (mixed * part).sum()
    return int(total)


def fingerprint(compact: bool, layout: torch.layout, indices: Sequence[Tensor]) -> Fingerprint:
    return [int(compact), LAYOUTS.index(layout), *map(_hash, indices)]
