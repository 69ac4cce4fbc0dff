"""peft: LoRA on sparse layers, and adapters whose saved modules are dense or sparse."""

import functools
import sys
from collections.abc import Mapping
from typing import Any

from peft import LoraConfig, set_peft_model_state_dict
from peft.tuners import lora
from peft.utils.other import ModulesToSaveWrapper
from torch import Tensor, nn

from .._core import stored
from ..nn import _optimizers
from ..nn._counterparts import dense_counterpart
from ..nn._layers import SparseLinear
from ..nn._loading import swap_in_sparse_layers
from ..nn._places import Places


class SparseLora(lora.Linear):
    """An adapter has no zeros, so merging it makes the layer dense."""

    base_layer: Any

    def __init__(self, base_layer: Any, *arguments: Any, **options: Any) -> None:
        if base_layer.weight.ndim != 2:
            raise ValueError(
                f"LoRA expected a sparse layer of one matrix, got {list(base_layer.weight.shape)}"
            )
        try:
            super().__init__(base_layer, *arguments, **options)
        except (AttributeError, TypeError) as error:
            if not any(name in str(error) for name in ("SparseWeight", "RaggedSparse")):
                raise
            raise ValueError(
                "this kind of LoRA reads the base weight as a dense tensor; call "
                "torch_sparse_ext.nn.densify on the model first"
            ) from error
        self.fan_in_fan_out = False

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        names = self.active_adapters if adapter_names is None else adapter_names
        if isinstance(self.base_layer, SparseLinear) and any(name in self.lora_A for name in names):
            self.fan_in_fan_out = self.base_layer._dense_kind == "Conv1D"
            self.base_layer = dense_counterpart(self.base_layer)
        super().merge(safe_merge, adapter_names)


def _registering(initialize: Any) -> Any:
    """peft takes custom modules only from each config."""

    @functools.wraps(initialize)
    def initialize_and_register(config: Any) -> None:
        initialize(config)
        config._register_custom_module({SparseLinear: SparseLora})

    return initialize_and_register


def _match_layers(module: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Makes each of the module's layers dense or sparse, as it is in its `state`."""
    places = Places("set_peft_model_state_dict", module)
    for parameter in swap_in_sparse_layers(places, state):
        _optimizers.retire(parameter, places.caller)
    sparse = stored.layers_in(state)
    for name in places.names_of(lambda each: isinstance(each, SparseLinear)):
        if name not in sparse and f"{name}.weight".lstrip(".") in state:
            places.convert(name, dense_counterpart(places[name]))


@functools.wraps(set_peft_model_state_dict)
def _set_adapter_state(
    model: nn.Module,
    peft_model_state_dict: Mapping[str, Tensor],
    adapter_name: str = "default",
    *rest: Any,
    **options: Any,
) -> Any:
    """peft looks up the keys that its copy of a saved module has now."""
    for name, wrapper in model.named_modules():
        if isinstance(wrapper, ModulesToSaveWrapper) and adapter_name in wrapper.modules_to_save:
            prefix = f"{name}."
            own = {
                key.removeprefix(prefix): tensor
                for key, tensor in peft_model_state_dict.items()
                if key.startswith(prefix)
            }
            _match_layers(wrapper.modules_to_save[adapter_name], own)
    return set_peft_model_state_dict(model, peft_model_state_dict, adapter_name, *rest, **options)


for _name, _module in list(sys.modules.items()):  # Each has imported the function by name.
    if _name.partition(".")[0] == "peft" and "set_peft_model_state_dict" in vars(_module):
        vars(_module)["set_peft_model_state_dict"] = _set_adapter_state
LoraConfig.__post_init__ = _registering(LoraConfig.__post_init__)
