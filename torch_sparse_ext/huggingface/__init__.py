"""Importing this teaches transformers about sparse layers and attention, and peft about layers."""

from importlib.util import find_spec

if find_spec("transformers") is None:
    raise ImportError("torch_sparse_ext.huggingface needs transformers: pip install transformers")

from ..nn._first_layer import apply_patches
from . import _attention, _pretrained, _quantizer  # noqa: F401

if find_spec("peft") is not None:
    from . import _peft  # noqa: F401

apply_patches()
