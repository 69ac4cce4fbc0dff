"""To and from SciPy, which is imported only here and only when asked for."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .._core.arguments import run
from .._core.formats import BLOCKED, Format
from .._core.library import ops
from .._core.scipy_arrays import (
    SCIPY_LAYOUTS,
    compressed_tensor,
    shared_or_copied,
    tensor_from_scipy,
)
from .._internals import tensors
from .._ragged.array import RaggedSparse, Sparse
from .conversion import ragged_from, to_sparse_coo

if TYPE_CHECKING:
    from scipy.sparse import sparray, spmatrix


def _is_sorted(arrays: list[Tensor], shape: Sequence[int], layout: torch.layout) -> bool:
    try:
        RaggedSparse(arrays[0], arrays[1], arrays[2], shape, layout)
    except RuntimeError:
        return False
    return True


def _arrays_of(s: Tensor) -> list[Tensor]:
    if s.layout == torch.sparse_csc:
        return [s.ccol_indices(), s.row_indices(), s.values()]
    return [s.crow_indices(), s.col_indices(), s.values()]


def _arrays_to_lend(s: Sparse, layout: torch.layout) -> list[Tensor]:
    """Arrays that SciPy may change in place.

    They are a torch tensor's own, which no result of ours shares, if eliminate_zeros() would move
    nothing. Otherwise they are copies.
    """
    if isinstance(s, Tensor) and s.is_cpu and s.layout == layout:
        own = _arrays_of(s)
        is_plain = not (own[2].is_conj() or own[2].is_neg())
        if is_plain and _is_sorted(own, s.shape, layout):
            is_nonzero = own[2] != 0
            if (is_nonzero.any((1, 2)) if layout in BLOCKED else is_nonzero).all():
                return own
    arrays = ragged_from("to_scipy", s, layout)._arguments()[:3]
    return [array.to("cpu", copy=isinstance(s, RaggedSparse)) for array in arrays]


def from_scipy(m: "sparray | spmatrix") -> Tensor:
    """A torch sparse tensor from a SciPy sparse array or matrix, whose indices may be in any order.

    CSR, CSC and BSR keep their layout, and share their memory if sorted and free of repeats. All
    else becomes uncoalesced COO, and COO shares its values. Stored zeros stay.
    """
    import scipy.sparse

    if not scipy.sparse.issparse(m):
        raise TypeError(
            f"sparse_ext::from_scipy: expected a SciPy sparse array, got {type(m).__name__}"
        )
    s = run("from_scipy", tensor_from_scipy, m)
    # SciPy's own flags for the order can be out of date.
    if s.is_sparse or _is_sorted(_arrays_of(s), s.shape, s.layout):
        return s
    r = ragged_from("from_scipy", s, s.layout, keeps_zeros=True)
    return compressed_tensor(r._arguments()[:3], s.shape, s.layout)


def to_scipy(s: Sparse) -> "sparray":
    """A SciPy sparse array. It shares the memory of a torch tensor on the CPU where that is safe.

    CSR, CSC and BSR matrices keep their layout, and BSC becomes BSR. Batches and hybrid tensors
    become n-dimensional COO.
    """
    import scipy.sparse

    if not isinstance(s, Sparse) or s.layout == torch.strided:
        raise TypeError("sparse_ext::to_scipy: expected a sparse tensor or a RaggedSparse")
    if s.dtype.itemsize < (8 if s.dtype.is_complex else 4 if s.dtype.is_floating_point else 1):
        raise TypeError(f"sparse_ext::to_scipy: SciPy has no sparse arrays of {s.dtype}")
    s, shape = s.detach(), tuple(s.shape)
    if s.layout != torch.sparse_coo and len(shape) == 2:
        layout = torch.sparse_bsr if s.layout in BLOCKED else s.layout
        name = next(name for name, known in SCIPY_LAYOUTS.items() if known == layout)
        given = [array.numpy(force=True) for array in _arrays_to_lend(s, layout)]
        m = getattr(scipy.sparse, f"{name}_array")(tuple(given[::-1]), shape=shape)
        m.indptr, m.indices, m.data = shared_or_copied(
            [m.indptr, m.indices, m.data], given, lambda array: array.copy()
        )
        return m
    if isinstance(s, RaggedSparse) or not s.is_sparse or s.dense_dim() > 0:
        s = run("to_scipy", to_sparse_coo, s, dense_dim=0)
    indices, values = tensors.coo_arrays(s)
    format = Format(s.layout, False, (1, 1), 0, shape)
    run("to_scipy", ops._check_pattern.default, [indices], format.encode())
    return scipy.sparse.coo_array(
        (values.numpy(force=True), tuple(indices.numpy(force=True))), shape=shape
    )
