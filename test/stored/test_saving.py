import copy
import pickle
from pathlib import Path

import pytest
import torch
from hypothesis import given

import oracle
import torch_sparse_ext as tse
from layers import assert_same_state, reloaded, sparse_layer
from oracle import BSR, COMPRESSED, CSC, CSR, dense_of, stored_in
from strategies import NUMBERS, Case, cases


@given(cases([*NUMBERS, torch.bool], [(layout, True) for layout in COMPRESSED]))
def test_a_ragged_batch_comes_back_whole(device, case):
    r = case.build()
    for other in (reloaded(r), copy.deepcopy(r), pickle.loads(pickle.dumps(r))):
        assert (other.layout, other.shape) == (r.layout, r.shape)
        torch.testing.assert_close(oracle.arrays_of(other), oracle.arrays_of(r), rtol=0, atol=0)


@pytest.mark.parametrize("layout", COMPRESSED, ids=str)
def test_a_padded_batch_passes_torchs_safe_loader(layout):
    r = Case(
        layout, (3, 4, 4), blocksize=(2, 2) if layout in oracle.BLOCKED else None, ragged=True
    ).build()
    oracle.assert_means(reloaded(r.to_padded()), dense_of(r))


def test_map_location(device):
    layer = sparse_layer()
    for location in ("cpu", "meta"):
        weight, module = reloaded((layer.weight().detach(), layer), map_location=location)
        for r in (weight, module.weight()):
            assert {array.device.type for array in oracle.arrays_of(r)} == {location}


def test_a_whole_module(device):
    layer, x = sparse_layer(), torch.randn(3, 5, 6)
    assert torch.equal(reloaded(layer)(x), layer(x))


@pytest.mark.parametrize("layout", [BSR, CSC], ids=str)
@pytest.mark.parametrize("density", [0, 0.2, 0.9])
@pytest.mark.parametrize("assign", [False, True])
def test_load_state_dict_takes_another_pattern(device, layout, density, assign):
    layer, other = sparse_layer(), sparse_layer(layout=layout, density=density)
    x = torch.randn(3, 5, 6)
    optimizer = torch.optim.SGD(layer.parameters(), lr=1)
    old_loss = layer(x).sum()
    old_loss.backward()
    layer.load_state_dict(reloaded(other.state_dict()), assign=assign)
    assert_same_state(layer, other.state_dict())
    if assign:
        optimizer = torch.optim.SGD(layer.parameters(), lr=1)
    for module, stepper in ((layer, optimizer), (other, torch.optim.SGD(other.parameters(), lr=1))):
        stepper.zero_grad()
        module(x).sum().backward()
        stepper.step()
    assert_same_state(layer, other.state_dict())


def same_nse(layer, layout):
    """Another pattern, with arrays of the same shapes."""
    dense = layer.weight().to_dense().detach().flip(-1) * 2
    return tse.nn.SparseLinear.from_dense(dense, layer.bias, layout=layout)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(
    "other",
    [
        lambda layer: sparse_layer((6, 6), CSR, density=0.9),
        lambda layer: sparse_layer((6, 6), BSR),
        lambda layer: same_nse(layer, CSR),
        lambda layer: same_nse(layer, CSC),
        lambda layer: tse.nn.SparseLinear(
            layer.weight().with_values(-layer.weight.values), layer.bias
        ),
    ],
)
def test_what_was_taken_before_a_load_is_all_old_or_all_new(device, other, assign):
    layer = sparse_layer((6, 6), CSR)
    other = other(layer)
    ways = [
        lambda r: r,
        lambda r: r.mT,
        lambda r: r.to(torch.float32),
        lambda r: r.detach(),
        lambda r: r.with_values(r.values.detach() * 3),
        tse.softmax,
    ]
    taken = [way(layer.weight()) for way in ways]
    old, new = ([dense_of(way(each.weight()).detach()) for way in ways] for each in (layer, other))
    layer.load_state_dict(other.state_dict(), assign=assign)
    for r, *expected in zip(taken, old, new, strict=True):
        assert any(torch.equal(r.to_dense().double(), each) for each in expected)


def test_loading_under_inference_mode_and_then_outside(device):
    layer, x = sparse_layer(), torch.randn(3, 5, 6)
    for is_inference, density in ((True, 0.9), (False, 0.9), (True, 0.2), (False, 0.4)):
        other = sparse_layer(density=density)
        with torch.inference_mode(is_inference):
            layer.load_state_dict(other.state_dict())
        assert_same_state(layer, other.state_dict())
        layer(x).sum().backward()


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.Adagrad, torch.optim.SGD])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("density", [0.1, 0.9])
def test_an_optimizers_state_from_another_pattern_is_refused(optimizer, fused, density):
    def stepped(layer, stepper=None):
        momentum = {"momentum": 0.9} if optimizer is torch.optim.SGD else {}
        stepper = stepper or optimizer(layer.parameters(), lr=0.1, fused=fused, **momentum)
        stepper.zero_grad()
        layer(torch.ones(3, 5, 6)).sum().backward()
        stepper.step()
        return stepper

    layer, other = sparse_layer(), sparse_layer(density=density)
    stale, fitting = stepped(layer), stepped(other)
    layer.load_state_dict(other.state_dict())
    with pytest.raises(RuntimeError, match="make a new optimizer, or load its state too"):
        stepped(layer, stale)
    assert_same_state(layer, other.state_dict())
    stale.load_state_dict(copy.deepcopy(fitting.state_dict()))
    stepped(layer, stale), stepped(other, fitting)
    assert_same_state(layer, other.state_dict())


def test_loading_into_a_module_on_the_meta_device():
    layer, x = sparse_layer(), torch.randn(3, 5, 6)
    skeleton = sparse_layer().to("meta")
    skeleton.load_state_dict(layer.state_dict(), assign=True)
    assert torch.equal(skeleton(x), layer(x))


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("weight.format", lambda t: t + torch.tensor([2, 0, 0, 0, 0]), "format version 3.*upgrade"),
        ("weight.format", lambda t: t + torch.tensor([1, 0, 0, 0, 0]), "damaged"),
        ("weight.format", lambda t: t * 0, "damaged"),
        ("weight.format", lambda t: t[:1], "damaged"),
        ("weight.format", lambda t: t.float(), "damaged"),
        ("weight.format", lambda t: t * torch.tensor([1, 1, 1, 1, 2]), "expected the shape"),
        ("weight.format", None, "damaged"),
        ("weight.values", None, "damaged"),
        ("weight.values", lambda t: t[1:], "as many indices as values"),
        ("weight.values", lambda t: "text", "damaged"),
        ("weight.plain_indices", lambda t: t + 100, "plain_indices"),
        ("weight.compressed_indices", lambda t: t.flip(0), "compressed_indices"),
        ("bias", lambda t: t[1:], "bias of shape"),
        ("bias", lambda t: t.to("meta"), "got a meta tensor"),
        ("weight.values", lambda t: t.to("meta"), "on meta"),
    ],
)
def test_a_bad_state_leaves_the_module_as_it_was(key, change, message):
    layer, state = sparse_layer(), sparse_layer(density=0.8).state_dict()
    before = copy.deepcopy(layer.state_dict())
    old = state.pop(key)
    if change:
        state[key] = change(old)
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state)
    assert_same_state(layer, before)


def test_meta_arrays_leave_the_module_as_it_was():
    layer, state = sparse_layer(), sparse_layer(density=0.8).state_dict()
    before = copy.deepcopy(layer.state_dict())
    for key in ("compressed_indices", "plain_indices", "values"):
        state[f"weight.{key}"] = state[f"weight.{key}"].to("meta")
    with pytest.raises(RuntimeError, match="got a meta tensor"):
        layer.load_state_dict(state)
    assert_same_state(layer, before)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": [2, 1, 2, 2]}, "format version 2.*upgrade"),
        ({"format": [1, 7, 2, 2]}, "damaged"),
        ({"format": [1, 1, 2, 2**70]}, "damaged"),
        ({"values": None}, "damaged"),
        ({"plain_indices": torch.tensor([0, 2])}, "plain_indices"),
    ],
)
def test_a_bad_file(monkeypatch, changes, message):
    r = tse.to_ragged(torch.eye(2), CSR)
    state = r.__getstate__() | changes
    monkeypatch.setattr(tse.RaggedSparse, "__getstate__", lambda self: state)
    with pytest.raises(RuntimeError, match=message):
        reloaded(r)


def test_a_file_of_format_version_1():
    """Never make this file again: it stands for the ones that users have."""
    saved = torch.load(Path(__file__).with_name("data") / "format_1.pt", weights_only=True)
    expected = torch.tensor([[[0.0, 5], [0, 0]], [[2, 6], [0, 3]]])
    assert [r.layout for r in saved["ragged"]] == list(COMPRESSED)
    for r in saved["ragged"]:
        oracle.assert_means(r, expected, expected != 0)
    layer = tse.nn.SparseLinear.from_dense(torch.ones(2, 2, 2), torch.zeros(2, 2), layout=CSR)
    layer.load_state_dict(saved["state_dict"])
    for module in (layer, saved["module"]):
        assert stored_in(module.weight()).sum() == 6
        assert module(torch.ones(2, 1, 2)).tolist() == [[[6, 2]], [[11, 7]]]
