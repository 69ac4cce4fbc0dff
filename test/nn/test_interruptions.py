"""Ctrl-C at any line, or a full memory at any operator, leaves all old or all new."""

import copy

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

import torch_sparse_ext as tse
from interruptions import KINDS_OF_FAILURE, failing
from layers import layer_of


def with_bias(rows, bias, **options):
    return layer_of(rows, bias=torch.full((len(rows),), float(bias)), **options)


class Training:
    def __init__(self):
        self.model = nn.Sequential(with_bias([[1, 0, 2]], 1, compact=True), nn.Linear(1, 2))
        self.layer = self.model[0]
        nn.init.ones_(self.model[1].weight), nn.init.ones_(self.model[1].bias)
        self.optimizer = torch.optim.SGD(self.layer.parameters(), lr=1, momentum=0.5)
        self.average = AveragedModel(self.layer)
        self.step()
        self.average.update_parameters(self.layer)
        self.alias = self.layer.weight()[:]

    def step(self):
        self.optimizer.zero_grad()
        self.layer(torch.tensor([3.0, 4, 5])).sum().backward()
        self.optimizer.step()

    def outcome(self):
        """Everything that can be seen, also by going on."""
        seen = [each(torch.eye(3)).tolist() for each in (self.model, self.average)]
        seen += self.alias.to_dense().tolist(), [type(each) for each in self.model]
        grad = self.layer.weight.grad
        seen.append(grad if grad is None else grad.to_dense().tolist())
        try:
            self.step()
        except RuntimeError as error:
            return [*seen, str(error)]
        return [*seen, self.layer(torch.eye(3)).tolist()]


def loading(rows, **options):
    state = with_bias(rows, 7).state_dict()
    return lambda training: training.layer.load_state_dict(state, **options)


def loading_a_model():
    state = nn.Sequential(with_bias([[0, 7, 8]], 7), with_bias([[0], [3]], 2)).state_dict()
    return lambda training: tse.nn.load_state_dict(training.model, state)


def masking(*flags):
    mask = torch.tensor([flags])
    return lambda training: training.layer.set_pattern(mask)


CHANGES = {
    "the same pattern": loading([[7, 0, 8]]),
    "the same NSE": loading([[0, 7, 8]]),
    "another NSE": loading([[6, 7, 8]]),
    "assigned": loading([[0, 7, 0]], assign=True),
    "a model": loading_a_model(),
    "regrown": masking(False, True, True),
    "pruned": masking(False, False, True),
}


@pytest.mark.parametrize("kind", KINDS_OF_FAILURE)
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_every_step(change, kind):
    training = Training()
    with failing(kind, None) as whole:
        change(training)
    old, new = Training().outcome(), training.outcome()
    assert old != new
    failures = 0
    for step in range(whole.steps):
        training = Training()
        with failing(kind, step) as run:
            change(training)
        failures += run.has_failed
        assert training.outcome() in ((old, new) if run.has_failed else (new,)), step
    assert failures > whole.steps // 2


@pytest.mark.parametrize("kind", KINDS_OF_FAILURE)
@pytest.mark.parametrize("convert", [tse.nn.sparsify, tse.nn.densify])
def test_an_interrupted_conversion_leaves_the_function_as_it_was(convert, kind):
    start = nn.Sequential(with_bias([[1, 0], [0, 2]], 1), with_bias([[0, 3]], 2))
    if convert is tse.nn.sparsify:
        tse.nn.densify(start)
    model = copy.deepcopy(start)
    with failing(kind, None) as whole:
        convert(model)
    assert whole.steps > 0
    for step in range(0, whole.steps, 3):
        model = copy.deepcopy(start)
        with failing(kind, step):
            convert(model)
        assert model(torch.eye(2)).tolist() == [[5], [11]]
