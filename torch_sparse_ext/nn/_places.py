"""Finds a model's layers, and puts others in their places."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from . import _optimizers
from ._layers import SparseLinear
from ._steps import commit


class Places:
    """Where a model's layers are. It holds none of them, so a replaced one is freed at once."""

    def __init__(self, caller: str, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(
                f"sparse_ext::{caller}: expected model to be a module, got {type(model).__name__}"
            )
        self.caller, self.model = caller, model
        by_module: dict[int, list[str]] = {}
        self._aliases = {}
        for name, module in model.named_modules(remove_duplicate=False):
            self._aliases[name] = by_module.setdefault(id(module), [])
            self._aliases[name].append(name)

    def __contains__(self, name: str) -> bool:
        return name in self._aliases

    def __getitem__(self, name: str) -> Any:
        return self.model.get_submodule(name)

    def names_of(self, is_wanted: Callable[[Any], bool]) -> list[str]:
        return [name for name, module in self.model.named_modules() if is_wanted(module)]

    def replace(self, name: str, layer: nn.Module) -> list[nn.Parameter]:
        """Wherever the model uses it. Returns the Parameters that have left the model."""
        kept = {id(each) for each in layer.parameters()}
        gone = [each for each in self[name].parameters() if id(each) not in kept]
        if name:
            places = (alias.rpartition(".") for alias in self._aliases[name])
            steps: list[tuple[Any, ...]] = [
                (self[parent], child, layer) for parent, _, child in places
            ]
        else:
            steps = [(self.model, "__class__", type(layer)), (self.model, "__dict__", vars(layer))]
        commit([functools.partial(setattr, *step) for step in steps])
        return gone

    def convert(self, name: str, layer: nn.Module) -> None:
        """Replaces for good: an optimizer that holds the old weight then raises an error."""
        for parameter in self.replace(name, layer):
            _optimizers.retire(parameter, self.caller)

    def finish(self) -> None:
        """After the last replacement."""
        for name in self.names_of(lambda module: isinstance(module, nn.TransformerEncoder)):
            # It asks only its first layer whether all can take a nested tensor.
            encoder = self[name]
            sparse = [
                any(isinstance(each, SparseLinear) for each in layer.modules())
                for layer in encoder.layers
            ]
            if any(sparse) and not sparse[0]:
                encoder.use_nested_tensor = False
