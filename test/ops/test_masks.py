"""A mask has its true shape, whatever its blocks, and hides whatever lies behind it."""

import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import attending
import torch_sparse_ext as tse
from calls import as_dense
from layers import reloaded
from oracle import BSR, CSC
from strategies import every_kind, name_of

lengths = st.integers(1, 13)


def mask_of(dense, blocksize):
    batch, heads, queries, keys = dense.shape
    return tse.block_mask(
        lambda b, h, i, j: dense[b, h, i, j], batch, heads, queries, keys, blocksize
    )


# Each takes two masks of one shape, both sparse or both strided.
OPERATIONS = {
    "itself": lambda m, n: m,
    "&": lambda m, n: m & n,
    "|": lambda m, n: m | n,
    "^": lambda m, n: m ^ n,
    "& strided": lambda m, n: m & as_dense(n),
    "& a padding mask": lambda m, n: m & as_dense(n)[:, :1, :1],
    "strided &": lambda m, n: as_dense(n)[0, 0, 0] & m,
    "& one matrix": lambda m, n: m & n[0, 0],
    "| a slice": lambda m, n: m[..., 1:] | n[..., :-1],
    "* strided": lambda m, n: m * torch.arange(m.shape[-1]),
    "+": lambda m, n: m.float() + n.float(),
    "!=": lambda m, n: m != 0,
    "> strided": lambda m, n: m > as_dense(n),
    "mT": lambda m, n: m.mT,
    "permute": lambda m, n: m.permute(1, 0, 2, 3),
    "permute the matrix": lambda m, n: m.permute(2, 1, 0, 3),
    "flatten": lambda m, n: m.flatten(0, 1),
    "flatten rows": lambda m, n: m.flatten(1, 2),
    "reshape": lambda m, n: m.reshape(-1, *m.shape[-2:]),
    "reshape the matrix": lambda m, n: m.reshape(2, m.shape[-1], -1),
    "squeeze": lambda m, n: m.squeeze(1),
    "unsqueeze": lambda m, n: m.unsqueeze(0),
    "unsqueeze last": lambda m, n: m.unsqueeze(-1),
    "expand": lambda m, n: m.expand(3, -1, 2, -1, -1),
    "a matrix": lambda m, n: m[1],
    "the last row": lambda m, n: m[:, :, -1],
    "the last columns": lambda m, n: m[..., -2:],
    "index_select": lambda m, n: m.index_select(0, torch.tensor([1, 1, 0])),
    "unbind": lambda m, n: m.unbind(0)[1],
    "cat": lambda m, n: torch.cat([m, n], 1),
    "cat keys": lambda m, n: torch.cat([m, n], -1),
    "stack": lambda m, n: torch.stack([m, n]),
    "block_diag": lambda m, n: torch.block_diag(m[0, 0], n[0, 0]),
    "tril": lambda m, n: m.tril(1),
    "triu": lambda m, n: m.triu(),
    "diagonal": lambda m, n: m.diagonal(0, -2, -1),
    "sum": lambda m, n: m.sum(-1),
    "amin": lambda m, n: m.amin(-1),
    "mean": lambda m, n: m.double().mean(-1),
    "product": lambda m, n: m.double() @ torch.ones(m.shape[-1], 2, dtype=torch.float64),
    "sparse product": lambda m, n: m.double() @ n.double().mT,
    "clone": lambda m, n: m.clone(),
    "deepcopy": lambda m, n: copy.deepcopy(m),
    "save": lambda m, n: reloaded(m),
}


@given(
    lengths,
    lengths,
    st.tuples(st.integers(1, 5), st.integers(1, 5)),
    st.lists(st.sampled_from(sorted(OPERATIONS)), min_size=8, max_size=8),
)
def test_operations_see_the_true_shape(device, queries, keys, blocksize, names):
    check_operations(queries, keys, blocksize, names)


def test_every_operation(device):
    check_operations(7, 10, 4, OPERATIONS)


def check_operations(queries, keys, blocksize, names):
    torch.manual_seed(queries * keys)
    dense = [torch.rand(2, 1, queries, keys) < 0.6 for _ in range(2)]
    masks = [mask_of(each, blocksize) for each in dense]
    for name in names:
        actual, expected = OPERATIONS[name](*masks), OPERATIONS[name](*dense)
        assert actual.shape == expected.shape, name
        assert_close(as_dense(actual), expected, msg=lambda text, n=name: f"{n}: {text}")


def test_conversions_and_products_see_the_true_shape(device):
    dense = torch.rand(1, 1, 7, 10) < 0.6
    mask = mask_of(dense, 4)
    for result in (
        mask.to_padded(),
        tse.to_ragged(dense, BSR, 4),
        tse.to_sparse_coo(mask),
        tse.to_ragged(mask, CSC),
        tse.to_ragged(mask, BSR),
        mask.filter(torch.ones(len(mask.values), dtype=torch.bool)),
    ):
        assert torch.equal(tse.to_dense(result), dense)
    x, y = torch.randn(7, 3), torch.randn(3, 10)
    scores = tse.masked_matmul(x, y, mask, fill=-math.inf).softmax(-1)
    assert_close(scores.to_dense(), (x @ y).masked_fill(~dense, -math.inf).softmax(-1).nan_to_num())


@pytest.mark.parametrize(
    "name",
    [
        "&",
        "|",
        "& a padding mask",
        "& one matrix",
        "a matrix",
        "cat",
        "stack",
        "tril",
        "save",
        "expand",
        "unsqueeze",
        "squeeze",
        "flatten",
        "permute",
        "index_select",
        "clone",
    ],
)
def test_the_blocks_that_make_attention_fast_are_kept(name):
    mask = mask_of(torch.rand(2, 1, 7, 10) < 0.6, 4)
    assert OPERATIONS[name](mask, mask.clone()).blocksize == (4, 4)


@given(lengths, lengths, st.integers(0, 5), st.integers(0, 2), st.integers(1, 5))
def test_a_window_of_any_length(device, queries, keys, before, after, blocksize):
    mask = tse.window_mask(queries, keys, before, after, blocksize)
    distance = torch.arange(keys) - torch.arange(keys - queries, keys)[:, None]
    assert torch.equal(mask.to_dense(), (distance >= -before) & (distance <= after))
    q, (k, v) = torch.randn(queries, 3).double(), torch.randn(2, keys, 3).double()
    assert_close(tse.attention(q, k, v, mask), attending.reference(q, k, v, mask.to_dense()))


@pytest.mark.parametrize(
    ("sizes", "queries", "keys"), [((1, 4, 1), 1, 6), ((4, 4, 99), 6, 6), ((32, 32, 3), 30, 30)]
)
def test_attention_refuses_other_lengths(sizes, queries, keys):
    q, k, mask = torch.zeros(queries, 1), torch.zeros(keys, 1), tse.window_mask(*sizes)
    for each in (mask, mask.to_padded(), reloaded(mask)):
        with pytest.raises(RuntimeError, match="attention: expected a mask whose matrices"):
            tse.attention(q, k, k, each)


def test_attention_refuses_a_mask_that_is_no_matrix():
    x = torch.ones(2, 4)
    with pytest.raises(RuntimeError, match="sparse_ext::attention: expected"):
        tse.attention(x, x, x, torch.ones(2, dtype=torch.bool).to_sparse())
    damaged = tse.window_mask(2, 2, 1)
    damaged.shape = torch.Size([2])
    with pytest.raises(RuntimeError, match=r"matrices are \(2, 2\), got shape \[2\]"):
        tse.attention(x, x, x, damaged)


def test_a_mask_that_cannot_fit_is_refused_with_its_size():
    with pytest.raises(RuntimeError, match=r"window_mask: .* [\d.]+ [GT]i?B"):
        tse.window_mask(10**7, 10**7, 10**7)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize(
    ("dtype", "width", "queries", "blocksize"),
    [
        (torch.float64, 3, 1, 4),
        (torch.float32, 5, 20, 8),
        (torch.float32, 16, 32, 16),
        (torch.bfloat16, 16, 32, 16),
        (torch.float32, 4, 6, 1),
    ],
)
def test_a_hidden_key_takes_no_part(device, dtype, width, queries, blocksize, bad):
    allowed = torch.rand(1, 1, queries, 32) < 0.7
    hidden = torch.arange(32) % 5 == 2
    mask = mask_of(allowed & ~hidden, blocksize)
    q, (k, v) = torch.randn(2, queries, width).to(dtype), torch.randn(2, 2, 32, width).to(dtype)
    outcomes = []
    for filler in (0.0, bad):
        leaves = [q.clone(), *(x.masked_fill(hidden[:, None], filler) for x in (k, v))]
        out = tse.attention(*[x.requires_grad_() for x in leaves], mask)
        outcomes.append([out, *torch.autograd.grad(out, leaves, torch.ones_like(out))])
    tolerance = {torch.bfloat16: 0.05, torch.float32: 1e-4, torch.float64: 1e-12}[dtype]
    assert_close(*outcomes, atol=tolerance, rtol=tolerance)


def test_a_key_that_is_hidden_from_some_queries(device):
    """Also by `is_causal`, and in the composed form that torch.func takes."""
    q, v = torch.zeros(4, 1), torch.tensor([[1], [2], [math.nan], [math.nan]])
    everything = tse.to_ragged(torch.ones(4, 4, dtype=torch.bool), BSR, 4)
    expected = torch.tensor([[1], [1.5], [math.nan], [math.nan]])
    for mask, is_causal in ((tse.window_mask(4, 4, 4), False), (everything, True)):

        def attend(v, mask=mask, is_causal=is_causal):
            return tse.attention(q, q, v, mask, is_causal=is_causal)

        assert_close(attend(v), expected, equal_nan=True)
        assert_close(torch.func.jvp(attend, (v,), (q,))[0], expected, equal_nan=True)


@pytest.mark.parametrize("case", every_kind((2, 2)), ids=name_of)
def test_a_fill_that_cannot_apply_is_an_error(case):
    x, mask = torch.ones(2, 2), case.build()
    with pytest.raises(RuntimeError, match="masked_matmul: expected a bool mask"):
        tse.masked_matmul(x, x, mask, fill=-math.inf)


def test_a_triangle_of_blocks_has_no_filler(device):
    blocks = tse.to_ragged(torch.ones(2, 2), BSR, 2)
    assert blocks.tril().softmax(-1).to_dense().tolist() == [[1, 0], [0.5, 0.5]]
    assert tse.to_dense(tse.softmax(tse.triu(blocks.to_padded()))).tolist() == [[0.5, 0.5], [0, 1]]
    assert blocks.bool().tril().blocksize == (2, 2)
