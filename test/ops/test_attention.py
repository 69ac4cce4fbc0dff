"""Fused attention against plain dense code in float64, and the masks for it."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import func
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

import devices
import oracle
import strategies
import torch_sparse_ext as tse
from attending import check, mask_for, reference
from oracle import BLOCKED, BSR, CSR
from strategies import KINDS


@settings(max_examples=settings().max_examples // 2)
@given(st.data(), st.sampled_from(KINDS), st.sampled_from([torch.float64] * 3 + strategies.REAL))
def test_against_dense(device, data, kind, dtype):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    queries, keys, depth, width = (
        pick(5, 1, 2, 9, 0),
        pick(7, 1, 12, 0),
        pick(4, 1, 19),
        pick(3, 1, 9),
    )
    batch, kv_heads, group = pick(2, 1), pick(2, 1), pick(1, 2)
    heads = kv_heads * group
    blocksize = (pick(1, 2, 4), pick(1, 3, 4)) if kind[0] in BLOCKED else None
    mask_batch = pick((), (heads,), (batch, 1), (batch, heads))
    mask = mask_for(
        mask_batch, queries, keys, blocksize, kind, seed=pick(0, 1, 2), density=pick(0.6, 0.2, 1)
    )

    def operand(*shape):
        return strategies.restrided(torch.randn(shape).to(dtype), data.draw(strategies.stridings))

    kv_batch = pick(batch, 1)
    bias_shape = pick(
        None, None, (batch, heads, queries, keys), (heads, 1, keys), (queries, keys), (queries, 1)
    )
    check(
        operand(pick(batch, 1), heads, queries, depth),
        operand(kv_batch, kv_heads, keys, depth),
        operand(kv_batch, kv_heads, keys, width),
        mask,
        scale=pick(None, -0.7),
        bias=bias_shape and operand(*bias_shape),
        is_causal=pick(False, True),
    )


@pytest.mark.parametrize("dtype", strategies.REAL, ids=str)
@pytest.mark.parametrize(
    ("queries", "keys", "blocksize", "width", "is_causal"),
    [
        (70, 100, (32, 16), 64, True),
        (20, 50, (16, 48), 128, False),
        (3, 150, (128, 128), 64, False),
    ],
)
def test_tiles(device, dtype, queries, keys, blocksize, width, is_causal):
    q, k, v = (torch.randn(shape, width).to(dtype) for shape in (2 * queries, keys, keys))
    mask = mask_for((), queries, keys, blocksize, density=0.9)
    check(q.view(2, queries, width), k, v, mask, is_causal=is_causal)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("stored", ["by rows", "by columns", "as any byte"])
@pytest.mark.parametrize(("heads", "blocksize"), [(1, (40, 75)), (3, (10, 30)), (2, (1, 50))])
def test_partly_visible_blocks(heads, blocksize, stored, is_causal):
    q, (k, v) = torch.randn(heads, 80, 8), torch.randn(2, 1, 150, 8)
    mask = tse.to_ragged(torch.rand(80, 150) < 0.5, BSR, blocksize)
    expected = reference(q, k, v, mask.to_dense(), is_causal=is_causal)
    flags = {
        "by rows": mask.values,
        "by columns": mask.values.mT.contiguous().mT,
        "as any byte": (mask.values * torch.randint(1, 256, mask.values.shape)).byte(),
    }[stored]
    out = tse.attention(q, k, v, mask.with_values(flags.view(torch.bool)), is_causal=is_causal)
    assert_close(out, expected.float())


def test_wide_heads_and_a_bias_of_more_precision(device):
    q, k, v = torch.randn(3, 6, 150).bfloat16()
    check(q, k, v, mask_for((), 6, 6, (2, 2)), bias=torch.randn(6, 6))


@pytest.mark.parametrize("heads", [2, 8])
def test_decoding_reads_only_the_stored_keys(heads):
    keys = 5000
    mask = tse.window_mask(1, keys, 3000)
    q, cache = torch.randn(1, heads, 1, 24), torch.randn(2, 1, keys + 9, 2, 24)
    k, v = cache[:, :, :keys].transpose(2, 3)
    check(q, k.clone(), v.clone(), mask)
    expected = tse.attention(q, k, v, mask)
    cache[:, :, :1984] = cache[:, :, keys:] = math.nan
    assert torch.equal(tse.attention(q, k, v, mask), expected)


def test_large_logits_and_rows_with_no_key(device):
    q, k, v = (torch.randn(3, 40, 64) * torch.tensor([300.0, 300, 1]).view(3, 1, 1)).double()
    allowed = (torch.rand(40, 40) < 0.5) & (torch.arange(40)[:, None] % 7 > 0)
    for mask in (tse.to_ragged(allowed, BSR, 8), tse.to_ragged(allowed, CSR)):
        out = tse.attention(q, k, v, mask)
        assert_close(out, reference(q, k, v, allowed))
        assert not out[::7].any()


@pytest.mark.parametrize("flag", [True, False])
def test_expanded_values(device, flag):
    mask = mask_for((), 30, 30, (16, 16), density=1)
    mask = mask.with_values(torch.tensor(flag).expand(mask.values.shape))
    check(*(each.clone() for each in torch.randn(3, 30, 64).half()), mask)


def test_bfloat16_is_about_as_exact_as_torch(device):
    q, k, v = torch.randn(3, 1, 1, 96, 64).bfloat16()
    mask = tse.window_mask(96, 96, 50)
    exact = reference(q, k, v, mask.to_dense())
    ours, torchs = (
        tse.attention(q, k, v, mask),
        scaled_dot_product_attention(q, k, v, mask.to_dense()),
    )
    assert (ours - exact).norm() <= 1.5 * (torchs - exact).norm()
    with torch.autocast(q.device.type, torch.bfloat16):
        assert torch.equal(tse.attention(q.float(), k.float(), v, mask), ours)


@pytest.mark.parametrize("kv_heads", [1, 4])
@pytest.mark.parametrize("blocksize", [1, 32])
def test_the_bits_do_not_depend_on_the_threads(kv_heads, blocksize):
    q, (k, v), bias = torch.randn(4, 150, 32), torch.randn(2, kv_heads, 300, 32), torch.randn(300)
    leaves = [each.clone().requires_grad_() for each in (q, k, v, bias)]
    mask = tse.window_mask(150, 300, 130, blocksize=blocksize)

    def results(count):
        with devices.threads(count):
            out = tse.attention(*leaves[:3], mask, bias=leaves[3])
            return out, torch.autograd.grad(out, leaves, q)

    assert_close(results(1), results(3), rtol=0, atol=0)


@pytest.mark.parametrize(("blocksize", "dropout_p"), [((1, 1), 0), ((2, 2), 0.4)])
def test_every_derivative(device, blocksize, dropout_p):
    mask, shapes = mask_for((2,), 3, 5, blocksize, density=0.7), [(2, 3, 2), (5, 2), (5, 1), (3, 5)]
    inputs = [torch.randn(shape).double().requires_grad_() for shape in shapes]

    def function(q, k, v, bias):
        torch.manual_seed(1)
        return tse.attention(q, k, v, mask, bias=bias, is_causal=True, dropout_p=dropout_p)

    options = {"fast_mode": True, "check_batched_grad": dropout_p == 0}
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(function, inputs, **options)
    fused, composed = (
        torch.autograd.grad(function(*inputs).sin().sum(), inputs, create_graph=each)
        for each in (False, True)
    )
    assert_close(fused, composed)


def test_torch_func(device):
    mask, (q, k, v) = tse.window_mask(5, 5, 2, blocksize=2), torch.randn(3, 4, 2, 5, 3).double()

    def per_sample(attend):
        return func.vmap(func.grad(lambda *x: attend(*x).sin().sum(), (0, 1, 2)))(q, k, v)

    expected = per_sample(lambda *x: reference(*x, mask.to_dense()))
    assert_close(per_sample(lambda *x: tse.attention(*x, mask)), expected)


def test_dropout_follows_the_generator(device):
    mask, zeros, v = tse.window_mask(40, 40, 40, 40, 8), torch.zeros(2, 40, 1), torch.eye(40)

    def weights(seed, p=0.25):
        torch.manual_seed(seed)
        return tse.attention(zeros, zeros, v, mask, dropout_p=p)

    assert torch.equal(weights(0), weights(0))
    assert not torch.equal(weights(0), weights(1))
    assert not torch.equal(*weights(0))
    assert_close(weights(0).unique(), torch.tensor([0, 1 / 30]))
    assert 0.22 < (weights(0) == 0).float().mean() < 0.28
    assert not weights(0, 1).any()


@pytest.mark.integration
def test_one_graph_serves_every_length():
    from torch._dynamo.testing import CompileCounterWithBackend

    torch.compiler.reset()
    backend = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(tse.attention, backend=backend, fullgraph=True)
    for length in (40, 75, 100, 130):
        q, k = (torch.randn(heads, length, 8, requires_grad=True) for heads in (4, 2))
        mask = tse.window_mask(length, length, 20, blocksize=16)
        outputs = (attend(q, k, k, mask) for attend in (compiled, tse.attention))
        assert_close(*((out, torch.autograd.grad(out.sin().sum(), (q, k))) for out in outputs))
    assert backend.frame_count <= 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mask": tse.window_mask(8, 8, 2).float()}, "expected mask to be bool"),
        ({"mask": tse.window_mask(8, 8, 2, blocksize=4)[:4]}, r"matrices are \(8, 8\)"),
        ({"mask": torch.ones(8, 8, dtype=torch.bool)}, "expected mask to be a sparse tensor"),
        ({"k": torch.ones(3, 8, 2)}, "a multiple of the keys' heads"),
        ({"v": torch.ones(4, 7, 2)}, "expected q, k and v of shapes"),
        ({"v": torch.ones(4, 8, 2).double()}, "expected v of float16"),
        ({"bias": torch.ones(8, 3)}, "expected a bias that broadcasts"),
        ({"dropout_p": 1.5}, "expected dropout_p from 0 to 1"),
    ],
)
def test_bad_arguments(change, message):
    arguments = dict.fromkeys("qkv", torch.ones(4, 8, 2)) | {"mask": tse.window_mask(8, 8, 2)}
    with pytest.raises(RuntimeError, match=f"sparse_ext::attention: .*{message}"):
        tse.attention(**(arguments | change))


def assert_mask(mask, allowed, blocksize):
    padding = 0, -allowed.shape[-1] % blocksize[1], 0, -allowed.shape[-2] % blocksize[0]
    padded = torch.nn.functional.pad(allowed, padding)
    assert (mask.layout, mask.dtype, mask.blocksize) == (BSR, torch.bool, blocksize)
    assert mask.shape == allowed.shape
    oracle.assert_means(oracle.in_whole_blocks(mask), padded, padded)


lengths = st.integers(0, 20)
blocksizes = st.tuples(st.integers(1, 6), st.integers(1, 6))


@given(lengths, lengths, lengths | st.just(2**63 - 1), lengths, blocksizes)
def test_window_mask(device, queries, keys, before, after, blocksize):
    distance = torch.arange(keys) - torch.arange(keys - queries, keys)[:, None]
    mask = tse.window_mask(queries, keys, before, after, blocksize)
    assert_mask(mask, (distance >= -before) & (distance <= after), blocksize)


@settings(max_examples=settings().max_examples // 4)
@given(lengths, lengths, blocksizes, st.sampled_from([None, 2]), st.sampled_from([100, 2**21]))
def test_block_mask(monkeypatch, queries, keys, blocksize, heads, pairs_at_once):
    monkeypatch.setattr(tse._functional.attention, "_PAIRS_AT_ONCE", pairs_at_once)
    documents = torch.randint(3, (3, 20)).sort().values

    def mask_mod(b, h, query, key):
        return (documents[b, query] == documents[b, key]) & (query >= key + h)

    indices = torch.meshgrid(*map(torch.arange, (3, heads or 1, queries, keys)), indexing="ij")
    assert_mask(
        tse.block_mask(mask_mod, 3, heads, queries, keys, blocksize), mask_mod(*indices), blocksize
    )
