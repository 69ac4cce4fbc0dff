"""Compact layers, whose plain indices are a bitmap or short: format version 2."""

import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import devices
import memory
import oracle
import torch_sparse_ext as tse
from calls import ComponentCalls
from layers import DenseTwin, assert_same_state, pruned, reloaded, sparse_layer
from oracle import BLOCKED, BSR, COMPRESSED, CSC, CSR, wide
from strategies import NUMBERS, REAL, random_values

DENSITIES = {"bitmap": 0.5, "short": 0.03}
each_form = pytest.mark.parametrize("form", DENSITIES)


def compact_layer(form, shape=(12, 140), layout=CSR):
    layer = sparse_layer(shape, layout, DENSITIES[form], compact=True)
    assert form_of(layer) == form
    return layer


def form_of(layer):
    plain = layer.weight.plain_indices
    return "whole" if plain.dim() == 1 else "short" if plain.shape[1] == 2 else "bitmap"


def check_layer(layer, weight, x):
    """Also after the first call, which validates, and so has ordinary indices at hand."""
    exact, size = (f(wide(x).cpu()) @ f(wide(weight).cpu()).mT for f in (torch.clone, torch.abs))
    out = layer(x)
    oracle.assert_product(out.detach().cpu(), exact, size, x.shape[-1])
    assert torch.equal(layer(x), out)


@given(
    st.sampled_from(COMPRESSED) | st.just(CSR),
    st.sampled_from([(), (), (2,)]),
    st.integers(0, 20),
    st.integers(0, 100),
    st.sampled_from([0, 0.03, 0.2, 0.5, 1]),
    st.sampled_from([0, 1, 2, 3, 5, 17]),
    st.sampled_from(NUMBERS) | st.just(torch.float32),
)
def test_against_dense(device, layout, batch, rows, columns, density, tokens, dtype):
    torch.manual_seed(rows * columns)
    shape = (*batch, 2 * rows, 2 * columns)
    weight = random_values(shape, dtype) * (torch.rand(shape) < density)
    options = {"layout": layout, "blocksize": 2 if layout in BLOCKED else None}
    layer, usual = (
        tse.nn.SparseLinear.from_dense(weight, **options, compact=c) for c in (True, False)
    )
    check_layer(layer, weight, random_values((*batch, tokens, 2 * columns), dtype))
    assert_close(*(oracle.arrays_of(each.weight()) for each in (layer, usual)), check_dtype=False)
    format, nse = usual.weight()._format(), len(usual.weight.values)
    bitmap = (format.offset_count - 1) * math.ceil(format.width / 64) * 8
    assert layer.weight.plain_indices.nbytes == (bitmap if bitmap < nse else 2 * nse)


@pytest.mark.parametrize("tokens", [1, 4, 70])
@pytest.mark.parametrize("density", [0.04, 0.15, 0.6])
def test_a_layer_that_is_shared_among_threads(tokens, density):
    weight, x = pruned((700, 900), density, (1, 1)), torch.randn(tokens, 900)
    layer = tse.nn.SparseLinear.from_dense(weight, layout=CSR, compact=True)
    check_layer(layer, weight, x)
    with devices.threads(1):
        alone = layer(x)
    with devices.threads(3):
        assert torch.equal(layer(x), alone)


@pytest.mark.parametrize(
    ("width", "density", "form"),
    [
        (65536, 0.001, "short"),
        (40000, 0.5, "bitmap"),
        (70000, 0.1, "bitmap"),
        (70000, 0.001, "whole"),
    ],
)
def test_wide_layers(device, width, density, form):
    weight = pruned((2, width), density, (1, 1))
    weight[0, -1] = 1
    layer = tse.nn.SparseLinear.from_dense(weight, layout=CSR, compact=True)
    assert form_of(layer) == form
    for tokens in (1, 4) if device == "emulated" else (1, 40):
        check_layer(reloaded(layer), weight, torch.randn(tokens, width))


@each_form
@pytest.mark.parametrize("dtype", REAL, ids=str)
def test_what_is_not_stored_meets_no_infinity(device, form, dtype):
    layer, x = compact_layer(form).to(dtype), torch.ones(1, 140, dtype=dtype)
    x[0, 7] = math.inf
    is_stored = oracle.stored_in(layer.weight())[:, 7]
    for _ in range(2):
        assert torch.equal(layer(x)[0].isfinite(), ~is_stored)


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 0.55), (torch.bfloat16, 0.6)])
def test_the_size_at_half_density(dtype, bound):
    weight = pruned((256, 768), 0.5, (1, 1)).to(dtype)
    layer = tse.nn.SparseLinear.from_dense(weight, layout=CSR, compact=True)
    assert (
        sum(each.untyped_storage().nbytes() for each in layer.state_dict().values())
        <= bound * weight.nbytes
    )


@each_form
@pytest.mark.parametrize("tokens", [1, 9])
def test_inference_unpacks_nothing_on_the_cpu(form, tokens):
    layer, x = compact_layer(form), torch.randn(tokens, 140)
    with ComponentCalls() as record:
        layer(x)
    assert [operator.name() for operator, _ in record.calls][-1:] == ["sparse_ext::_multiply"]
    assert "sparse_ext::_unpack" not in [operator.name() for operator, _ in record.calls]


@each_form
@pytest.mark.parametrize("layout", [CSR, CSC], ids=str)
def test_training_sorts_once(device, form, layout):
    layer = compact_layer(form, (140, 140), layout).double()
    twin, x = DenseTwin(layer), torch.randn(5, 140).double().requires_grad_()
    optimizers = [torch.optim.Adam(each.parameters()) for each in (layer, twin)]
    for step in range(2):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            loss = layer(x).sin().sum()
            grad = torch.autograd.grad(loss, x, retain_graph=True)
            loss.backward()
        assert ("sparse_ext::sort" in [event.name for event in profile.events()]) == (step == 0)
        assert_close(grad, torch.autograd.grad(twin(x).sin().sum(), x))
        twin(x).sin().sum().backward()
        for optimizer in optimizers:
            optimizer.step()
    assert_close(layer.weight().to_dense(), twin.weight)


@each_form
def test_every_derivative(device, form):
    layer = compact_layer(form, (4, 40)).double()

    def call(x, values, bias):
        return torch.func.functional_call(layer, {"weight.values": values, "bias": bias}, x)

    inputs = torch.randn(2, 40).double().requires_grad_(), *reversed([*layer.parameters()])
    options = {"fast_mode": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(call, inputs, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(call, inputs, **options)


@pytest.mark.integration
def test_compile_and_export(tmp_path):
    torch.compiler.reset()
    model = torch.nn.Sequential(compact_layer("bitmap", (140, 140)), compact_layer("short"))
    x = torch.randn(5, 140, requires_grad=True)
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "model.pt2")
    exported = torch.export.load(tmp_path / "model.pt2").module()
    assert "_unpack" not in exported.code

    def results(call, module):
        out = call(x)
        return out, torch.autograd.grad(out.sin().sum(), [x, *module.parameters()])

    expected = results(model, model)
    assert_close(
        results(torch.compile(model, fullgraph=True, backend="aot_eager"), model), expected
    )
    assert_close(exported(x), expected[0])


@each_form
@pytest.mark.parametrize("assign", [False, True])
def test_every_layer_loads_both_versions_and_a_dense_weight(device, form, assign):
    source, x = compact_layer(form), torch.randn(3, 140)
    usual = tse.nn.SparseLinear(source.weight(), source.bias)
    dense = {"weight": source.weight().to_dense().detach(), "bias": source.bias.detach()}
    for state in (source.state_dict(), usual.state_dict(), dense):
        for compact in (False, True):
            layer = sparse_layer((12, 140), CSR, compact=compact)
            layer.load_state_dict(reloaded(state), assign=assign)
            assert_close(layer(x), source(x))
            assert layer.state_dict()["weight.format"].tolist() == [1 + compact, 1, 12, 140]
            assert form_of(layer) == (form if compact else "whole")
    assert list(dense) == ["weight", "bias"]
    with pytest.raises(RuntimeError, match=r"'weight' of shape \[12, 140\], got \[140, 12\]"):
        layer.load_state_dict(dense | {"weight": dense["weight"].T})


@each_form
def test_copies_and_moves(device, form):
    layer, x = compact_layer(form), torch.randn(3, 140)
    emptied = copy.deepcopy(layer).to("meta").to_empty(device=x.device)
    emptied.load_state_dict(layer.state_dict())
    average = torch.optim.swa_utils.AveragedModel(sparse_layer((12, 140), CSR, compact=True))
    average.module.load_state_dict(layer.state_dict())
    average.update_parameters(layer)
    for other in (
        reloaded(layer),
        copy.deepcopy(layer).type(torch.float64),
        emptied,
        average.module,
    ):
        assert form_of(other) == form
        assert_close(other(x.to(other.weight.dtype)).float(), layer(x))
    assert "compact=True" in repr(layer)


def flipped(line, byte, bits):
    def change(plain):
        plain[line, byte] ^= bits
        return plain

    return change


def moved_beyond_the_size(plain):
    plain[0, plain[0].nonzero()[0]] &= plain[0, plain[0].nonzero()[0]] - 1
    plain[0, -1] = 1
    return plain


DAMAGE = [
    ("bitmap", flipped(3, 2, 1), "a bit for each entry"),
    ("bitmap", lambda plain: plain.fill_(255), "a bit for each entry"),
    ("bitmap", moved_beyond_the_size, "no bit beyond the size"),
    ("short", flipped(0, 1, 128), "within the size"),
]


@pytest.mark.parametrize(
    ("form", "change", "message"),
    [
        *DAMAGE,
        ("short", lambda plain: plain.flip(0), "sorted and unique"),
        ("short", lambda plain: plain[1:], "packed plain_indices of shape"),
        ("bitmap", lambda plain: plain[:, 8:], "packed plain_indices of shape"),
        ("bitmap", lambda plain: plain.flatten(), "packed plain_indices of shape"),
        ("bitmap", lambda plain: plain.long(), "of uint8"),
        ("bitmap", lambda plain: plain.to("meta"), "on meta"),
    ],
)
def test_damaged_indices_are_refused(host_device, form, change, message):
    layer, state = sparse_layer((12, 140), CSR, compact=True), compact_layer(form).state_dict()
    before = copy.deepcopy(layer.state_dict())
    state["weight.plain_indices"] = change(state["weight.plain_indices"])
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state)
    assert_same_state(layer, before)


@pytest.mark.parametrize(("form", "change", "message"), DAMAGE)
@pytest.mark.parametrize("tokens", [1, 40])
def test_damage_in_place(host_device, form, change, message, tokens):
    layer, x = compact_layer(form), torch.randn(tokens, 140)
    unseen = memory.unseen_alias(layer.weight.plain_indices)
    layer(x), layer(x)
    change(unseen)
    try:  # That stands for corrupted memory. The sanitizers watch the reads.
        layer(x)
    except RuntimeError as error:
        assert "sparse_ext" in str(error)
    layer.weight.plain_indices.add_(0)
    with pytest.raises(RuntimeError, match=message):
        layer(x)


@pytest.mark.parametrize(("form", "change", "message"), DAMAGE)
@pytest.mark.parametrize("tokens", [1, 40])
def test_damage_through_a_kept_alias(form, change, message, tokens):
    layer, x = compact_layer(form), torch.randn(tokens, 140)
    alias = torch.from_dlpack(layer.weight.plain_indices)
    layer(x), layer(x)
    change(alias)
    with pytest.raises(RuntimeError, match=message):
        layer(x)


def test_a_file_of_format_version_2():
    """Never make this file again: it stands for the ones that users have."""
    saved = torch.load(devices.ROOT / "test/stored/data/format_2.pt", weights_only=True)
    assert {name: form_of(each["module"]) for name, each in saved.items()} == {
        "bitmap": "bitmap",
        "short": "short",
        "blocks": "bitmap",
        "wide": "whole",
    }
    for each in saved.values():
        expected = each["weight"].to_dense()
        layer = tse.nn.SparseLinear.from_dense(torch.zeros_like(expected), layout=BSR, blocksize=1)
        layer.load_state_dict(each["state_dict"])
        for module in (layer, each["module"]):
            assert torch.equal(module.weight().to_dense(), expected)
        again = tse.nn.SparseLinear(layer.weight(), compact=True)
        assert_same_state(again, each["state_dict"])
    state = saved["bitmap"]["state_dict"]
    assert state["weight.plain_indices"][0].tolist() == [0b01010101] * 8 + [0b010101] + [0] * 7
    assert saved["short"]["state_dict"]["weight.plain_indices"].tolist() == [[1, 0], [2, 1]]
