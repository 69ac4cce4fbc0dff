"""Optimizers' state and averages follow a weight's pattern, or the step raises."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn, optim
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close

import torch_sparse_ext as tse
from devices import ROOT
from layers import assert_same_state, layer_of, reloaded
from oracle import BSR, CSR

ADVICE = "make a new optimizer"
OPTIMIZERS = {
    "SGD": lambda p: optim.SGD(p, lr=0.1, momentum=0.9),
    "fused AdamW": lambda p: optim.AdamW(p, lr=0.1, fused=True, amsgrad=True),
    "Adagrad": lambda p: optim.Adagrad(p, lr=0.1, initial_accumulator_value=3),
    "RMSprop": lambda p: optim.RMSprop(p, centered=True, momentum=0.5),
    "Rprop": lambda p: optim.Rprop(p, lr=0.25),
    **{
        kind.__name__: kind
        for kind in (optim.Adadelta, optim.Adamax, optim.ASGD, optim.NAdam, optim.RAdam)
    },
}


def step(model, optimizer, x=(1.0, 2.0, 3.0)):
    def loss():
        optimizer.zero_grad()
        out = model(torch.tensor(x)).sum()
        out.backward()
        return out

    loss()
    optimizer.step(*[loss] * isinstance(optimizer, optim.LBFGS))


def pruned_model():
    model = nn.Sequential(nn.Linear(3, 8))
    model[0].weight.data[:4] = 0
    return model


def flags(*bits):
    return torch.tensor([bits]).bool()


def dense(module):
    return module(torch.eye(3)).flatten().tolist()


def test_an_optimizer_that_was_not_passed(device):
    layer = layer_of([[1, 0]])
    optimizer = optim.SGD(layer.parameters(), lr=1, momentum=0.9)
    step(layer, optimizer, (100.0, 0.0))
    layer.set_pattern(flags(0, 1))
    step(layer, optimizer, (100.0, 0.0))
    assert layer.weight.to_dense().tolist() == [[0, 0]]


@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
@pytest.mark.parametrize("mask", [flags(0, 1, 1), flags(1, 1, 1)], ids=str)
def test_each_entry_goes_on_as_a_parameter_of_its_own(make, mask):
    """The twin's middle element gets a fresh parameter's state."""
    layer, twin = layer_of([[1, 0, 2]]), nn.Linear(3, 1, bias=False)
    twin.weight.data = torch.tensor([[1.0, 0, 2]])
    optimizers = [make(layer.parameters()), make(layer.parameters())]
    theirs = make(twin.parameters())
    step(layer, optimizers[0]), step(twin, theirs, (1.0, 0.0, 3.0))
    optimizers[1].load_state_dict(copy.deepcopy(optimizers[0].state_dict()))
    layer.set_pattern(mask)
    assert_close(*(each.state_dict()["state"] for each in optimizers))
    step(layer, optimizers[1]), step(twin, theirs)
    assert_close(layer.weight.to_dense(), twin.weight * mask)


def test_the_false_part_of_a_block_starts_afresh():
    layer = tse.nn.SparseLinear.from_dense(torch.ones(1, 3), layout=BSR, blocksize=(1, 3))
    optimizer = optim.Rprop(layer.parameters(), lr=0.25)
    step(layer, optimizer), step(layer, optimizer)
    layer.set_pattern(flags(1, 0, 1))
    sizes = optimizer.state[layer.weight.values]["step_size"]
    assert_close(sizes.flatten(), torch.tensor([0.3, 0.25, 0.3]))


def test_lbfgs_starts_afresh_or_raises():
    layer = layer_of([[1, 0, 2]], bias=torch.zeros(1))
    optimizer = optim.LBFGS(reversed(list(layer.parameters())), max_iter=2)
    step(layer, optimizer)
    layer.set_pattern(flags(1, 1, 1))
    twin = copy.deepcopy(layer)
    step(layer, optimizer), step(twin, optim.LBFGS(twin.parameters(), max_iter=2))
    assert_close(dense(layer), dense(twin))
    layer.load_state_dict(layer_of([[1, 0, 0]], bias=torch.zeros(1)).state_dict())
    with pytest.raises(RuntimeError, match=ADVICE):
        step(layer, optimizer)


def trained(rows, **options):
    layer = layer_of(rows, **options)
    optimizer = optim.Adam(layer.parameters(), lr=0.1)
    step(layer, optimizer)
    return layer, optimizer


def test_state_that_cannot_be_moved_raises():
    layer, optimizer = trained([[1, 0, 2]])
    optimizer.state[layer.weight.values]["scales"] = torch.ones(5)
    layer.set_pattern(flags(0, 1, 1))
    with pytest.raises(RuntimeError, match=ADVICE):
        step(layer, optimizer)


@pytest.mark.parametrize("then", ["step", "set_pattern", "save", "compile"])
def test_state_from_before_a_load_of_the_same_nse_raises(then):
    layer, optimizer = trained([[1, 0, 2]])
    layer.load_state_dict(layer_of([[0, 7, 8]]).state_dict())
    if then == "set_pattern":
        layer.set_pattern(flags(1, 0, 1))
    elif then == "save":
        saved, optimizer = reloaded(optimizer.state_dict()), optim.Adam(layer.parameters())
        optimizer.load_state_dict(saved)
    elif then == "compile":
        optimizer.step = torch.compile(optimizer.step, backend="eager")
    before = dense(layer)
    with pytest.raises(RuntimeError, match=ADVICE):
        step(layer, optimizer)
    assert dense(layer) == before
    optimizer.state.clear()
    step(layer, optimizer)
    assert dense(layer) != before


@pytest.mark.parametrize("compact", [False, True])
def test_state_saved_for_another_pattern_of_the_same_nse_raises(compact):
    layer, optimizer = trained([[1, 0, 2]], compact=compact)
    _other, others = trained([[0, 7, 8]])
    optimizer.load_state_dict(reloaded(others.state_dict()))
    with pytest.raises(RuntimeError, match=ADVICE):
        step(layer, optimizer)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize("names_its_pattern", [False, True])
def test_a_checkpoint_loads_in_either_order(order, compact, names_its_pattern):
    source, target = trained([[0, 7, 8]]), trained([[1, 0, 2]], compact=compact)
    states = [reloaded(each.state_dict()) for each in source]
    if not names_its_pattern:
        states[1]["state"] = dict(states[1]["state"])
    for each, state in list(zip(target, states, strict=True))[::order]:
        each.load_state_dict(state)
    step(*source), step(*target)
    assert dense(target[0]) == dense(source[0])


def test_the_fingerprint_in_a_saved_state_never_changes():
    _layer, optimizer = trained([[1, 0, 2]])
    saved = optimizer.state_dict()["state"]
    assert saved.sparse_patterns == {0: [0, 1, 3096349958563517144, 3096349958563517144]}


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("order", [1, -1])
def test_state_between_a_dense_model_and_a_sparse_one_raises(fused, order):
    masked = pruned_model()
    source, target = [masked, tse.nn.sparsify(copy.deepcopy(masked))][::order]
    theirs, ours = (optim.AdamW(each.parameters(), fused=fused) for each in (source, target))
    step(source, theirs)
    ours.load_state_dict(theirs.state_dict())
    before = copy.deepcopy(target.state_dict())
    is_torchs_error = target is masked and not fused
    with pytest.raises(RuntimeError, match="size|shape" if is_torchs_error else ADVICE):
        step(target, ours)
    if not is_torchs_error:
        assert_same_state(target, before)


@pytest.mark.parametrize("function", ["sparsify", "densify", "load_state_dict", "SparseLinear"])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_an_optimizer_from_before_a_replacement_raises(function, is_frozen):
    model = pruned_model()
    sparse = tse.nn.sparsify(copy.deepcopy(model))
    model = sparse if function in ("densify", "SparseLinear") else model
    model[0].weight.requires_grad_(not is_frozen)
    optimizer = optim.SGD(model.parameters(), lr=0)
    step(model, optimizer)
    if function == "SparseLinear":
        model[0].weight = model[0].weight * 2
    else:
        getattr(tse.nn, function)(model, *[sparse.state_dict()] * (function == "load_state_dict"))
    if is_frozen:
        step(model, optimizer)
    else:
        with pytest.raises(RuntimeError, match=f"{function}: .* make the optimizer afterwards"):
            step(model, optimizer)


@pytest.mark.integration
def test_torch_is_patched_only_by_the_first_layer():
    program = """
import pytest, torch
from torch.optim.swa_utils import AveragedModel
def patched():
    return AveragedModel.update_parameters, torch.optim.Optimizer.add_param_group
before = patched()
import torch_sparse_ext as tse
assert patched() == before
model = torch.nn.Linear(2, 2)
model.weight.data[0] = 0
optimizer = torch.optim.SGD(model.parameters())
tse.nn.sparsify(model)
assert not set(patched()) & set(before)
pytest.raises(RuntimeError, optimizer.step).match("make the optimizer afterwards")
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)


@pytest.mark.parametrize("use_buffers", [False, True])
@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize("mask", [flags(0, 1, 1), flags(0, 1, 0), flags(1, 1, 1)], ids=str)
def test_an_average_moves_with_the_pattern(device, mask, compact, use_buffers):
    layer, mask = layer_of([[10, 2, 0]], compact=compact), mask.to(torch.get_default_device())
    average = AveragedModel(layer, multi_avg_fn=get_ema_multi_avg_fn(0.9), use_buffers=use_buffers)
    average.update_parameters(layer)
    layer.set_pattern(mask)
    expected = dense(layer)
    assert dense(average) == expected == (torch.tensor([10, 2, 0]) * mask[0]).tolist()
    average.update_parameters(layer)
    assert_close(dense(average), expected)


@pytest.mark.parametrize("options", [{"layout": CSR}, {"layout": BSR, "blocksize": (1, 3)}])
def test_an_average_keeps_its_positions_through_a_load(options):
    layer = layer_of([[10, 2, 0]])
    average = AveragedModel(layer)
    average.update_parameters(layer)
    loaded = tse.nn.SparseLinear.from_dense(torch.tensor([[0.0, 4, 8]]), **options)
    layer.load_state_dict(loaded.state_dict())
    average.update_parameters(layer)
    assert dense(average) == [5 * ("blocksize" in options), 3, 4]


def test_an_average_from_before_sparsify_raises():
    model = pruned_model()
    average = AveragedModel(model)
    with pytest.raises(RuntimeError, match="make it after sparsify"):
        average.update_parameters(tse.nn.sparsify(model))
