"""Reads transformers' own mask functions as one range of keys for each query.

They are closures, known by their code. Any other function has to be asked about every pair.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils


@dataclass
class Ranges:
    """What a conjunction of mask functions leaves. Positions count from the sequence's start."""

    queries: Tensor  # (1, q_length)
    firsts: list[Tensor] = field(default_factory=list)  # Each is (batch or 1, q_length).
    ends: list[Tensor] = field(default_factory=list)
    present: list[Tensor] = field(default_factory=list)  # Each is (batch, keys).
    # Positions that stand in for the true ones, which is the same within documents that count up.
    renumberings: list[Tensor] = field(default_factory=list)
    documents: Tensor | None = None

    def restrict(self, function: Callable[..., Any]) -> bool:
        """False if the function is not one that is known."""
        rule = _rules().get(getattr(function, "__code__", None))
        if rule is None:
            return False
        cells = (cell.cell_contents for cell in function.__closure__ or ())
        return (
            rule(self, **dict(zip(function.__code__.co_freevars, cells, strict=True))) is not False
        )

    def are_exact(self) -> bool:
        if self.documents is None:
            return not self.renumberings
        steps = self.documents.diff()
        is_fine = steps >= 0
        for positions in self.renumberings:
            is_fine = is_fine & ((steps > 0) | (positions.diff() == 1))
        return bool(is_fine.all())


def _all_of(ranges: Ranges, mask_functions: tuple[Callable[..., Any], ...]) -> bool:
    return all(map(ranges.restrict, mask_functions))


def _causal(ranges: Ranges) -> None:
    ranges.ends.append(ranges.queries + 1)


def _window(ranges: Ranges, sliding_window: int) -> None:
    ranges.firsts.append(ranges.queries + (1 - sliding_window))


def _window_both_ways(ranges: Ranges, sliding_window: int) -> None:
    ranges.firsts.append(ranges.queries - sliding_window)
    ranges.ends.append(ranges.queries + (sliding_window + 1))


def _chunks(ranges: Ranges, chunk_size: int, left_padding: Tensor) -> bool:
    firsts = ranges.queries - (ranges.queries - left_padding[:, None]) % chunk_size
    ranges.firsts.append(firsts)
    ranges.ends.append(firsts + chunk_size)
    return not ranges.renumberings  # The other rules see only the distance to a key.


def _padding(ranges: Ranges, padding_mask: Tensor) -> bool:
    ranges.present.append(padding_mask.bool())
    return not ranges.renumberings


def _packed(ranges: Ranges, packed_sequence_mask: Tensor) -> bool:
    is_first, ids = ranges.documents is None, packed_sequence_mask.long().contiguous()
    own = ids.gather(1, ranges.queries.expand(len(ids), -1))
    ranges.firsts.append(torch.searchsorted(ids, own))
    ranges.ends.append(torch.searchsorted(ids, own, right=True))
    ranges.documents = ids
    return is_first


def _renumbered(ranges: Ranges, mask_function: Callable[..., Any], position_ids: Tensor) -> bool:
    ranges.renumberings.append(position_ids)
    documents = ranges.documents
    return ranges.restrict(mask_function) and ranges.documents is documents


@functools.cache
def _rules() -> dict[Any, Callable[..., bool | None]]:
    rules: dict[Any, Callable[..., bool | None]] = {
        masking_utils.causal_mask_function.__code__: _causal,
        masking_utils.bidirectional_mask_function.__code__: lambda ranges: None,
    }
    makers: dict[str, Any] = {
        "and_masks": _all_of,
        "sliding_window_overlay": _window,
        "sliding_window_bidirectional_overlay": _window_both_ways,
        "chunked_overlay": _chunks,
        "padding_mask_function": _padding,
        "packed_sequence_mask_function": _packed,
        "remap_positions_for_packed_sequence": _renumbered,
    }
    for name, rule in makers.items():
        constants = getattr(masking_utils, name, _causal).__code__.co_consts
        closures = [each for each in constants if getattr(each, "co_argcount", 0) == 4]
        rules |= dict.fromkeys(closures, rule)
    return rules
