import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
from hypothesis import given

import oracle
import torch_sparse_ext as tse
from layers import sparse_layer
from oracle import BSR, COMPRESSED, CSC, CSR, dense_of, stored_in
from strategies import NUMBERS, Case, cases


def reloaded(thing, **options):
    file = io.BytesIO()
    torch.save(thing, file)
    file.seek(0)
    return torch.load(file, weights_only=True, **options)


def assert_same_state(module, expected):
    torch.testing.assert_close(module.state_dict(), expected, rtol=0, atol=0)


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


def test_loading_into_a_module_on_the_meta_device():
    layer, x = sparse_layer(), torch.randn(3, 5, 6)
    skeleton = sparse_layer().to("meta")
    skeleton.load_state_dict(layer.state_dict(), assign=True)
    assert torch.equal(skeleton(x), layer(x))


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("weight.format", lambda t: t + torch.tensor([1, 0, 0, 0, 0]), "format version 2.*upgrade"),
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
