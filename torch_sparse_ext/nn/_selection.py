"""Which layers `sparsify` takes, and why it leaves the others."""

import weakref
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from . import _counterparts

LEAST_PERCENT = 30  # Of zeros. With fewer, a sparse layer is slower, and hardly smaller.

TIED = "a tied weight"
DOES_MORE = "a forward or a state of its own"
NOT_IN_MEMORY = "a weight that is not all in memory"

# For each dense layer that `sparsify` left because of its arguments: what the layer has.
LEFT_BY_ARGUMENTS: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()


def _memory_of(parameter: nn.Parameter) -> Any:
    has_memory = type(parameter) is nn.Parameter and parameter.layout == torch.strided
    return (parameter.device, (has_memory and parameter.data_ptr()) or id(parameter))


def tied_layers(model: nn.Module) -> set[str]:
    """The names of the dense layers whose weight another module has too."""
    users = Counter(
        _memory_of(parameter)
        for module in model.modules()
        for parameter in module.parameters(recurse=False)
    )
    return {
        name
        for name, module in model.named_modules()
        if _counterparts.is_dense_layer(module)
        and any(users[_memory_of(each)] > 1 for each in _counterparts.weight_parameters(module))
    }


def is_in_memory(parameter: Tensor) -> bool:
    is_whole = not nn.parameter.is_lazy(parameter) and type(parameter.data) is Tensor
    return is_whole and not parameter.is_meta


def obstacle(layer: nn.Module) -> str | None:
    """What a dense or sparse layer has that keeps it from being converted."""
    if _counterparts.does_more(layer):
        return DOES_MORE
    return None if all(map(is_in_memory, _counterparts.weight_parameters(layer))) else NOT_IN_MEMORY


def misfit(dense: nn.Module, sides: tuple[int, int]) -> str | None:
    rows, columns = _counterparts.shape_of_weight(dense)
    if rows % sides[0] or columns % sides[1]:
        return f"sizes that blocks of {sides[0]} x {sides[1]} do not divide"
    return None


@torch.no_grad()
def nothing_to_gain(dense: nn.Module, sides: tuple[int, int]) -> str | None:
    """What the layer has if it is not worth converting by default."""
    weight, mask = _counterparts.weight_and_mask(dense)
    kept = weight if mask is None else mask
    if sides != (1, 1):
        kept = (kept != 0).unflatten(1, (-1, sides[1])).unflatten(0, (-1, sides[0])).any(3).any(1)
    zeros = kept.numel() - int(kept.count_nonzero())
    if zeros == kept.numel():  # It is yet to be trained, as an adapter is.
        return "only zeros"
    if 100 * zeros < LEAST_PERCENT * kept.numel():
        what = "zeros" if sides == (1, 1) else f"zero blocks of {sides[0]} x {sides[1]}"
        return f"under {LEAST_PERCENT}% {what}"
    return None
