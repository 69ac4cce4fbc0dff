"""Every use of torch's Python internals. Each says why nothing public will do, and
test/integration/test_private_api.py fails if torch changes what it relies on.
"""

import operator
import sys
import warnings
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from numbers import Number
from types import FunctionType, ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.modules import module as _every_module
from torch.nn.utils import prune
from torch.utils import _pytree
from torch.utils.data._utils.collate import default_collate_fn_map

F = TypeVar("F", bound=Callable[..., Any])

# Where torch.func takes a composite operator apart, before it wraps or maps any argument.
COMPOSITE_KEYS = ("CompositeImplicitAutograd", "FuncTorchDynamicLayerFrontMode")

_LAYOUT_NUMBERS = {
    torch.sparse_csr: 2,
    torch.sparse_csc: 4,
    torch.sparse_bsr: 5,
    torch.sparse_bsc: 6,
}


def layout_number(layout: torch.layout) -> Any:
    """c10::Layout's. An operator takes one in a fraction of the time that a torch.layout takes."""
    return _LAYOUT_NUMBERS.get(layout, layout)


def register_collation(kind: type, collate: Callable[[Any], Any]) -> None:
    """torch documents this table, in a private module."""
    default_collate_fn_map[kind] = lambda batch, **_: collate(batch)


def register_pytree(
    kind: type,
    names: Sequence[str],
    context_of: Callable[[Any], Any],
    build: Callable[[list[Any], Any], Any],
) -> None:
    """The public way takes only dataclasses, and would rebuild one through its checks."""
    _pytree.register_pytree_node(
        kind,
        lambda node: ([getattr(node, name) for name in names], context_of(node)),
        lambda leaves, context: build(list(leaves), context),
        serialized_type_name=f"{kind.__module__}.{kind.__name__}",
        flatten_with_keys_fn=lambda node: (
            [(_pytree.GetAttrKey(name), getattr(node, name)) for name in names],
            context_of(node),
        ),
    )


def coo_arrays(coo: Tensor) -> tuple[Tensor, Tensor]:
    """Indices and values. The public accessors refuse an uncoalesced tensor."""
    return coo._indices(), coo._values()


def version_of(tensor: Tensor) -> int | None:
    """What shows a change in place without reading the tensor. An inference tensor has none."""
    return None if tensor.is_inference() else tensor._version


def is_transformed(tensor: Any) -> bool:
    """Whether torch.func or forward mode has hold of it."""
    return isinstance(tensor, Tensor) and (
        torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        or (
            torch.autograd.forward_ad._current_level >= 0
            and tensor.layout == torch.strided
            and torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None
        )
    )


def require(condition: bool, message: str) -> None:
    """The only way to state a fact about sizes that depend on data, when they are traced."""
    if torch.compiler.is_compiling():
        torch._check(condition)
    elif not condition:
        raise RuntimeError(message)


def has_data(tensor: Tensor) -> bool:
    """Whether it is neither traced, transformed nor on the meta device."""
    return (
        not torch.compiler.is_compiling()
        and type(tensor) in (Tensor, torch.nn.Parameter)
        and not tensor.is_meta
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    )


def require_all(flags: Tensor, message: str) -> None:
    """A check that can be traced, and for which the host does not wait."""
    while not torch.compiler.is_compiling() and torch._C._functorch.is_functorch_wrapped_tensor(
        flags
    ):
        flags = torch._C._functorch.get_unwrapped(flags)
    torch._assert_async(flags.all(), message)


def require_equal(a: Tensor, b: Tensor, message: str) -> None:
    if a.shape != b.shape:
        raise RuntimeError(message)
    require_all(a == b.to(a.device), message)


def plain_child(module: torch.nn.Module, name: str, kind: type) -> Any:
    """That child if calling it would run the `forward` of `kind` and nothing else, or else None."""
    child: Any = module._modules.get(name)
    is_kind = type(child) is kind
    is_plain = is_kind and not (
        child._forward_hooks
        or child._forward_pre_hooks
        or child._backward_hooks
        or child._backward_pre_hooks
        or _every_module._global_forward_hooks
        or _every_module._global_forward_pre_hooks
        or "forward" in child.__dict__
    )
    return child if is_plain else None


def tensors_of(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its parameters, and its buffers. `getattr` finds one only after a search that fails."""
    return module._parameters, module._buffers


def carry_over(old: torch.nn.Module, new: torch.nn.Module) -> None:
    """Gives a module's replacement its hooks, but for those of pruning, and what others have noted
    on it. torch lets no one list hooks.
    """
    for name, member in vars(old).items():
        if name.startswith(("_forward_", "_backward_", "_is_full_backward")):
            if name == "_forward_pre_hooks" and prune.is_pruned(old):
                hooks = member.items()
                member = type(member)(
                    h for h in hooks if not isinstance(h[1], prune.BasePruningMethod)
                )
            vars(new)[name] = member
        elif not hasattr(new, name) and not isinstance(member, Tensor):
            vars(new)[name] = member


def _without_overrides(function: Any) -> Callable[..., Any]:
    """The body of one of torch's Python functions, whose own calls still see `__torch_function__`.
    torch 2.11 has no `redispatch_function`.
    """
    names = {**function.__globals__, "has_torch_function": lambda _: False}
    del names["__name__"]  # By which Dynamo would find the original globals.
    return FunctionType(function.__code__.replace(), names, None, function.__defaults__)


multi_head_attention = _without_overrides(torch.nn.functional.multi_head_attention_forward)


class Module(torch.nn.Module):
    """Lets a module wrap its own loading and conversion, where torch's hooks cannot."""

    def _load(
        self, state: dict[str, Any], prefix: str, assign: bool, load: Callable[[], bool]
    ) -> None:
        """`load` does what torch would, and tells whether it could."""
        load()

    def _convert(self, convert: Callable[[Tensor], Tensor], apply: Callable[..., Any]) -> None:
        """`apply(convert)` does what torch would in `to`, `type`, `to_empty` and the like."""
        apply(convert)

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *rest: Any) -> None:
        def load() -> bool:
            errors = len(rest[-1])
            torch.nn.Module._load_from_state_dict(self, state, prefix, metadata, *rest)
            return len(rest[-1]) == errors

        self._load(state, prefix, metadata.get("assign_to_params_buffers", False), load)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        self._convert(fn, lambda convert: torch.nn.Module._apply(self, convert, recurse))
        return self


def _run_by_dynamo(function: F) -> F:
    """Like `torch.compiler.assume_constant_result`, which would import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@_run_by_dynamo
def warn(message: str) -> None:
    """Under torch.compile it warns while tracing, where `warnings.warn` would break the graph."""
    warnings.warn(message, stacklevel=3)


@_run_by_dynamo
def is_exporting() -> bool:
    """Traced by the Dynamo of torch 2.11, torch's function is true for any compilation."""
    return torch.compiler.is_exporting()


_patches: list[Any] = []


@_run_by_dynamo
def _let_modules_vary() -> None:
    patch = torch._dynamo.config.patch(
        force_parameter_static_shapes=False,
        force_nn_module_property_static_shapes=False,
        allow_unspec_int_on_nn_module=True,
    )
    patch.__enter__()
    _patches.append(patch)


@_run_by_dynamo
def _restore_settings() -> None:
    _patches.pop().__exit__(None, None, None)


def let_sizes_vary(module: torch.nn.Module, *names: str) -> None:
    """Under torch.compile, treats these tensors and shapes of a module like a function's arguments.

    Dynamo fixes a module's sizes at its first look, and its settings for that cover all modules.
    """
    if torch.compiler.is_dynamo_compiling() and not is_exporting():
        _let_modules_vary()
        for name in names:
            member = getattr(module, name)
            if member is not None:
                for size in member.shape if isinstance(member, Tensor) else member:
                    torch.sym_int(size)
        _restore_settings()


def allow_unused(size: Any) -> None:
    """Dynamo takes a composite for one operator, and would refuse a size that none of its results
    has.
    """
    size.node.shape_env.ignorable_fresh_unbacked_symbols.append(size.node.expr)


# Dynamo hands `r - x` to the reflected method of the tensor `x`, without asking `r`. For `@` it has
# none, and would compute `x @ r`; under a torch.device mode it fails on the others. That of torch
# 2.11 also gives up on `r @ q`, `r *= 2` and `2 < r`.
_DYNAMO_MODULE = "torch._dynamo.variables.builtin"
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
    getattr(operator, f"__{prefix}{name}__"): (f"__{name}__", f"__r{name}__")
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


class _DynamoFinder:
    """Patches Dynamo when it is imported, which takes seconds and may never happen."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _DYNAMO_MODULE else None
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                _patch_dynamo(module)

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


if _DYNAMO_MODULE in sys.modules:
    _patch_dynamo(sys.modules[_DYNAMO_MODULE])
else:
    sys.meta_path.insert(0, _DynamoFinder())


def may_have_swapped_operands() -> bool:
    return torch.compiler.is_dynamo_compiling() and not _is_dynamo_patched
