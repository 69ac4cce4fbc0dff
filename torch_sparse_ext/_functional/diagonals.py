"""The diagonals and triangles of matrices. Dense dimensions stay last."""

import torch
from torch import Tensor
from torch.types import Device

from .._core.arguments import integer, run, wrapped_dim
from .._core.errors import refuse
from .._core.library import ops
from .._ragged.array import RaggedSparse, Sparse, method
from .._ragged.methods import implements
from .conversion import to_ragged
from .front import S, call


def diagonal(s: Sparse, offset: int = 0) -> Tensor:
    """Each matrix's diagonal, strided. A positive `offset` is above the main one."""
    return call("diagonal", s, offset)


def diag(v: Tensor, offset: int = 0) -> RaggedSparse:
    """A CSR matrix with the last dimension of `v` on a diagonal, for each of the others."""
    return RaggedSparse._from_operator(run("diag", ops._ragged.diag, v, offset), torch.sparse_csr)


def eye(n: int, *, dtype: torch.dtype | None = None, device: Device = None) -> RaggedSparse:
    """The identity, as CSR."""
    if integer("eye", "n", n) < 0:
        raise RuntimeError(f"sparse_ext::eye: expected n of at least 0, got {n}")
    return diag(torch.ones(n, dtype=dtype, device=device))


def _triangle(name: str, s: S, diagonal: int) -> S:
    if isinstance(s, RaggedSparse):
        result = s._call(name, ops._ragged.triangle, diagonal, name == "tril")
        result.shape = s.shape  # A mask comes back in whole blocks.
        return result
    return call(name, s, diagonal)


def tril(s: S, diagonal: int = 0) -> S:
    """Each matrix's lower triangle. Blocks become single elements, except in a bool mask."""
    return _triangle("tril", s, diagonal)


def triu(s: S, diagonal: int = 0) -> S:
    """Each matrix's upper triangle. Blocks become single elements, except in a bool mask."""
    return _triangle("triu", s, diagonal)


@implements(torch.diagonal)
def _torchs_diagonal(r: RaggedSparse, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """torch's default dimensions are the first two, and the diagonal becomes the last."""
    row = r.ndim - r.dense_dim - 2
    dims = [wrapped_dim("diagonal", dim, r.ndim) for dim in (dim1, dim2)]
    if dims[0] == dims[1]:
        raise RuntimeError(f"sparse_ext::diagonal: expected two dimensions, got {dim1} twice")
    if dims == [row, row + 1]:
        return diagonal(r, offset).movedim(row, -1)
    others = [dim for dim in range(r.ndim) if dim not in dims]
    moved = to_ragged(r, r.layout, dense_dim=0).permute(*others, *dims)
    return diagonal(moved, offset)


@implements(torch.diag)
def _torchs_diag(r: RaggedSparse, diagonal: int = 0) -> Tensor:
    if r.ndim != 2:
        refuse("diag of more than one matrix", "diagonal")
    return r.diagonal(diagonal)


@method("diagonal")
def _diagonal_method(
    self: RaggedSparse, offset: int = 0, dim1: int | None = None, dim2: int | None = None
) -> Tensor:
    """Each matrix's diagonal, or with dimensions what `torch.diagonal` gives."""
    if dim1 is None and dim2 is None:
        return diagonal(self, offset)
    return _torchs_diagonal(self, offset, dim1 or 0, 1 if dim2 is None else dim2)


def _add_torchs_triangle(name: str) -> None:
    @method(name, also=[getattr(torch, name)])
    def triangle(r: RaggedSparse, diagonal: int = 0) -> RaggedSparse:
        """Of the last two dimensions, even if they are dense ones."""
        matrices = r if r.dense_dim == 0 else to_ragged(r, r.layout, dense_dim=0)
        return _triangle(name, matrices, diagonal)


_add_torchs_triangle("tril")
_add_torchs_triangle("triu")
