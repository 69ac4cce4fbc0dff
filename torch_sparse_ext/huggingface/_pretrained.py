"""`save_pretrained` and `from_pretrained`, through transformers' interface for quantizers."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from .._core import stored as _stored
from ..nn import _counterparts
from ..nn._model_config import METHOD, record_sparse_layers
from ..nn._models import Places, empty_counterpart


@register_quantization_config(METHOD)
class SparseConfig(QuantizationConfigMixin):
    def __init__(self, layers: Sequence[str] = (), **others: Any) -> None:
        self.quant_method = METHOD
        self.layers = list(layers)


@register_quantizer(METHOD)
class SparseLoader(HfQuantizer):
    """Puts empty sparse layers into the model while that is on the meta device."""

    requires_calibration = True  # It only loads.
    is_trainable = True

    def is_serializable(self, *arguments: Any, **options: Any) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        self.places, self.names = Places("from_pretrained", model), set()
        base = f"{model.base_model_prefix}."
        for saved in self.quantization_config.layers:
            # The model may have another head than the saved one, or none.
            for name in (saved, saved.removeprefix(base), base + saved):
                if name in self.places and _counterparts.is_dense_layer(self.places[name]):
                    layer: Any = empty_counterpart(self.places[name], compact=False)
                    layer.weight._is_hf_initialized = True
                    layer.weight.format = layer.weight.format[:0]  # If it is missing, that shows.
                    self.places.replace(name, layer)
                    self.names.add(name)
                    break

    def param_needs_quantization(self, model: Any, param_name: str, **options: Any) -> bool:
        """Lets the arrays have any size."""
        return param_name.rpartition(".weight.")[0] in self.names

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> Any:
        for name in sorted(self.names):
            weight = self.places[name].weight
            state = weight.state_dict()  # transformers has put the arrays there unchecked.
            weight.compact = _stored.is_compact(weight.format)
            weight.values = torch.nn.Parameter(weight.values.new_empty(0))
            try:
                weight.load_state_dict(state, assign=True)
            except RuntimeError as error:
                raise RuntimeError(f"cannot load the sparse layer {name!r}: {error}") from error
        # Unlike a quantized model, it can be cast and trained.
        self.remove_quantization_config(model)
        for module in model.modules():
            if isinstance(module, PreTrainedModel):
                vars(module.config).pop("_is_quantized", None)
        self.places.finish()
        return model


def _recording(save: Any) -> Any:
    """`sparsify` has recorded the layers, unless it was given a part or they have changed since."""

    @functools.wraps(save)
    def save_pretrained(self: torch.nn.Module, *arguments: Any, **options: Any) -> Any:
        record_sparse_layers(self)
        return save(self, *arguments, **options)

    return save_pretrained


PreTrainedModel.save_pretrained = _recording(PreTrainedModel.save_pretrained)
