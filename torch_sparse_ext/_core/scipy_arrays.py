"""A SciPy matrix's arrays as a torch tensor, unchecked."""

from typing import Any

import torch
from torch import Tensor

from .arguments import index_tensors, tensor_of
from .library import ops

SCIPY_LAYOUTS = {"csr": torch.sparse_csr, "csc": torch.sparse_csc, "bsr": torch.sparse_bsr}


def shared_or_copied(arrays: list[Any], others: list[Any], copy: Any) -> list[Any]:
    """`arrays` if each has the memory of its counterpart, else copies of all.

    With only some in common, a change in place to one tensor would scramble the other.
    """

    def address(array: Any) -> int:
        return array.data_ptr() if isinstance(array, Tensor) else array.ctypes.data

    is_view = all(address(a) == address(b) for a, b in zip(arrays, others, strict=True))
    return arrays if is_view else [copy(array) for array in arrays]


def tensor_from_scipy(m: Any) -> Tensor:
    """CSR, CSC and BSR keep their layout, with indices that may be unsorted. All else is COO."""
    if m.format not in SCIPY_LAYOUTS or m.ndim != 2:
        coo = m.tocoo(copy=False)
        values = tensor_of(coo.data)
        return ops.from_triplets.sequence(
            values, index_tensors("from_scipy", coo.coords, values), m.shape
        )
    nse = m.indptr[-1]
    given = [m.indptr, m.indices[:nse], m.data[:nse]]
    compressed, plain, values = map(tensor_of, given)
    if compressed.dtype != plain.dtype:
        compressed, plain = compressed.long(), plain.long()
    arrays = shared_or_copied([compressed, plain, values], given, torch.clone)
    return compressed_tensor(arrays, m.shape, SCIPY_LAYOUTS[m.format])


def compressed_tensor(arrays: Any, shape: Any, layout: torch.layout) -> Tensor:
    return torch.sparse_compressed_tensor(
        arrays[0], arrays[1], arrays[2], shape, layout=layout, device="cpu", check_invariants=False
    )
