"""Whole models: to sparse layers, and back."""

import math
import warnings
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch
from torch import nn

from .._core.formats import Blocksize
from . import _counterparts, _selection
from ._layers import SparseLinear, weight_from
from ._places import Places
from ._progress import with_progress

M = TypeVar("M", bound=nn.Module)


def _staying(state: str, names_by_reason: Mapping[str, list[str]]) -> list[str]:
    reasons = [f"{why} ({', '.join(map(repr, names))})" for why, names in names_by_reason.items()]
    return [f"layers stay {state} that have {', or '.join(reasons)}"] if reasons else []


def _warn(caller: str, remarks: list[str]) -> None:
    if remarks:
        warnings.warn(f"sparse_ext::{caller}: {'; '.join(remarks)}", stacklevel=3)


def sparsify(
    model: M,
    *,
    layout: torch.layout = torch.sparse_csr,
    blocksize: Blocksize | None = None,
    filter: Callable[[str, nn.Module], bool] | None = None,
    compact: bool = True,
    progress: bool | None = None,
) -> M:
    """Replaces, in place, the linear layers that `filter` chooses, or else those in which at least
    30% of the elements, or blocks, are zero, but not all.

    A tied weight stays dense. Progress goes to stderr, by default only for a large model.
    """
    places, tied = Places("sparsify", model), _selection.tied_layers(model)
    empty = torch.empty(0, 0, device="cpu")
    sides = weight_from("sparsify", empty, layout, blocksize).blocksize or (1, 1)
    sizes: dict[str, int] = {}
    left: dict[str, list[str]] = {}
    for name in places.names_of(_counterparts.is_dense_layer):
        _selection.LEFT_BY_ARGUMENTS.pop(places[name], None)
        if name in tied:
            continue
        if filter is not None and not filter(name, places[name]):
            _selection.LEFT_BY_ARGUMENTS[places[name]] = "not been chosen by the filter"
        elif why := _selection.obstacle(places[name]) or _selection.misfit(places[name], sides):
            _selection.LEFT_BY_ARGUMENTS[places[name]] = why
            left.setdefault(why, []).append(name)
        else:
            sizes[name] = math.prod(_counterparts.shape_of_weight(places[name]))

    @torch.no_grad()
    def convert(name: str) -> bool:
        dense = places[name]
        if filter is None and (why := _selection.nothing_to_gain(dense, sides)):
            if sides != (1, 1):
                _selection.LEFT_BY_ARGUMENTS[dense] = why
            return False
        weight, mask = _counterparts.weight_and_mask(dense)
        index_dtype = torch.int32 if sizes[name] < 2**31 else torch.int64
        r = weight_from("sparsify", weight, layout, blocksize, mask, index_dtype)
        places.convert(name, _counterparts.sparse_counterpart(dense, r, compact))
        return True

    try:
        taken = sum(map(convert, with_progress("sparsify", sizes, progress)))
    finally:
        places.finish()
    nothing = (
        f"no layer was converted. By default one needs at least {_selection.LEAST_PERCENT}% zeros; "
        "torch_sparse_ext.nn.summary(model) says why each is dense"
    )
    _warn("sparsify", _staying("dense", left) + [nothing] * (taken == 0))
    return model


def densify(model: M, *, progress: bool | None = None) -> M:
    """Replaces, in place, each sparse layer by the dense one that it stands for."""
    places = Places("densify", model)
    sizes: dict[str, int] = {}
    left: dict[str, list[str]] = {}
    for name in places.names_of(lambda module: isinstance(module, SparseLinear)):
        if why := "several experts" * (places[name].weight.ndim > 2) or _selection.obstacle(
            places[name]
        ):
            left.setdefault(why, []).append(name)
        else:
            sizes[name] = places[name].weight.numel()
    _warn("densify", _staying("sparse", left))
    try:
        for name in with_progress("densify", sizes, progress):
            places.convert(name, _counterparts.dense_counterpart(places[name]))
    finally:
        places.finish()
    return model
