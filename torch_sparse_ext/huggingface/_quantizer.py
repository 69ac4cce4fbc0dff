"""Registers the method of a saved config, and tells `device_map` the sparse layers' true sizes."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..nn._transformers import METHOD
from . import _folders


@register_quantization_config(METHOD)
class SparseConfig(QuantizationConfigMixin):
    def __init__(self, layers: Sequence[str] = (), **others: Any) -> None:
        self.quant_method = METHOD
        self.layers = list(layers)


@register_quantizer(METHOD)
class SparseSizes(HfQuantizer):
    requires_calibration = True  # It converts nothing.
    is_trainable = True

    def is_serializable(self, *arguments: Any, **options: Any) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        self.files = options.get("checkpoint_files") or []

    def update_weight_conversions(self, conversions: list[Any], model: Any) -> list[Any]:
        """The last hook before the placement, and the first that knows how keys are renamed."""
        destinations = _folders.Destinations(model, conversions)
        self.arrays = {
            destinations.of(f"{layer.name}.weight")[0]: layer.arrays
            for layer in _folders.take_layers(_folders.read(self.files, "meta"))
        }
        return conversions

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        """The model's layers are still dense, and on the meta device."""
        if param_name not in self.arrays:
            return param.element_size()
        nbytes = sum(
            array.numel() * (param if key == "values" else array).element_size()
            for key, array in self.arrays[param_name].items()
        )
        return nbytes / max(param.numel(), 1)

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> Any:
        """Unlike a quantized model, it can be cast and trained."""
        self.remove_quantization_config(model)
        for module in model.modules():
            if isinstance(module, PreTrainedModel):
                vars(module.config).pop("_is_quantized", None)
        return model
