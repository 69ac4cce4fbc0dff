"""A dense layer and the sparse one that stands for it."""

import functools
import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from .._internals import modules
from .._ragged.array import RaggedSparse
from ._layers import SparseLinear, weight_from
from ._parameters import parameter_of

# A plain layer's state, also under torch.nn.utils.prune or a parametrization.
_USUAL_STATE = {"parametrizations"} | {
    name + suffix for name in ("weight", "bias") for suffix in ("", "_orig", "_mask")
}


def _conv1d() -> Any:
    return getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)


def is_conv1d(module: nn.Module) -> bool:
    return isinstance(module, _conv1d() or ())


def is_dense_layer(module: nn.Module) -> bool:
    is_linear = isinstance(module, nn.Linear) and not isinstance(module, SparseLinear)
    return is_linear or is_conv1d(module)


def _has_plain_forward(layer: nn.Module) -> bool:
    """accelerate's wrapper counts as plain, since a counterpart gets it too."""
    forward: Any = layer.forward
    if "_hf_hook" in vars(layer) and isinstance(forward, functools.partial):
        is_accelerates = forward.func.__module__ == "accelerate.hooks"
        forward = vars(layer).get("_old_forward") if is_accelerates else None
    usual = [kind.forward for kind in (nn.Linear, SparseLinear, _conv1d()) if kind is not None]
    return getattr(forward, "__self__", None) is layer and forward.__func__ in usual


def does_more(layer: nn.Module) -> bool:
    """Whether a dense or sparse layer has code or state that its counterpart would lack."""
    names = [name for name, _ in (*layer.named_parameters(), *layer.named_buffers())]
    has_own_state = any(name.split(".")[0] not in _USUAL_STATE for name in names)
    return has_own_state or not _has_plain_forward(layer)


def weight_parameters(layer: nn.Module) -> list[nn.Parameter]:
    return [each for name, each in layer.named_parameters() if "bias" not in name]


def shape_of_weight(dense: Any) -> tuple[int, int]:
    return (dense.nf, dense.nx) if is_conv1d(dense) else (dense.out_features, dense.in_features)


def _current(dense: nn.Module, name: str) -> Any:
    """Under prune, the attribute is as old as the last call."""
    if hasattr(dense, f"{name}_orig"):
        return getattr(dense, f"{name}_orig") * getattr(dense, f"{name}_mask")
    return getattr(dense, name)


def weight_and_mask(dense: nn.Module) -> tuple[Tensor, Tensor | None]:
    """Both are (out, in). The mask is that of prune."""
    weight = _current(dense, "weight")
    mask: Any = dense.weight_mask != 0 if hasattr(dense, "weight_mask") else None
    if is_conv1d(dense):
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
    if "_hf_hook" in vars(old):
        sys.modules["accelerate.hooks"].add_hook_to_module(new, vars(old)["_hf_hook"])


def sparse_counterpart(dense: nn.Module, weight: RaggedSparse, compact: bool) -> SparseLinear:
    sparse = SparseLinear(weight, compact=compact)
    _inherit(dense, sparse)
    sparse._dense_kind = "Conv1D" if is_conv1d(dense) else type(dense).__name__
    return sparse


def empty_counterpart(dense: nn.Module, compact: bool) -> SparseLinear:
    """With no entries, for a state to be loaded into."""
    like = weight_parameters(dense)[0]
    shaped = like.new_empty(shape_of_weight(dense), device="meta")
    weight = weight_from("load_state_dict", shaped, torch.sparse_csr, None)
    if not like.is_meta:
        weight = weight._with_indices(
            lambda index: torch.zeros_like(index, device=like.device), like.new_empty(0).detach()
        )
    return sparse_counterpart(dense, weight, compact)


@torch.no_grad()
def dense_counterpart(sparse: SparseLinear) -> nn.Module:
    """For a layer with one matrix."""
    weight = sparse.weight().to_dense()
    if sparse._dense_kind == "Conv1D":
        from transformers.pytorch_utils import Conv1D

        dense: Any = Conv1D(0, 0)  # It takes no device, and would draw a weight.
        dense.nf, dense.nx = weight.shape
        weight = weight.mT.contiguous()
    else:
        is_of_attention = sparse._dense_kind == NonDynamicallyQuantizableLinear.__name__
        kind = NonDynamicallyQuantizableLinear if is_of_attention else nn.Linear
        dense = kind(sparse.in_features, sparse.out_features, device="meta")
    dense.weight = nn.Parameter(weight, requires_grad=False)
    _inherit(sparse, dense)
    vars(dense).pop("_dense_kind", None)
    return dense
