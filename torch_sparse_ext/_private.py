"""Every use of torch's Python internals. Each says why nothing public will do, and
test/test_private_api.py fails if torch changes what it relies on.
"""

import operator
import sys
import warnings
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.modules import module as _every_module
from torch.utils import _pytree

F = TypeVar("F", bound=Callable[..., Any])

# Where torch.func takes a composite operator apart, before it wraps or maps any argument.
COMPOSITE_KEYS = ("CompositeImplicitAutograd", "FuncTorchDynamicLayerFrontMode")

# c10::Layout's. An operator takes one in a fraction of the time that it takes for a torch.layout.
LAYOUT_NUMBERS = {
    torch.sparse_csr: 2,
    torch.sparse_csc: 4,
    torch.sparse_bsr: 5,
    torch.sparse_bsc: 6,
}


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


def require_equal(a: Tensor, b: Tensor, message: str) -> None:
    """A check that can be traced, and for which the host does not wait."""
    if a.shape != b.shape:
        raise RuntimeError(message)
    while not torch.compiler.is_compiling() and torch._C._functorch.is_batchedtensor(a):
        a = torch._C._functorch.get_unwrapped(a).movedim(torch._C._functorch.maybe_get_bdim(a), 0)
    torch._assert_async((a == b.to(a.device)).all(), message)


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


# Dynamo sends `a @ b` to __torch_function__. Where `a` is no tensor it swaps the operands, and
# looks up the reflected method in a table that lacks `@`, so it would compute `b @ a`.
_TABLE_MODULE = "torch._dynamo.variables.builtin"
_is_table_complete = False


def _reflected_matmul(right: Any, left: Any) -> Any:
    if hasattr(type(left), "__torch_function__") and hasattr(type(left), "__matmul__"):
        return left.__matmul__(right)
    return Tensor.__rmatmul__(right, left)


def _complete_table(module: ModuleType) -> None:
    global _is_table_complete
    table = getattr(module, "BUILTIN_TO_TENSOR_RFN_MAP", None)
    if table is not None:
        table[operator.matmul] = table[operator.imatmul] = _reflected_matmul
        _is_table_complete = True


class _TableFinder:
    """Completes the table when Dynamo is imported, which takes seconds and may never happen."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _TABLE_MODULE else None
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_complete(module: ModuleType) -> None:
                execute(module)
                _complete_table(module)

            spec.loader.exec_module = execute_and_complete  # type: ignore[method-assign]
        return spec


if _TABLE_MODULE in sys.modules:
    _complete_table(sys.modules[_TABLE_MODULE])
else:
    sys.meta_path.insert(0, _TableFinder())


def matmul_operands(function: object, args: Sequence[Any]) -> Sequence[Any] | None:
    """(left, right) if `function` is a matrix product, and their order is certain."""
    if torch.compiler.is_dynamo_compiling() and not _is_table_complete:
        return None
    if function in (Tensor.__rmatmul__, _reflected_matmul):
        return args[::-1]
    is_product = function in (torch.matmul, Tensor.matmul, Tensor.__matmul__, operator.matmul)
    return args if is_product else None
