"""Finds the sparse layers in a checkpoint's tensors, and where `from_pretrained` would put each."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import modeling_utils
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from .._core import stored
from .._migrations import fused_layers
from .._ragged.array import RaggedSparse


def read(files: Iterable[str], device: str, **options: Any) -> dict[str, Tensor]:
    """On "meta" only the headers are read, and on "cpu" the files are mapped."""
    return {
        key: tensor
        for file in files
        for key, tensor in modeling_utils.load_state_dict(file, device, **options).items()
    }


@dataclass
class SavedLayer:
    name: str
    arrays: dict[str, Tensor]
    notice: Tensor | None

    def weight(self) -> RaggedSparse:
        try:
            if "format" in self.arrays and fused_layers.is_fused(self.arrays):
                return fused_layers.unfused(self.arrays)
            return RaggedSparse(*stored.arguments(self.arrays, stored.COMPACT))
        except (RuntimeError, IndexError) as error:
            raise RuntimeError(f"cannot load the sparse layer {self.name!r}: {error}") from error


def take_layers(state: dict[str, Tensor]) -> list[SavedLayer]:
    """Removes them from `state`. Any one key shows a layer, so that a damaged one is not missed."""
    endings = [f".weight.{key}" for key in ("compressed_indices", "plain_indices")]
    names = {key.rpartition(".weight.")[0] for key in state if key.endswith(tuple(endings))}
    return [
        SavedLayer(
            name,
            {
                key: state.pop(f"{name}.weight.{key}")
                for key in stored.KEYS
                if f"{name}.weight.{key}" in state
            },
            state.pop(f"{name}.weight", None),
        )
        for name in sorted(names)
    ]


class Destinations:
    """Where a checkpoint's keys go in a model, by the rules of transformers' own loader."""

    def __init__(self, model: Any, conversions: list[Any]) -> None:
        self.keys, self.prefix = model.state_dict(), model.base_model_prefix
        for name in stored.layers_in(list(self.keys)):
            self.keys[f"{name}.weight"] = self.keys[f"{name}.weight.values"]
        self.renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        self.converters = [each for each in conversions if isinstance(each, WeightConverter)]

    def of(self, key: str) -> tuple[str | None, bool]:
        """The model's key, if it has one, and whether a converter changes the tensor."""
        target, converter = rename_source_key(
            key, self.renamings, self.converters, self.prefix, self.keys
        )
        if target not in self.keys and key in self.keys:
            target, converter = rename_source_key(key, [], [], self.prefix, self.keys)
        if target not in self.keys and key.endswith(".weight"):
            # An adapter's keys are renamed only as the model has them, which may be sparse.
            values, _ = self.of(f"{key}.values")
            return values and values.removesuffix(".values"), False
        return target if target in self.keys else None, converter is not None


def conversions_for(
    model: Any, conversions: list[Any], state: Mapping[str, Tensor], layers: list[SavedLayer]
) -> list[Any]:
    """A folder that has the model's own tensors must not be converted again. It is renamed only for
    another class of model.
    """
    notices = [layer.notice for layer in layers if layer.notice is not None]
    if not notices or not notices[0][-1]:
        return conversions
    as_they_are = Destinations(model, [])
    keys = [*state, *(f"{layer.name}.weight" for layer in layers)]
    if all(as_they_are.of(key)[0] for key in keys):
        return []
    return [each for each in conversions if not isinstance(each, WeightConverter)]
