"""Sparse x sparse, and products that take a mean or an extreme."""

import math
import re

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

import devices
import oracle
import strategies
import torch_sparse_ext as tse
from checks import check_against_dense
from oracle import BSR, COO, CSR, dense_of, stored_in
from strategies import INTEGER, NUMBERS, REAL, Case, cases, cases_of_shape, every_kind, name_of


def wide_product(a, b):
    """CUDA has no integer product."""
    return (oracle.wide(a).cpu() @ oracle.wide(b).cpu()).to(a.device, a.dtype)


@st.composite
def right_shapes(draw, shape):
    if draw(st.integers(0, 7)) == 0:
        return shape[-1:]
    return (*draw(strategies.broadcasting(shape[:-2])), shape[-1], draw(strategies.sizes))


@given(cases([torch.float64, torch.complex128] * 4 + NUMBERS, min_dims=1), st.data())
def test_two_sparse_operands(device, first, data):
    second = data.draw(cases_of_shape(data.draw(right_shapes(first.shape)), [first.dtype]))
    a, b = first.build(), second.build()
    result = check_against_dense(tse.matmul, wide_product, a, b)
    has_a_vector = min(len(first.shape), len(second.shape)) == 1
    is_ragged = (first.ragged or second.ragged) and not has_a_vector
    assert isinstance(result, tse.RaggedSparse) == is_ragged
    assert result.layout == (
        COO if has_a_vector else CSR if is_ragged and a.layout == COO else a.layout
    )
    structure = wide_product(stored_in(a).long(), stored_in(b).long()) > 0
    oracle.assert_means(result, dense_of(result), structure)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64, torch.complex128, torch.int8])
@pytest.mark.parametrize("case", every_kind((4, 4))[5::2], ids=name_of)
def test_every_dtype(device, case, dtype):
    a = case.but(dtype=dtype).build()
    check_against_dense(torch.mm, wide_product, a, a.mT)


@pytest.mark.parametrize("width", [40, 70_000, 10**10])
def test_long_lines_and_wide_results(device, width):
    columns = torch.arange(40) * (width // 40)
    a = Case(CSR, (5, 100), ragged=True, density=0.6).build()
    b = Case(CSR, (100, 40), ragged=True, density=0.1).build()

    def spread_out(a, b):
        wide = tse.RaggedSparse(
            b.compressed_indices, columns[b.plain_indices], b.values, (100, width), CSR
        )
        return (a @ wide)[:, columns]

    check_against_dense(spread_out, torch.matmul, a, b)


def test_lines_of_very_different_lengths(device):
    a = tse.cat([tse.diag(torch.ones(300)).double()[:3], Case(CSR, (1, 300), density=1).build()])
    b = tse.block_diag(tse.diag(torch.ones(299)).double(), Case(CSR, (1, 200), density=1).build())
    check_against_dense(torch.matmul, torch.matmul, a, b)


def test_what_is_missing_takes_no_part(device):
    a = tse.to_ragged(torch.tensor([[math.inf, 1], [2, 3]]), BSR, 2)
    b = tse.to_ragged(torch.tensor([[0.0, 1], [1, 0]]), CSR)
    assert (a @ b).to_dense().tolist() == [[1, math.inf], [3, 2]]


def test_half_types_are_rounded_once(device):
    row = tse.to_ragged(torch.ones(1, 600, dtype=torch.bfloat16), CSR)
    assert (row @ row.mT).values.item() == 600
    x = torch.full((600, 1), 200, dtype=torch.float16)
    assert tse.matmul(row.half(), x, reduce="mean") == 200


@pytest.mark.parametrize("depth", [1, 3])
def test_a_result_that_is_too_large_is_refused_with_its_size(depth):
    side = 2**20
    tall = tse.to_ragged(torch.ones(side, depth), CSR)
    with pytest.raises(RuntimeError, match="matmul: the result is too large") as error:
        tall @ tall.mT
    assert int(re.search(r"(\d+) entries", str(error.value))[1]) == side**2


def test_the_bits_do_not_depend_on_the_threads():
    a = Case(CSR, (300, 300), ragged=True, density=0.2).build(exact=False).requires_grad_()
    x = torch.randn(300, 40).double().relu().requires_grad_()

    def results(count):
        with devices.threads(count):
            outputs = (a @ a).values, tse.matmul(a, x, reduce="amax")
            loss = sum(out.sin().sum(0) @ torch.ones(out.shape[1:]).double() for out in outputs[1:])
            return outputs, torch.autograd.grad(
                [loss, outputs[0]], (a.values, x), [None, outputs[0]]
            )

    torch.testing.assert_close(results(1), results(5), rtol=0, atol=0)


def reduced(dense, stored, x, reduce):
    vector = (dense.dim() == 1, x.dim() == 1)
    dense, stored = (each[None] if vector[0] else each for each in (dense, stored))
    terms = oracle.wide(dense)[..., None] * oracle.wide(x[:, None] if vector[1] else x).unsqueeze(
        -3
    )
    counts = stored.sum(-1, keepdim=True)
    if reduce == "mean":
        out = terms.sum(-2) / counts.clamp(min=1)
    else:
        terms = torch.where(stored[..., None], terms, -1000 if reduce == "amax" else 1000)
        out = torch.where(counts > 0, getattr(terms, reduce)(-2), 0)
    out = out.squeeze(-2) if vector[0] else out
    return (out.squeeze(-1) if vector[1] else out).to(x.dtype)


REDUCTIONS = st.sampled_from(["amax", "amin", "mean"])


@given(cases([torch.float64] * 6 + REAL + INTEGER[:2], min_dims=1), REDUCTIONS, st.data())
def test_reductions(device, case, reduce, data):
    assume(case.shape[-1] > 0 and (reduce != "mean" or case.dtype.is_floating_point))
    s = case.build()
    x = strategies.random_values(data.draw(right_shapes(case.shape)), case.dtype, exact=True)
    x = strategies.restrided(x, data.draw(strategies.stridings))
    check_against_dense(
        lambda s, x: tse.matmul(s, x, reduce=reduce),
        lambda dense, x: reduced(dense, stored_in(s), x, reduce),
        s,
        x,
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("columns", [1, 7, 32, 45, 100])
def test_every_width_of_the_extremes(device, dtype, columns):
    r = Case(CSR, (9, 12), ragged=True, dtype=dtype).build().requires_grad_()
    x = strategies.random_values((12, columns), dtype, exact=True).requires_grad_()
    weights = torch.randn(9, columns, dtype=dtype)
    for reduce in ("amax", "amin"):
        ours = tse.matmul(r, x, reduce=reduce)
        theirs = reduced(r.to_dense(), stored_in(r), x, reduce)
        grads = (torch.autograd.grad(out, (r.values, x), weights) for out in (ours, theirs))
        torch.testing.assert_close(*zip((ours, theirs), grads, strict=True))


@pytest.mark.parametrize("reduce", ["amax", "mean"])
def test_the_sparse_operand_on_the_right_and_an_operand_that_is_mostly_unread(device, reduce):
    for dtype in (torch.float64, torch.bfloat16):
        s = Case(CSR, (2, 2000, 3), ragged=True, density=0.005, dtype=dtype).build()
        check_against_dense(
            lambda x, s: tse.matmul(x, s, reduce=reduce),
            lambda x, dense, s=s: reduced(dense.mT, stored_in(s).mT, x.mT, reduce).mT,
            strategies.random_values((4, 2000), dtype, exact=True),
            s,
        )


def test_extremes_of_infinities_and_nans(device):
    r = tse.to_ragged(torch.tensor([[1.0, 1, 0], [0, 1, 1], [0, 0, 0], [-1, 0, 0]]), CSR)
    x = torch.tensor([[math.inf, math.nan], [1, 2], [-math.inf, 3]])
    expected = torch.tensor([[math.inf, math.nan], [1, 3], [0, 0], [-math.inf, math.nan]])
    oracle.assert_same(tse.matmul(r, x, reduce="amax"), expected)


def test_bad_arguments():
    r = tse.to_ragged(torch.ones(2, 3), CSR)
    with pytest.raises(RuntimeError, match="matmul: expected a and b with equal inner sizes"):
        r @ r
    with pytest.raises(RuntimeError, match="matmul: expected operands of one dtype"):
        r @ r.mT.double()
    with pytest.raises(RuntimeError, match=r"matmul: expected reduce to be .* got 'max'"):
        tse.matmul(r, torch.ones(3), reduce="max")
    with pytest.raises(RuntimeError, match="matmul: expected reduce='sum' for two sparse"):
        tse.matmul(r, r.mT, reduce="amax")


def test_narrow_integer_terms_are_compared_before_they_wrap(device):
    r = tse.to_ragged(torch.tensor([[-100, 1]], dtype=torch.int8), CSR)
    assert tse.matmul(r, torch.tensor([2, 3], dtype=torch.int8), reduce="amax").tolist() == [3]
