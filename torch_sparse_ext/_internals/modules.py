"""The insides of `torch.nn`."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import module as _every_module
from torch.nn.utils import prune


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
