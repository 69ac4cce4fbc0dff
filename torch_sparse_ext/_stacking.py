"""Batches made of separate sparse tensors."""

from collections.abc import Iterable

from torch import Tensor

from ._arguments import run
from ._formats import LAYOUTS, compressed_like
from ._front import Sparse
from ._library import ops
from ._ragged import RaggedSparse

__all__ = ["stack"]


def stack(matrices: Iterable[Sparse]) -> RaggedSparse:
    """A batch of sparse tensors of one shape and any NSEs. It works as a DataLoader's collate_fn.

    The first gives the layout and the block size; COO gives CSR. Vectors become a matrix's rows.
    """
    items = list(matrices)
    arrays: list[Tensor] = []
    layouts: list[int] = []
    for matrix in items:
        if not isinstance(matrix, (Tensor, RaggedSparse)) or matrix.layout not in LAYOUTS:
            found = "a strided tensor" if isinstance(matrix, Tensor) else type(matrix).__name__
            raise TypeError(f"sparse_ext::stack: expected sparse matrices, got {found}")
        if matrix.shape != items[0].shape:
            raise RuntimeError(
                "sparse_ext::stack: expected matrices of one shape, "
                f"got {list(items[0].shape)} and {list(matrix.shape)}"
            )
        arrays.extend([matrix] if isinstance(matrix, Tensor) else matrix._arguments()[:3])
        layouts.append(0 if isinstance(matrix, Tensor) else LAYOUTS.index(matrix.layout))
    if not items:
        raise RuntimeError("sparse_ext::stack: expected at least one matrix, got none")
    result = run("stack", ops._ragged.stack, arrays, layouts, items[0].shape)
    return RaggedSparse._from_operator(result, compressed_like(items[0].layout))
