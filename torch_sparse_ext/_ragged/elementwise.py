"""A RaggedSparse's elementwise functions and operators. Each works on the values alone, so it has
to take 0 to 0.
"""

import operator
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import functional

import torch_sparse_ext as tse

from .. import _internals as _private
from .._core.arguments import is_number
from .._core.library import ops
from .protocols import Refusals, fills, is_sparse, refuse, refuse_to_fill

Function = Callable[..., Any]

# What each of torch's functions does if it meets a RaggedSparse.
TORCH_FUNCTIONS: dict[Any, Function] = {}


def serving(*functions: Any) -> Callable[[Function], Function]:
    def register(ours: Function) -> Function:
        TORCH_FUNCTIONS.update(dict.fromkeys(functions, ours))
        return ours

    return register


def _everywhere(name: str) -> list[Any]:
    homes = (torch, functional, torch.special, Tensor)
    return [getattr(home, name) for home in homes if callable(getattr(home, name, None))]


def _unary(name: str) -> Function:
    """It keeps zero, whatever its other arguments are."""
    functions = _everywhere(name)
    for function in functions:
        serving(function)(_on_values(function))
    return _on_values(functions[0])


def _on_values(function: Function) -> Function:
    def ours(r: Any, *arguments: Any, **options: Any) -> Any:
        return r._with(function(r.values, *arguments, **options))

    return ours


def _filling(name: str) -> Function:
    def ours(*arguments: Any, **options: Any) -> NoReturn:
        refuse_to_fill(name, name)

    return serving(*_everywhere(name))(ours)


def _require_zero(name: str, keeps_zero: Any) -> None:
    """With a tensor as an operand that depends on its data, for which the host does not wait."""
    if isinstance(keeps_zero, Tensor) and not (keeps_zero.is_cpu and _private.has_data(keeps_zero)):
        _private.require_all(keeps_zero, fills(name, f"{name} with this operand"))
    elif not (keeps_zero.all() if isinstance(keeps_zero, Tensor) else keeps_zero):
        refuse_to_fill(name, f"{name} with this operand")


def _with_operand(name: str, function: Function, r: Any, x: Any, keeps_zero: Function) -> Any:
    """`function(values, x)`, where `x` is a number, or a strided tensor read at the pattern."""
    if not (is_number(x) or isinstance(x, Tensor)) or is_sparse(x):
        refuse(f"{name} with a {type(x).__name__}", "a number or a strided tensor")
    _require_zero(name, keeps_zero(x))
    if isinstance(x, Tensor) and x.dim() > 0:
        r = r.expand(torch.broadcast_shapes(r.shape, x.shape))
        x = r._call(name, ops._ragged.read, x)
    return r._with(function(r.values, x))


def _on_two_patterns(name: str, function: Function, a: Any, b: Any, intersects: bool) -> Any:
    both = tse._front.call_for_several(name, ops._ragged.pair, (a, b), intersects)
    return both.with_values(function(*both.values.unbind(-1)))


def _binary(
    name: str, keeps_zero: Function, mirror: str = "", patterns: str = "", symbol: str = ""
) -> Function:
    """`keeps_zero(x)` says whether `name(0, x)` is 0. `mirror(b, a)` is `name(a, b)`. Two sparse
    operands meet on the "union" or the "intersection" of their patterns, if on either.
    """
    function = getattr(torch, name)

    def ours(a: Any, b: Any) -> Any:
        if is_sparse(a) and is_sparse(b) and patterns:
            return _on_two_patterns(name, function, a, b, patterns == "intersection")
        if isinstance(a, Refusals):
            return _with_operand(name, function, a, b, keeps_zero)
        if not mirror:
            refuse_to_fill(name, f"{name} with a sparse second operand")
        return TORCH_FUNCTIONS[getattr(torch, mirror)](b, a)

    return as_operator(ours, symbol or name, *_everywhere(name))


def as_operator(ours: Function, symbol: str, *functions: Any) -> Function:
    """Also where a tensor comes first, and where torch.export keeps Python's own operator."""
    for home in (operator, Tensor):
        if hasattr(home, f"__{symbol}__"):
            serving(getattr(home, f"__{symbol}__"))(ours)
    return serving(*functions)(ours)


def _reflected(ours: Function) -> Function:
    return lambda b, a: ours(a, b)


def _always(x: Any) -> bool:
    return True


def _is_positive(x: Any) -> Any:
    return (x.real if isinstance(x, (complex, Tensor)) else x) > 0


def _add(a: Any, b: Any, *, alpha: Any = 1) -> Any:
    return tse.add(a, b, alpha=alpha)


def _sub(a: Any, b: Any, *, alpha: Any = 1) -> Any:
    return tse.add(a, b, alpha=-alpha)


def _mul(a: Any, b: Any) -> Any:
    return tse.mul(a, b)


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
        if is_number(other) or (isinstance(other, Tensor) and not is_sparse(other)):
            return ours(r, other)
        if isinstance(other, (Refusals, Tensor)) or hasattr(other, "__array__"):
            refuse(
                "`==` or `!=` with a sparse or NumPy array",
                "`is`, `(r - q) != 0`, or compare to_dense()",
            )
        return NotImplemented

    return compare


def _clamp(r: Any, min: Any = None, max: Any = None) -> Any:
    if min is None and max is None:
        refuse("clamp with no bound", "min or max")
    r = r if min is None else _with_operand("clamp", torch.clamp_min, r, min, lambda x: x <= 0)
    return r if max is None else _with_operand("clamp", torch.clamp_max, r, max, lambda x: x >= 0)


@serving(functional.hardtanh)
def _hardtanh(r: Any, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Any:
    _require_zero("hardtanh", min_val <= 0 <= max_val)
    return r._with(functional.hardtanh(r.values, min_val, max_val, inplace))


@serving(functional.threshold, torch.threshold)
def _threshold(r: Any, threshold: float, value: float, inplace: bool = False) -> Any:
    _require_zero("threshold", threshold < 0 or value == 0)
    return r._with(functional.threshold(r.values, threshold, value, inplace))


@serving(Tensor.add_, Tensor.__iadd__)
def _add_to_strided(x: Tensor, r: Any, *, alpha: Any = 1) -> Tensor:
    return x.copy_(_add(x, r, alpha=alpha))


@serving(Tensor.sub_, Tensor.__isub__)
def _subtract_from_strided(x: Tensor, r: Any, *, alpha: Any = 1) -> Tensor:
    return x.copy_(_sub(x, r, alpha=alpha))


@serving(Tensor.mul_, Tensor.__imul__)
def _multiply_strided(x: Tensor, r: Any) -> Tensor:
    return x.copy_(_mul(x, r).to_dense())


# These are functions only, as they are for a tensor.
for _name in (
    *("celu", "dropout", "elu", "gelu", "hardshrink", "hardswish", "imag", "leaky_relu", "mish"),
    *("real", "relu6", "selu", "silu", "softshrink", "softsign", "tanhshrink"),
):
    _unary(_name)
for _name in ("hardsigmoid", "log_softmax", "logsigmoid", "softplus"):
    _filling(_name)


class Elementwise(Refusals):
    abs = absolute = __abs__ = _unary("abs")
    angle = _unary("angle")
    asin = _unary("asin")
    asinh = _unary("asinh")
    atan = _unary("atan")
    atanh = _unary("atanh")
    ceil = _unary("ceil")
    conj = _unary("conj")
    conj_physical = _unary("conj_physical")
    deg2rad = _unary("deg2rad")
    erf = _unary("erf")
    erfinv = _unary("erfinv")
    expm1 = _unary("expm1")
    floor = _unary("floor")
    frac = _unary("frac")
    isinf = _unary("isinf")
    isnan = _unary("isnan")
    isneginf = _unary("isneginf")
    isposinf = _unary("isposinf")
    log1p = _unary("log1p")
    nan_to_num = _unary("nan_to_num")
    neg = __neg__ = _unary("neg")
    negative = _unary("negative")
    positive = __pos__ = _unary("positive")
    rad2deg = _unary("rad2deg")
    relu = _unary("relu")
    resolve_conj = _unary("resolve_conj")
    round = _unary("round")
    sgn = _unary("sgn")
    sign = _unary("sign")
    signbit = _unary("signbit")
    sin = _unary("sin")
    sinh = _unary("sinh")
    sqrt = _unary("sqrt")
    square = _unary("square")
    tan = _unary("tan")
    tanh = _unary("tanh")
    trunc = _unary("trunc")

    acos = _filling("acos")
    acosh = _filling("acosh")
    bitwise_not = __invert__ = _filling("bitwise_not")
    cos = _filling("cos")
    cosh = _filling("cosh")
    erfc = _filling("erfc")
    exp = _filling("exp")
    exp2 = _filling("exp2")
    isfinite = _filling("isfinite")
    log = _filling("log")
    log10 = _filling("log10")
    log2 = _filling("log2")
    logical_not = _filling("logical_not")
    reciprocal = _filling("reciprocal")
    rsqrt = _filling("rsqrt")
    sigmoid = _filling("sigmoid")

    add = __add__ = as_operator(_add, "add", *_everywhere("add"))
    sub = __sub__ = as_operator(_sub, "sub", *_everywhere("sub"), torch.subtract)
    mul = __mul__ = as_operator(_mul, "mul", *_everywhere("mul"), torch.multiply)
    div = __truediv__ = as_operator(_div, "truediv", *_everywhere("div"), torch.true_divide)
    floor_divide = __floordiv__ = _binary("floor_divide", _always, symbol="floordiv")
    remainder = __mod__ = _binary("remainder", _always, symbol="mod")
    fmod = _binary("fmod", _always)
    pow = __pow__ = _binary("pow", _is_positive)
    clamp = clip = serving(torch.clamp, torch.clip)(_clamp)
    clamp_min = _binary("clamp_min", lambda x: x <= 0)
    clamp_max = _binary("clamp_max", lambda x: x >= 0)
    maximum = _binary("maximum", lambda x: x <= 0, "maximum", "union")
    minimum = _binary("minimum", lambda x: x >= 0, "minimum", "union")

    gt = __gt__ = _binary("gt", lambda x: x >= 0, "lt", "union")
    lt = __lt__ = _binary("lt", lambda x: x <= 0, "gt", "union")
    ge = __ge__ = _binary("ge", lambda x: x > 0, "le")
    le = __le__ = _binary("le", lambda x: x < 0, "ge")
    eq = _binary("eq", lambda x: x != 0, "eq")
    ne = _binary("ne", lambda x: x == 0, "ne")
    __eq__ = _equality(eq)
    __ne__ = _equality(ne)
    __hash__ = object.__hash__

    logical_and = _binary("logical_and", _always, "logical_and", "intersection")
    logical_or = _binary("logical_or", lambda x: x == 0, "logical_or", "union")
    logical_xor = _binary("logical_xor", lambda x: x == 0, "logical_xor", "union")
    bitwise_and = _binary("bitwise_and", _always, "bitwise_and", "intersection", "and")
    bitwise_or = _binary("bitwise_or", lambda x: x == 0, "bitwise_or", "union", "or")
    bitwise_xor = _binary("bitwise_xor", lambda x: x == 0, "bitwise_xor", "union", "xor")
    __and__ = _bitwise(bitwise_and)
    __or__ = _bitwise(bitwise_or)
    __xor__ = _bitwise(bitwise_xor)

    __radd__ = _reflected(add)
    __rsub__ = _reflected(sub)
    __rmul__ = _reflected(mul)
    __rtruediv__ = _reflected(div)
    __rfloordiv__ = _reflected(floor_divide)
    __rmod__ = _reflected(remainder)
    __rpow__ = _reflected(pow)
    __rand__ = _reflected(__and__)
    __ror__ = _reflected(__or__)
    __rxor__ = _reflected(__xor__)
