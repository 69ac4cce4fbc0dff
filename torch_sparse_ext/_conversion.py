"""Into, between and out of the sparse layouts."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ._formats import TRANSPOSED, Blocksize
from ._library import ops
from ._ragged import RaggedSparse, Sparse


def to_sparse_csr(
    x: Sparse,
    *,
    dense_dim: int | None = None,
    nse: int | None = None,
    index_dtype: torch.dtype | None = None,
) -> Tensor:
    """A CSR tensor from a strided or sparse one, whose matrices may differ in NSE.

    Each matrix is filled up with explicit zeros to `nse`, or else to the largest NSE. No gradient
    flows through them to `x`, but later operators cannot tell them from stored zeros: `softmax`
    counts them, for one. `to_ragged` does not pad.
    """
    if isinstance(x, RaggedSparse):
        layout = torch.sparse_csr
        return x._to_torch("to_sparse_csr", x.shape, layout, None, dense_dim, nse, index_dtype)
    return ops.to_sparse_csr(x, dense_dim=dense_dim, nse=nse, index_dtype=index_dtype)


def to_sparse_csc(
    x: Sparse,
    *,
    dense_dim: int | None = None,
    nse: int | None = None,
    index_dtype: torch.dtype | None = None,
) -> Tensor:
    """Like `to_sparse_csr`, by columns."""
    if isinstance(x, RaggedSparse):
        layout = torch.sparse_csc
        return x._to_torch("to_sparse_csc", x.shape, layout, None, dense_dim, nse, index_dtype)
    return ops.to_sparse_csc(x, dense_dim=dense_dim, nse=nse, index_dtype=index_dtype)


def to_sparse_bsr(
    x: Sparse,
    blocksize: Blocksize,
    *,
    dense_dim: int | None = None,
    nse: int | None = None,
    index_dtype: torch.dtype | None = None,
) -> Tensor:
    """Like `to_sparse_csr`, in blocks. `nse` counts blocks."""
    if isinstance(x, RaggedSparse):
        layout = torch.sparse_bsr
        return x._to_torch("to_sparse_bsr", x.shape, layout, blocksize, dense_dim, nse, index_dtype)
    return ops.to_sparse_bsr(x, blocksize, dense_dim=dense_dim, nse=nse, index_dtype=index_dtype)


def to_sparse_bsc(
    x: Sparse,
    blocksize: Blocksize,
    *,
    dense_dim: int | None = None,
    nse: int | None = None,
    index_dtype: torch.dtype | None = None,
) -> Tensor:
    """Like `to_sparse_bsr`, by columns."""
    if isinstance(x, RaggedSparse):
        layout = torch.sparse_bsc
        return x._to_torch("to_sparse_bsc", x.shape, layout, blocksize, dense_dim, nse, index_dtype)
    return ops.to_sparse_bsc(x, blocksize, dense_dim=dense_dim, nse=nse, index_dtype=index_dtype)


def to_sparse_coo(x: Sparse, *, dense_dim: int | None = None) -> Tensor:
    """A coalesced COO tensor from a strided or sparse one."""
    if isinstance(x, RaggedSparse):
        return x._to_torch("to_sparse_coo", x.shape, torch.sparse_coo, None, dense_dim)
    return ops.to_sparse_coo(x, dense_dim=dense_dim)


def to_dense(s: Sparse) -> Tensor:
    """The strided tensor that `s` stands for. Its gradient follows the stored pattern."""
    return s.to_dense() if isinstance(s, RaggedSparse) else ops.to_dense(s)


def to_ragged(
    x: Sparse,
    layout: torch.layout,
    blocksize: Blocksize | None = None,
    *,
    dense_dim: int | None = None,
    mask: Tensor | None = None,
    index_dtype: torch.dtype | None = None,
) -> RaggedSparse:
    """A batch with no padding, from a strided or sparse tensor.

    From strided, whatever is `!= 0` is stored; from sparse, whatever was. A bool `mask`, of `x`'s
    shape without its dense dimensions, sets the pattern instead, and `x` is zeroed outside it.
    """
    options = layout, blocksize, dense_dim, mask, index_dtype
    if isinstance(x, RaggedSparse):
        return RaggedSparse._of(ops._ragged_convert(*x._arguments(), *options), x.shape, layout)
    return RaggedSparse._of(ops._ragged_from_tensor(x, *options), x.shape, layout)


def from_triplets(
    values: Tensor,
    indices: Tensor | Sequence[Tensor],
    size: Sequence[int],
    *,
    layout: torch.layout = torch.sparse_coo,
    blocksize: Blocksize | None = None,
) -> Tensor:
    """A sparse tensor from values and their coordinates, in any order. Repeats add up.

    `indices` is an (ndim, n) tensor, or a vector for each dimension. A COO result is uncoalesced,
    and a compressed batch is padded.
    """
    overload = (
        ops.from_triplets.default if isinstance(indices, Tensor) else ops.from_triplets.sequence
    )
    return overload(values, indices, size, layout=layout, blocksize=blocksize)


def stack(matrices: Iterable[Sparse]) -> RaggedSparse:
    """A batch of sparse tensors of one shape and any NSEs. It works as a DataLoader's collate_fn.

    The first gives the layout and the block size; COO gives CSR.
    """
    parts: list[RaggedSparse] = []
    for matrix in matrices:
        if not isinstance(matrix, (Tensor, RaggedSparse)) or matrix.layout == torch.strided:
            found = "a strided tensor" if isinstance(matrix, Tensor) else type(matrix).__name__
            raise TypeError(f"sparse_ext::stack: expected sparse matrices, got {found}")
        if not parts:
            layout = matrix.layout if matrix.layout in TRANSPOSED else torch.sparse_csr
            shape = matrix.shape
        if matrix.shape != shape:
            raise RuntimeError(
                "sparse_ext::stack: expected matrices of one shape, "
                f"got {list(shape)} and {list(matrix.shape)}"
            )
        if not (isinstance(matrix, RaggedSparse) and matrix.layout == layout):
            matrix = to_ragged(matrix, layout, parts[0].blocksize if parts else None)
        parts.append(matrix)
    if not parts:
        raise RuntimeError("sparse_ext::stack: expected at least one matrix, got none")
    arrays = ops._ragged_stack(
        [part.compressed_indices for part in parts],
        [part.plain_indices for part in parts],
        [part.values for part in parts],
        shape,
        layout,
    )
    return RaggedSparse._of(arrays, (len(parts), *shape), layout)
