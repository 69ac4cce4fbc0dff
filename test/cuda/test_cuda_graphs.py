"""A CUDA graph's replay rewrites memory and moves no version counter."""

import copy

import pytest
import torch

import devices
import oracle
import torch_sparse_ext as tse
from graphs import captured
from layers import sparse_layer
from memory import HAS_SEALS
from oracle import CSR
from waits import without_waits


@pytest.fixture
def gpu(device):
    if device == "cpu":
        pytest.skip("the CPU has no graphs")
    return device


def strided(results):
    return [t.clone() if t.layout == torch.strided else oracle.dense_of(t) for t in results]


@pytest.mark.parametrize("name", without_waits)
def test_a_replay_on_changed_inputs(gpu, name):
    call, before = without_waits[name](), []
    with captured(gpu, lambda: before.extend(strided(call()))) as graph:
        actual = call()
    call.change_inputs()
    graph.replay()
    for pair in zip(strided(actual), strided(call()), strict=True):
        oracle.assert_same(*pair)
    assert not torch.allclose(strided(actual)[0], before[0])


@pytest.mark.parametrize("wait", [lambda x: tse.to_ragged(x, CSR), lambda x: x.sum().item()])
def test_the_emulation_refuses_a_wait_under_capture(emulation, wait):
    x = torch.eye(4)
    with (
        pytest.raises(AssertionError, match="the host waits"),
        devices.using("emulated"),
        captured("emulated"),
    ):
        wait(x)


ORDERS = [[0, 1, 2, 3], [3, 2, 1, 0], [1, 3, 0, 2]]


def permutation(order):
    return torch.eye(4)[order]


def test_a_replay_on_new_indices(gpu):
    r, x = tse.to_ragged(torch.eye(4), CSR), torch.arange(4.0)
    with captured(gpu, lambda: x @ r) as graph:
        actual = x @ r
    for order in ORDERS:
        r.plain_indices.copy_(torch.tensor(order))
        graph.replay()
        assert torch.equal(actual, x @ permutation(order))


MAKERS = {
    "clone": lambda r, _: r.clone(),
    "deepcopy": lambda r, _: copy.deepcopy(r),
    "reshape": lambda r, _: r.reshape(2, 8),
    "cat": lambda r, _: tse.cat([r, r]),
    "conversion": lambda r, _: tse.to_ragged(r.to_padded(), CSR),
    "copy in place": lambda r, own: (own.plain_indices.copy_(r.plain_indices), own)[1],
}


@pytest.mark.parametrize("name", MAKERS)
def test_an_eager_product_with_a_pattern_that_a_replay_wrote(gpu, name):
    r, own = (tse.to_ragged(torch.eye(4), CSR) for _ in range(2))
    with captured(gpu) as graph:
        made = MAKERS[name](r, own)
    x = torch.arange(1.0, len(made) + 1)
    for order in ORDERS:
        r.plain_indices.copy_(torch.tensor(order))
        graph.replay()
        expected = MAKERS[name](r, own.clone()).to_dense()
        for _ in range(3):  # What is derived from a pattern is kept from its second use on.
            assert torch.equal(x @ made, x @ expected)
            assert torch.equal(made @ expected.mT, expected @ expected.mT)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("density", [0.5, 0.05], ids=["bitmap", "short indices"])
def test_a_compact_layer_is_one_launch_under_capture(emulation, dtype, density):
    weight = (torch.randint(1, 3, (1200, 320)) * (torch.rand(1200, 320) < density)).to(dtype)
    layer = tse.nn.SparseLinear.from_dense(weight, layout=CSR, compact=True)
    x = torch.zeros(1, 320, dtype=dtype)
    with devices.launched() as names, torch.no_grad(), captured("emulated") as graph:
        actual = layer(x)
    assert len(names) == 1
    x.copy_(torch.randint(-1, 2, x.shape))
    graph.replay()
    assert torch.equal(actual, x @ weight.mT)


def test_a_pattern_may_die_under_capture(gpu):
    """It has sent its longest line to pinned memory on the same stream."""
    x, patterns = torch.ones(2000), []

    def multiply():
        patterns.append(tse.to_ragged(torch.ones(2, 2000), CSR))
        for _ in range(3):
            assert (patterns[-1] @ x).tolist() == [2000, 2000]

    with captured(gpu, multiply) as graph:
        patterns.clear()
        doubled = 2 * x
    graph.replay()
    multiply()
    assert (doubled == 2).all()


def test_loading_the_same_pattern_keeps_a_layer_steady(emulation):
    layer, x = sparse_layer(), torch.randn(5, 8).double()
    layer.load_state_dict(layer.state_dict())
    x = x.to(layer.bias)
    for _ in range(2):
        with devices.launched() as names:
            x @ layer.weight()
    assert len(names) == (1 if HAS_SEALS else 2)
