import math

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

import devices
import oracle
import torch_sparse_ext as tse
from checks import assert_stores, check_against_dense
from oracle import COO, CSR, stored_in
from strategies import ARITHMETIC, Case, cases, every_kind, name_of

NAMES = ("sum", "mean", "amax", "amin")


def over_stored(name, dense, stored, dims, keepdim):
    if name == "sum":
        return dense.sum(dims, keepdim)
    counts = stored.sum(dims, keepdim)
    if name == "mean":
        return (oracle.wide(dense).sum(dims, keepdim) / counts.clamp(min=1)).to(dense.dtype)
    terms = torch.where(stored, oracle.wide(dense), -1000 if name == "amax" else 1000)
    return torch.where(counts > 0, getattr(terms, name)(dims, keepdim), 0).to(dense.dtype)


@given(cases(ARITHMETIC), st.sampled_from(NAMES), st.booleans(), st.booleans(), st.data())
def test_against_dense(device, case, name, keepdim, stored_only, data):
    rank = len(case.shape)
    dims = data.draw(st.lists(st.integers(0, max(rank - 1, 0)), unique=True, max_size=3))
    reduced = dims or range(rank)
    is_extreme = name in ("amax", "amin")
    assume(name != "mean" or case.dtype.is_floating_point or case.dtype.is_complex)
    assume(not (is_extreme and case.dtype.is_complex))
    assume(name == "sum" or all(case.shape[dim : dim + 1] != (0,) for dim in reduced))
    s = case.build()
    stored = stored_in(s)
    result = check_against_dense(
        lambda s: getattr(tse, name)(s, dims or None, keepdim, stored_only=stored_only),
        lambda dense: (
            over_stored(name, dense, stored, dims, keepdim)
            if stored_only
            else getattr(dense, name)(dims, keepdim)
        ),
        s,
    )
    column = max(len(case.sparse_shape), 2) - 1
    if column >= rank or {column - 1, column} & set(reduced):
        assert result.layout == torch.strided
    elif stored.numel() > 0:
        assert_stores(result, stored.sum(dims, keepdim) > 0, s)


@pytest.mark.parametrize("case", every_kind((3, 4, 6), dense_shape=(2,)), ids=name_of)
@pytest.mark.parametrize("name", NAMES)
def test_every_dimension(device, case, name):
    for dim in (0, 1, -2, 3, (0, 3), (0, 1), (1, 2), None):
        check_against_dense(
            lambda s, dim=dim: getattr(tse, name)(s, dim),
            lambda dense, dim=dim: getattr(dense, name)(dim),
            case.build(),
        )


@pytest.mark.parametrize("stored_only", [False, True])
def test_extremes_of_mostly_empty_lines(device, stored_only):
    r = Case(CSR, (3, 50, 2), ragged=True, density=0.08).build()
    check_against_dense(
        lambda r: r.amin(2, stored_only=stored_only),
        lambda a: over_stored("amin", a, stored_in(r), 2, False) if stored_only else a.amin(2),
        r,
    )


def test_known_values(device):
    r = tse.to_ragged(torch.tensor([[0.0, -5, -1], [0, 0, 0], [2, 4, 3]]), CSR)
    assert r.amax(1).tolist() == [0, 0, 4]
    assert r.amax(1, stored_only=True).tolist() == [-1, 0, 4]
    assert torch.amin(r, 0).tolist() == [0, -5, -1]
    assert r.mean(1).tolist() == [-2, 0, 3]
    assert r.mean(1, stored_only=True).tolist() == [-3, 0, 3]
    assert r.sum(axis=1, keepdims=True).tolist() == [[-6], [0], [9]]
    assert (r != 0).sum(dim=0).tolist() == [1, 2, 2]
    assert (r.max(), r.min(), torch.sum(r, dtype=torch.int8)) == (4, -5, 3)


def test_infinities_and_nans(device):
    x = torch.tensor([[-math.inf, -math.inf], [math.inf, 1], [math.nan, 1], [0, -math.inf]])
    r = tse.to_ragged(x, CSR).requires_grad_()
    oracle.assert_same(r.amax(1), x.amax(1))
    r.amax(1)[[0, 1, 3]].sum().backward()
    assert r.values.grad[[0, 1, 2, 3, 6]].tolist() == [0.5, 0.5, 1, 0, 0]


def test_nothing_to_reduce(device):
    r = tse.to_ragged(torch.zeros(0, 2, 3), CSR)
    for name in ("mean", "amax"):
        with pytest.raises(RuntimeError, match=f"{name}: expected dim to have elements"):
            getattr(r, name)(0)
        assert getattr(r, name)(0, stored_only=True).values.shape == (0,)
        assert getattr(r, name)((0, 1), stored_only=True).tolist() == [0, 0, 0]


@pytest.mark.parametrize("layout", [CSR, torch.sparse_csc, COO], ids=str)
def test_long_sums_lose_nothing(device, layout):
    x = torch.ones(1, 1001)
    x[0, 0] = 2**24
    s = x.to_sparse() if layout == COO else tse.to_ragged(x, layout)
    assert tse.sum(s) == tse.sum(s, 1) == 2**24 + 1000
    assert tse.mean(tse.to_ragged(torch.full((1, 600), 200.0).half(), CSR), 1) == 200


def test_the_bits_do_not_depend_on_the_threads():
    r = Case(CSR, (4, 600, 300), ragged=True, dtype=torch.float64).build(exact=False)
    scale = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)

    def results(count):
        with devices.threads(count):
            (grad,) = torch.autograd.grad((r * scale).sum(), scale)
            return [grad, r.sum(0).values, *(r.sum(dim) for dim in (None, 1, 2, (0, 1)))]

    torch.testing.assert_close(results(1), results(5), rtol=0, atol=0)


def test_bad_arguments():
    r = tse.to_ragged(torch.eye(2), CSR)
    with pytest.raises(IndexError, match=r"sum: expected dim in the range \[-2, 1\], got 2"):
        r.sum(2)
    with pytest.raises(RuntimeError, match="amax: expected dim without repeats"):
        r.amax((0, -2))
    with pytest.raises(RuntimeError, match="mean: expected floating-point"):
        r.long().mean()
