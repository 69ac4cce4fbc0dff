"""The insides of `torch.nn`."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import module as _every_module
from torch.nn.utils import prune


def runs_only_forward(module: torch.nn.Module, kind: type) -> bool:
    """Whether a call would run the `forward` of `kind` and nothing else. No one can list hooks."""
    return type(module) is kind and not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or _every_module._global_forward_hooks
        or _every_module._global_forward_pre_hooks
        or "forward" in module.__dict__
    )


def tables_of(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """Its parameters, buffers and children. `getattr` finds one only after a search that fails."""
    return module._parameters, module._buffers, module._modules


def set_data(parameter: Tensor, data: Tensor, grad: Tensor | None) -> None:
    """Gives a Parameter data of any shape. It stays the same object, in its optimizers too."""
    parameter.grad = None
    if data.shape != parameter.shape:
        drop_accumulator(parameter)  # It remembers the shape for as long as an old graph lives.
    parameter.data = data
    parameter.grad = grad


_EMPTY = {dtype: torch.empty(0, dtype=dtype, device="cpu") for dtype in (torch.half, torch.float)}


def drop_accumulator(parameter: Tensor) -> None:
    """Later graphs get a new node that accumulates into it. Only a change of dtype does that."""
    if parameter.requires_grad and not parameter.is_inference() and not parameter.is_meta:
        data = parameter.data
        try:
            parameter.data = _EMPTY[torch.half if data.dtype != torch.half else torch.float]
        finally:
            parameter.data = data


def redirect_truncated_normal(values_of: Callable[[Any], Tensor]) -> None:
    """`trunc_normal_`, which asks no __torch_function__, then draws into `values_of(tensor)`."""
    draw = torch.nn.init._no_grad_trunc_normal_

    def draw_into_values(tensor: Any, *arguments: Any, **options: Any) -> Any:
        draw(values_of(tensor), *arguments, **options)
        return tensor

    torch.nn.init._no_grad_trunc_normal_ = draw_into_values


def carry_over(old: torch.nn.Module, new: torch.nn.Module) -> None:
    """Gives a module's replacement its hooks, but for those of pruning, and the attributes that
    others have set on it, but for its own bound methods. torch lets no one list hooks.
    """
    for name, member in vars(old).items():
        if name.startswith(("_forward_", "_backward_", "_is_full_backward")):
            if name == "_forward_pre_hooks" and prune.is_pruned(old):
                hooks = member.items()
                member = type(member)(
                    h for h in hooks if not isinstance(h[1], prune.BasePruningMethod)
                )
            vars(new)[name] = member
        elif (
            not hasattr(new, name)
            and not isinstance(member, Tensor)
            and getattr(member, "__self__", None) is not old
        ):
            vars(new)[name] = member


def _without_overrides(function: Any) -> Callable[..., Any]:
    """The body of one of torch's Python functions, whose own calls still see `__torch_function__`.
    torch 2.11 has no `redispatch_function`.
    """
    names = {**function.__globals__, "has_torch_function": lambda _: False}
    del names["__name__"]  # By which Dynamo would find the original globals.
    return FunctionType(function.__code__.replace(), names, None, function.__defaults__)


multi_head_attention = _without_overrides(torch.nn.functional.multi_head_attention_forward)


LOADED = object()  # In a state dict, in place of a tensor that a module has loaded by itself.


class Module(torch.nn.Module):
    """Lets a module wrap its own loading and conversion, where torch's hooks cannot."""

    def _load(self, state: dict[str, Any], prefix: str, assign: bool) -> None:
        """Runs before torch's loading, which skips whatever this replaces by LOADED in `state`."""

    def _convert(self, convert: Callable[[Tensor], Tensor], apply: Callable[..., Any]) -> None:
        """`apply(convert)` does what torch would in `to`, `type`, `to_empty` and the like."""
        apply(convert)

    def _load_from_state_dict(
        self, state: Any, prefix: str, metadata: Any, strict: bool, missing: Any, *rest: Any
    ) -> None:
        self._load(state, prefix, metadata.get("assign_to_params_buffers", False))
        own = [prefix + name for name in (*self._parameters, *self._buffers)]
        loaded = [key for key in own if state.get(key) is LOADED]
        for key in loaded:
            del state[key]
        absent: list[str] = []
        super()._load_from_state_dict(state, prefix, metadata, strict, absent, *rest)
        missing += [key for key in absent if key not in loaded]

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        self._convert(fn, lambda convert: torch.nn.Module._apply(self, convert, recurse))
        return self
