"""Sums and elementwise products. Positions that are not stored take no part."""

from typing import Any

from torch import Tensor

from .._core.arguments import as_alpha, is_number, run
from .._core.errors import refuse_to_fill
from .._core.library import ops
from .._ragged.array import RaggedSparse, Sparse, is_sparse
from .front import call_for_several

Operand = Sparse | complex


def _check(name: str, a: Any, b: Any) -> None:
    are_arrays = all(isinstance(each, (Tensor, RaggedSparse)) or is_number(each) for each in (a, b))
    if not are_arrays or not (is_sparse(a) or is_sparse(b)):
        raise TypeError(
            f"sparse_ext::{name}: expected a sparse tensor, and a tensor or a number, "
            f"got {type(a).__name__} and {type(b).__name__}"
        )


def add(a: Operand, b: Operand, *, alpha: complex = 1) -> Sparse:
    """`a + alpha * b`, on the union of two patterns. Entries that cancel stay stored.

    With a strided operand the result is strided. The only number that can be added is 0.
    """
    _check("add", a, b)
    return _added(a, b, as_alpha(alpha))


def _added(a: Any, b: Any, alpha: Any) -> Sparse:
    if is_number(a) or is_number(b):
        if (a if is_number(a) else b) != 0:
            refuse_to_fill("add", "adding a number")
        return mul(b, alpha + a) if is_number(a) else mul(a, type(b)(1))
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return run("add", ops.add.default, a, b, alpha=alpha)
    if is_sparse(a) and is_sparse(b):
        return call_for_several("add", ops._ragged.add, (a, b), alpha)
    r, x = (a, b) if is_sparse(a) else (b, a)
    return r._call("add", ops._ragged.add_strided, x, r is a, alpha)


def mul(a: Operand, b: Operand) -> Sparse:
    """`a * b`, on the intersection of two patterns. A strided one is read only at the other's."""
    _check("mul", a, b)
    return _multiplied(a, b)


def _multiplied(a: Any, b: Any) -> Sparse:
    s, other = (a, b) if is_sparse(a) else (b, a)
    if is_sparse(other) and (isinstance(s, RaggedSparse) or isinstance(other, RaggedSparse)):
        return call_for_several("mul", ops._ragged.mul, (a, b))
    if isinstance(s, Tensor):
        return run("mul", ops.mul.Scalar if is_number(other) else ops.mul.default, s, other)
    if is_number(other):
        return s._with(s.values * other)
    return s._call("mul", ops._ragged.scale, other, False)
