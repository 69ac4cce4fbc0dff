"""What a RaggedSparse can do: its methods, and the functions of torch that take it.

The files of `_functional/` fill both tables, each beside the function that does the work.
"""

import builtins
import operator
from collections.abc import Callable
from typing import Any, NoReturn

from torch import Tensor
from typing_extensions import Self

from .._core.arguments import F

Function = Callable[..., Any]

# For each of torch's functions, what runs in its place if an argument is a RaggedSparse.
TORCH_FUNCTIONS: dict[Any, Function] = {}


def implements(*functions: Any) -> Callable[[F], F]:
    """Enters the decorated function for these functions of torch."""

    def register(ours: F) -> F:
        TORCH_FUNCTIONS.update(dict.fromkeys(functions, ours))
        return ours

    return register


def implements_operator(ours: F, symbol: str, *functions: Any) -> F:
    """Also for `tensor <symbol> r`, and for Python's own operator, which torch.export keeps."""
    homes = [home for home in (operator, Tensor) if hasattr(home, f"__{symbol}__")]
    return implements(*functions, *(getattr(home, f"__{symbol}__") for home in homes))(ours)


class Methods:
    """The table of methods, with what each returns. Their arguments are those of a tensor's."""

    # shapes.py
    reshape: Callable[..., "Self | Tensor"]
    view: Callable[..., "Self | Tensor"]
    expand: Callable[..., Self]
    flatten: Callable[..., Self]
    movedim: Callable[..., Self]
    permute: Callable[..., Self]
    squeeze: Callable[..., Self]
    t: Callable[..., Self]
    transpose: Callable[..., Self]
    unflatten: Callable[..., Self]
    unsqueeze: Callable[..., Self]

    # indexing.py and diagonals.py
    __getitem__: Callable[..., "Self | Tensor"]
    select: Callable[..., "Self | Tensor"]
    unbind: Callable[..., "tuple[Self | Tensor, ...]"]
    filter: Callable[..., Self]
    index_select: Callable[..., Self]
    tril: Callable[..., Self]
    triu: Callable[..., Self]
    coordinates: Callable[..., Tensor]
    diagonal: Callable[..., Tensor]

    # products.py, reductions.py and softmax.py
    matmul: Callable[..., "Self | Tensor"]
    __matmul__: Callable[..., "Self | Tensor"]
    __rmatmul__: Callable[..., "Self | Tensor"]
    mm: Callable[..., "Self | Tensor"]
    bmm: Callable[..., "Self | Tensor"]
    mv: Callable[..., "Self | Tensor"]
    sum: Callable[..., "Self | Tensor"]
    mean: Callable[..., "Self | Tensor"]
    amax: Callable[..., "Self | Tensor"]
    amin: Callable[..., "Self | Tensor"]
    softmax: Callable[..., Self]
    log_softmax: Callable[..., Self]

    # statistics.py
    var: Callable[..., Tensor]
    std: Callable[..., Tensor]
    norm: Callable[..., Tensor]
    any: Callable[..., Tensor]
    all: Callable[..., Tensor]
    count_nonzero: Callable[..., Tensor]
    trace: Callable[..., Tensor]
    argmax: Callable[..., Tensor]
    argmin: Callable[..., Tensor]
    nonzero: Callable[..., Any]
    max: Callable[..., Any]
    min: Callable[..., Any]
    topk: Callable[..., NoReturn]

    # conditions.py, contractions.py and parts.py
    where: Callable[..., Self]
    masked_fill: Callable[..., Self]
    allclose: Callable[..., builtins.bool]
    equal: Callable[..., builtins.bool]
    kron: Callable[..., Self]
    narrow: Callable[..., Self]
    split: Callable[..., tuple[Self, ...]]
    chunk: Callable[..., tuple[Self, ...]]
    contiguous: Callable[..., Self]

    # elementwise.py
    add: Callable[..., "Self | Tensor"]
    __add__: Callable[..., "Self | Tensor"]
    sub: Callable[..., "Self | Tensor"]
    __sub__: Callable[..., "Self | Tensor"]
    __radd__: Callable[..., "Self | Tensor"]
    __rsub__: Callable[..., "Self | Tensor"]
    mul: Callable[..., Self]
    __mul__: Callable[..., Self]
    div: Callable[..., Self]
    __truediv__: Callable[..., Self]
    floor_divide: Callable[..., Self]
    __floordiv__: Callable[..., Self]
    remainder: Callable[..., Self]
    __mod__: Callable[..., Self]
    fmod: Callable[..., Self]
    pow: Callable[..., Self]
    __pow__: Callable[..., Self]
    clamp: Callable[..., Self]
    clip: Callable[..., Self]
    clamp_min: Callable[..., Self]
    clamp_max: Callable[..., Self]
    maximum: Callable[..., Self]
    minimum: Callable[..., Self]
    gt: Callable[..., Self]
    __gt__: Callable[..., Self]
    lt: Callable[..., Self]
    __lt__: Callable[..., Self]
    ge: Callable[..., Self]
    __ge__: Callable[..., Self]
    le: Callable[..., Self]
    __le__: Callable[..., Self]
    eq: Callable[..., Self]
    ne: Callable[..., Self]
    logical_and: Callable[..., Self]
    logical_or: Callable[..., Self]
    logical_xor: Callable[..., Self]
    bitwise_and: Callable[..., Self]
    bitwise_or: Callable[..., Self]
    bitwise_xor: Callable[..., Self]
    __and__: Callable[..., Self]
    __or__: Callable[..., Self]
    __xor__: Callable[..., Self]
    __rmul__: Callable[..., Self]
    __rtruediv__: Callable[..., Self]
    __rfloordiv__: Callable[..., Self]
    __rmod__: Callable[..., Self]
    __rpow__: Callable[..., Self]
    __rand__: Callable[..., Self]
    __ror__: Callable[..., Self]
    __rxor__: Callable[..., Self]
    __eq__: Callable[..., Self]  # type: ignore[assignment]
    __ne__: Callable[..., Self]  # type: ignore[assignment]
    abs: Callable[..., Self]
    angle: Callable[..., Self]
    asin: Callable[..., Self]
    asinh: Callable[..., Self]
    atan: Callable[..., Self]
    atanh: Callable[..., Self]
    ceil: Callable[..., Self]
    conj: Callable[..., Self]
    conj_physical: Callable[..., Self]
    deg2rad: Callable[..., Self]
    erf: Callable[..., Self]
    erfinv: Callable[..., Self]
    expm1: Callable[..., Self]
    floor: Callable[..., Self]
    frac: Callable[..., Self]
    isinf: Callable[..., Self]
    isnan: Callable[..., Self]
    isneginf: Callable[..., Self]
    isposinf: Callable[..., Self]
    log1p: Callable[..., Self]
    nan_to_num: Callable[..., Self]
    neg: Callable[..., Self]
    negative: Callable[..., Self]
    positive: Callable[..., Self]
    rad2deg: Callable[..., Self]
    relu: Callable[..., Self]
    resolve_conj: Callable[..., Self]
    round: Callable[..., Self]
    sgn: Callable[..., Self]
    sign: Callable[..., Self]
    signbit: Callable[..., Self]
    sin: Callable[..., Self]
    sinh: Callable[..., Self]
    sqrt: Callable[..., Self]
    square: Callable[..., Self]
    tan: Callable[..., Self]
    tanh: Callable[..., Self]
    trunc: Callable[..., Self]
    absolute: Callable[..., Self]
    __abs__: Callable[..., Self]
    __neg__: Callable[..., Self]
    __pos__: Callable[..., Self]
    bfloat16: Callable[..., Self]
    bool: Callable[..., Self]
    double: Callable[..., Self]
    float: Callable[..., Self]
    half: Callable[..., Self]
    int: Callable[..., Self]
    long: Callable[..., Self]

    # in_place.py
    __iadd__: Callable[..., "Self | Tensor"]
    __isub__: Callable[..., "Self | Tensor"]
    __imul__: Callable[..., "Self | Tensor"]
    __itruediv__: Callable[..., "Self | Tensor"]
    __ifloordiv__: Callable[..., "Self | Tensor"]
    __imod__: Callable[..., "Self | Tensor"]
    __ipow__: Callable[..., "Self | Tensor"]
    __iand__: Callable[..., "Self | Tensor"]
    __ior__: Callable[..., "Self | Tensor"]
    __ixor__: Callable[..., "Self | Tensor"]

    # These would fill in the missing entries, and so raise.
    acos: Callable[..., NoReturn]
    acosh: Callable[..., NoReturn]
    bitwise_not: Callable[..., NoReturn]
    cos: Callable[..., NoReturn]
    cosh: Callable[..., NoReturn]
    erfc: Callable[..., NoReturn]
    exp: Callable[..., NoReturn]
    exp2: Callable[..., NoReturn]
    isfinite: Callable[..., NoReturn]
    log: Callable[..., NoReturn]
    log10: Callable[..., NoReturn]
    log2: Callable[..., NoReturn]
    logical_not: Callable[..., NoReturn]
    reciprocal: Callable[..., NoReturn]
    rsqrt: Callable[..., NoReturn]
    sigmoid: Callable[..., NoReturn]
    __invert__: Callable[..., NoReturn]
