"""What eager code has to tell Dynamo and the fake tensors."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

F = TypeVar("F", bound=Callable[..., Any])


def _run_by_dynamo(function: F) -> F:
    """Like `torch.compiler.assume_constant_result`, which would import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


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


def outside_dynamo(function: F) -> F:
    """Like `torch.compiler.disable`, which would import Dynamo at once."""
    return torch._disable_dynamo(function)  # type: ignore[return-value]


def allow_unused(size: Any) -> None:
    """Dynamo takes a composite for one operator, and would refuse a size that none of its results
    has.
    """
    size.node.shape_env.ignorable_fresh_unbacked_symbols.append(size.node.expr)
