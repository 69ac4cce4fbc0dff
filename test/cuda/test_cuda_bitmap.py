"""Well filled matrices of single elements, which a GPU spreads out for its tensor cores."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_sparse_ext as tse
from calls import as_leaf
from checks import check_matmul
from devices import launched
from oracle import CSC, CSR, dense_of
from strategies import random_values, restrided, stridings

HALVES = [torch.bfloat16, torch.float16]
TOKENS = [1, 9, 40]
MANY = 4100  # Enough for the wide tile, with two of them down.


def pruned(shape, dtype, density=0.5):
    """Small integers, so that sums are exact. The first row is full, and the second empty."""
    weight = torch.randint(1, 3, shape) * (torch.randint(2, shape) * 2 - 1)
    keep = torch.rand(shape) < density
    keep[..., 0, :], keep[..., 1, :] = True, False
    return (weight * keep).to(dtype)


def signs(dtype, *shape):
    return torch.randint(-1, 2, shape).to(dtype)


def compact(weight, bias=None):
    return tse.nn.SparseLinear.from_dense(weight, bias, layout=CSR, compact=True)


def product(a, b):
    return (a.double() @ b.double()).to(a.dtype)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize(
    ("shape", "tokens"),
    [*itertools.product([(136, 200), (19, 1096), (2, 8)], TOKENS), ((131, 136), MANY)],
    ids=str,
)
def test_a_compact_layer(device, dtype, tokens, shape):
    weight, bias = pruned(shape, dtype), signs(dtype, shape[0])
    x = signs(dtype, tokens, shape[1])
    assert torch.equal(compact(weight, bias)(x), product(x, weight.mT) + bias)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("shape", "tokens", "dtype"),
    [
        ((43, 4360), 9, torch.float16),
        ((2052, 2056), 33, torch.bfloat16),
        ((3400, 72), 1, torch.bfloat16),
        ((264, 840), 2900, torch.float16),
    ],
    ids=str,
)
def test_layers_whose_depth_is_split_or_whose_rows_are_dealt(device, shape, tokens, dtype):
    weight, bias, x = pruned(shape, dtype), signs(dtype, shape[0]), signs(dtype, tokens, shape[1])
    expected = (x.double() @ weight.double().mT + bias).to(dtype)
    x[-1, -3] = math.inf
    expected[-1] = (x[-1].double() * weight).masked_fill(weight == 0, 0).sum(1) + bias
    assert torch.equal(compact(weight, bias)(x), expected)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_a_batch_and_experts_whose_depth_is_split(device, dtype):
    weight, x = pruned((2, 12, 2056), dtype), signs(dtype, 2056, 40)
    assert torch.equal(tse.to_ragged(weight, CSR) @ x, product(weight, x))
    expected = torch.cat([product(x.mT[:7], weight[0].mT), product(x.mT[7:], weight[1].mT)])
    assert torch.equal(compact(weight)(x.mT, torch.tensor([7, 40])), expected)


@pytest.mark.parametrize("layout", [CSR, CSC], ids=str)
@pytest.mark.parametrize("columns", [8, 130])
def test_a_batch_on_either_side_with_the_same_bits_at_every_call(device, layout, columns):
    r = tse.to_ragged(pruned((2, 24, 72), torch.bfloat16), layout)
    r = r.with_values(random_values(r.values.shape, r.dtype))
    right, left = random_values((2, 72, columns), r.dtype), random_values((columns, 24), r.dtype)
    first = r @ right
    check_matmul(r, right, True)
    check_matmul(r, left, False)
    assert torch.equal(r @ right, first)


@settings(max_examples=settings().max_examples // 3)
@given(st.data())
def test_values_and_gradients_against_dense(device, data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    batch, other = pick(((), ()), ((2,), ()), ((), (2,)), ((2, 1), (3,)), ((2,), (2,)))
    rows, depth, columns = pick(8, 40, 129), pick(8, 72, 136), pick(8, 9, 33)
    weight = pruned((*batch, rows, depth), torch.float16, pick(0.1, 0.5, 1))
    r, leaf = as_leaf(tse.to_ragged(weight, pick(CSR, CSC), index_dtype=pick(torch.int32, None)))
    x = restrided(signs(r.dtype, *other, depth, columns), data.draw(stridings)).requires_grad_()
    dense = [each.detach().double().requires_grad_() for each in (weight, x)]
    out, exact = r @ x, dense[0] @ dense[1]
    grad = signs(r.dtype, *out.shape)
    of_values, of_x = torch.autograd.grad(out, (leaf, x), grad)
    of_weight, exact_of_x = torch.autograd.grad(exact, dense, grad.double())
    assert torch.equal(out.double(), exact) and torch.equal(of_x.double(), exact_of_x)
    assert torch.equal(dense_of(r.with_values(of_values)), of_weight * (weight != 0))


def test_values_and_operands_that_start_anywhere(device):
    r = tse.to_ragged(pruned((9, 40), torch.float16), CSR)
    values, x = signs(r.dtype, 3, len(r.values) + 1)[:, 1:], signs(r.dtype, 8, 43)[:, 3:].mT
    expected = torch.stack([product(dense_of(r.with_values(own)).to(x), x) for own in values])
    assert torch.equal(r.with_values(values[0]) @ x, expected[0])
    assert torch.equal(torch.vmap(lambda own: r.with_values(own) @ x)(values), expected)


@pytest.mark.parametrize("counts", [(1, 0, 2), (3, 0, 50), (200, 8100, 130)], ids=str)
def test_experts(device, counts):
    weight, bias = pruned((3, 24, 72), torch.bfloat16), signs(torch.bfloat16, 3, 24)
    x = signs(torch.bfloat16, sum(counts) + 2, 72)
    *parts, rest = x.split([*counts, 2])
    expected = [product(part, w.mT) + b for part, w, b in zip(parts, weight, bias, strict=True)]
    actual = compact(weight, bias)(x, torch.tensor(counts).cumsum(0))
    assert torch.equal(actual, torch.cat([*expected, rest.new_zeros(2, 24)]))


@pytest.mark.parametrize("tokens", [*TOKENS, 2 * MANY + 130])
def test_a_missing_entry_times_infinity_adds_nothing(device, tokens):
    weight, x = pruned((20, 72), torch.bfloat16), signs(torch.bfloat16, tokens, 72)
    x[0, 5], x[-1, 60], x[tokens // 2, 71] = math.inf, -math.inf, math.nan
    terms = (x[:, None].float() * weight.float()).masked_fill(weight == 0, 0)
    expected = terms.sum(-1).to(x.dtype)
    assert expected[0].isinf().any() and expected[0].isfinite().any()
    torch.testing.assert_close(compact(weight)(x), expected, rtol=0, atol=0, equal_nan=True)


def test_a_damaged_bitmap_is_refused(host_device):
    layer, x = compact(pruned((20, 72), torch.bfloat16)), signs(torch.bfloat16, 9, 72)
    hidden = layer.weight.plain_indices.data
    layer(x)
    hidden[-1] = 255
    with pytest.raises(RuntimeError, match="a bitmap must have"):
        layer(x)


def test_a_training_step_stays_on_tensor_cores(emulation):
    r, leaf = as_leaf(tse.to_ragged(pruned((24, 72), torch.bfloat16), CSR))
    x = signs(r.dtype, 32, 72).requires_grad_()
    with launched() as names:
        torch.autograd.grad((x @ r.mT).sum(), (leaf, x))
    products = [name for name in names if "multiply_" in name or "sample_" in name]
    assert len(products) == 3
    assert all("Tile<c10::BFloat16" in name for name in products)


def test_a_few_very_long_rows_are_unpacked(device):
    weight, x = pruned((3, 33_000), torch.float32), signs(torch.float32, 1, 33_000)
    assert torch.equal(compact(weight)(x), x @ weight.mT)
