"""The stored form of a RaggedSparse, shared by pickles and state dicts. See docs/saving.md."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from . import packing
from .formats import BLOCKED, LAYOUTS, Format

PLAIN, COMPACT = 1, 2  # The versions. Only a module's state can be compact.
ARRAYS = ("compressed_indices", "plain_indices", "values")
KEYS = ("format", *ARRAYS)
HAS_TRUE_SHAPE = "has_true_shape"  # One more key in the pickle of a mask in blocks.
NOTICE = "This model has sparse layers: import torch_sparse_ext.huggingface before you load it"


def header(shape: Sequence[int], layout: torch.layout, version: int = PLAIN) -> list[int]:
    return [version, LAYOUTS.index(layout), *shape]


def layers_in(state: Iterable[str]) -> list[str]:
    """The names of the sparse layers in a state dict. That of a model that is one layer is ""."""
    ending = ".weight.format"
    return [f".{key}".removesuffix(ending)[1:] for key in state if f".{key}".endswith(ending)]


def notice(has_model_keys: bool) -> Tensor:
    """What `save_pretrained` puts under a sparse layer's dense key, where no dense layer takes it.

    Its last byte tells whether the folder's keys and tensors are the model's own, with none of
    transformers' conversions undone.
    """
    return torch.tensor([*NOTICE.encode(), has_model_keys], dtype=torch.uint8, device="cpu")


def is_notice(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and tensor.dtype == torch.uint8 and tensor.dim() == 1


def is_compact(format: Any) -> bool:
    """Whether a stored header, which may be damaged, says so."""
    return (
        isinstance(format, Tensor)
        and not format.is_meta
        and format.flatten()[:1].tolist() == [COMPACT]
    )


def arguments(
    stored: Mapping[str, Any], newest: int = PLAIN
) -> tuple[Tensor, Tensor, Tensor, list[int], torch.layout]:
    """The arguments for RaggedSparse, which checks the rest."""
    if not isinstance(stored, Mapping):
        raise _damaged(f"expected a dict, got {type(stored).__name__}")
    fields = stored.get("format")
    if isinstance(fields, Tensor) and not fields.is_meta:
        fields = fields.tolist()
    if not isinstance(fields, list) or len(fields) < 2 or not all(map(_is_int64, fields)):
        raise _damaged(f"expected 'format' to be [version, layout, *shape], got {fields!r}")
    version, layout, *shape = map(int, fields)
    if version > newest:
        raise RuntimeError(
            f"this RaggedSparse was saved in format version {version}, and this torch_sparse_ext "
            f"reads up to version {newest}: upgrade it"
        )
    if version < 1 or not 1 <= layout < len(LAYOUTS):
        raise _damaged(
            f"expected a version from 1 on and a layout from 1 to 4, got {version} and {layout}"
        )
    for key in ARRAYS:
        if not isinstance(stored.get(key), Tensor):
            raise _damaged(f"expected {key!r} to be a tensor, got {type(stored.get(key)).__name__}")
    compressed, plain, values = (stored[key] for key in ARRAYS)
    if version == COMPACT:
        compressed, plain = _unpacked(compressed, plain, values, shape, LAYOUTS[layout])
    return compressed, plain, values, shape, LAYOUTS[layout]


def _unpacked(
    compressed: Tensor, plain: Tensor, values: Tensor, shape: list[int], layout: torch.layout
) -> tuple[Tensor, Tensor]:
    leading = 3 if layout in BLOCKED else 1
    if not 0 <= values.dim() - leading <= len(shape) - 2 or 0 in values.shape[1:leading]:
        raise _damaged(f"expected values for shape {shape}, got shape {list(values.shape)}")
    if plain.device != compressed.device:
        raise _damaged(f"expected indices on {compressed.device}, got some on {plain.device}")
    format = Format.of_ragged(values, shape, layout)
    if packing.has_short_indices(format) and not packing.is_packed(plain):
        raise _damaged(f"expected 'plain_indices' of uint8 in format version 2, got {plain.dtype}")
    try:
        return packing.unpacked((compressed, plain), values.shape[0], format)
    except RuntimeError as error:
        raise _damaged(str(error)) from error


def _is_int64(field: object) -> bool:
    return isinstance(field, Integral) and not isinstance(field, bool) and abs(int(field)) < 2**63


def _damaged(reason: str) -> RuntimeError:
    return RuntimeError(f"the saved RaggedSparse is damaged: {reason}")
