"""The sizes and options at which attention's tiles change their ways."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import torch_sparse_ext as tse
from attending import check, mask_for, reference
from devices import launched
from oracle import BSR

TILED = [torch.bfloat16, torch.float16, torch.float32]


def operands(dtype, heads, queries, keys, depth=16, width=None, kv_heads=1):
    shapes = (heads, queries, depth), (kv_heads, keys, depth), (kv_heads, keys, width or depth)
    return [torch.randn(shape).to(dtype) for shape in shapes]


@settings(max_examples=settings().max_examples // 3)
@given(st.data(), st.sampled_from(TILED))
def test_against_dense(device, data, dtype):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    queries, keys = pick((1, 300), (37, 50), (290, 20), (16, 16), (3, 530))
    batch, kv_heads, group = pick(2, 1), pick(2, 1), pick(1, 3)
    heads, kv_batch = kv_heads * group, pick(batch, 1)
    mask_batch = pick((), (heads,), (batch, 1), (batch, heads))
    blocksize = pick(16, 32, 48), pick(16, 48)
    mask = mask_for(mask_batch, queries, keys, blocksize, seed=pick(0, 1), density=pick(0.3, 4))
    bias_shape = pick(None, None, (batch, heads, queries, keys), (heads, 1, keys), (queries, keys))
    check(
        torch.randn(pick(batch, 1), queries, heads, 8).to(dtype).transpose(1, 2),
        torch.randn(kv_batch, kv_heads, keys, 8).to(dtype),
        torch.randn(kv_batch, kv_heads, keys, pick(8, 24)).to(dtype),
        mask,
        bias=bias_shape and torch.randn(bias_shape).to(dtype),
        is_causal=pick(False, True),
    )


@pytest.mark.parametrize("dtype", TILED, ids=str)
@pytest.mark.parametrize(("depth", "width"), [(8, 40), (80, 16), (256, 136), (24, 200)])
def test_every_width(device, dtype, depth, width):
    mask = mask_for((), 20, 40, (16, 16), density=0.9)
    check(*operands(dtype, 2, 20, 40, depth, width), mask, scale=-0.1)


@pytest.mark.parametrize("dtype", TILED[:2], ids=str)
@pytest.mark.parametrize("depth", [64, 128])
@pytest.mark.parametrize(("heads", "blocksize"), [(1, (128, 16)), (5, (32, 32))], ids=str)
def test_lines_of_many_rows(device, dtype, depth, heads, blocksize):
    queries = blocksize[0] + 7
    mask = mask_for((), queries, 40, blocksize, density=0.9)
    check(*operands(dtype, heads, queries, 40, depth), mask, is_causal=heads > 1)


@pytest.mark.parametrize("dtype", TILED, ids=str)
@pytest.mark.parametrize("is_wide", [False, True])
@pytest.mark.parametrize("shape", [(4, 20, 37), (20, 37), (4, 1, 37), (20, 1)], ids=str)
def test_a_bias(device, dtype, is_wide, shape):
    mask = mask_for((4,) if is_wide else (), 20, 37, (16, 32), density=0.9)
    bias = torch.randn(shape[::-1]).permute(*reversed(range(len(shape))))
    bias = bias if is_wide else bias.to(dtype).contiguous()
    check(*operands(dtype, 4, 20, 37, kv_heads=2), mask, bias=bias)


def test_a_bias_of_the_lowest_number_hides_nothing_by_itself(device):
    (q, k, v), bias = operands(torch.float32, 1, 16, 16), torch.full((16, 16), torch.finfo().min)
    out = tse.attention(q, k, v, tse.window_mask(16, 16, 16, 16), bias=bias)
    assert_close(out, v.mean(1, keepdim=True).expand_as(out))


@pytest.mark.parametrize("dtype", TILED, ids=str)
def test_dropout_keeps_the_same_pairs_in_tiles_and_out_of_them(device, dtype):
    allowed = torch.rand(27, 45) < 0.8
    inputs = [*operands(dtype, 4, 27, 45, kv_heads=2), torch.randn(27, 45)]
    leaves, grad = [each.requires_grad_() for each in inputs], torch.randn(4, 27, 16).to(dtype)

    def results(blocksize):
        torch.manual_seed(1)
        mask = tse.to_ragged(allowed, BSR, (blocksize, 16))
        out = tse.attention(*leaves[:3], mask, bias=leaves[3], dropout_p=0.3)
        return out, *torch.autograd.grad(out, leaves, grad)

    assert_close(results(16), results(1), rtol=0, atol=max(16 * torch.finfo(dtype).eps, 1e-5))


@pytest.mark.parametrize("dtype", TILED, ids=str)
@pytest.mark.parametrize(("heads", "queries", "depth"), [(6, 1, 16), (2, 19, 136)])
def test_lines_that_are_cut(device, dtype, heads, queries, depth):
    """Two masks, whose long lines start on a window's edge and within one."""
    keys = 608
    allowed = torch.rand(2, 1, queries, keys) < 0.5
    allowed[0, :, :, 32:80] = allowed[1, :, :, 256:512] = False
    q, k, v = (
        each.unflatten(0, (2, -1))
        for each in operands(dtype, 2 * heads, queries, keys, depth, kv_heads=2)
    )
    out = tse.attention(q, k, v, tse.to_ragged(allowed, BSR, 16))
    tolerance = max(2 * torch.finfo(dtype).eps, 1e-6)
    assert_close(out.double(), reference(q, k, v, allowed), rtol=0, atol=tolerance)


@pytest.mark.parametrize("dtype", TILED, ids=str)
@pytest.mark.parametrize(("heads", "depth", "width"), [((2, 4), 16, 8), ((1, 2), 8, 136)], ids=str)
def test_the_gradients_of_a_token_that_sees_all_and_is_seen_by_all(
    device, dtype, heads, depth, width
):
    allowed = torch.eye(283, dtype=torch.bool)
    allowed[20], allowed[:, 20] = True, True
    inputs = operands(dtype, heads[1], 283, 283, depth, width, kv_heads=heads[0])
    check(*inputs, tse.to_ragged(allowed, BSR, 16))


def test_lines_that_are_cut_in_a_batch_whose_outer_dimension_shares_its_keys(device):
    """The kernels then take the heads as the outer dimension, unlike the mask."""
    q, (k, v) = torch.randn(2, 3, 1, 8), torch.randn(2, 1, 3, 300, 8)
    check(q, k, v, mask_for((2, 3), 1, 300, (16, 16), density=4))


def test_a_line_with_more_slices_than_are_staged(device):
    """The gradient of a bias does not cut its lines."""
    keys = 16 * 259
    mask = tse.window_mask(2, keys, keys, blocksize=16)
    check(*operands(torch.bfloat16, 1, 2, keys, 8), mask, bias=torch.randn(2, keys))


@pytest.mark.parametrize("dtype", TILED, ids=str)
@pytest.mark.parametrize("keys", [32, 544])
def test_a_hidden_key_takes_no_part_even_if_it_is_nan(emulation, dtype, keys):
    mask = tse.to_ragged((torch.arange(keys) % 16 < 9).expand(16, keys), BSR, 16)
    q, k, v = (each.requires_grad_() for each in operands(dtype, 1, 16, keys))

    def results():
        out = tse.attention(q, k, v, mask)
        return out, *torch.autograd.grad(out, (q, k, v), torch.ones_like(out))

    expected = results()
    k.detach()[:, 10], v.detach()[:, 12], v.detach()[:, 31] = math.nan, math.nan, math.inf
    assert_close(results(), expected, rtol=0, atol=max(16 * torch.finfo(dtype).eps, 1e-5))


def test_huge_logits(device):
    q, k, v = operands(torch.bfloat16, 1, 16, 48)
    mask = tse.window_mask(16, 48, 48, 48, 16)
    best = (q.float() @ k.float().mT).argmax(-1)
    assert torch.equal(tse.attention(q * 2.0**20, k * 2.0**20, v, mask), v[0, best])


@pytest.mark.parametrize("dtype", TILED, ids=str)
def test_options_stay_in_tiles(emulation, dtype):
    inputs = [*operands(dtype, 2, 16, 16, 248), torch.randn(16, 16)]
    leaves = [each.requires_grad_() for each in inputs]
    with launched() as names:
        out = tse.attention(*leaves[:3], tse.window_mask(16, 16, 9), bias=leaves[3], dropout_p=0.1)
        out.sum().backward()
    assert sum("attend_tiles" in name for name in names) == 4
