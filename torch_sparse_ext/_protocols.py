"""The Python protocols whose defaults would give a wrong answer for a sparse tensor."""

from numbers import Number
from typing import Any, NoReturn

from torch import Tensor


def refuse(what: str, instead: str) -> NoReturn:
    raise TypeError(f"sparse_ext::RaggedSparse: {what} is not supported; use {instead}")


class Refusals:
    __array_ufunc__ = None  # NumPy's operators then give up, and do not treat it as one object.
    __hash__ = object.__hash__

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

    def __eq__(self, other: object) -> bool:
        """Like a tensor, it differs from what is neither a number nor an array."""
        if isinstance(other, (Refusals, Tensor, Number)) or hasattr(other, "__array__"):
            refuse("`==` or `!=`", "`is`, or compare values or to_dense()")
        return NotImplemented
