"""Into, between and out of the sparse layouts."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional

from .._core.arguments import Triplets, block_sides, index_tensors, integers, run
from .._core.formats import BLOCKED, Blocksize, compressed_like
from .._core.library import ops
from .._core.scipy_arrays import tensor_from_scipy
from .._ragged.array import RaggedSparse, Sparse, is_sparse
from .front import call, call_for_several
from .masks import with_matrices_of

if TYPE_CHECKING:
    from scipy.sparse import sparray, spmatrix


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

    Each matrix is filled up with explicit zeros to `nse`, or else to the largest NSE. This
    library's operators know that padding, and take no account of it. `to_ragged` does not pad.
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
    x: "Sparse | sparray | spmatrix",
    layout: torch.layout | None = None,
    blocksize: Blocksize | None = None,
    *,
    dense_dim: int | None = None,
    mask: Sparse | None = None,
    index_dtype: torch.dtype | None = None,
    keep_zeros: bool | None = None,
) -> RaggedSparse:
    """A batch with no padding, from a strided or sparse tensor.

    From strided, whatever is `!= 0` is stored; from sparse, whatever was. A bool `mask`, of `x`'s
    shape without its dense dimensions, sets the pattern instead, and `x` is zeroed outside it. A
    sparse mask gives the positions that it stores, and zeroes `x` where it stores False.

    `x` may be a SciPy matrix too. The layout defaults to its compressed one, or else CSR.
    Padding is dropped. Zeros that cannot be told from it raise an error, unless `keep_zeros` is
    True. If it is False, all entries that are zero go.
    """
    if not isinstance(x, (Tensor, RaggedSparse)) and hasattr(x, "tocoo"):
        x, keep_zeros = tensor_from_scipy(x), True if keep_zeros is None else keep_zeros
    if layout is None:
        layout = compressed_like(getattr(x, "layout", torch.strided))
    options = layout, blocksize, dense_dim, mask, index_dtype
    if (
        mask is None
        and not dense_dim
        and (whole := _in_whole_blocks(x, layout, blocksize)) is not x
    ):
        return with_matrices_of(ragged_from("to_ragged", whole, *options), x.shape[-2:])
    r = ragged_from("to_ragged", x, *options, keeps_zeros=keep_zeros is not None)
    if keep_zeros is None or keep_zeros:
        return r
    is_nonzero = r.values != 0
    return r.filter(is_nonzero.flatten(1).any(1) if is_nonzero.dim() > 1 else is_nonzero)


def _in_whole_blocks(x: Any, layout: torch.layout, blocksize: Blocksize | None) -> Any:
    """A strided mask with False up to the end of its last blocks. Anything else stays as it is."""
    is_mask = isinstance(x, Tensor) and x.dtype == torch.bool and x.layout == torch.strided
    if not is_mask or x.dim() < 2 or layout not in BLOCKED or blocksize is None:
        return x
    sides = (integers("to_ragged", "blocksize", block_sides(blocksize)) * 2)[:2]
    if not sides or min(sides) < 1:
        return x
    rows, columns = (-size % side for size, side in zip(x.shape[-2:], sides, strict=True))
    return functional.pad(x, (0, columns, 0, rows)) if rows or columns else x


def ragged_from(
    name: str,
    x: Sparse,
    layout: torch.layout,
    blocksize: Blocksize | None = None,
    dense_dim: int | None = None,
    mask: Sparse | None = None,
    index_dtype: torch.dtype | None = None,
    *,
    keeps_zeros: bool = False,
) -> RaggedSparse:
    """`to_ragged` on behalf of the function `name`."""
    if mask is not None and is_sparse(mask):
        operands, strided = ((mask, x), None) if is_sparse(x) else ((mask,), x)
        asked = layout, block_sides(blocksize), dense_dim, index_dtype
        return call_for_several(name, ops._ragged.at_mask, operands, strided, *asked, layout=layout)
    options = layout, block_sides(blocksize), dense_dim, mask, index_dtype
    if isinstance(x, RaggedSparse):
        if (
            x._overhangs()
            and options[:1] == (x.layout,)
            and all(each is None for each in options[1:])
        ):
            return x
        return x._call(name, ops._ragged.to_ragged, *options, layout=layout)
    arrays = run(name, ops._ragged.from_tensor, x, *options, keeps_zeros)
    return RaggedSparse._from_operator(arrays, layout, x)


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
