"""A RaggedSparse's elementwise functions and operators. Each works on the values alone, so it has
to take 0 to 0.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import functional

from .._core.arguments import as_alpha, is_number
from .._core.errors import filling_message, refuse, refuse_to_fill
from .._core.library import ops
from .._internals import tensors
from .._ragged.array import RaggedSparse, is_sparse, method
from .._ragged.attributes import TensorAttributes
from .._ragged.methods import TORCH_FUNCTIONS, Function, implements, implements_operator
from . import masks
from .arithmetic import add, mul
from .front import call_for_several


def _operand(x: Any) -> Any:
    """A layer's weight stands for the RaggedSparse that its call gives."""
    return x() if isinstance(x, TensorAttributes) and callable(x) else x


def _torch_functions_named(name: str) -> list[Any]:
    homes = (torch, functional, torch.special, Tensor)
    return [getattr(home, name) for home in homes if callable(getattr(home, name, None))]


def _unary(name: str) -> Function:
    """For a function that takes 0 to 0, whatever its other arguments are."""
    functions = _torch_functions_named(name)
    for function in functions:
        implements(function)(_on_values(function))
    return _on_values(functions[0])


def _on_values(function: Function) -> Function:
    def ours(r: Any, *arguments: Any, **options: Any) -> Any:
        return r._with(function(r.values, *arguments, **options))

    return ours


def _filling(name: str) -> Function:
    """For a function that does not take 0 to 0, and so is refused."""

    def ours(*arguments: Any, **options: Any) -> NoReturn:
        refuse_to_fill(name, name)

    return implements(*_torch_functions_named(name))(ours)


def require_zero(name: str, keeps_zero: Any) -> None:
    """`keeps_zero` is a tensor if the operand is one. The host does not wait to read it."""
    if isinstance(keeps_zero, Tensor) and not (keeps_zero.is_cpu and tensors.has_data(keeps_zero)):
        tensors.require_all(keeps_zero, filling_message(name, f"{name} with this operand"))
    elif not (keeps_zero.all() if isinstance(keeps_zero, Tensor) else keeps_zero):
        refuse_to_fill(name, f"{name} with this operand")


def _as_rounded(x: Any, dtype: torch.dtype) -> Any:
    """An operand as an operator on values of that dtype sees it, as far as its sign goes."""
    if isinstance(x, Tensor):
        is_weak = x.dim() == 0 and x.is_floating_point() and dtype.is_floating_point
        return x.to(dtype) if is_weak else x
    if isinstance(x, float) and not dtype.is_complex:
        limits = torch.finfo(dtype if dtype.is_floating_point else torch.get_default_dtype())
        return 0.0 if abs(x) <= limits.tiny * limits.eps / 2 else x
    if type(x) is int and dtype != torch.bool and not (dtype.is_floating_point or dtype.is_complex):
        lowest = torch.iinfo(dtype).min
        return (x - lowest) % (torch.iinfo(dtype).max - lowest + 1) + lowest
    return x


def _with_operand(name: str, function: Function, r: Any, x: Any, keeps_zero: Function) -> Any:
    """`function(values, x)`, where `x` is a number, or a strided tensor read at the pattern."""
    if not (is_number(x) or isinstance(x, Tensor)) or is_sparse(x):
        refuse(f"{name} with a {type(x).__name__}", "a number or a strided tensor")
    is_array = isinstance(x, Tensor) and x.dim() > 0
    if is_array:  # What an expanded tensor repeats is looked at once.
        require_zero(name, keeps_zero(x[tuple(slice(None if n else 1) for n in x.stride())]))
        r = r.expand(torch.broadcast_shapes(r.shape, x.shape))
        r = r._cropped(r._in_whole_blocks()) if r._overhangs() else r
        x = r._call(name, ops._ragged.read, x)
    else:
        x = as_alpha(x) if is_number(x) else x
        require_zero(name, keeps_zero(x) & keeps_zero(_as_rounded(x, r.dtype)))
    return r._with(function(r.values, x))


def _on_two_patterns(name: str, function: Function, a: Any, b: Any, intersects: bool) -> Any:
    both = call_for_several(name, ops._ragged.pair, (a, b), intersects)
    return both.with_values(function(*both.values.unbind(-1)))


def _binary(
    name: str, keeps_zero: Function, mirror: str = "", patterns: str = "", symbol: str = ""
) -> Function:
    """`keeps_zero(x)` says whether `name(0, x)` is 0. `mirror(b, a)` is `name(a, b)`. Two sparse
    operands meet on the "union" or the "intersection" of their patterns, if on either.
    """
    function = getattr(torch, name)

    def ours(a: Any, b: Any) -> Any:
        b = _operand(b)
        if patterns and masks.overhangs(a) and (whole := masks.enlarged_for(a, b)) is not None:
            return masks.on_whole_blocks(a, lambda mask: ours(mask, whole))
        if is_sparse(a) and is_sparse(b) and patterns:
            return _on_two_patterns(name, function, a, b, patterns == "intersection")
        if is_sparse(a) and is_sparse(b) and name == "eq":
            refuse(
                "`==` between sparse arrays, which is true where both are missing,",
                "`!=`, torch.equal or `is`",
            )
        if isinstance(a, RaggedSparse):
            return _with_operand(name, function, a, b, keeps_zero)
        if not mirror:
            refuse_to_fill(name, f"{name} with a sparse second operand")
        return TORCH_FUNCTIONS[getattr(torch, mirror)](b, a)

    return implements_operator(ours, symbol or name, *_torch_functions_named(name))


def _reflected(ours: Function) -> Function:
    return lambda b, a: ours(a, b)


def _always(x: Any) -> bool:
    return True


def _is_positive(x: Any) -> Any:
    return (x.real if isinstance(x, (complex, Tensor)) else x) > 0


def _add(a: Any, b: Any, *, alpha: Any = 1) -> Any:
    return add(a, _operand(b), alpha=alpha)


def _sub(a: Any, b: Any, *, alpha: Any = 1) -> Any:
    return add(a, _operand(b), alpha=-as_alpha(alpha))


def _mul(a: Any, b: Any) -> Any:
    return mul(a, _operand(b))


def _div(a: Any, b: Any, *, rounding_mode: str | None = None) -> Any:
    if is_sparse(b):
        refuse_to_fill("div", "division by a sparse tensor")
    if rounding_mode is None and isinstance(b, Tensor):
        return a._call("div", ops._ragged.scale, b, True)
    return _with_operand(
        "div", lambda values, x: torch.div(values, x, rounding_mode=rounding_mode), a, b, _always
    )


def _bitwise(ours: Function) -> Function:
    def checked(a: Any, b: Any) -> Any:
        for dtype in (each.dtype for each in (a, b) if not is_number(each)):
            if dtype.is_floating_point or dtype.is_complex:
                refuse(f"a bitwise operator on {dtype}", "a mask such as `r != 0`, or + and *")
        return ours(a, b)

    return checked


def _equality(ours: Function) -> Function:
    """Like a tensor, it differs from what is neither a number nor an array."""

    def compare(r: Any, other: Any) -> Any:
        if is_number(other) or isinstance(other, (RaggedSparse, Tensor)):
            return ours(r, other)
        if hasattr(other, "__array__"):
            refuse("`==` or `!=` with a NumPy array", "a tensor")
        return NotImplemented

    return compare


def _clamp(r: Any, min: Any = None, max: Any = None) -> Any:
    if min is None and max is None:
        refuse("clamp with no bound", "min or max")
    r = r if min is None else _with_operand("clamp", torch.clamp_min, r, min, lambda x: x <= 0)
    return r if max is None else _with_operand("clamp", torch.clamp_max, r, max, lambda x: x >= 0)


@implements(functional.hardtanh)
def _hardtanh(r: Any, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Any:
    require_zero("hardtanh", min_val <= 0 <= max_val)
    return r._with(functional.hardtanh(r.values, min_val, max_val, inplace))


@implements(functional.threshold, torch.threshold)
def _threshold(r: Any, threshold: float, value: float, inplace: bool = False) -> Any:
    require_zero("threshold", _as_rounded(threshold, r.dtype) < 0 or value == 0)
    return r._with(functional.threshold(r.values, threshold, value, inplace))


def _cast(dtype: torch.dtype) -> Function:
    return lambda r, memory_format=None: r.to(dtype)


_KEEP_ZERO = """
    abs angle asin asinh atan atanh ceil conj conj_physical deg2rad erf erfinv expm1 floor frac
    isinf isnan isneginf isposinf log1p nan_to_num neg negative positive rad2deg relu
    resolve_conj round sgn sign signbit sin sinh sqrt square tan tanh trunc
"""
_FILL = """
    acos acosh bitwise_not cos cosh erfc exp exp2 isfinite log log10 log2 logical_not reciprocal
    rsqrt sigmoid
"""
# These two kinds are functions only, as they are for a tensor.
_FUNCTIONS_THAT_KEEP_ZERO = """
    celu dropout elu gelu hardshrink hardswish imag leaky_relu mish real relu6 selu silu
    softshrink softsign tanhshrink
"""
_FUNCTIONS_THAT_FILL = "hardsigmoid logsigmoid softplus"

for _name in _KEEP_ZERO.split():
    method(_name)(_unary(_name))
for _name in _FILL.split():
    method(_name)(_filling(_name))
for _name in _FUNCTIONS_THAT_KEEP_ZERO.split():
    _unary(_name)
for _name in _FUNCTIONS_THAT_FILL.split():
    _filling(_name)
for _name in ("bfloat16", "bool", "double", "float", "half", "int", "long"):
    method(_name)(_cast(getattr(torch, _name)))

method("add", "__add__")(implements_operator(_add, "add", *_torch_functions_named("add")))
method("sub", "__sub__")(
    implements_operator(_sub, "sub", *_torch_functions_named("sub"), torch.subtract)
)
method("mul", "__mul__")(
    implements_operator(_mul, "mul", *_torch_functions_named("mul"), torch.multiply)
)
method("div", "__truediv__")(
    implements_operator(_div, "truediv", *_torch_functions_named("div"), torch.true_divide)
)
method("floor_divide", "__floordiv__")(_binary("floor_divide", _always, symbol="floordiv"))
method("remainder", "__mod__")(_binary("remainder", _always, symbol="mod"))
method("fmod")(_binary("fmod", _always))
method("pow", "__pow__")(_binary("pow", _is_positive))
method("clamp", "clip")(implements(torch.clamp, torch.clip)(_clamp))
method("clamp_min")(_binary("clamp_min", lambda x: x <= 0))
method("clamp_max")(_binary("clamp_max", lambda x: x >= 0))
method("maximum")(_binary("maximum", lambda x: x <= 0, "maximum", "union"))
method("minimum")(_binary("minimum", lambda x: x >= 0, "minimum", "union"))

method("gt", "__gt__")(_binary("gt", lambda x: x >= 0, "lt", "union"))
method("lt", "__lt__")(_binary("lt", lambda x: x <= 0, "gt", "union"))
method("ge", "__ge__")(_binary("ge", lambda x: x > 0, "le"))
method("le", "__le__")(_binary("le", lambda x: x < 0, "ge"))
method("eq")(_binary("eq", lambda x: x != 0, "eq"))
method("ne")(_binary("ne", lambda x: x == 0, "ne", "union"))

method("logical_and")(_binary("logical_and", _always, "logical_and", "intersection"))
method("logical_or")(_binary("logical_or", lambda x: x == 0, "logical_or", "union"))
method("logical_xor")(_binary("logical_xor", lambda x: x == 0, "logical_xor", "union"))
method("bitwise_and")(_binary("bitwise_and", _always, "bitwise_and", "intersection", "and"))
method("bitwise_or")(_binary("bitwise_or", lambda x: x == 0, "bitwise_or", "union", "or"))
method("bitwise_xor")(_binary("bitwise_xor", lambda x: x == 0, "bitwise_xor", "union", "xor"))


def _derive(name: str, source: str, wrap: Callable[[Function], Function] = lambda f: f) -> None:
    method(name)(wrap(getattr(RaggedSparse, source)))


_derive("absolute", "abs")
_derive("__abs__", "abs")
_derive("__neg__", "neg")
_derive("__pos__", "positive")
_derive("__invert__", "bitwise_not")
for _name in ("eq", "ne"):
    _derive(f"__{_name}__", _name, _equality)
for _name in ("and", "or", "xor"):
    _derive(f"__{_name}__", f"bitwise_{_name}", _bitwise)
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"):
    _derive(f"__r{_name}__", f"__{_name}__", _reflected)
