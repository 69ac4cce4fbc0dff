"""Subscripts, index_select, filters, diagonals and triangles."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import oracle
import strategies
import torch_sparse_ext as tse
from checks import assert_stores, check_against_dense
from oracle import BSR, COMPRESSED, COO, CSR, dense_of, stored_in
from strategies import ARITHMETIC, RAGGED_KINDS, Case, cases, every_kind, name_of

DTYPES = [torch.float64, torch.float64, torch.int8, torch.bool, torch.complex64]


@st.composite
def subscripts(draw, shape):
    """With the place of the matrix dimensions left to chance."""
    items, dim, has_tensor = [], 0, False
    while dim < len(shape):
        size = shape[dim]
        kinds = ["all", "all", "slice", "slice", "none"] + ["int"] * (size > 0)
        kind = draw(st.sampled_from(kinds + ["index", "mask"] * (not has_tensor)))
        has_tensor = has_tensor or kind in ("index", "mask")
        bounds = st.none() | st.integers(-size - 1, size + 1)
        if kind == "slice":
            items.append(slice(draw(bounds), draw(bounds), draw(st.sampled_from([None, 1, 2, 3]))))
        elif kind == "index":
            sizes = draw(st.sampled_from([(3,), (1,), (5,), (2, 2), (0,)])) if size else (0,)
            items.append(torch.randint(-size, max(size, 1), sizes))
        elif kind == "mask":
            items.append(torch.rand(shape[dim : dim + draw(st.sampled_from([1, 1, 2, 3]))]) < 0.6)
        else:
            whole = {"all": slice(None), "none": None}
            items.append(draw(st.integers(-size, size - 1)) if kind == "int" else whole[kind])
        dim += items[-1].dim() if kind == "mask" else kind != "none"
    whole = [
        place for place, item in enumerate(items) if type(item) is slice and item == slice(None)
    ]
    if whole and draw(st.booleans()):
        items[whole[0]] = ...
    return (*items, *[None] * draw(st.integers(0, 1)))


@settings(max_examples=3 * settings().max_examples)
@given(cases(DTYPES, RAGGED_KINDS), st.data())
def test_subscripts(device, case, data):
    r = case.build()
    index = data.draw(subscripts(case.shape))
    result = check_against_dense(lambda r: r[index], lambda dense: dense[index], r)
    assert result.layout == COO or isinstance(result, tse.RaggedSparse)
    assert torch.equal(stored_in(result), stored_in(r)[index])


@given(cases(DTYPES, min_dims=1), st.data())
def test_index_select(device, case, data):
    s = case.build()
    dim = data.draw(st.integers(-len(case.shape), len(case.shape) - 1))
    count = data.draw(st.integers(0, 7)) if case.shape[dim] else 0
    index = torch.randint(
        max(case.shape[dim], 1), (count,), dtype=data.draw(strategies.index_dtypes)
    )
    result = check_against_dense(
        lambda s: tse.index_select(s, dim, index), lambda dense: dense.index_select(dim, index), s
    )
    assert_stores(result, stored_in(s).index_select(dim, index), s)


def test_what_a_subscript_gives(device):
    r = tse.to_ragged(torch.ones(2, 8, 8), BSR, 4)
    assert [r[index].layout for index in (0, (0, 1), (..., 1))] == [BSR, COO, COO]
    assert r[0, 1, 2].layout == torch.strided
    assert r[:, 4:].blocksize == (4, 4)
    assert r[:, 2:, :6].blocksize == (2, 2)
    assert r[:, ::2, [1, 0]].blocksize == (1, 1)
    assert r[..., None].dense_dim == 1
    assert r[torch.tensor([False, False])].shape == (0, 8, 8)
    for index in (
        [1, 0, 1],
        np.array([1, 0, 1], np.uint16),
        range(1, -2, -1),
        torch.tensor([1, 0, -1]).int(),
    ):
        assert r[index].shape == (3, 8, 8)


def test_columns_of_a_very_wide_matrix(device):
    columns = torch.tensor([3, 10**10 - 1, 7])
    r = tse.RaggedSparse.from_triplets(torch.tensor([1.0, 2, 3]), ([0, 1, 1], columns), (2, 10**10))
    assert r[:, [-1, 3, 5, 3]].to_dense().tolist() == [[0, 1, 0, 1], [2, 0, 0, 0]]
    assert r[:, 3 :: 5 * 10**9 - 2].to_dense().tolist() == [[1, 0, 0], [0, 0, 2]]


@pytest.mark.parametrize(
    ("index", "error"),
    [
        *(
            (each, IndexError)
            for each in (2, -3, (0, 0, 0, 0), (..., ...), 0.5, "a", [0.5], [None])
        ),
        *((each, IndexError) for each in ([2], (0, [0, -5]), (..., [4]), slice(None, None, -1))),
        *((each, IndexError) for each in ([True], torch.ones(2, 3, dtype=torch.bool))),
        *((each, TypeError) for each in (True, ([0], [0]), torch.tensor(False))),
    ],
    ids=str,
)
def test_bad_subscripts(index, error):
    with pytest.raises(error, match="sparse_ext::RaggedSparse"):
        tse.to_ragged(torch.ones(2, 4, 4), CSR)[index]


@pytest.mark.parametrize("case", every_kind((2, 4, 4)), ids=name_of)
@pytest.mark.parametrize("index", [-1, 4])
def test_an_index_out_of_range(host_device, case, index):
    for dim in range(3):
        with pytest.raises((IndexError, RuntimeError), match="index must be within the size"):
            tse.index_select(case.build(), dim, torch.tensor([0, index]))


@pytest.mark.parametrize("case", every_kind((3, 4, 6), dense_shape=(2,))[5:], ids=name_of)
def test_unbind(device, case):
    for dim in range(4):
        check_against_dense(
            lambda r, dim=dim: torch.stack([part.to_dense() for part in torch.unbind(r, dim)]),
            lambda dense, dim=dim: dense.movedim(dim, 0),
            case.build(),
        )
    matrix = case.build()[1]
    for row, expected in zip(matrix, matrix.to_dense(), strict=True):
        assert row.layout == COO
        assert torch.equal(row.to_dense(), expected)


@given(cases(DTYPES, RAGGED_KINDS))
def test_filter_and_coordinates(device, case):
    r = case.build()
    keep = torch.rand(len(r.values)) < 0.5
    sides = torch.tensor([*[1] * (len(case.sparse_shape) - 2), *(case.blocksize or (1, 1))])
    corners = r.coordinates() * sides[:, None]
    firsts = r.values[:, 0, 0] if case.blocksize else r.values
    assert corners.dtype == torch.int64
    assert torch.equal(r.to_dense()[tuple(corners)], firsts)
    flags = keep.view(-1, *[1] * (r.values.dim() - 1)).expand(r.values.shape)
    kept = dense_of(r.with_values(flags)) > 0
    result = check_against_dense(lambda r: r.filter(keep), lambda dense: dense * kept, r)
    assert_stores(result, kept, r)


def test_filter_takes_a_comparison(device):
    r = Case(CSR, (30, 40), ragged=True).build(exact=False)
    assert torch.equal(r.filter(r > 0.5).values, r.values[r.values > 0.5])
    with pytest.raises(RuntimeError, match="filter: expected keep to have one bool for each"):
        r.filter(r.values)


@given(cases(DTYPES, min_dims=2), st.sampled_from([0, 0, 1, -1, 2, -3, 50, -(2**63) + 1]))
def test_diagonals_and_triangles(device, case, offset):
    s = case.build()
    row = max(len(case.sparse_shape), 2) - 2
    near = max(offset, -50)
    check_against_dense(
        lambda s: tse.diagonal(s, offset),
        lambda dense: dense.diagonal(near, row, row + 1).movedim(-1, row),
        s,
    )
    for name in ("tril", "triu"):
        inside = getattr(torch.ones(case.shape[row : row + 2], dtype=torch.bool), name)(near)
        inside = inside.view(*inside.shape, *[1] * (len(case.shape) - row - 2))
        result = check_against_dense(
            lambda s, name=name: getattr(tse, name)(s, offset), lambda d, i=inside: d * i, s
        )
        assert_stores(result, stored_in(s) & inside, s)


@pytest.mark.parametrize("shape", [(3,), (2, 1, 3), (0,), (0, 2)])
def test_diag(device, shape):
    v = torch.randn(shape).double()
    assert check_against_dense(tse.diag, torch.diag_embed, v).layout == CSR
    assert check_against_dense(torch.ops.sparse_ext.diag, torch.diag_embed, v).layout == CSR


@given(st.data(), st.sampled_from(COMPRESSED), st.booleans())
def test_a_sparse_mask_gives_the_pattern(device, data, layout, is_strided):
    case = data.draw(cases(ARITHMETIC[:3], min_dims=2))
    shape = case.shape[data.draw(st.integers(0, len(case.shape) - 2)) :]
    mask = data.draw(strategies.cases_of_shape(shape, [torch.bool, torch.float32])).build()
    keep = dense_of(mask) > 0 if mask.dtype == torch.bool else stored_in(mask)
    sides = [math.gcd(2, size) for size in case.shape[-2:]] if layout in oracle.BLOCKED else None
    x = dense_of(case.build()) if is_strided else case.build()
    result = check_against_dense(
        lambda x: tse.to_ragged(x, layout, sides, mask=mask, dense_dim=0), lambda x: x * keep, x
    )
    oracle.assert_means(result, dense_of(result), stored_in(mask).expand(case.shape))


def test_a_mask_in_the_same_format_shares_its_pattern(device):
    mask, x = Case(BSR, (4, 6), (), (2, 3), ragged=True).build(), torch.randn(4, 6, 5)
    result = tse.to_ragged(x, BSR, mask=mask)
    assert result.plain_indices is mask.plain_indices
    assert result.dense_dim == 1
    assert torch.equal(result.to_dense(), x * stored_in(mask)[..., None])
