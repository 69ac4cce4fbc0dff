"""Loads a state that has sparse layers into a model in which they may still be dense."""

import functools
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from .._core import stored
from .._internals import modules
from .._ragged.array import RaggedSparse
from . import _counterparts, _optimizers
from ._places import Places
from ._steps import Step, commit, copying
from ._weight import SparseWeight


def _restoring(table: dict[str, Any]) -> list[Step]:
    return [table.clear, functools.partial(table.update, dict(table))]


def _steps_to_restore(model: nn.Module, state: Mapping[str, Any]) -> list[Step]:
    """They undo a load of `state`. To that end they hold a copy of each tensor that it names."""
    steps: list[Step] = [
        functools.partial(setattr, model, name, getattr(model, name))
        for name in ("__class__", "__dict__")
    ]
    for path, module in model.named_modules(remove_duplicate=False):
        parameters, buffers, children = modules.tables_of(module)
        for table in (vars(module), parameters, buffers, children):
            steps += _restoring(table)
        is_sparse = isinstance(module, SparseWeight)  # Its buffers are replaced, not overwritten.
        for name, tensor in (parameters if is_sparse else parameters | buffers).items():
            is_loaded = f"{path}.{name}".lstrip(".") in state or (is_sparse and path in state)
            if is_loaded and isinstance(tensor, RaggedSparse):
                steps += _restoring(vars(tensor))
            elif is_loaded and isinstance(tensor, Tensor) and not nn.parameter.is_lazy(tensor):
                if stored.is_notice(state.get(f"{path}.{name}".lstrip("."))) and tensor.dim() == 2:
                    continue  # Its whole layer is replaced.
                if is_sparse:
                    steps.append(
                        functools.partial(modules.set_data, tensor, tensor.data, tensor.grad)
                    )
                steps.append(copying(tensor, tensor.detach().clone()))
    return steps


def dense_layers_for(places: Places, state: Mapping[str, Any]) -> list[str]:
    """The names of the model's dense layers that are sparse in `state`."""
    names = (name for name in stored.layers_in(state) if name in places)
    return [name for name in names if _counterparts.is_dense_layer(places[name])]


def swap_in_sparse_layers(places: Places, state: Mapping[str, Any]) -> list[nn.Parameter]:
    """Empty ones, wherever `state` has one. Returns the dense weights."""
    gone = []
    for name in dense_layers_for(places, state):
        dense = places[name]
        if not _counterparts.is_dense_layer(dense):  # It has two names.
            continue
        if _counterparts.does_more(dense):
            raise RuntimeError(
                f"sparse_ext::{places.caller}: expected {name!r} to be a plain linear layer, got a "
                f"{type(dense).__name__} with a forward or state of its own"
            )
        is_compact = stored.is_compact(state[f"{name}.weight.format".lstrip(".")])
        gone += places.replace(name, _counterparts.empty_counterpart(dense, is_compact))
    places.finish()
    return gone


def load_state_dict(
    model: nn.Module, state: Mapping[str, object], *, strict: bool = True, assign: bool = False
) -> tuple[list[str], list[str]]:
    """`model.load_state_dict`, after swapping in a sparse layer wherever `state` has one.

    They are compact if they were saved so. If loading fails, the whole model is as it was.
    """
    places = Places("load_state_dict", model)
    if not isinstance(state, Mapping):
        raise TypeError(
            f"sparse_ext::load_state_dict: expected state to be a dict, got {type(state).__name__}"
        )
    undo = _steps_to_restore(model, state)
    try:
        gone = swap_in_sparse_layers(places, state)
        keys = model.load_state_dict(state, strict=strict, assign=assign)
    except BaseException:
        commit(undo)
        raise
    commit([functools.partial(_optimizers.retire, each, "load_state_dict") for each in gone])
    return keys
