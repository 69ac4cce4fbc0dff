"""How a weight's entries move when it gets another pattern."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._core.library import ops
from .._functional.conversion import ragged_from
from .._functional.front import shape_of
from .._ragged.array import RaggedSparse, Sparse

_NAME = "set_pattern"


def _grid(r: RaggedSparse, values: Tensor) -> RaggedSparse:
    """One CSR matrix with an element for each entry, in their order."""
    shape = len(r.compressed_indices) - 1, r._format().width
    return RaggedSparse._of(
        (r.compressed_indices, r.plain_indices, values), shape, torch.sparse_csr
    )


# Takes a tensor with a row for each old entry to one with a row for each new entry. New entries,
# and the false elements of a block, get the number.
Move = Callable[[Tensor, complex], Tensor]


def change(old: RaggedSparse, mask: Sparse) -> tuple[RaggedSparse, Move]:
    """The mask in the layout of `old`, and how values get there."""
    shape = old.shape[: old.ndim - old.dense_dim]
    if shape_of(_NAME, "mask", mask) != shape or (mask.dtype, mask.device) != (
        torch.bool,
        old.device,
    ):
        raise RuntimeError(
            f"sparse_ext::{_NAME}: expected a bool mask of shape {list(shape)} on {old.device}, "
            f"got {mask.dtype} of shape {list(mask.shape)} on {mask.device}"
        )
    new = ragged_from(_NAME, mask, old.layout, old.blocksize, dense_dim=0, keeps_zeros=True)
    if mask.layout != torch.strided:  # It may store False.
        new = new.filter(new.values.flatten(1).any(1) if old.blocksize else new.values)
    if len(new.values) < 2**31:
        new = new._with_indices(lambda index: index.to(old.plain_indices.dtype), new.values)
    numbers = _grid(old, torch.arange(1, len(old.values) + 1, device=old.device))
    everywhere = _grid(new, new.values.new_ones(len(new.values)))
    source = ragged_from(_NAME, numbers, torch.sparse_csr, mask=everywhere).values - 1
    is_masked = ~new.values.view(new.values.shape + (1,) * old.dense_dim)
    old_shape = old.values.shape

    def move(tensor: Tensor, start: complex) -> Tensor:
        moved = ops._take.default(tensor, source.to(tensor.device))
        if tensor.shape != old_shape:  # A factored optimizer's state.
            return moved
        is_new = (source < 0).view(-1, *[1] * (moved.dim() - 1))
        return moved.masked_fill_((is_masked | is_new).to(tensor.device), start)

    return new, move


def pattern_of(r: RaggedSparse) -> RaggedSparse:
    """A bool mask that is true wherever `r` stores."""
    entries = r.values.shape[: r.values.dim() - r.dense_dim]
    return r.with_values(torch.ones(entries, dtype=torch.bool, device=r.device))
