"""One sparse tensor out of several. The first gives the layout and the block size."""

from collections.abc import Iterable, Sequence
from typing import Any, overload

import torch
from torch import Tensor

from .._core.arguments import integer, run, takes_numpys_names, wrapped_dim
from .._core.formats import LAYOUTS, compressed_like
from .._core.library import ops
from .._internals import registries
from .._ragged.array import RaggedSparse, Sparse, is_sparse
from .._ragged.methods import implements
from . import masks
from .front import call_for_several, flattened


def _listed(name: str, matrices: Iterable[Sparse]) -> list[Sparse]:
    items = list(matrices)
    for matrix in items:
        if not isinstance(matrix, (Tensor, RaggedSparse)) or matrix.layout not in LAYOUTS:
            found = "a strided tensor" if isinstance(matrix, Tensor) else type(matrix).__name__
            raise TypeError(f"sparse_ext::{name}: expected sparse matrices, got {found}")
    if not items:
        raise RuntimeError(f"sparse_ext::{name}: expected at least one matrix, got none")
    return items


def _in_whole_blocks(items: list[Any]) -> list[RaggedSparse]:
    return [each._in_whole_blocks() for each in items]


def stack(matrices: Iterable[Sparse]) -> RaggedSparse:
    """A batch of sparse tensors of one shape and any NSEs. It works as a DataLoader's collate_fn.

    COO gives CSR. Vectors become a matrix's rows.
    """
    items = _listed("stack", matrices)
    for matrix in items:
        if matrix.shape != items[0].shape:
            raise RuntimeError(
                "sparse_ext::stack: expected matrices of one shape, "
                f"got {list(items[0].shape)} and {list(matrix.shape)}"
            )
    if masks.are_alike(items):
        return masks.with_matrices_of(stack(_in_whole_blocks(items)), items[0].shape[-2:])
    result = run("stack", ops._ragged.stack, *flattened(items)[:2], items[0].shape)
    return RaggedSparse._from_operator(result, compressed_like(items[0].layout))


registries.register_collation(RaggedSparse, stack)


def collate(batch: Sequence[object]) -> object:
    """torch's `default_collate`, which here also stacks torch's sparse tensors, by `stack`."""

    def join(tensors: Sequence[Any]) -> Sparse:
        return (
            stack(tensors)
            if is_sparse(tensors[0])
            else torch.utils.data.default_collate(list(tensors))
        )

    return registries.collate_with(batch, Tensor, join)


def _joined(name: str, matrices: Iterable[Sparse], *arguments: Any) -> Any:
    items = _listed(name, matrices)
    if all(isinstance(matrix, Tensor) for matrix in items):
        return run(name, getattr(ops, name).default, items, *arguments)
    return call_for_several(name, getattr(ops._ragged, name), items, *arguments)


@overload
def cat(tensors: Iterable[RaggedSparse], dim: int = 0) -> RaggedSparse: ...
@overload
def cat(tensors: Iterable[Sparse], dim: int = 0) -> Sparse: ...
@takes_numpys_names
def cat(tensors: Iterable[Sparse], dim: int = 0) -> Sparse:
    """Like `torch.cat`, along any dimension. The result is ragged if any input is."""
    items, dim = _listed("cat", tensors), integer("cat", "dim", dim)
    if masks.are_alike(items) and wrapped_dim("cat", dim, items[0].ndim) < items[0].ndim - 2:
        return masks.with_matrices_of(cat(_in_whole_blocks(items), dim), items[0].shape[-2:])
    return _joined("cat", items, dim)


def block_diag(*matrices: Sparse | Sequence[Sparse]) -> Sparse:
    """Like `torch.block_diag`: the way to batch graphs of different sizes.

    The matrices may also come as one list. Their batches broadcast.
    """
    is_list = len(matrices) == 1 and isinstance(matrices[0], (list, tuple))
    listed: Any = matrices[0] if is_list else matrices
    return _joined("block_diag", listed)


@implements(torch.stack)
def _torchs_stack(tensors: Iterable[Sparse], dim: int = 0) -> RaggedSparse:
    return stack(tensors) if dim == 0 else stack(tensors).movedim(0, dim)


implements(torch.cat, torch.concat, torch.concatenate)(cat)
implements(torch.vstack)(lambda tensors: cat(tensors, 0))
implements(torch.hstack)(lambda tensors: cat(tensors, 1))
implements(torch.block_diag)(block_diag)
