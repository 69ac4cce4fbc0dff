"""What a benchmark row is made of."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch


@dataclass(frozen=True)
class Setting:
    device: str = "cpu"
    dtype: torch.dtype = torch.float32
    scale: int = 1  # Multiplies the batch, or the NSE together with the rows.
    data: Path | None = None
    with_peers: bool = True

    @property
    def has_scipy(self):
        return self.with_peers and self.device == "cpu" and self.dtype.itemsize >= 4

    @property
    def unit(self):
        """Of time in the reports, and how many make a millisecond."""
        return ("µs", 1000) if self.device == "cuda" else ("ms", 1)


@dataclass
class Contender:
    """Only `run` is timed. It gets what `prepare` returns, anew for each call."""

    run: Callable
    prepare: Callable = tuple


@dataclass
class Workload:
    ours: Contender
    peers: dict = field(default_factory=dict)
    # Takes any contender's result to a list of strided tensors that can be compared.
    comparable: Callable = lambda result: [result]
    beside: dict = field(default_factory=dict)  # Our own variants, with no target.
    input_bytes: int = 0  # For rows that memory limits,
    flops: int = 0  # and for those that arithmetic does.
    shared_bytes: int = 0  # Of the result, those that are the input's and are not written.
    note: str = ""
    tolerance: float = 1e-4  # Of a peer's results, over the largest of ours.


class Unavailable(Exception):
    """A row needs something that is not installed, or is too old."""


@dataclass(frozen=True)
class Row:
    name: str
    target: float
    build: Callable
    memory_bound: float | None = 1.5  # 3 with a sort or a transposition; None for many operators.


ROWS = []
GPU_ROWS = []


def row(name, target, memory_bound=1.5, among=ROWS, **arguments):
    def register(build):
        among.append(Row(name, target, lambda setting: build(setting, **arguments), memory_bound))
        return build

    return register


def gpu_row(name, target=1, **arguments):
    return row(name, target, None, GPU_ROWS, **arguments)
