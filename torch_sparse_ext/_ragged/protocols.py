"""The Python protocols whose defaults would give a wrong answer for a sparse tensor."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from .._internals import AskedFirst


def refuse(what: str, instead: str) -> NoReturn:
    raise TypeError(f"sparse_ext::RaggedSparse: {what} is not supported; use {instead}")


def fills(name: str, what: str) -> str:
    return (
        f"sparse_ext::{name}: {what} would not keep the missing entries zero; to change only the "
        "stored ones, use r.with_values(f(r.values))"
    )


def refuse_to_fill(name: str, what: str) -> NoReturn:
    raise TypeError(fills(name, what))


def is_sparse(x: Any) -> bool:
    return isinstance(x, Refusals) or (isinstance(x, Tensor) and x.layout != torch.strided)


class Refusals(AskedFirst):
    __array_ufunc__ = None  # NumPy's operators then give up, and do not treat it as one object.

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        refuse("conversion to a NumPy array", "to_dense() or to_scipy()")

    def __dlpack__(self, *args: Any, **kwargs: Any) -> NoReturn:
        """torch.tensor tries this before it takes an object for a nested list."""
        refuse("conversion to a strided array", "to_dense()")

    __dlpack_device__ = __dlpack__

    def __bool__(self) -> NoReturn:
        refuse("a truth value", "`is None`, or values.any()")

    def __contains__(self, item: object) -> NoReturn:
        refuse("`in`", "values or to_dense()")

    def __setitem__(self, index: object, value: object) -> NoReturn:
        refuse("assignment to a part", "with_values, filter, + or cat")
