"""LoRA on sparse layers, through peft's interface for custom modules."""

import functools
from typing import Any

from peft import LoraConfig
from peft.tuners import lora

from ..nn._counterparts import dense_counterpart
from ..nn._layers import SparseLinear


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
            if "SparseWeight" not in str(error):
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


LoraConfig.__post_init__ = _registering(LoraConfig.__post_init__)
