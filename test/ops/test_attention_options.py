"""softcap, sinks and return_lse, and masks from document ids."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import torch_sparse_ext as tse
from attending import mask_for
from oracle import CSR, dense_of


def reference(q, k, v, allowed, softcap=None, sinks=None, bias=None):
    k, v = (each.double().repeat_interleave(q.shape[-3] // k.shape[-3], -3) for each in (k, v))
    scores = q.double() @ k.mT / math.sqrt(q.shape[-1])
    scores = scores if softcap is None else softcap * (scores / softcap).tanh()
    scores = (scores if bias is None else scores + bias).masked_fill(~allowed, -math.inf)
    is_empty = ~allowed.any(-1, keepdim=True) & (sinks is None)
    last = torch.where(is_empty, 0, -math.inf) if sinks is None else sinks.double()[:, None, None]
    scores = torch.cat([scores, last.expand(*scores.shape[:-1], 1)], -1)
    return scores.softmax(-1)[..., :-1] @ v, scores.logsumexp(-1).masked_fill(
        is_empty[..., 0], -math.inf
    )


def check(q, k, v, mask, **options):
    leaves = [x.requires_grad_() for x in (q, k, v, *options.values()) if torch.is_tensor(x)]
    ours = tse.attention(q, k, v, mask, **options, return_lse=True)
    exact = reference(q, k, v, dense_of(mask) > 0, **options)
    weights = [torch.randn_like(each) for each in ours]
    actual = *ours, *torch.autograd.grad(ours, leaves, weights)
    expected = *exact, *torch.autograd.grad(exact, leaves, [each.double() for each in weights])
    assert ours[1].dtype == torch.promote_types(q.dtype, torch.float32)
    bound = 1e-10 if q.dtype == torch.float64 else max(4 * torch.finfo(q.dtype).eps, 2e-5)
    for own, true in zip(actual, expected, strict=True):
        largest = float(true.detach().nan_to_num(0, 0, 0).abs().max()) if true.numel() else 0
        assert_close(own.double(), true.double(), rtol=0, atol=bound * (1 + largest))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "options", ["cap", "sinks", "cap sinks", "cap bias", "sinks row_bias", "row_bias"]
)
def test_options(device, options, dtype):
    q, (k, v) = torch.randn(1, 4, 19, 16).to(dtype), torch.randn(2, 1, 2, 37, 16).to(dtype)
    given = {
        "cap": ("softcap", 1.5),
        "sinks": ("sinks", torch.tensor([0.5, -2, 9, 2]).to(dtype)),
        "bias": ("bias", torch.randn(19, 37).to(dtype)),
        "row_bias": ("bias", torch.randn(4, 19, 1).to(dtype)),
    }
    allowed = (torch.rand(19, 37) < 0.6).index_fill(0, torch.tensor(3), False)
    check(
        q,
        k,
        v,
        tse.to_ragged(allowed, torch.sparse_bsr, 16),
        **dict(map(given.get, options.split())),
    )


@pytest.mark.parametrize("softcap", [0.01, 30.0, 1e6])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
def test_decoding_in_pieces(device, dtype, softcap):
    q, (k, v) = 3 * torch.randn(1, 2, 1, 8, dtype=dtype), torch.randn(2, 1, 1, 1100, 8, dtype=dtype)
    check(
        q,
        k,
        v,
        tse.window_mask(1, 1100, 1100),
        softcap=softcap,
        sinks=torch.tensor([7.0, 0], dtype=dtype),
    )


def test_sinks_at_the_extremes_and_no_work(device):
    q, k, v = torch.randn(3, 3, 5, 4).double()
    mask, sinks = tse.window_mask(5, 5, 2), torch.tensor([-math.inf, -1e4, 1e4]).double()
    out, lse = tse.attention(q, k, v, mask, sinks=sinks, return_lse=True)
    plain, plain_lse = tse.attention(q, k, v, mask, return_lse=True)
    assert_close((out[:2], lse[:2]), (plain[:2], plain_lse[:2]))
    assert (out[2] == 0).all()
    assert_close(tse.attention(q, k, v[..., :0], mask, return_lse=True)[1], plain_lse)
    nothing = tse.to_ragged(torch.zeros(5, 5, dtype=torch.bool), CSR)
    assert_close(
        tse.attention(q, k, v, nothing, sinks=sinks, return_lse=True)[1],
        sinks[:, None].expand(3, 5),
    )


def test_a_hidden_nan_takes_no_part(device):
    q, k, v = torch.randn(3, 1, 16, 16)
    mask = tse.to_ragged(torch.arange(16).expand(16, -1) != 5, torch.sparse_bsr, 16)

    def results(k):
        out = tse.attention(
            q.requires_grad_(), k, v, mask, softcap=2.0, sinks=torch.ones(1), return_lse=True
        )
        return out, torch.autograd.grad(out[0].sum() + out[1].sum(), q)

    assert_close(
        results(k.index_fill(1, torch.tensor(5), math.nan)), results(k), rtol=1e-4, atol=1e-5
    )


def small_problem():
    mask = mask_for((), 5, 6, (2, 3))
    shapes = (4, 5, 3), (2, 6, 3), (2, 6, 2), (4,), (5, 6)

    def function(q, k, v, sinks, bias):
        out, lse = tse.attention(
            q, k, v, mask, softcap=1.2, sinks=sinks, bias=bias, return_lse=True
        )
        return out, lse

    return function, [
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes
    ]


def test_other_derivatives():
    function, inputs = small_problem()
    assert gradcheck(function, inputs, fast_mode=True, check_forward_ad=True)
    assert gradgradcheck(function, inputs, fast_mode=True)
    many = torch.randn(3, 4).double()
    mapped = torch.vmap(function, (None, None, None, 0, None))(*inputs[:3], many, inputs[4])
    assert_close([each[1] for each in mapped], list(function(*inputs[:3], many[1], inputs[4])))


@pytest.mark.integration
def test_compile():
    function, inputs = small_problem()
    results = []
    for f in (function, torch.compile(function, backend="aot_eager", fullgraph=True)):
        out, lse = f(*inputs)
        results.append((out, lse, torch.autograd.grad(out.sum() + lse.square().sum(), inputs)))
    assert_close(*results)


@pytest.mark.integration
def test_a_document_mask_in_a_compiled_function():
    def function(x, ids):
        return tse.attention(x, x, x, tse.document_mask(ids + 1)).sin()

    inputs = torch.randn(1, 2, 40, 8), torch.arange(40)[None] // 7
    assert_close(torch.compile(function, backend="aot_eager")(*inputs), function(*inputs))


def test_a_torch_mask_and_bad_options():
    q, k, v = torch.randn(3, 2, 4, 8)
    mask = torch.ones(4, 4, dtype=torch.bool).tril().to_sparse_csr()
    check(q, k, v, mask, softcap=2.0, sinks=torch.randn(2))
    for softcap in (0.0, -1.0, math.inf, math.nan):
        with pytest.raises(RuntimeError, match="attention: expected a softcap that is positive"):
            tse.attention(q, k, v, mask, softcap=softcap)
    with pytest.raises(
        RuntimeError, match="attention: expected floating-point sinks with one for each head"
    ):
        tse.attention(q, k, v, mask, sinks=torch.zeros(3))


limits = st.one_of(st.none(), st.integers(0, 12), st.just(2**62))


@given(st.data(), st.sampled_from([(), (0,), (2,), (2, 1)]), st.integers(0, 70), limits, limits)
def test_document_mask(device, data, batch, length, before, after):
    q_len = data.draw(st.one_of(st.none(), st.integers(0, length)))
    blocksize = data.draw(st.sampled_from([1, 2, 32, (3, 5)]))
    ids = (torch.rand(*batch, length) < 0.15).cumsum(
        -1
    ) % 3 - 1  # An id comes back, as another document.
    mask = tse.document_mask(
        ids.int(), before=before, after=after, q_len=q_len, blocksize=blocksize
    )
    runs, places = (ids != ids.roll(1, -1)).cumsum(-1), torch.arange(length)
    distances = places[:, None] - places
    expected = (runs[..., :, None] == runs[..., None, :]) & (ids[..., None] >= 0)
    expected &= (distances <= (length if before is None else before)) & (
        -distances <= (length if after is None else after)
    )
    assert torch.equal(
        mask.to_dense(), expected[..., None, length - (length if q_len is None else q_len) :, :]
    )


def test_a_document_mask_stores_only_blocks_that_it_needs():
    ids = torch.arange(1 << 20) // 100
    assert len(tse.document_mask(ids, before=40, q_len=1).values) == 2
    mask = tse.document_mask(torch.cat([-torch.ones(500).long(), ids[:3000]]))
    assert mask.values.flatten(1).any(1).all()


@pytest.mark.parametrize(
    ("ids", "options", "message"),
    [
        (torch.zeros(4), {}, "ids to be integers"),
        (torch.zeros(()).long(), {}, "ids to be integers"),
        (torch.zeros(4).long(), {"q_len": 5}, "q_len from 0 to 4"),
        (torch.zeros(4).long(), {"before": -1}, "not negative"),
        (torch.zeros(1 << 22).long(), {"after": None}, "memory"),
    ],
)
def test_bad_document_masks(ids, options, message):
    with pytest.raises(RuntimeError, match=f"sparse_ext::document_mask: .*{message}"):
        tse.document_mask(ids, **options)
