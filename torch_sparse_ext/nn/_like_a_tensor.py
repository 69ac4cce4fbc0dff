"""What lets code that reads or writes `layer.weight` take a SparseWeight for a tensor.

A read sees a RaggedSparse. Arithmetic in place acts on the stored values. Any other write takes
effect whole, or raises.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._core.arguments import run
from .._core.formats import compressed_like
from .._core.library import ops
from .._functional.conversion import ragged_from
from .._internals import modules
from .._ragged.array import RaggedSparse, is_sparse
from .._ragged.attributes import TensorAttributes
from .._ragged.methods import Methods
from ._first_layer import on_first_layer
from ._repattern import pattern_of

_PROPERTIES = "T mT mH real imag nse nbytes blocksize dense_dim"
_OTHER_READS = "clone detach to_dense to_padded with_values __array__ __dlpack__ __dlpack_device__"
_IN_PLACE = """
    abs_ add_ addcdiv_ addcmul_ bernoulli_ ceil_ clamp_ clamp_max_ clamp_min_ clip_ div_ erfinv_
    fill_ floor_ lerp_ masked_fill_ mul_ nan_to_num_ neg_ normal_ pow_ relu_ round_ sign_ sqrt_
    sub_ tanh_ true_divide_ trunc_ uniform_ zero_
    __iadd__ __iand__ __ifloordiv__ __imod__ __imul__ __ior__ __ipow__ __isub__ __itruediv__
    __ixor__
"""
_ADDITIONS = ("add_", "sub_", "__iadd__", "__isub__")


def _as_ragged(argument: Any) -> Any:
    if type(argument) in (list, tuple):
        return type(argument)(map(_as_ragged, argument))
    return argument() if isinstance(argument, LikeATensor) else argument


def _linear(input: Any, weight: Any, bias: Any = None) -> Any:
    if isinstance(weight, LikeATensor) and isinstance(input, Tensor) and not is_sparse(input):
        return run("linear", ops._ragged.linear, *weight._operands(), input, _as_ragged(bias))
    return functional.linear(*_as_ragged([input, weight, bias]))


class _WithoutOverrides:
    """A weight that torch's functions run their own code on."""

    def __init__(self, weight: "LikeATensor") -> None:
        self.weight = weight

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.weight, name)


def _initialize(function: Any, tensor: Any, *arguments: Any, **options: Any) -> Any:
    function(_WithoutOverrides(tensor), *arguments, **options)
    return tensor


class LikeATensor(TensorAttributes):
    """For an object with `values` and a `shape`, whose call gives a RaggedSparse."""

    __call__: Callable[..., Any]
    __array_ufunc__ = None
    _is_data = False

    def _operands(self) -> tuple[Any, ...]:
        """For the layer's operator."""
        return self()._arguments()

    @property
    def data(self) -> "Data":
        return Data(self)

    @data.setter
    def data(self, data: Any) -> None:
        own = self.shape, self.dtype, self.device
        found = tuple(getattr(data, name, None) for name in ("shape", "dtype", "device"))
        if found != own:
            raise RuntimeError(
                f"SparseWeight: expected data with {own}, got {found}; call the layer's `to`, or "
                "assign a RaggedSparse to its weight"
            )
        self.data.copy_(data)

    def element_size(self) -> int:
        return self.values.element_size()

    def ndimension(self) -> int:
        return self.ndim

    def copy_(self, source: Any, non_blocking: bool = False) -> Any:
        """Raises if `source` is not zero outside the pattern."""
        self.values.copy_(self._read("copy_", _as_ragged(source).to(self.device), is_whole=True))
        return self

    def _read(self, name: str, x: Any, is_whole: bool = False) -> Any:
        """An operand at the stored positions. If `is_whole`, it must be zero at the others."""
        x = _as_ragged(x)
        if not isinstance(x, (Tensor, RaggedSparse)) or (x.dim() == 0 and not is_whole):
            return x
        if torch.broadcast_shapes(x.shape, self.shape) != self.shape:
            raise RuntimeError(
                f"sparse_ext::{name}: expected an operand that broadcasts to {list(self.shape)}, "
                f"got {list(x.shape)}"
            )
        own, repeats = self().detach(), self.numel() // max(x.numel(), 1)
        if is_sparse(x):
            x = ragged_from(name, x, compressed_like(x.layout), dense_dim=own.dense_dim)
            read = ragged_from(name, x, own.layout, own.blocksize, mask=pattern_of(own)).values
        else:
            read = own._call(name, ops._ragged.read, x)
        if is_whole and not self.is_meta:
            given = x.values if isinstance(x, RaggedSparse) else x
            if outside := int(given.count_nonzero() * repeats - read.count_nonzero()):
                raise RuntimeError(
                    f"sparse_ext::{name}: expected zeros outside the weight's pattern, got "
                    f"{outside} other elements; call set_pattern or densify first, or write to "
                    "`weight.values`"
                )
        return read

    def __len__(self) -> int:
        return self.shape[0]

    def __setitem__(self, index: object, value: object) -> NoReturn:
        raise TypeError(
            "SparseWeight: assignment to a part is not supported; use masked_fill_, copy_ or "
            "`weight.values`"
        )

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
        if getattr(function, "__module__", None) == "torch.nn.init":
            return _initialize(function, *args, **options)
        if isinstance(options.get("out"), LikeATensor):
            raise TypeError("SparseWeight: out= is not supported; use copy_")
        return function(*_as_ragged(args), **{key: _as_ragged(x) for key, x in options.items()})


def _reading(name: str) -> Callable[..., Any]:
    def method(self: LikeATensor, *arguments: Any, **options: Any) -> Any:
        return getattr(self(), name)(*_as_ragged(arguments), **options)

    return method


def _writing(name: str) -> Callable[..., Any]:
    def method(self: LikeATensor, *arguments: Any, **options: Any) -> Any:
        # Libraries merge an adapter by `weight.data += delta`, of which no part may get lost.
        is_whole = self._is_data and name in _ADDITIONS
        getattr(self.values, name)(
            *(self._read(name, each, is_whole) for each in arguments),
            **{key: self._read(name, each, is_whole) for key, each in options.items()},
        )
        return self

    return method


def _comparing(name: str) -> Callable[..., Any]:
    """Beside another module it compares as modules do, by identity, so that `in` works."""

    def method(self: LikeATensor, other: object) -> Any:
        if isinstance(other, nn.Module):
            return (self is other) == (name == "__eq__")
        return getattr(self(), name)(_as_ragged(other))

    return method


for _name in ("__eq__", "__ne__"):  # In the class they would take away its hash.
    setattr(LikeATensor, _name, _comparing(_name))
for _name in {*Methods.__annotations__, *_OTHER_READS.split(), "to", "cpu", "cuda"}:
    if _name not in vars(LikeATensor) and _name not in _IN_PLACE.split():
        setattr(LikeATensor, _name, _reading(_name))
for _name in _PROPERTIES.split():
    setattr(LikeATensor, _name, property(lambda self, name=_name: getattr(self(), name)))  # type: ignore[misc]
for _name in _IN_PLACE.split():
    setattr(LikeATensor, _name, _writing(_name))


class Data(LikeATensor):
    """`weight.data`: the same weight, outside autograd."""

    _is_data = True

    def __init__(self, weight: LikeATensor) -> None:
        self._weight, self.shape = weight, weight.shape

    @property
    def values(self) -> Tensor:  # type: ignore[override]
        return self._weight.values.detach()

    def __call__(self) -> RaggedSparse:
        return self._weight().detach()

    def __repr__(self) -> str:
        return repr(self())


@on_first_layer
def _draw_truncated_normals_into_values() -> None:
    modules.redirect_truncated_normal(lambda x: x.values if isinstance(x, LikeATensor) else x)
