"""Whole models: to sparse layers, back, and from a state that has them."""

import copy
import math
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .._core import stored as _stored
from .._core.formats import Blocksize
from . import _counterparts
from ._layers import Linear, SparseLinear, weight_from
from ._model_config import record_sparse_layers
from ._progress import with_progress

M = TypeVar("M", bound=nn.Module)


class Places:
    """Where a model's layers are. It holds none of them, so a replaced one is freed at once."""

    def __init__(self, caller: str, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(
                f"sparse_ext::{caller}: expected model to be a module, got {type(model).__name__}"
            )
        self.model = model
        by_module: dict[int, list[str]] = {}
        self._aliases = {}
        for name, module in model.named_modules(remove_duplicate=False):
            self._aliases[name] = by_module.setdefault(id(module), [])
            self._aliases[name].append(name)

    def __contains__(self, name: str) -> bool:
        return name in self._aliases

    def __getitem__(self, name: str) -> Any:
        return self.model.get_submodule(name)

    def names_of(self, is_wanted: Callable[[Any], bool]) -> list[str]:
        return [name for name, module in self.model.named_modules() if is_wanted(module)]

    def replace(self, name: str, layer: nn.Module) -> None:
        """Wherever the model uses it."""
        if not name:
            self.model.__class__, self.model.__dict__ = type(layer), layer.__dict__  # type: ignore[assignment]
            return
        for alias in self._aliases[name]:
            parent, _, child = alias.rpartition(".")
            setattr(self[parent], child, layer)

    def finish(self) -> None:
        record_sparse_layers(self.model)
        for name in self.names_of(lambda module: isinstance(module, nn.TransformerEncoder)):
            # It asks only its first layer whether all can take a nested tensor.
            encoder = self[name]
            sparse = [
                any(isinstance(each, Linear) for each in layer.modules())
                for layer in encoder.layers
            ]
            if any(sparse) and not sparse[0]:
                encoder.use_nested_tensor = False


def _memory_of(parameter: nn.Parameter) -> Any:
    has_memory = type(parameter) is nn.Parameter and parameter.layout == torch.strided
    return (parameter.device, (has_memory and parameter.data_ptr()) or id(parameter))


def _untied_dense_layers(places: Places) -> list[str]:
    users = Counter(
        _memory_of(parameter)
        for module in places.model.modules()
        for parameter in module.parameters(recurse=False)
    )
    return places.names_of(
        lambda module: (
            _counterparts.is_dense_layer(module)
            and all(
                users[_memory_of(each)] == 1 for each in _counterparts.weight_parameters(module)
            )
        )
    )


def _obstacle(dense: nn.Module, sides: tuple[int, int]) -> str | None:
    if _counterparts.does_more(dense):
        return "a forward or a state of its own"
    weights = _counterparts.weight_parameters(dense)
    if any(
        nn.parameter.is_lazy(each) or each.is_meta or type(each.data) is not Tensor
        for each in weights
    ):
        return "a weight that is not all in memory"
    rows, columns = _counterparts.shape_of_weight(dense)
    if rows % sides[0] or columns % sides[1]:
        return f"sizes that blocks of {sides[0]} x {sides[1]} do not divide"
    return None


def _warn(caller: str, state: str, names_by_reason: Mapping[str, list[str]]) -> None:
    if reasons := [
        f"{why} ({', '.join(map(repr, names))})" for why, names in names_by_reason.items() if names
    ]:
        warnings.warn(
            f"sparse_ext::{caller}: layers stay {state} that have {', or '.join(reasons)}",
            stacklevel=3,
        )


def sparsify(
    model: M,
    *,
    layout: torch.layout = torch.sparse_csr,
    blocksize: Blocksize | None = None,
    filter: Callable[[str, nn.Module], bool] | None = None,
    compact: bool = True,
    progress: bool | None = None,
) -> M:
    """Replaces, in place, the linear layers that have zeros to drop, or that `filter` chooses.

    A tied weight stays dense. Progress goes to stderr, by default only for a large model.
    """
    places = Places("sparsify", model)
    sides = weight_from("sparsify", torch.empty(0, 0, device="cpu"), layout, blocksize).blocksize
    sizes: dict[str, int] = {}
    left: dict[str, list[str]] = {}
    for name in _untied_dense_layers(places):
        if filter is None or filter(name, places[name]):
            if obstacle := _obstacle(places[name], sides or (1, 1)):
                left.setdefault(obstacle, []).append(name)
            else:
                sizes[name] = math.prod(_counterparts.shape_of_weight(places[name]))
    _warn("sparsify", "dense", left)

    @torch.no_grad()
    def convert(name: str) -> None:
        weight, mask = _counterparts.weight_and_mask(places[name])
        if filter is None and (weight if mask is None else mask).count_nonzero() == sizes[name]:
            return
        index_dtype = torch.int32 if sizes[name] < 2**31 else torch.int64
        r = weight_from("sparsify", weight, layout, blocksize, mask, index_dtype)
        if filter is not None or r.values.numel() < sizes[name]:
            places.replace(name, _counterparts.sparse_counterpart(places[name], r, compact))

    try:
        for name in with_progress("sparsify", sizes, progress):
            convert(name)
    finally:
        places.finish()
    return model


def densify(model: M, *, progress: bool | None = None) -> M:
    """Replaces, in place, each sparse layer by the dense one that it stands for."""
    places = Places("densify", model)
    names = places.names_of(lambda module: isinstance(module, SparseLinear))
    left = {
        "several experts": [name for name in names if places[name].weight.ndim > 2],
        "a forward or a state of its own": [
            name for name in names if _counterparts.does_more(places[name])
        ],
    }
    _warn("densify", "sparse", left)
    sizes = {
        name: places[name].weight.numel()
        for name in names
        if not any(name in each for each in left.values())
    }
    try:
        for name in with_progress("densify", sizes, progress):
            places.replace(name, _counterparts.dense_counterpart(places[name]))
    finally:
        places.finish()
    return model


def empty_counterpart(dense: nn.Module, compact: bool) -> Linear:
    """With no entries, for a state to be loaded into."""
    like = _counterparts.weight_parameters(dense)[0]
    shaped = like.new_empty(_counterparts.shape_of_weight(dense), device="meta")
    weight = weight_from("load_state_dict", shaped, torch.sparse_csr, None)
    if not like.is_meta:
        weight = weight._with_indices(
            lambda index: torch.zeros_like(index, device=like.device), like.new_empty(0).detach()
        )
    return _counterparts.sparse_counterpart(dense, weight, compact)


def load_state_dict(
    model: nn.Module, state: Mapping[str, object], *, strict: bool = True, assign: bool = False
) -> tuple[list[str], list[str]]:
    """`model.load_state_dict`, after swapping in a sparse layer wherever `state` has one.

    They are compact if they were saved so. If loading fails, the dense layers come back.
    """
    places = Places("load_state_dict", model)
    if not isinstance(state, Mapping):
        raise TypeError(
            f"sparse_ext::load_state_dict: expected state to be a dict, got {type(state).__name__}"
        )
    replaced = {}
    try:
        for key in state:
            name, ending, rest = f".{key}".rpartition(".weight.format")
            name = name[1:]
            if (
                ending
                and not rest
                and name in places
                and _counterparts.is_dense_layer(places[name])
            ):
                dense = places[name] if name else copy.copy(model)
                if _counterparts.does_more(dense):
                    raise RuntimeError(
                        f"sparse_ext::load_state_dict: expected {name!r} to be a plain linear "
                        f"layer, got a {type(dense).__name__} with a forward or state of its own"
                    )
                places.replace(name, empty_counterpart(dense, _stored.is_compact(state[key])))
                replaced[name] = dense
        return model.load_state_dict(state, strict=strict, assign=assign)
    except BaseException:
        for name, dense in replaced.items():
            places.replace(name, dense)
        raise
    finally:
        places.finish()
