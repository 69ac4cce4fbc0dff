"""Layouts, and the list in which component operators take a format (see csrc/common/format.h)."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

# A layout's place here is its code, in operator arguments and in saved files.
LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
BLOCKED = (torch.sparse_bsr, torch.sparse_bsc)
COLUMN_MAJOR = (torch.sparse_csc, torch.sparse_bsc)
TRANSPOSED = {
    torch.sparse_csr: torch.sparse_csc,
    torch.sparse_csc: torch.sparse_csr,
    torch.sparse_bsr: torch.sparse_bsc,
    torch.sparse_bsc: torch.sparse_bsr,
}

Arrays = Sequence[torch.Tensor]  # compressed_indices, plain_indices, values
Blocksize = int | Sequence[int]


def compressed_like(layout: torch.layout) -> torch.layout:
    return layout if layout in TRANSPOSED else torch.sparse_csr


class Format(NamedTuple):
    layout: torch.layout
    coalesced: bool
    blocksize: tuple[int, int]
    dense_dim: int
    shape: tuple[int, ...]

    @staticmethod
    def decode(code: Sequence[int]) -> "Format":
        return Format(LAYOUTS[code[0]], bool(code[1]), (code[2], code[3]), code[4], tuple(code[5:]))

    @staticmethod
    def of_ragged(values: torch.Tensor, shape: Sequence[int], layout: torch.layout) -> "Format":
        if layout in BLOCKED:
            blocksize = values.shape[1], values.shape[2]
            if values.dtype == torch.bool and values.dim() == 3:  # A mask's blocks may overhang.
                sides = (
                    -(-n // side) * side for n, side in zip(shape[-2:], blocksize, strict=True)
                )
                shape = (*shape[:-2], *sides)
            return Format(layout, True, blocksize, values.dim() - 3, tuple(shape))
        return Format(layout, True, (1, 1), values.dim() - 1, tuple(shape))

    def encode(self) -> list[int]:
        code = LAYOUTS.index(self.layout)
        return [code, int(self.coalesced), *self.blocksize, self.dense_dim, *self.shape]

    @property
    def sparse_dim(self) -> int:
        return len(self.shape) - self.dense_dim

    @property
    def entry_shape(self) -> tuple[int, ...]:
        return (*(self.blocksize if self.layout in BLOCKED else ()), *self.shape[self.sparse_dim :])

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.shape[: self.sparse_dim - 2]

    @property
    def lines(self) -> int:
        """The length of one matrix's compressed axis."""
        axis = 1 if self.layout in COLUMN_MAJOR else 0
        return self.shape[self.sparse_dim - 2 + axis] // self.blocksize[axis]

    @property
    def width(self) -> int:
        """The length of the other axis."""
        axis = 0 if self.layout in COLUMN_MAJOR else 1
        return self.shape[self.sparse_dim - 2 + axis] // self.blocksize[axis]

    def packed_shape(self, nse: int, as_bitmap: bool) -> tuple[int, int]:
        """In bytes."""
        return (self.offset_count - 1, (self.width + 63) // 64 * 8) if as_bitmap else (nse, 2)

    @property
    def offset_count(self) -> int:
        return math.prod(self.batch_shape) * self.lines + 1
