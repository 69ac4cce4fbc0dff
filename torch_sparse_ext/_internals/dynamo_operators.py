"""A patch by which Dynamo asks a RaggedSparse for `+`, `@` and the like, as Python does.

Dynamo hands `r - x` to the reflected method of the tensor `x`, without asking `r`. For `@` it has
none, and would compute `x @ r`; under a torch.device mode it fails on the others. That of torch
2.11 also gives up on `r @ q`, `r *= 2` and `2 < r`.
"""

import operator
from numbers import Number
from types import ModuleType
from typing import Any

import torch

from .imports import when_imported

_ARITHMETIC = (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "matmul",
    "and",
    "or",
    "xor",
)
_MIRRORS = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
# For each operator, the methods of its left and of its right operand.
_SPECIAL_METHODS = {
    getattr(operator, f"__{prefix}{name}__"): (
        f"__{prefix * (name != 'matmul')}{name}__",
        f"__r{name}__",
    )
    for name in _ARITHMETIC
    for prefix in ("", "i")
} | {getattr(operator, name): (f"__{name}__", f"__{other}__") for name, other in _MIRRORS.items()}
_is_dynamo_patched = False


class AskedFirst:
    """Under torch.compile too, such an object's own operators come before a tensor's."""


def _patch_dynamo(module: ModuleType) -> None:
    global _is_dynamo_patched
    original: Any = getattr(module.BuiltinVariable, "call_function", None)

    def is_ours(variable: Any) -> bool:
        # Looking into a lazy variable would add a guard. Dynamo comes back once it has looked.
        return (
            variable.is_realized()
            and isinstance(variable, torch._dynamo.variables.UserDefinedObjectVariable)
            and isinstance(variable.value, AskedFirst)
        )

    def is_number(variable: Any) -> bool:
        if isinstance(variable, torch._dynamo.variables.ConstantVariable):
            return isinstance(variable.value, Number)
        return isinstance(variable, torch._dynamo.variables.SymNodeVariable)

    def call_function(builtin: Any, tracer: Any, args: Any, kwargs: Any) -> Any:
        if len(args) == 2 and (methods := _SPECIAL_METHODS.get(builtin.fn)):
            left, right = args
            if is_ours(left) and (right.is_tensor() or is_ours(right) or is_number(right)):
                return left.call_method(tracer, methods[0], [right], kwargs)
            if is_ours(right) and is_number(left):
                return right.call_method(tracer, methods[1], [left], kwargs)
        return original(builtin, tracer, args, kwargs)

    if original is not None:
        module.BuiltinVariable.call_function = call_function
        _is_dynamo_patched = True


when_imported("torch._dynamo.variables.builtin", _patch_dynamo)


def may_have_swapped_operands() -> bool:
    return torch.compiler.is_dynamo_compiling() and not _is_dynamo_patched
