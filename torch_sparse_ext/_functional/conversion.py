"""Into, between and out of the sparse layouts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.arguments import Triplets, block_sides, index_tensors, run
from .._core.formats import BLOCKED, Blocksize
from .._core.library import ops
from .._ragged.array import RaggedSparse, Sparse, is_sparse
from .front import call, call_for_several


def _to_compressed(
    name: str,
    layout: torch.layout,
    x: Sparse,
    blocksize: Any,
    dense_dim: Any,
    nse: Any,
    index_dtype: Any,
) -> Tensor:
    sides = block_sides(blocksize)
    if isinstance(x, RaggedSparse):
        return x._call(name, ops._ragged.to_torch, layout, sides, dense_dim, nse, index_dtype)
    arguments = (x, sides) if layout in BLOCKED else (x,)
    operator = getattr(ops, name).default
    return run(name, operator, *arguments, dense_dim=dense_dim, nse=nse, index_dtype=index_dtype)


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
    return _to_compressed("to_sparse_csr", torch.sparse_csr, x, None, dense_dim, nse, index_dtype)


def to_sparse_csc(
    x: Sparse,
    *,
    dense_dim: int | None = None,
    nse: int | None = None,
    index_dtype: torch.dtype | None = None,
) -> Tensor:
    """Like `to_sparse_csr`, by columns."""
    return _to_compressed("to_sparse_csc", torch.sparse_csc, x, None, dense_dim, nse, index_dtype)


def to_sparse_bsr(
    x: Sparse,
    blocksize: Blocksize,
    *,
    dense_dim: int | None = None,
    nse: int | None = None,
    index_dtype: torch.dtype | None = None,
) -> Tensor:
    """Like `to_sparse_csr`, in blocks. `nse` counts blocks."""
    return _to_compressed(
        "to_sparse_bsr", torch.sparse_bsr, x, blocksize, dense_dim, nse, index_dtype
    )


def to_sparse_bsc(
    x: Sparse,
    blocksize: Blocksize,
    *,
    dense_dim: int | None = None,
    nse: int | None = None,
    index_dtype: torch.dtype | None = None,
) -> Tensor:
    """Like `to_sparse_bsr`, by columns."""
    return _to_compressed(
        "to_sparse_bsc", torch.sparse_bsc, x, blocksize, dense_dim, nse, index_dtype
    )


def to_sparse_coo(x: Sparse, *, dense_dim: int | None = None) -> Tensor:
    """A coalesced COO tensor from a strided or sparse one."""
    if isinstance(x, RaggedSparse):
        options = torch.sparse_coo, None, dense_dim, None, None
        return x._call("to_sparse_coo", ops._ragged.to_torch, *options)
    return call("to_sparse_coo", x, dense_dim=dense_dim)


def to_dense(s: Sparse) -> Tensor:
    """The strided tensor that `s` stands for. Its gradient follows the stored pattern."""
    return call("to_dense", s)


def to_ragged(
    x: Sparse,
    layout: torch.layout,
    blocksize: Blocksize | None = None,
    *,
    dense_dim: int | None = None,
    mask: Sparse | None = None,
    index_dtype: torch.dtype | None = None,
) -> RaggedSparse:
    """A batch with no padding, from a strided or sparse tensor.

    From strided, whatever is `!= 0` is stored; from sparse, whatever was. A bool `mask`, of `x`'s
    shape without its dense dimensions, sets the pattern instead, and `x` is zeroed outside it. A
    sparse mask gives the positions that it stores, and zeroes `x` where it stores False.
    """
    return ragged_from("to_ragged", x, layout, blocksize, dense_dim, mask, index_dtype)


def ragged_from(
    name: str,
    x: Sparse,
    layout: torch.layout,
    blocksize: Blocksize | None = None,
    dense_dim: int | None = None,
    mask: Sparse | None = None,
    index_dtype: torch.dtype | None = None,
) -> RaggedSparse:
    """`to_ragged` on behalf of the function `name`."""
    if mask is not None and is_sparse(mask):
        operands, strided = ((mask, x), None) if is_sparse(x) else ((mask,), x)
        asked = layout, block_sides(blocksize), dense_dim, index_dtype
        return call_for_several(name, ops._ragged.at_mask, operands, strided, *asked, layout=layout)
    options = layout, block_sides(blocksize), dense_dim, mask, index_dtype
    if isinstance(x, RaggedSparse):
        return x._call(name, ops._ragged.to_ragged, *options, layout=layout)
    return RaggedSparse._from_operator(run(name, ops._ragged.from_tensor, x, *options), layout, x)


def from_triplets(
    values: Tensor,
    indices: Triplets,
    size: Sequence[int],
    *,
    layout: torch.layout = torch.sparse_coo,
    blocksize: Blocksize | None = None,
) -> Tensor:
    """A sparse tensor from values and their coordinates, in any order. Repeats add up.

    `indices` is an (ndim, n) tensor, or a vector for each dimension; lists and NumPy arrays will
    do. A COO result is uncoalesced, and a compressed batch is padded.
    """
    name = "from_triplets"
    arguments = values, index_tensors(name, indices, values), size
    options = {"layout": layout, "blocksize": block_sides(blocksize)}
    return run(name, ops.from_triplets.sequence, *arguments, **options)
