"""`x += r` and `r += q`, with torch's rules for the dtype and the shape of a result in place."""

from typing import Any

import torch
from torch import Tensor

from .._core.arguments import as_alpha
from .._core.formats import COLUMN_MAJOR
from .._ragged.array import RaggedSparse, Sparse, method
from .._ragged.methods import implements
from .conversion import ragged_from


def _kind(dtype: torch.dtype) -> int:
    """A result in place may not go to a lower one. torch.compile cannot trace `torch.can_cast`."""
    return 3 if dtype.is_complex else 2 if dtype.is_floating_point else int(dtype != torch.bool)


def _check_fits(name: str, target: Sparse, shape: torch.Size, dtype: torch.dtype) -> None:
    if _kind(dtype) > _kind(target.dtype) or shape != target.shape:
        raise RuntimeError(
            f"sparse_ext::{name}: expected a result that fits {target.dtype} of shape "
            f"{list(target.shape)} in place, got {dtype} of shape {list(shape)}"
        )


def _entries_in(name: str, x: Tensor, r: RaggedSparse) -> tuple[tuple[Tensor, ...], Tensor]:
    """Where `r` has elements in `x`, and their values."""
    if any(stride == 0 and size > 1 for stride, size in zip(x.stride(), x.shape, strict=True)):
        raise RuntimeError(
            f"sparse_ext::{name}: expected a tensor to write to, got an expanded one"
        )
    shape = r.shape if r.shape == x.shape else torch.broadcast_shapes(x.shape, r.shape)
    _check_fits(name, x, shape, torch.promote_types(x.dtype, r.dtype))
    layout = torch.sparse_csc if r.layout in COLUMN_MAJOR else torch.sparse_csr
    cells = ragged_from(name, r.expand(shape), layout)
    return cells.coordinates().unbind(), cells.values


@implements(Tensor.add_, Tensor.__iadd__)
def _add_to_strided(x: Tensor, r: RaggedSparse, *, alpha: Any = 1) -> Tensor:
    places, values = _entries_in("add_", x, r)
    return x.index_put_(places, x[places].add_(values, alpha=as_alpha(alpha)))


@implements(Tensor.sub_, Tensor.__isub__)
def _subtract_from_strided(x: Tensor, r: RaggedSparse, *, alpha: Any = 1) -> Tensor:
    places, values = _entries_in("sub_", x, r)
    return x.index_put_(places, x[places].sub_(values, alpha=as_alpha(alpha)))


@implements(Tensor.mul_, Tensor.__imul__)
def _multiply_strided(x: Tensor, r: RaggedSparse) -> Tensor:
    places, values = _entries_in("mul_", x, r)
    products = (x[places] * values).to(x.dtype)
    return x.zero_().index_put_(places, products)


def _add_assignment(symbol: str) -> None:
    """A pattern cannot change in place, so the name is bound to a new array."""

    @method(f"__i{symbol}__")
    def assigned(self: RaggedSparse, other: Any) -> Sparse:
        result = getattr(self, f"__{symbol}__")(other)
        _check_fits(f"{symbol} in place", self, result.shape, result.dtype)
        return result.to(self.dtype)


for _symbol in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"):
    _add_assignment(_symbol)
