"""The CPU's kernels for pruned layers and solvers, and what a pattern keeps for them."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import devices
import oracle
import torch_sparse_ext as tse
from checks import check_masked_matmul, check_matmul
from memory import HAS_SEALS
from oracle import BSC, BSR, COMPRESSED, CSC, CSR, dense_of, wide
from strategies import NUMBERS, REAL, Case, random_values, restrided, stridings

BLOCKS = [None, (1, 16), (4, 4), (16, 16), (2, 8), (8, 2), (16, 1), (3, 32), (1, 3)]
TOKENS = [1, 2, 3, 4, 5, 7, 8, 13, 16, 31, 72, 150]
HALF_AND_FULL = [torch.float32, torch.bfloat16]


def weight(shape, density, dtype=torch.float32, block=None, **options):
    """With an owner, so that it keeps what its products derive."""
    case = Case(
        BSR if block else CSR, shape, (), block, True, dtype=dtype, density=density, **options
    )
    return case.build(exact=False).clone()


@st.composite
def layers(draw):
    block = draw(st.sampled_from(BLOCKS) | st.none())
    rows, columns = block or (1, 1)
    grid = draw(st.integers(1, 140 // rows)), draw(st.integers(1, 420 // columns))
    return weight(
        (*draw(st.sampled_from([(), (), (2,)])), grid[0] * rows, grid[1] * columns),
        draw(st.sampled_from([0.02, 0.1, 0.3, 0.6, 4])),
        draw(st.sampled_from(REAL)),
        block,
        index_dtype=draw(st.sampled_from([torch.int32, torch.int64])),
        seed=draw(st.integers(0, 99)),
    )


@given(layers(), st.sampled_from(TOKENS), stridings, st.booleans())
def test_every_call_has_the_same_right_bits(s, tokens, striding, is_transposed):
    s = s.mT if is_transposed else s
    x = restrided(random_values((s.shape[-1], tokens), s.dtype), striding)
    first = s @ x
    check_matmul(s, x, True)
    with devices.threads(3):
        assert torch.equal(s @ x, first)


@pytest.mark.parametrize("dtype", HALF_AND_FULL, ids=str)
@pytest.mark.parametrize("block", BLOCKS[:4], ids=str)
@pytest.mark.parametrize("tokens", [1, 4, 16, 130])
def test_a_layer_that_is_shared_among_threads(dtype, block, tokens):
    s = weight((528, 1040), 0.4, dtype, block)
    layer = tse.nn.SparseLinear(s, random_values((528,), dtype))
    x, grad = (
        random_values((tokens, 1040), dtype).requires_grad_(),
        random_values((tokens, 528), dtype),
    )

    def results(threads):
        with devices.threads(threads):
            out = layer(x)
            return out, *torch.autograd.grad(out, (x, layer.weight.values), grad)

    first = results(1)
    for threads in (2, 5):
        assert all(map(torch.equal, results(threads), first))
    w, bias, x, grad = dense_of(s), *(wide(each.detach()) for each in (layer.bias, x, grad))
    out, x_grad, values_grad = (each.detach() for each in first)
    oracle.assert_product(out, x @ w.T + bias, x.abs() @ w.abs().T + bias.abs(), 1040)
    oracle.assert_product(x_grad, grad @ w, grad.abs() @ w.abs(), 528)
    exact, size = (grad.T @ x) * oracle.stored_in(s), grad.abs().T @ x.abs()
    oracle.assert_product(dense_of(s.with_values(values_grad)).to(dtype), exact, size, tokens)


@pytest.mark.parametrize("dtype", [*HALF_AND_FULL, torch.complex64], ids=str)
@pytest.mark.parametrize("block", [(4, 4), (16, 16), (1, 16), (7, 3)], ids=str)
def test_blocks_against_a_panel_that_outgrows_the_cache(dtype, block):
    s = weight((336, 4032), 0.3, dtype, block)
    for layout in (BSR, BSC):
        other = tse.to_ragged(s, layout, block)
        check_matmul(other, random_values((4032, 75), dtype), True)
        check_matmul(other.mT, random_values((75, 4032), dtype), False)


@pytest.mark.parametrize("dtype", HALF_AND_FULL, ids=str)
@pytest.mark.parametrize("block", [(1, 8), (1, 12), (1, 16), (4, 4), (16, 1), (8, 8)], ids=str)
def test_blocks_on_both_sides_of_each_change_of_kernel(dtype, block):
    s = weight((48, 1056), 0.7, dtype, block)
    for tokens in (3, 6, 7, 12, 13, 16, 24, 25, 32, 64):
        check_matmul(s.mT, random_values((tokens, 1056), dtype), False)


@pytest.mark.parametrize("dtype", [*HALF_AND_FULL, torch.float16], ids=str)
@pytest.mark.parametrize("depth", [32, 41, 90, 200])
def test_the_masked_product_by_panels(dtype, depth):
    mask = weight((2, 300, 400), 0.7, torch.bool, index_dtype=torch.int32)
    for y in (random_values((depth, 400), dtype), random_values((2, 400, depth), dtype).mT):
        check_masked_matmul(random_values((2, 300, depth), dtype), y, mask, 2, 5)


@pytest.mark.parametrize("dtype", [*HALF_AND_FULL, torch.float16], ids=str)
@pytest.mark.parametrize("tokens", [1, 3, 16])
@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_a_missing_entry_adds_nothing(device, dtype, tokens, bad):
    w = random_values((6, 100), dtype, exact=True).abs() + 1
    w[::2, 98] = w[:, :5] = 0
    s, x = tse.to_ragged(w, CSR), torch.ones(100, tokens, dtype=dtype)
    x[98, -1] = bad
    expected = (w.double().sum(1, keepdim=True) * torch.ones(tokens)).to(dtype)
    expected[1::2, -1] = bad
    for _ in range(3):
        oracle.assert_same(s @ x, expected)


@pytest.mark.parametrize("dtype", HALF_AND_FULL, ids=str)
def test_an_infinite_weight_stays_in_its_row(dtype):
    w = torch.ones(4, 70, dtype=dtype).triu()
    w[2, 2] = math.inf
    assert (tse.to_ragged(w, CSR) @ torch.ones(70, dtype=dtype)).tolist() == [70, 69, math.inf, 67]


@pytest.mark.parametrize("density", [0.05, 0.6])
def test_what_is_kept_follows_changes_in_place(device, density):
    s, x = weight((20, 256), density), torch.randn(256)
    for change in (lambda: None, lambda: s.values.mul_(2), lambda: s.plain_indices[-1:].fill_(255)):
        change()
        for _ in range(3):
            check_matmul(s, x, True)


@pytest.mark.parametrize("density", [0.05, 0.6])
@pytest.mark.parametrize("tokens", [1, 4, 20])
@pytest.mark.parametrize("calls", [0, 1, 3])
def test_no_hidden_change_crashes_these_kernels(density, tokens, calls):
    """The sanitizers see any stray access."""
    x, refusals = torch.randn(256, tokens), 0
    for array in (0, 1):
        for value in (-1, 0, 255, 10**6):
            for place in (0, 2, -2, -1):
                s = weight((20, 256), density)
                hidden = oracle.arrays_of(s)[array].data
                for _ in range(calls + 1):
                    s @ x
                hidden[place] = value
                for use in (lambda s=s: s @ x, lambda s=s: s.mT @ x[:20]):
                    try:
                        use()
                    except RuntimeError as error:
                        assert "sparse_ext::matmul: " in str(error)
                        refusals += 1
    assert refusals > 0


@pytest.mark.parametrize("index", [-1, 0, 256])
@pytest.mark.parametrize("layout", [CSR, CSC], ids=str)
@pytest.mark.parametrize("density", [0.1, 0.9])
def test_one_vector_refuses_bad_indices(layout, density, index):
    s = Case(layout, (256, 256), dtype=torch.float32, density=density).build()
    oracle.arrays_of(s)[1][-1] = index
    with pytest.raises(RuntimeError, match="matmul: plain_indices must be"):
        tse.matmul(s, torch.ones(256))


@pytest.mark.parametrize("density", [0.02, 0.1, 0.3, 0.6])
def test_the_memory_that_a_pattern_keeps(density):
    s = weight((256, 1024), density)

    def bytes_for_each_entry(*calls):
        with torch.profiler.profile(profile_memory=True) as profile:
            for call in calls:
                call()
        return sum(event.self_cpu_memory_usage for event in profile.events()) / len(s.values)

    forward = [lambda n=n: s @ torch.ones(1024, n) for n in (1, 4, 64)]
    assert bytes_for_each_entry(forward[0]) <= (0 if HAS_SEALS else 0.1)  # For checksums.
    kept = bytes_for_each_entry(*forward * 2)
    assert 0 < kept <= 4
    offsets = 4 * 1025 / len(s.values)
    assert bytes_for_each_entry(*[lambda: s.mT @ torch.ones(256, 8)] * 3) <= 8 + offsets


@pytest.mark.parametrize("dtype", REAL, ids=str)
@pytest.mark.parametrize("shape", [(4000, 3000), (2, 3000, 2000)], ids=str)
@pytest.mark.parametrize("band", [40, None])
def test_a_vector_against_the_layout(dtype, shape, band):
    *batch, rows, columns = shape
    lines = torch.randint(rows, (150_000,))
    others = (lines + torch.randint(band or columns, lines.shape)) % columns
    indices = torch.stack([*(torch.randint(size, lines.shape) for size in batch), lines, others])
    s = tse.RaggedSparse.from_triplets(random_values(lines.shape, dtype), indices, shape).mT
    x = random_values((*batch, rows, 1), dtype)
    check_matmul(s, x, True)
    with devices.threads(1):
        alone = s @ x
    with devices.threads(3):
        assert torch.equal(s @ x, alone)


@pytest.mark.parametrize("dtype", NUMBERS, ids=str)
@pytest.mark.parametrize("layout", COMPRESSED, ids=str)
@pytest.mark.parametrize(
    ("shape", "tokens"), [((2, 32, 48), (2, 9)), ((2, 32, 48), ()), ((32, 48), (3, 1))], ids=str
)
def test_the_bias(device, dtype, layout, shape, tokens):
    block = (16, 16) if layout in (BSR, BSC) else None
    s = Case(layout, shape, (), block, True, dtype=dtype, density=0.7).build(exact=False)
    bias, x = random_values(shape[:-1], dtype), random_values((*tokens, 48), dtype)
    with torch.no_grad():
        out = tse.nn.SparseLinear(s, bias)(x).cpu()
    w, x, bias = dense_of(s).cpu(), wide(x).cpu(), wide(bias).cpu()
    bias = bias.unsqueeze(-2) if tokens else bias
    oracle.assert_product(out, x @ w.mT + bias, x.abs() @ w.abs().mT + bias.abs(), 48)


@pytest.mark.parametrize("columns", [4, 600, 40_000])
@pytest.mark.parametrize("tokens", [1, 9])
def test_the_bias_is_added_before_the_rounding(device, columns, tokens):
    w = torch.zeros(2, columns, dtype=torch.bfloat16)
    w[0] = 1
    w[0, 0] = 2**20
    x = torch.zeros(tokens, columns, dtype=torch.bfloat16)
    x[:, [0, -1]] = 1
    layer = tse.nn.SparseLinear.from_dense(w, torch.tensor([-(2.0**20), 3]).bfloat16(), layout=CSR)
    assert layer(x).tolist() == [[1, 3]] * tokens


@pytest.mark.parametrize("entries", [0, 2])
def test_the_bias_of_a_nearly_empty_weight(device, entries):
    indices = torch.tensor([[5, 9000], [0, 2]])[:, :entries]
    s = tse.RaggedSparse.from_triplets(torch.ones(entries), indices, (10_000, 3), layout=CSC)
    bias, x = torch.randn(10_000), torch.randn(2, 3)
    torch.testing.assert_close(tse.nn.SparseLinear(s, bias)(x), x @ s.to_dense().T + bias)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize("shape", [(4, 3), (2, 4, 3)], ids=str)
def test_the_derivatives_of_the_bias(device, dtype, shape):
    layer = tse.nn.SparseLinear(weight(shape, 0.7, dtype), random_values(shape[:-1], dtype))

    def run(values, bias, x):
        return torch.func.functional_call(layer, {"weight.values": values, "bias": bias}, (x,))

    inputs = layer.weight.values, layer.bias, random_values((2, 2, 3), dtype).requires_grad_()
    assert torch.autograd.gradcheck(run, inputs, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(run, inputs, fast_mode=True)
    biases = random_values((5, *shape[:-1]), dtype)
    torch.testing.assert_close(
        torch.vmap(run, (None, 0, None))(inputs[0], biases, inputs[2]),
        torch.stack([run(inputs[0], bias, inputs[2]) for bias in biases]),
    )


@pytest.mark.parametrize("shape", [(), (1,), (1, 4), (4,)], ids=str)
def test_a_bias_of_another_shape_or_dtype(shape):
    layer, x = tse.nn.SparseLinear(weight((4, 3), 0.7), torch.ones(4)), torch.randn(2, 3)
    bias = torch.randn(shape).double()
    expected = x @ layer.weight().to_dense().T + (bias.unsqueeze(-2) if len(shape) > 1 else bias)
    torch.testing.assert_close(
        torch.func.functional_call(layer, {"bias": bias}, x), expected.float()
    )


def test_hooks_on_the_weight_still_run():
    layer, x, calls = tse.nn.SparseLinear(weight((4, 3), 0.7)), torch.ones(3), []
    plain = layer(x)
    with layer.weight.register_forward_hook(lambda _, __, r: r.with_values(2 * r.values)):
        assert torch.equal(layer(x), 2 * plain)
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda m, _: calls.append(m)):
        layer(x)
    assert calls == [layer, layer.weight]
