"""What lets code that reads `layer.weight` take a SparseWeight for a tensor."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional

from .._core.arguments import run
from .._core.library import ops
from .._internals import modules
from .._ragged.array import is_sparse
from .._ragged.attributes import TensorAttributes


def _method(name: str) -> Callable[..., Any]:
    def method(self: Any, *arguments: Any, **options: Any) -> Any:
        return getattr(self(), name)(*map(_called, arguments), **options)

    return method


def _called(argument: Any) -> Any:
    if type(argument) in (list, tuple):
        return type(argument)(map(_called, argument))
    return argument() if isinstance(argument, LikeATensor) else argument


def _linear(input: Any, weight: Any, bias: Any = None) -> Any:
    if isinstance(weight, LikeATensor) and isinstance(input, Tensor) and not is_sparse(input):
        return run("linear", ops._ragged.linear, *weight._arguments(), input, _called(bias))
    return functional.linear(*_called([input, weight, bias]))


class LikeATensor(TensorAttributes):
    """For a module with `values` and a `shape`, whose call gives a RaggedSparse."""

    __call__: Callable[..., Any]
    _arguments: Callable[..., tuple[Any, ...]]

    @property
    def T(self) -> Any:
        return self().T

    @property
    def mT(self) -> Any:
        return self().mT

    def element_size(self) -> int:
        return self.values.element_size()

    t = _method("t")
    transpose = _method("transpose")
    detach = _method("detach")
    to_dense = _method("to_dense")
    abs = _method("abs")
    sum = _method("sum")
    __matmul__ = _method("__matmul__")
    __rmatmul__ = _method("__rmatmul__")
    __mul__ = _method("__mul__")
    __rmul__ = _method("__rmul__")
    __add__ = _method("__add__")
    __truediv__ = _method("__truediv__")

    # That it has this also keeps torch's transformer modules from their fused, dense kernels.
    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        options = kwargs or {}
        if function is functional.linear:
            return _linear(*args, **options)
        if function is functional.multi_head_attention_forward:
            return modules.multi_head_attention(*args, **options)
        return function(*_called(args), **{key: _called(each) for key, each in options.items()})
