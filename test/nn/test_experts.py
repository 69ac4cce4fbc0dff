"""`layer(x, offs)`: each expert has its own number of tokens."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import devices
import oracle
import torch_sparse_ext as tse
from layers import pruned, sparse_layer
from oracle import BLOCKED, BSC, BSR, COMPRESSED, CSR, wide
from strategies import REAL, restrided, stridings


def by_a_loop(x, weight, bias, offs):
    bounds = [0, *offs.tolist()]
    parts = [x[a:b] @ weight[i].mT + bias[i] for i, (a, b) in enumerate(itertools.pairwise(bounds))]
    return torch.cat([*parts, x.new_zeros(len(x) - bounds[-1], weight.shape[1])])


def check(layer, x, offs):
    """The result and all three gradients."""
    x, grad = x.requires_grad_(), torch.randn(len(x), layer.out_features).to(x.dtype)
    out = layer(x, offs)
    assert out.is_contiguous()
    to_x, to_values, to_bias = torch.autograd.grad(out, [x, layer.weight.values, layer.bias], grad)
    r = layer.weight().detach()
    found = out.detach(), to_x, r.with_values(to_values).to_dense(), to_bias

    def exact(f):
        leaves = [f(wide(each)).detach().requires_grad_() for each in (x, r.to_dense(), layer.bias)]
        out = by_a_loop(*leaves, offs)
        grads = torch.autograd.grad(out, leaves, f(wide(grad)), materialize_grads=True)
        return out.detach(), grads[0], grads[1] * oracle.stored_in(r), grads[2]

    for each in zip(found, exact(torch.clone), exact(torch.abs), strict=True):
        oracle.assert_product(*each, max(len(x), *r.shape) + 1)
    return found


def experts(shape, layout, block, density=0.5, dtype=torch.float32, compact=False):
    weight = pruned(shape, density, block).to(dtype)
    weight[len(weight) // 2 :][1:2] = 0
    blocksize = block if layout in BLOCKED else None
    bias = torch.randn(shape[:2]).to(dtype)
    return tse.nn.SparseLinear.from_dense(
        weight, bias, layout=layout, blocksize=blocksize, compact=compact
    )


@given(st.data())
def test_against_a_loop(device, data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    counts = data.draw(st.lists(st.sampled_from([0, 1, 2, 5, 8, 19]), min_size=1, max_size=4))
    layout = pick(*COMPRESSED)
    block = pick((2, 2), (1, 8), (8, 8), (3, 1)) if layout in BLOCKED else (1, 1)
    shape = len(counts), block[0] * pick(1, 3), block[1] * pick(1, 2, 9)
    dtype = pick(*REAL)
    torch.manual_seed(sum(counts))
    layer = experts(shape, layout, block, pick(0.5, 0.05, 1, 0), dtype, pick(False, True))
    x = restrided(
        torch.randn(sum(counts) + pick(0, 0, 3), shape[2]).to(dtype), data.draw(stridings)
    )
    check(layer, x, torch.tensor(counts).cumsum(0).to(pick(torch.int32, torch.int64)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("layout", "is_token_major"), [(BSR, True), (BSR, False), (BSC, True)])
def test_tiles(device, dtype, layout, is_token_major):
    layer, x = experts((4, 32, 32), layout, (16, 16), 0.7, dtype), torch.randn(112, 32).to(dtype)
    check(layer, x if is_token_major else x.mT.contiguous().mT, torch.tensor([3, 3, 30, 109]))


@pytest.mark.parametrize(("layout", "block"), [(CSR, (1, 1)), (BSR, (16, 16))], ids=str)
@pytest.mark.parametrize("compact", [False, True])
def test_the_bits_do_not_depend_on_the_threads(layout, block, compact):
    layer, x = experts((7, 256, 192), layout, block, compact=compact), torch.randn(400, 192)
    offs, results = torch.tensor([1, 250, 250, 252, 300, 390, 400]), []
    for count in (1, 3):
        torch.manual_seed(0)
        with devices.threads(count):
            results.append(check(layer, x, offs))
    assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("layout", [CSR, BSR], ids=str)
def test_an_expert_does_not_see_anothers_nan(device, layout):
    layer, x = experts((2, 16, 16), layout, (16, 16), 1), torch.randn(12, 16)
    x[5:] = torch.nan
    out = layer(x, torch.tensor([5, 9]))
    (grad,) = torch.autograd.grad(out, layer.weight.values, torch.ones_like(out))
    assert out.isnan().any(1).tolist() == [False] * 5 + [True] * 4 + [False] * 3
    assert layer.weight().with_values(grad).to_dense()[0].isfinite().all()


@pytest.mark.parametrize("compact", [False, True])
def test_every_derivative_and_vmap(device, compact):
    layer, offs = sparse_layer((3, 4, 6), compact=compact).double(), torch.tensor([2, 2, 4])

    def call(x, values, bias):
        return torch.func.functional_call(layer, {"weight.values": values, "bias": bias}, (x, offs))

    inputs = torch.randn(5, 6).double().requires_grad_(), layer.weight.values, layer.bias
    options = {"fast_mode": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(call, inputs, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(call, inputs, **options)
    xs = torch.randn(3, 5, 6).double()
    outputs = torch.vmap(layer, (0, None))(xs, offs), torch.stack([layer(x, offs) for x in xs])
    assert_close(*((out, torch.autograd.grad(out.sin().sum(), inputs[1:])) for out in outputs))


def test_autocast_and_a_bias_of_another_dtype():
    layer, x, offs = sparse_layer(), torch.randn(5, 6), torch.tensor([1, 1, 5])
    expected = layer(x, offs=offs)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(layer(x, offs), expected.bfloat16(), rtol=0.03, atol=0.05)
    layer.bias.data = layer.bias.double()
    assert_close(layer(x, offs), expected)


@pytest.mark.integration
@pytest.mark.parametrize("compact", [False, True])
def test_one_graph_serves_every_routing(compact):
    torch.compiler.reset()
    layer = sparse_layer(compact=compact)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for step, ends in enumerate([[1, 2, 5], [0, 0, 7], [9, 9, 9], [2, 3, 4]]):
        x, offs = torch.randn(ends[-1], 6, requires_grad=True), torch.tensor(ends)
        with torch.compiler.set_stance("fail_on_recompile" if step > 1 else "default"):
            outputs = compiled(x, offs), layer(x, offs)
        leaves = [x, *layer.parameters()]
        assert_close(*((out, torch.autograd.grad(out.sin().sum(), leaves)) for out in outputs))
    assert_close(torch.export.export(layer, (x, offs)).module()(x, offs // 2), layer(x, offs // 2))


@pytest.mark.parametrize(
    ("offs", "message"),
    [
        ([3, 2, 5], "offs must not decrease"),
        ([-1, 2, 5], "offs must not decrease"),
        ([1, 2, 6], "between 0 and the number of tokens"),
        ([1, 5], r"x and offs of shapes .* and \[2\]"),
        ([[1, 2, 5]], "x and offs of shapes"),
        ([1.0, 2.0, 5.0], "offs to be int32 or int64"),
    ],
)
def test_bad_offs(host_device, offs, message):
    with pytest.raises(RuntimeError, match=devices.error_start(host_device) + ".*" + message):
        sparse_layer()(torch.randn(5, 6), torch.tensor(offs))


def test_other_bad_arguments():
    offs = torch.tensor([1, 2, 5])
    for layer, x, given_offs in [
        (sparse_layer(), torch.randn(3, 5, 6), offs),
        (sparse_layer((8, 6)), torch.randn(5, 6), offs),
        (sparse_layer(), torch.randn(5, 6), offs.to("meta")),
        (sparse_layer(), torch.randn(5, 6), offs.tolist()),
    ]:
        with pytest.raises(RuntimeError, match="sparse_ext::SparseLinear: expected"):
            layer(x, given_offs)
