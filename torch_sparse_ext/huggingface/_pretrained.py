"""Makes `from_pretrained`, and `load_state_dict` as `Trainer` calls it, load sparse layers.

The checkpoint's tensors say which layers are sparse, so the config may be any. transformers loads
everything else.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import build_glob_alternation
from transformers.integrations.accelerate import get_device

from .._core import stored
from .._ragged.array import RaggedSparse
from ..nn import _counterparts, _loading
from ..nn._layers import SparseLinear
from ..nn._places import Places
from ..nn._weight import SparseWeight
from . import _folders


def _dtype_for(key: str, layer: nn.Module, config: Any) -> torch.dtype:
    for pattern, dtype in (config.dtype_plan or {}).items():
        if build_glob_alternation([pattern])[0].search(key):
            return dtype
    return _counterparts.weight_parameters(layer)[0].dtype


def _can_be_sparse(places: Places, key: str, weight: RaggedSparse) -> bool:
    """Whether the model has a plain, untied layer of the weight's shape there."""
    name = key.removesuffix(".weight")
    tied = getattr(places.model, "all_tied_weights_keys", {})
    if name not in places or key in tied or key in tied.values():
        return False
    layer = places[name]
    if isinstance(layer, SparseLinear):
        return layer.weight.shape == weight.shape
    is_plain = _counterparts.is_dense_layer(layer) and not _counterparts.does_more(layer)
    return is_plain and _counterparts.shape_of_weight(layer) == weight.shape


def _put_in(places: Places, key: str, weight: RaggedSparse, is_compact: bool, config: Any) -> None:
    name = key.removesuffix(".weight")
    layer, device = places[name], get_device(config.device_map or {"": "cpu"}, key)
    if device == "disk" or config.device_mesh is not None:
        raise RuntimeError(
            f"sparse_ext::from_pretrained: offloading to disk and sharding are not supported for "
            f"the sparse layer {name!r}; give it a device of its own in device_map"
        )
    weight = weight.to(device, _dtype_for(key, layer, config))
    if isinstance(layer, SparseLinear):
        layer.weight = SparseWeight(weight, compact=is_compact)
    else:
        places.convert(name, _counterparts.sparse_counterpart(layer, weight, is_compact))
    for loaded in (places[name].weight, *places[name].weight.state_dict(keep_vars=True).values()):
        loaded._is_hf_initialized = True


def _as_dense(places: Places, key: str, weight: RaggedSparse) -> Tensor:
    name = key.removesuffix(".weight")
    is_transposed = name in places and _counterparts.is_conv1d(places[name])
    return weight.mT.to_dense() if is_transposed else weight.to_dense()


def _load_sparse_layers(model: Any, state: dict[str, Tensor], config: Any) -> tuple[Any, set[str]]:
    """Leaves the rest in `state`. Returns the config for loading that, and the finished keys."""
    places, layers, done = Places("from_pretrained", model), _folders.take_layers(state), set()
    conversions = _folders.conversions_for(model, config.weight_mapping or [], state, layers)
    destinations = _folders.Destinations(model, conversions)
    for saved in layers:
        key, is_converted = destinations.of(f"{saved.name}.weight")
        weight = saved.weight()
        if key is None:  # transformers reports it, and reads nothing of it.
            state[f"{saved.name}.weight"] = torch.empty(weight.shape, device="meta")
        elif not is_converted and _can_be_sparse(places, key, weight):
            _put_in(places, key, weight, stored.is_compact(saved.arrays["format"]), config)
            done |= {f"{key}.{name}" for name in stored.KEYS}
        else:  # transformers converts it, ties it or reports its size, as for a dense model.
            state[f"{saved.name}.weight"] = _as_dense(places, key, weight)
    sources = {destinations.of(key)[0]: key for key in state}
    for name in places.names_of(lambda module: isinstance(module, SparseLinear)):
        if source := sources.get(f"{name}.weight"):  # As when an adapter brings a dense head.
            places.convert(name, _counterparts.dense_counterpart(places[name]))
            state[f"{name}.weight"] = state.pop(source)
    places.finish()
    return dataclasses.replace(config, weight_mapping=conversions), done


def _with_sparse_layers(load: Any) -> Any:
    @functools.wraps(load)
    def load_pretrained_model(
        model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, **options: Any
    ) -> Any:
        def tensors_on(device: str) -> dict[str, Tensor]:
            if state_dict is not None:
                return dict(state_dict)
            ways = {name: getattr(load_config, name) for name in ("weights_only", "disable_mmap")}
            return _folders.read(checkpoint_files or [], device, **ways)

        is_sparse = any(isinstance(module, SparseLinear) for module in model.modules())
        if not is_sparse and not _folders.take_layers(tensors_on("meta")):
            return load(model, state_dict, checkpoint_files, load_config, **options)
        state = tensors_on("cpu")
        config, done = _load_sparse_layers(model, state, load_config)
        report, offloaded = load(model, state, checkpoint_files, config, **options)
        report.missing_keys -= done
        return report, offloaded

    return staticmethod(load_pretrained_model)


def _without_our_notice(choose: Any) -> Any:
    @functools.wraps(choose)
    def get_correct_experts_implementation(self: Any, requested_experts: Any) -> Any:
        return choose(self, None if requested_experts == stored.NOTICE else requested_experts)

    return get_correct_experts_implementation


def _load_state_dict(
    self: nn.Module, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
) -> Any:
    if isinstance(state_dict, Mapping) and _loading.dense_layers_for(
        Places("load_state_dict", self), state_dict
    ):
        return _loading.load_state_dict(self, state_dict, strict=strict, assign=assign)
    return super(PreTrainedModel, self).load_state_dict(state_dict, strict, assign)


PreTrainedModel._load_pretrained_model = _with_sparse_layers(PreTrainedModel._load_pretrained_model)
PreTrainedModel.get_correct_experts_implementation = _without_our_notice(
    PreTrainedModel.get_correct_experts_implementation
)
PreTrainedModel.load_state_dict = _load_state_dict
