"""cat, block_diag and expand."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import oracle
import strategies
import torch_sparse_ext as tse
from checks import assert_stores, check_against_dense
from oracle import BSR, COO, CSC, CSR, stored_in
from strategies import KINDS, RAGGED_KINDS, Case, cases, cases_of_shape

DTYPES = [torch.float64, torch.float64, torch.int16, torch.bool]


def like(draw, first, shape, dense_dim=None):
    """Often of the kind of the first."""
    is_alike = draw(st.booleans())
    return draw(
        cases_of_shape(
            shape,
            [first.dtype] if is_alike else [first.dtype, torch.float64],
            [(first.layout, first.ragged), KINDS[0]][: 1 + (len(shape) < 2)] if is_alike else KINDS,
            len(first.dense_shape) if is_alike else dense_dim,
        )
    )


def check_joined(result, parts, stored):
    is_ragged = any(isinstance(part, tse.RaggedSparse) for part in parts)
    assert isinstance(result, tse.RaggedSparse) == is_ragged
    assert result.layout == (CSR if is_ragged and parts[0].layout == COO else parts[0].layout)
    oracle.assert_means(result, oracle.dense_of(result), stored)


@given(cases(DTYPES, min_dims=1), st.data())
def test_cat(device, first, data):
    dim = data.draw(st.integers(0, len(first.shape) - 1))
    sizes = data.draw(st.lists(strategies.sizes, max_size=3))
    shapes = [(*first.shape[:dim], size, *first.shape[dim + 1 :]) for size in sizes]
    parts = [case.build() for case in (first, *(like(data.draw, first, each) for each in shapes))]
    result = check_against_dense(
        lambda *parts: tse.cat(parts, dim), lambda *parts: torch.cat(parts, dim), *parts
    )
    check_joined(result, parts, torch.cat([stored_in(part) for part in parts], dim))


def dense_block_diag(parts, dense_dim):
    row, column = -2 - dense_dim, -1 - dense_dim
    batch = torch.broadcast_shapes(*(part.shape[:row] for part in parts))
    widths = [part.shape[column] for part in parts]
    rows = [
        torch.nn.functional.pad(
            part.expand(*batch, *part.shape[row:]),
            (0, 0) * dense_dim + (sum(widths[:place]), sum(widths[place + 1 :])),
        )
        for place, part in enumerate(parts)
    ]
    return torch.cat(rows, row)


@given(cases(DTYPES, min_dims=2).filter(lambda case: len(case.sparse_shape) >= 2), st.data())
def test_block_diag(device, first, data):
    dense_dim = len(first.dense_shape)
    matrices = data.draw(st.lists(st.tuples(strategies.sizes, strategies.sizes), max_size=3))
    batches = st.sampled_from([first.sparse_shape[:-2], ()])
    shapes = [(*data.draw(batches), *matrix, *first.dense_shape) for matrix in matrices]
    others = [like(data.draw, first, shape, dense_dim) for shape in shapes]
    parts = [case.build() for case in (first, *others)]
    result = check_against_dense(
        tse.block_diag, lambda *parts: dense_block_diag(parts, dense_dim), *parts
    )
    check_joined(result, parts, dense_block_diag([stored_in(part) for part in parts], dense_dim))


def test_thousands_of_matrices():
    parts = [tse.diag(torch.full((1 + size % 3,), size + 1.0)) for size in range(3000)]
    joined = tse.block_diag(parts)
    assert torch.equal(joined.diagonal(), torch.cat([part.values for part in parts]))
    assert joined.values.shape == (6000,)
    for dim in (0, 1):
        assert torch.equal(torch.cat(parts[::3], dim).to_dense().flatten(), joined.values[::6])


@pytest.mark.parametrize(
    "case", strategies.every_kind((2, 40, 60), density=0.004), ids=strategies.name_of
)
def test_matrices_that_are_nearly_empty(device, case):
    parts = case.build(), case.but(seed=1).build()
    for dim in (1, 2):
        check_against_dense(
            lambda *p, d=dim: tse.cat(p, d), lambda *p, d=dim: torch.cat(p, d), *parts
        )
    check_against_dense(tse.block_diag, lambda *parts: dense_block_diag(parts, 0), *parts)


@pytest.mark.parametrize("layout", [CSR, CSC])
def test_edge_features_on_one_pattern(device, layout):
    r = Case(layout, (4, 5), (2,), ragged=True).build()
    result = check_against_dense(*[lambda r: torch.cat([r, r * 2], -1)] * 2, r)
    assert result.plain_indices is r.plain_indices


def test_blocks_become_what_divides_every_part(device):
    a, b = tse.to_ragged(torch.ones(4, 4), BSR, 4), torch.ones(2, 4).to_sparse()
    assert torch.block_diag(a, b).blocksize == tse.cat([a, b]).blocksize == (2, 4)


def test_a_vector_is_a_row(device):
    parts = torch.ones(3).to_sparse(), torch.eye(2).to_sparse()
    check_against_dense(tse.block_diag, torch.block_diag, *parts)


@given(cases(DTYPES, RAGGED_KINDS), st.data())
def test_expand(device, case, data):
    r = case.build()
    own = [data.draw(strategies.sizes) if size == 1 else -1 for size in case.shape]
    sizes = [*data.draw(st.lists(strategies.sizes, max_size=2)), *own]
    result = check_against_dense(*[lambda r: r.expand(*sizes)] * 2, r)
    assert_stores(result, stored_in(r).expand(sizes), r)


def test_bad_arguments():
    r = tse.to_ragged(torch.ones(2, 3), CSR)
    with pytest.raises(RuntimeError, match=r"cat: expected shapes that differ only in dimension 0"):
        tse.cat([r, r.mT])
    with pytest.raises(TypeError, match="block_diag: expected sparse matrices, got a strided"):
        torch.block_diag(r, torch.eye(2))
    with pytest.raises(RuntimeError, match="block_diag: expected matrices whose batches broadcast"):
        tse.block_diag(r.expand(2, 2, 3), r.expand(3, 2, 3))
    with pytest.raises(
        RuntimeError, match=r"expand: expected sizes that shape \[2, 3\] broadcasts"
    ):
        r.expand(4, 3)


def test_offsets_must_fit_the_shape():
    r = tse.to_ragged(torch.eye(4), CSR)
    r.shape = torch.Size((2, 4))
    for use in (tse.block_diag, lambda r: tse.cat([r, r]), lambda r: r.mT @ r):
        with pytest.raises(RuntimeError, match=r"expected compressed_indices of shape \[3\]"):
            use(r)


def test_an_index_cannot_slip_into_the_next_block(host_device):
    good = tse.to_ragged(torch.eye(2), CSR)
    bad = good.clone()
    bad.plain_indices[1] = 2
    with pytest.raises(RuntimeError, match="plain_indices must be within the size"):
        tse.block_diag(bad, good)
