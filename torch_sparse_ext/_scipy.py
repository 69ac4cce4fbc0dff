"""To and from SciPy, which is imported only here and only when asked for."""

from typing import Any

import torch
from torch import Tensor

from ._conversion import from_triplets, to_ragged, to_sparse_coo
from ._formats import BLOCKED, Format
from ._library import ops
from ._ragged import RaggedSparse, Sparse

_LAYOUTS = {"csr": torch.sparse_csr, "csc": torch.sparse_csc, "bsr": torch.sparse_bsr}


def _tensor(array: Any) -> Tensor:
    """Shares the array's memory, unless torch could not use it or must not write to it."""
    is_usable = array.flags.writeable and array.flags.c_contiguous and array.dtype.isnative
    if not is_usable or min(array.strides) < 0:
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    tensor = torch.from_numpy(array)
    # With one element or none, NumPy calls any stride contiguous. torch's invariant check does not.
    return tensor if array.size > 1 else tensor.new_empty(array.shape).copy_(tensor)


def _array(tensor: Tensor) -> Any:
    return tensor.numpy(force=True)


def _sorted(compressed: Tensor, plain: Tensor, values: Tensor, m: Any) -> RaggedSparse:
    """The lines of `m`, with their entries sorted and the repeats added up, as hybrid CSR."""
    counts = compressed.diff()
    if compressed[0] != 0 or (counts < 0).any() or compressed[-1] != len(plain):
        raise RuntimeError("sparse_ext::from_scipy: expected indptr to rise from 0 to the NSE")
    line = torch.repeat_interleave(counts, output_size=len(plain))
    width = m.shape[0] if m.format == "csc" else m.shape[1] // (*values.shape[2:], 1)[0]
    size = len(counts), width, *values.shape[1:]
    return RaggedSparse.from_triplets(values, (line, plain), size)


def from_scipy(m: Any) -> Tensor:
    """A torch sparse tensor from a SciPy sparse array or matrix, whose indices may be in any order.

    CSR, CSC and BSR keep their layout, and share their memory if sorted and free of repeats. All
    else becomes uncoalesced COO, and COO shares its values. Stored zeros stay.
    """
    import scipy.sparse

    if not scipy.sparse.issparse(m):
        raise TypeError(
            f"sparse_ext::from_scipy: expected a SciPy sparse array, got {type(m).__name__}"
        )
    if m.format not in _LAYOUTS or m.ndim != 2:
        coo = m.tocoo(copy=False)
        return from_triplets(_tensor(coo.data), [_tensor(index) for index in coo.coords], m.shape)
    layout, nse = _LAYOUTS[m.format], m.indptr[-1]
    compressed, plain, values = map(_tensor, (m.indptr, m.indices[:nse], m.data[:nse]))
    if compressed.dtype != plain.dtype:
        compressed, plain = compressed.long(), plain.long()
    try:
        ragged = RaggedSparse(compressed, plain, values, m.shape, layout)
    except RuntimeError:  # SciPy's own flags for the order can be out of date.
        ragged = RaggedSparse(
            *_sorted(compressed, plain, values, m)._arguments()[:3], m.shape, layout
        )
    return torch.sparse_compressed_tensor(
        *ragged._arguments()[:4], layout=layout, check_invariants=False
    )


def to_scipy(s: Sparse) -> Any:
    """A SciPy sparse array, which shares the memory of a CPU tensor where it can.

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
        compressed, plain, values = to_ragged(s, layout)._arguments()[:3]
        name = next(name for name, known in _LAYOUTS.items() if known == layout)
        arrays = _array(values), _array(plain), _array(compressed)
        return getattr(scipy.sparse, f"{name}_array")(arrays, shape=shape)
    if isinstance(s, RaggedSparse) or not s.is_sparse or s.dense_dim() > 0:
        s = to_sparse_coo(s, dense_dim=0)
    ops._check_pattern([s._indices()], Format(s.layout, False, (1, 1), 0, shape).encode())
    return scipy.sparse.coo_array((_array(s._values()), tuple(_array(s._indices()))), shape=shape)
