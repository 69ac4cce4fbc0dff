"""How a RaggedSparse holds a layer's Parameter, which gets other data with another pattern.

Whatever is built on that Parameter, or on a view of it, reads its values through a Loan. When the
pattern changes the layer ends the loan, and all of them go on with the values that they had.
"""

import weakref
from collections.abc import Callable
from typing import Any, NoReturn

from torch import Tensor, nn

from .._internals.tensors import base_of


def refuse_old_gradient(*grads: Any) -> NoReturn:
    raise RuntimeError(
        "SparseWeight: got a gradient for a pattern that has been replaced since; call the layer "
        "or its weight again, or detach() what was taken from it before"
    )


def _without_gradient(values: Tensor, requires_grad: bool) -> Tensor:
    """A gradient would otherwise get lost, or land on other positions."""
    values = values.detach()
    if requires_grad and not values.is_inference():
        values.requires_grad_().register_hook(refuse_old_gradient)
    return values


class Loan:
    """One Parameter as the values of one pattern. It lives as long as its borrowers."""

    def __init__(self, parameter: nn.Parameter) -> None:
        self.parameter = parameter
        self.last_values: Tensor | None = None  # Once it has ended.
        self.copied_from: int | None = None  # The storage offset, if those are a copy.
        _RUNNING[id(parameter)] = self

    def ending(self, is_overwritten: bool = False) -> Callable[[], None]:
        """A function that ends it, and allocates nothing. The Parameter is about to get other
        memory, or with `is_overwritten` other contents.
        """
        data = self.parameter.data
        offset = int(data.storage_offset()) if is_overwritten else None
        last = _without_gradient(
            data.clone() if is_overwritten else data, self.parameter.requires_grad
        )

        def end() -> None:
            self.last_values, self.copied_from = last, offset
            _RUNNING.pop(id(self.parameter), None)

        return end

    def values_for(self, borrowed: Tensor) -> Tensor:
        """What a borrower of the Parameter, or of a view of it, has now."""
        if self.last_values is None:
            return borrowed
        if borrowed is self.parameter:
            return self.last_values
        view = borrowed.detach()
        if self.copied_from is not None:
            offset = view.storage_offset() - self.copied_from
            view = self.last_values.as_strided(view.shape, view.stride(), offset)
        return _without_gradient(view, borrowed.requires_grad)


_RUNNING: weakref.WeakValueDictionary[int, Loan] = weakref.WeakValueDictionary()


def loan_of(values: Any) -> Loan | None:
    """The running loan of a Parameter, or of the one that `values` is a view of."""
    owner = values if type(values) is nn.Parameter else base_of(values)
    return _RUNNING.get(id(owner)) if type(owner) is nn.Parameter else None


def lend(values: Tensor) -> Loan | None:
    """None for a tensor that stands in for the Parameter, as under `functional_call`."""
    return (loan_of(values) or Loan(values)) if type(values) is nn.Parameter else None


class BorrowedValues:
    """The `values` of a borrower. Any other RaggedSparse has its own, which Python finds first."""

    def __get__(self, ragged: Any, kind: type | None = None) -> Any:
        return self if ragged is None else ragged._loan.values_for(ragged._borrowed)
