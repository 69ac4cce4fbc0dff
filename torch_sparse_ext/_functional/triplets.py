"""TripletPlan: the sorting of triplets, done once for many values."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.types import Device

from .._core.arguments import Triplets, block_sides, index_tensors, integers, run
from .._core.formats import BLOCKED, Blocksize
from .._core.library import ops
from .._ragged.array import RaggedSparse

_NAME = "TripletPlan"


class TripletPlan:
    """`plan(values)` is `RaggedSparse.from_triplets(values, indices, size, ...)`.

    Its results share one pattern, on the device of `indices`, or else the default one.
    """

    __module__ = "torch_sparse_ext"

    def __init__(
        self,
        indices: Triplets,
        size: Sequence[int],
        *,
        layout: torch.layout = torch.sparse_csr,
        blocksize: Blocksize | None = None,
    ) -> None:
        arrays = index_tensors(_NAME, indices, torch.empty(0))
        sparse_dim = sum(len(array) if array.dim() > 1 else 1 for array in arrays)
        self.shape, self.layout = torch.Size(integers(_NAME, "size", size)), layout
        if not 2 <= sparse_dim <= len(self.shape) or min(self.shape) < 0:
            raise RuntimeError(
                f"sparse_ext::{_NAME}: expected indices for at least 2 dimensions of a size that "
                f"is not negative, got {sparse_dim} and {list(self.shape)}"
            )
        cells, sides = tuple(self.shape[:sparse_dim]), block_sides(blocksize)
        # Blocks may have far more cells than triplets, and then get no offset for each.
        *self._pattern, self._groups, self._order = run(
            _NAME, ops._ragged.plan_triplets, arrays, cells, layout, sides, layout not in BLOCKED
        )
        block = integers(_NAME, "blocksize", sides) if layout in BLOCKED else []
        self._block = block * 2 if len(block) == 1 else block
        self._dense_dim = len(self.shape) - sparse_dim

    @property
    def device(self) -> torch.device:
        return self._order.device

    def to(self, device: Device) -> "TripletPlan":
        """The same plan for values on that device."""
        moved = copy.copy(self)
        *moved._pattern, moved._groups, moved._order = (
            array.to(device) for array in (*self._pattern, self._groups, self._order)
        )
        ops._own_pattern.default(*moved._pattern)
        return moved

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_offsets" in state:  # Release 0.2 gave blocks offsets too.
            offsets = vars(self).pop("_offsets")
            self._groups = (
                torch.repeat_interleave(offsets.diff().long()) if self._block else offsets
            )
            self._order = self._order.long() if self._block else self._order
        dense_shape = self.shape[len(self.shape) - self._dense_dim :]
        values = self._order.new_zeros(()).expand(len(self._pattern[1]), *self._block, *dense_shape)
        compressed, plain = self._pattern
        RaggedSparse(compressed, plain, values, self.shape, self.layout)  # A file may be damaged.
        self._pattern = [index.clone() for index in self._pattern]  # Operators trust only our own.
        ops._own_pattern.default(*self._pattern)

    def __copy__(self) -> "TripletPlan":
        twin = object.__new__(TripletPlan)
        vars(twin).update(vars(self))
        return twin

    def __call__(self, values: Tensor) -> RaggedSparse:
        dense_shape = self.shape[len(self.shape) - self._dense_dim :]
        expected = (self._order.shape[0], *dense_shape)
        is_strided = isinstance(values, Tensor) and values.layout == torch.strided
        if not is_strided or values.shape != expected or values.device != self._order.device:
            found = (
                f"{list(values.shape)} on {values.device}" if is_strided else type(values).__name__
            )
            raise RuntimeError(
                f"sparse_ext::{_NAME}: expected strided values of shape {list(expected)} on "
                f"{self._order.device}, got {found}"
            )
        if self._block:
            shape = self._pattern[1].shape[0], *self._block
            arguments = values, self._order, self._groups, math.prod(shape)
            sums = run(_NAME, ops._merge_values.default, *arguments).view(*shape, *dense_shape)
        else:
            sums = run(_NAME, ops._sum_lines.default, values, self._groups, self._order)
        return RaggedSparse._of((*self._pattern, sums), self.shape, self.layout)

    def __repr__(self) -> str:
        sizes = f"triplets={self._order.shape[0]}, total_nse={self._pattern[1].shape[0]}"
        return f"{_NAME}(shape={tuple(self.shape)}, layout={self.layout}, {sizes})"


torch.serialization.add_safe_globals([TripletPlan])
