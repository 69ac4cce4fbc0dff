"""A dense layer and the sparse one that stands for it."""

import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from .._internals import modules
from .._ragged.array import RaggedSparse
from ._layers import Linear, SparseLinear
from ._weight import parameter_of

# A plain layer's state, also under torch.nn.utils.prune or a parametrization.
_USUAL_STATE = {"parametrizations"} | {
    name + suffix for name in ("weight", "bias") for suffix in ("", "_orig", "_mask")
}


def _is_conv1d(module: nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", ()))


def is_dense_layer(module: nn.Module) -> bool:
    is_linear = isinstance(module, nn.Linear) and not isinstance(module, SparseLinear)
    return is_linear or _is_conv1d(module)


def does_more(layer: nn.Module) -> bool:
    """Whether a dense or sparse layer has code or state that its counterpart would lack."""
    owner = getattr(layer.forward, "__qualname__", "").rpartition(".")[0]
    home = getattr(layer.forward, "__module__", None) or ""
    is_usual = owner in ("Linear", "Conv1D", "SparseLinear") and home in (
        "torch.nn.modules.linear",
        "transformers.pytorch_utils",
        "torch_sparse_ext.nn._layers",
    )
    names = [name for name, _ in (*layer.named_parameters(), *layer.named_buffers())]
    return not is_usual or any(name.split(".")[0] not in _USUAL_STATE for name in names)


def weight_parameters(layer: nn.Module) -> list[nn.Parameter]:
    return [each for name, each in layer.named_parameters() if "bias" not in name]


def shape_of_weight(dense: Any) -> tuple[int, int]:
    return (dense.nf, dense.nx) if _is_conv1d(dense) else (dense.out_features, dense.in_features)


def _current(dense: nn.Module, name: str) -> Any:
    """Under prune, the attribute is as old as the last call."""
    if hasattr(dense, f"{name}_orig"):
        return getattr(dense, f"{name}_orig") * getattr(dense, f"{name}_mask")
    return getattr(dense, name)


def weight_and_mask(dense: nn.Module) -> tuple[Tensor, Tensor | None]:
    """Both are (out, in). The mask is that of prune."""
    weight = _current(dense, "weight")
    mask: Any = dense.weight_mask != 0 if hasattr(dense, "weight_mask") else None
    if _is_conv1d(dense):
        return weight.mT, None if mask is None else mask.mT
    return weight, mask


def _inherit(old: nn.Module, new: nn.Module) -> None:
    """The bias stays the same Parameter, and so stays tied and in its optimizer."""
    bias = _current(old, "bias")
    if bias is not None and not isinstance(bias, nn.Parameter):
        trains = any(each.requires_grad for name, each in old.named_parameters() if "bias" in name)
        bias = parameter_of(bias).requires_grad_(trains)
    new.bias = bias
    for parameter in weight_parameters(new):
        parameter.requires_grad_(any(each.requires_grad for each in weight_parameters(old)))
    modules.carry_over(old, new)
    new.train(old.training)


def sparse_counterpart(dense: nn.Module, weight: RaggedSparse, compact: bool) -> Linear:
    sparse = Linear(weight, compact=compact)
    _inherit(dense, sparse)
    sparse._dense_kind = "Conv1D" if _is_conv1d(dense) else type(dense).__name__
    return sparse


@torch.no_grad()
def dense_counterpart(sparse: SparseLinear) -> nn.Module:
    """For a layer with one matrix."""
    weight = sparse.weight().to_dense()
    with torch.device("meta"):
        if sparse._dense_kind == "Conv1D":
            from transformers.pytorch_utils import Conv1D

            dense: nn.Module = Conv1D(*weight.shape)
            weight = weight.mT.contiguous()
        else:
            is_of_attention = sparse._dense_kind == NonDynamicallyQuantizableLinear.__name__
            kind = NonDynamicallyQuantizableLinear if is_of_attention else nn.Linear
            dense = kind(sparse.in_features, sparse.out_features)
    dense.weight = nn.Parameter(weight, requires_grad=False)
    _inherit(sparse, dense)
    vars(dense).pop("_dense_kind", None)
    return dense
