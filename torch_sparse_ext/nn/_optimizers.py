"""Keeps every optimizer's state on the positions that it was made for.

`set_pattern` moves the state. Where it cannot be moved, as after a load, the optimizer notes the
pattern that the state is for, and its next step raises unless the weight has that one by then.
"""

import functools
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from torch import Tensor
from torch.optim import LBFGS, Adagrad, Optimizer, Rprop
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._internals.optimizers import forget_sizes, watch_optimizers
from .._internals.tracing import outside_dynamo
from ._fingerprints import Fingerprint
from ._first_layer import on_first_layer
from ._repattern import Move
from ._steps import Step

State = dict[str, Any]  # Of one parameter.

# The state in torch's optimizers that has the parameter's shape.
_FOR_EACH_ELEMENT = {
    *("acc_delta", "ax", "exp_avg", "exp_avg_sq", "exp_inf", "grad_avg", "max_exp_avg_sq"),
    *("momentum_buffer", "prev", "square_avg", "step_size", "sum", "variance"),
}
# An attribute of `state_dict()["state"]`, with the fingerprint for each sparse parameter's number.
# A key would be missed in an older checkpoint by torch.distributed.checkpoint.
_SAVED_PATTERNS = "sparse_patterns"
_REPLACED_BY = "_replaced_by"  # An attribute of a Parameter that has left its model.
_NO_PATTERN: Fingerprint = []


class Weight(Protocol):
    def _parameter(self) -> Tensor | None: ...
    def _fingerprint(self) -> Fingerprint: ...
    def _matches(self, fingerprint: Fingerprint) -> bool: ...


class _Doubt(NamedTuple):
    """It ends when the optimizer gets another `state` for the parameter."""

    state: State
    pattern: Fingerprint | None  # None if the state was loaded and does not say.


@dataclass
class _Record:
    doubts: dict[int, _Doubt] = field(default_factory=dict)  # By the parameter's id.
    loading: dict[int, Fingerprint] = field(default_factory=dict)  # Likewise.
    is_checked: bool = False  # Since anything changed.


_RECORDS: weakref.WeakKeyDictionary[Optimizer, _Record] = weakref.WeakKeyDictionary()
_WEIGHTS: weakref.WeakValueDictionary[int, Weight] = weakref.WeakValueDictionary()


def watch(weight: Weight) -> None:
    _WEIGHTS[id(weight)] = weight


def retire(parameter: Tensor, function: str) -> None:
    """From now on, an optimizer that expects to train it raises an error."""
    parameter.grad = None
    setattr(parameter, _REPLACED_BY, function)
    for record in _RECORDS.values():
        record.is_checked = False


def holds(optimizer: Optimizer, values: Tensor) -> bool:
    return _group_of(optimizer, values) is not None


def steps_to_move(
    weight: Weight, values: Tensor, move: Move, passed: Optimizer | None
) -> list[Step]:
    """For all optimizers, before `set_pattern` changes the weight."""
    steps: list[Step] = []
    unknown = [] if passed is None or passed in _RECORDS else [(passed, _Record())]
    for optimizer, record in (*_RECORDS.items(), *unknown):
        state = _state_for(optimizer, values)
        if isinstance(optimizer, LBFGS) and holds(optimizer, values):  # Its history mixes all.
            steps += optimizer.state.clear, functools.partial(forget_sizes, optimizer)
        elif state and (group := _group_of(optimizer, values)):
            if _problem(record, values, state, weight) or not _can_move(state, values):
                steps.append(_doubting(record, values, _Doubt(state, _NO_PATTERN)))
                continue
            moved = {
                key: move(each, _start(optimizer, group, key, each))
                if _has_rows(key, each)
                else each
                for key, each in state.items()
            }
            steps.append(functools.partial(optimizer.state.update, {values: moved}))
    return steps


def steps_to_doubt(weight: Weight, values: Tensor) -> list[Step]:
    """For all optimizers, before a load gives the weight another pattern."""
    steps: list[Step] = []
    fingerprint = functools.cache(weight._fingerprint)
    for optimizer, record in _RECORDS.items():
        state = _state_for(optimizer, values)
        steps.append(functools.partial(forget_sizes, optimizer))
        if state and not _doubt_of(record, values, state):
            has_stepped = "step" not in state or state["step"] != 0  # Adagrad's state comes first.
            doubt = _Doubt(state, fingerprint() if has_stepped else None)
            steps.append(_doubting(record, values, doubt))
        steps.append(functools.partial(setattr, record, "is_checked", False))
    return steps


def _parameters(optimizer: Optimizer) -> Iterator[tuple[dict[str, Any], Tensor]]:
    return ((group, each) for group in optimizer.param_groups for each in group["params"])


def _group_of(optimizer: Optimizer, values: Tensor) -> dict[str, Any] | None:
    return next((group for group, each in _parameters(optimizer) if each is values), None)


def _state_for(optimizer: Optimizer, parameter: Tensor) -> State:
    if isinstance(optimizer, LBFGS) and holds(optimizer, parameter):
        parameter = optimizer.param_groups[0]["params"][0]  # It has the state of all.
    return optimizer.state.get(parameter, {})


def _weights_by_parameter() -> dict[int, Weight]:
    return {id(weight._parameter()): weight for weight in _WEIGHTS.values()}


def _doubt_of(record: _Record, parameter: Tensor, state: State) -> _Doubt | None:
    doubt = record.doubts.get(id(parameter))
    return doubt if doubt and doubt.state is state else None


def _doubting(record: _Record, values: Tensor, doubt: _Doubt) -> Step:
    def step() -> None:
        record.doubts[id(values)], record.is_checked = doubt, False

    return step


def _has_rows(key: str, member: Any) -> bool:
    return isinstance(member, Tensor) and member.dim() > 0 and key != "step"


def _can_move(state: State, values: Tensor) -> bool:
    return all(
        len(each) == len(values) if _has_rows(key, each) else not isinstance(each, (list, dict))
        for key, each in state.items()
    )


def _start(optimizer: Optimizer, group: dict[str, Any], key: str, state: Tensor) -> complex:
    """What the optimizer fills a new parameter's state with."""
    start = 0.0
    if isinstance(optimizer, Rprop) and key == "step_size":
        start = float(group["lr"])
    elif isinstance(optimizer, Adagrad) and key == "sum":
        start = group["initial_accumulator_value"]
    return complex(start, start) if state.is_complex() else start


def _problem(record: _Record, parameter: Tensor, state: State, weight: Weight | None) -> str | None:
    """Why the state is not this parameter's."""
    for key in sorted(_FOR_EACH_ELEMENT & state.keys()):
        if _has_rows(key, state[key]) and state[key].shape != parameter.shape:
            return (
                f"has {key!r} of shape {list(state[key].shape)} for a parameter of shape "
                f"{list(parameter.shape)}, which is from a dense layer or another pattern"
            )
    doubt = _doubt_of(record, parameter, state)
    if state and weight is not None and doubt and doubt.pattern is not None:
        return None if weight._matches(doubt.pattern) else "has state for another pattern"
    return None


@outside_dynamo
def _check_before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    record = _record_of(optimizer)
    if record.is_checked:
        return
    weights = _weights_by_parameter()
    for group, parameter in _parameters(optimizer):
        function = getattr(parameter, _REPLACED_BY, None)
        if function and parameter.requires_grad and parameter.grad is None:
            raise RuntimeError(
                f"sparse_ext::{function}: the optimizer holds a weight that this call has "
                "replaced, and so would not train the layer; make the optimizer afterwards"
            )
        weight = weights.get(id(parameter))
        # A fused step compares no shapes, and would write past the end of its state.
        if (weight is not None or group.get("fused")) and (
            problem := _problem(record, parameter, _state_for(optimizer, parameter), weight)
        ):
            raise RuntimeError(
                f"SparseWeight: the optimizer {problem}; "
                "make a new optimizer, or load its state too"
            )
    record.doubts, record.is_checked = {}, True


def _save_patterns(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    record, weights = _record_of(optimizer), _weights_by_parameter()
    patterns = {}
    for number, parameter in _numbered(optimizer, saved):
        state = _state_for(optimizer, parameter)
        if state and id(parameter) in weights and not parameter.is_meta:
            doubt = _doubt_of(record, parameter, state)
            patterns[number] = doubt.pattern if doubt else weights[id(parameter)]._fingerprint()
    if patterns:
        saved["state"] = OrderedDict(saved["state"])
        setattr(saved["state"], _SAVED_PATTERNS, patterns)


def _numbered(optimizer: Optimizer, saved: dict[str, Any]) -> Iterator[tuple[Any, Tensor]]:
    numbers = (number for group in saved["param_groups"] for number in group["params"])
    return zip(numbers, (each for _, each in _parameters(optimizer)), strict=False)


def _before_load(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    patterns = getattr(saved["state"], _SAVED_PATTERNS, {})
    # The optimizer's own state comes back if it was loaded in place, and is then something else.
    _record_of(optimizer).loading = {
        id(parameter): patterns[number]
        for number, parameter in (_numbered(optimizer, saved) if patterns else ())
        if number in patterns
        and saved["state"].get(number, {}) is not optimizer.state.get(parameter)
    }


def _after_load(optimizer: Optimizer) -> None:
    record = _record_of(optimizer)
    record.doubts = {
        id(parameter): _Doubt(_state_for(optimizer, parameter), record.loading.get(id(parameter)))
        for _, parameter in _parameters(optimizer)
    }


def _record_of(optimizer: Optimizer) -> _Record:
    if (record := _RECORDS.get(optimizer)) is None:
        optimizer.register_state_dict_post_hook(_save_patterns)
        optimizer.register_load_state_dict_pre_hook(_before_load)
        optimizer.register_load_state_dict_post_hook(_after_load)
        record = _RECORDS[optimizer] = _Record()
    return record


@on_first_layer
def _watch_every_optimizer() -> None:
    watch_optimizers(lambda optimizer: setattr(_record_of(optimizer), "is_checked", False))
    register_optimizer_step_pre_hook(_check_before_step)
