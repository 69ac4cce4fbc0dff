"""What a transformers model with sparse layers needs even without torch_sparse_ext.huggingface:
that the folders it saves cannot be loaded wrongly, and that its head can be resized.
"""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch

from .._core import stored
from .._internals.imports import when_imported
from ._counterparts import dense_counterpart
from ._first_layer import on_first_layer
from ._layers import SparseLinear

METHOD = "torch_sparse_ext"  # Of the `quantization_config`.


@contextlib.contextmanager
def _marked(config: Any, layers: list[str]) -> Iterator[None]:
    """The config that is saved lists the layers, and makes stock transformers raise our notice."""
    settings = vars(config)
    listed = settings.get("quantization_config")
    if isinstance(listed, dict) and listed.get("quant_method") == METHOD:
        del settings["quantization_config"]  # It is from the folder that the config was read from.
    marks: dict[str, Any] = {"experts_implementation": stored.NOTICE} if layers else {}
    if layers and settings.get("quantization_config") is None:
        marks["quantization_config"] = {"quant_method": METHOD, "layers": layers}
    before = {name: settings[name] for name in marks if name in settings}
    try:
        settings.update(marks)
        yield
    finally:
        for name in marks:
            settings.pop(name, None)
        settings.update(before)


def _are_only_renamed(modeling: Any, model: Any, layers: list[str]) -> bool:
    """Whether transformers' way back to the original format keeps each layer's arrays together.

    Its converters, which fuse, split or permute dense weights, would also take the arrays.
    """
    endings = ["", *(f".{key}" for key in stored.KEYS)]
    probes = {
        f"{layer}.weight{ending}": torch.empty(0, device="meta")
        for layer in layers
        for ending in endings
    }
    try:
        reverted = modeling.revert_weight_conversion(model, dict(probes))
    except Exception:  # A converter can fail in any way on what is not its weight.
        return False
    names = {id(tensor): name for name, tensor in reverted.items()}
    return all(
        (key := names.get(id(probes[f"{layer}.weight"]), "")).endswith(".weight")
        and names.get(id(probes[f"{layer}.weight{ending}"])) == key + ending
        for layer in layers
        for ending in endings
    )


def _saving_safely(modeling: Any, save: Any) -> Any:
    @functools.wraps(save)
    def save_pretrained(self: Any, *arguments: Any, **options: Any) -> Any:
        modules = self.named_modules(remove_duplicate=False)
        layers = {name: module for name, module in modules if isinstance(module, SparseLinear)}
        if not layers or getattr(self, "_hf_peft_config_loaded", False):  # It saves the adapter.
            with _marked(self.config, []):
                return save(self, *arguments, **options)
        given = inspect.signature(save).bind(self, *arguments, **options)
        state = given.arguments.get("state_dict")
        state = dict(self.state_dict() if state is None else state)
        is_original = given.arguments.get("save_original_format", True) and _are_only_renamed(
            modeling, self, list(layers)
        )
        notices = {id(layer): stored.notice(not is_original) for layer in layers.values()}
        for name in layers.keys() & set(stored.layers_in(state)):
            state[f"{name}.weight"] = notices[id(layers[name])]
        given.arguments.update(state_dict=state, save_original_format=is_original)
        with _marked(self.config, list(layers)):
            return save(*given.args, **given.kwargs)

    return save_pretrained


def _resizing_densely(resize: Any) -> Any:
    """New tokens get dense rows, so the new head is dense."""

    @functools.wraps(resize)
    def resized(
        self: Any, head: Any, new_num_tokens: Any = None, *rest: Any, **options: Any
    ) -> Any:
        if isinstance(head, SparseLinear) and new_num_tokens not in (None, head.out_features):
            head = dense_counterpart(head)
        return resize(self, head, new_num_tokens, *rest, **options)

    return resized


def _patch(modeling: Any) -> None:
    kind = modeling.PreTrainedModel
    kind.save_pretrained = _saving_safely(modeling, kind.save_pretrained)
    kind._get_resized_lm_head = _resizing_densely(kind._get_resized_lm_head)


on_first_layer(lambda: when_imported("transformers.modeling_utils", _patch))
