"""The note in a transformers model's config by which `from_pretrained` finds its sparse layers."""

import sys
from typing import Any

from torch import nn

from ._layers import SparseLinear

METHOD = "torch_sparse_ext"


def record_sparse_layers(module: nn.Module) -> None:
    """In the outermost transformers models within `module`. It imports nothing."""
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    if kind is None:
        return
    if not isinstance(module, kind):
        for child in module.children():
            record_sparse_layers(child)
        return
    config: Any = module.config
    note = getattr(config, "quantization_config", None)
    if note is not None and dict(note).get("quant_method") != METHOD:
        return
    if names := [name for name, each in module.named_modules() if isinstance(each, SparseLinear)]:
        config.quantization_config = {"quant_method": METHOD, "layers": names}
    elif note is not None:
        del config.quantization_config
