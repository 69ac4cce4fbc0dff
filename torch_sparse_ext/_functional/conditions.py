"""`where` and `masked_fill` on a pattern, and comparisons of whole arrays."""

from typing import Any

import torch
from torch import Tensor

from .._core.arguments import is_number
from .._core.errors import refuse
from .._core.library import ops
from .._ragged.array import RaggedSparse, Sparse, is_sparse, method
from .._ragged.methods import implements
from .elementwise import require_zero
from .front import call_for_mixed, call_for_several


def _replaced(name: str, r: Any, condition: Any, keeps_if: bool, other: Tensor) -> RaggedSparse:
    if not isinstance(r, RaggedSparse):
        refuse(f"{name} of a strided tensor by a sparse condition", "`x * mask`, or to_dense()")
    sparse, strided = ([r, condition], None) if is_sparse(condition) else ([r], condition)
    return call_for_several(name, ops._ragged.where, sparse, strided, keeps_if, other)


@implements(torch.where)
def _where(condition: Any, input: Any = None, other: Any = None) -> Any:
    if input is None and other is None:
        return condition.nonzero(as_tuple=True)
    keeps_if = is_sparse(input)
    r, zero = (input, other) if keeps_if else (other, input)
    if not is_sparse(r) or not (is_number(zero) or (isinstance(zero, Tensor) and zero.dim() == 0)):
        refuse("where between anything but a sparse array and 0", "`r * c + q * ~c`, or to_dense()")
    require_zero("where", zero == 0)
    if not isinstance(zero, Tensor):
        zero = torch.full((), zero, device=r.device)
    return _replaced("where", r, condition, keeps_if, zero)


method("where")(lambda r, condition, other: _where(condition, r, other))


@method("masked_fill", also=[torch.masked_fill])
def _masked_fill(r: RaggedSparse, mask: Sparse, value: Any) -> RaggedSparse:
    """Only stored entries are filled."""
    is_tensor = isinstance(value, Tensor)
    dtype = r.dtype
    filler = value.to(dtype) if is_tensor else torch.full((), value, dtype=dtype, device=r.device)
    return _replaced("masked_fill", r, mask, False, filler)


@method("allclose", also=[torch.allclose, Tensor.allclose])
def _allclose(
    a: Sparse, b: Sparse, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    return bool(call_for_mixed("allclose", ops._ragged.allclose, (a, b), rtol, atol, equal_nan))


@method("equal", also=[torch.equal, Tensor.equal])
def _equal(a: Sparse, b: Sparse) -> bool:
    are_alike = a.shape == b.shape
    return are_alike and bool(call_for_mixed("equal", ops._ragged.allclose, (a, b), 0, 0, False))
