"""The two operators by which the solvers' C++ calls Python."""

import itertools
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from .._internals.tensors import unwrapped

Function = Callable[[Tensor], Tensor]

_FUNCTIONS: dict[int, Function] = {}
_NUMBERS = itertools.count()


def key_for(function: Function) -> Tensor:
    """A tensor that stands for the function, and keeps it alive as long as any graph needs it."""
    number = next(_NUMBERS)
    key = unwrapped(torch.tensor(number, device="cpu"))
    _FUNCTIONS[number] = function
    weakref.finalize(key.untyped_storage(), _FUNCTIONS.pop, number)
    return key


def _call_preconditioner(key: Tensor, residual: Tensor, adjoint: bool) -> Tensor:
    """The adjoint comes from autograd. Where that cannot follow, the function has to do for it."""
    function = _FUNCTIONS[int(key)]
    if adjoint:
        try:
            with torch.enable_grad():
                point = residual.clone().requires_grad_()
                return torch.autograd.grad(function(point), point, residual)[0]
        except torch.linalg.LinAlgError:
            raise
        except RuntimeError:
            pass
    with torch.no_grad():
        return function(residual).detach()


def _poll() -> None:
    """Python handles its signals on the way into any function, so Ctrl-C raises here."""


_LIBRARY = torch.library.Library("sparse_ext", "FRAGMENT")
_LIBRARY.define("_poll() -> ()")
_LIBRARY.impl("_poll", _poll, "CompositeImplicitAutograd")
_LIBRARY.define("_call_preconditioner(Tensor key, Tensor residual, bool adjoint) -> Tensor")
_LIBRARY.impl("_call_preconditioner", _call_preconditioner, "CompositeImplicitAutograd")
