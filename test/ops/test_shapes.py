import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import oracle
import strategies
import torch_sparse_ext as tse
from calls import convert
from oracle import BSR, COO, CSR, assert_means, dense_of, stored_in
from strategies import Case, cases, formats_for, shapes_like


@given(cases(), st.data())
def test_reshape_keeps_the_layout(device, case, data):
    s = case.build()
    shape = data.draw(shapes_like(s.shape, 0 if case.layout == COO else 2))
    requested = list(shape)
    if math.prod(shape) > 0 and shape and data.draw(st.booleans()):
        requested[data.draw(st.integers(0, len(shape) - 1))] = -1
    result = tse.reshape(s, requested)
    assert_means(result, dense_of(s).reshape(shape), stored_in(s).reshape(shape))
    assert (type(result), result.layout, result.dtype) == (type(s), s.layout, s.dtype)
    if case.layout == COO:
        assert result.is_coalesced() or not case.coalesced
        return
    assert oracle.arrays_of(result)[0].dtype == case.index_dtype
    if case.blocksize:
        matrix = shape[len(shape) - oracle.dense_dim_of(result) - 2 :][:2]
        assert oracle.blocksize_of(result) == tuple(map(math.gcd, case.blocksize, matrix))


@given(cases(), st.data())
def test_reshape_to_any_format(device, case, data):
    s = case.build()
    shape = data.draw(shapes_like(s.shape, 0))
    layout, blocksize, dense_dim = data.draw(formats_for(shape))
    result = tse.reshape(s, shape, layout=layout, blocksize=blocksize, dense_dim=dense_dim)
    assert_means(result, dense_of(s).reshape(shape), stored_in(s).reshape(shape))
    assert (result.layout, oracle.blocksize_of(result)) == (layout, blocksize)
    assert oracle.dense_dim_of(result) == dense_dim
    assert isinstance(result, tse.RaggedSparse) == (case.ragged and layout != COO)


@given(st.lists(strategies.sizes, max_size=3), st.lists(st.integers(-2, 6), max_size=4))
def test_reshape_accepts_what_torch_accepts(source, target):
    dense = torch.ones(source)
    try:
        expected = dense.reshape(target)
    except RuntimeError:
        with pytest.raises(RuntimeError, match="sparse_ext::reshape"):
            tse.reshape(tse.to_sparse_coo(dense), target)
    else:
        assert_means(tse.reshape(tse.to_sparse_coo(dense), target), expected)


@pytest.mark.parametrize(
    ("layout", "sparse", "dense", "target", "dense_dim"),
    [
        (COO, (2,), (2,), (1, 2, 1, 2), 1),
        (COO, (2,), (2,), (4,), 0),
        (COO, (2, 3, 4), (5, 6), (3, 8, 5, 6), 2),
        (COO, (4,), (6,), (4, 2, 3), 2),
        (COO, (4,), (6,), (8, 3), 1),
        (COO, (4,), (6,), (6, 4), 0),
        (COO, (4,), (1, 6), (4, 1, 1, 6), 2),
        (COO, (4, 3), (), (12, 1, 1), 0),
        (CSR, (2, 2), (6,), (4, 6), 0),
        (CSR, (2, 2), (6,), (4, 2, 3), 1),
    ],
)
def test_the_dense_part_after_reshape(layout, sparse, dense, target, dense_dim):
    assert tse.reshape(Case(layout, sparse, dense).build(), target).dense_dim() == dense_dim


@pytest.mark.parametrize(
    "case",
    [
        Case(COO, (4, 6), (2,)),
        Case(COO, (4, 6), (2,), coalesced=False),
        Case(CSR, (4, 6), (2,), ragged=True),
    ],
    ids=strategies.name_of,
)
def test_reshape_shares_values_that_keep_their_order(device, case):
    s = case.build()
    result = tse.reshape(s, (2, 3, 4, 2))
    assert oracle.values_of(result).data_ptr() == oracle.values_of(s).data_ptr()
    assert torch.equal(oracle.cells_of(result)[0], oracle.cells_of(s)[0])


@given(st.lists(st.integers(1, 2**63 - 1), min_size=2, max_size=2), st.data())
def test_index_arithmetic_is_exact(device, sizes, data):
    rows = sizes[0] >> data.draw(st.integers(0, 62)) or 1
    columns = min(sizes[1], (2**63 - 1) // rows)
    last = rows * columns - 1
    cells = sorted({0, last, *data.draw(st.lists(st.integers(0, last), max_size=5))})
    indices = torch.tensor([divmod(cell, columns) for cell in cells]).T
    s = torch.sparse_coo_tensor(indices, torch.ones(len(cells)), (rows, columns), is_coalesced=True)
    assert tse.reshape(s, (columns, rows))._indices().T.tolist() == [
        list(divmod(c, rows)) for c in cells
    ]
    assert tse.transpose(s, 0, 1)._indices().T.tolist() == sorted(
        [c % columns, c // columns] for c in cells
    )


def test_int32_indices_widen_only_where_they_must(device):
    indices = torch.tensor([[69999], [69998]], dtype=torch.int32)
    big = tse.from_triplets(torch.ones(1), indices, (70000, 70000), layout=CSR)
    assert tse.reshape(big, (35000, 140000)).col_indices().dtype == torch.int32
    assert tse.reshape(big, (1, -1)).col_indices().tolist() == [4899999998]
    with pytest.raises(RuntimeError, match="int32"):
        tse.to_sparse_csr(tse.reshape(big, (1, -1)), index_dtype=torch.int32)


@given(cases(), st.data())
def test_permute(device, case, data):
    s = case.build()
    rank = len(s.shape)
    dims = [
        dim - rank * data.draw(st.booleans()) for dim in data.draw(st.permutations(range(rank)))
    ]
    result = tse.permute(s, dims)
    assert_means(result, dense_of(s).permute(dims), stored_in(s).permute(dims))
    assert (type(result), result.layout) == (type(s), s.layout)
    if case.ragged or case.layout == COO:
        assert torch.equal(stored_in(result), stored_in(s).permute(dims))
    if case.layout == COO and case.coalesced:
        assert result.is_coalesced()


@pytest.mark.parametrize("case", strategies.every_kind((1, 6, 1, 4, 6)), ids=strategies.name_of)
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("flatten", (0, 2)),
        ("flatten", (-2,)),
        ("unflatten", (1, (2, -1))),
        ("unflatten", (-1, (3, 2))),
        ("squeeze", ()),
        ("squeeze", (1,)),
        ("squeeze", ((0, -3),)),
        ("unsqueeze", (0,)),
        ("unsqueeze", (-1,)),
        ("transpose", (1, -1)),
        ("transpose", (-2, -1)),
        ("transpose", (2, 2)),
    ],
)
def test_shape_functions_follow_torch(device, case, name, arguments):
    s = case.build()
    assert_means(getattr(tse, name)(s, *arguments), getattr(torch, name)(dense_of(s), *arguments))


def test_shape_functions_on_a_scalar():
    s = tse.to_sparse_coo(torch.tensor(3.0))
    assert_means(tse.flatten(s), torch.tensor([3.0]))
    assert_means(tse.squeeze(tse.unsqueeze(s, -1), 0), torch.tensor(3.0))
    assert_means(tse.transpose(s, 0, -1), torch.tensor(3.0))


@given(cases(dtypes=[torch.float32], min_dims=2), st.data())
def test_chains_of_operators(device, case, data):
    s = case.build()
    dense = dense_of(s)
    for step in data.draw(st.lists(st.integers(0, 4), min_size=2, max_size=5)):
        if step == 0:
            shape = data.draw(shapes_like(s.shape, 2))
            s, dense = tse.reshape(s, shape), dense.reshape(shape)
        elif step == 1:
            dims = data.draw(st.permutations(range(dense.dim())))
            s, dense = tse.permute(s, dims), dense.permute(dims)
        elif step == 2:
            layout, blocksize, dense_dim = data.draw(formats_for(s.shape))
            ragged = layout != COO and data.draw(st.booleans())
            s = convert(s, layout, blocksize, ragged, dense_dim=dense_dim)
        elif step == 3:
            s, dense = tse.stack([s, s])[1], dense
        else:
            other = strategies.random_values((dense.shape[-1], 2), torch.float32, exact=True)
            dense = dense @ other.double()
            s = tse.to_ragged(tse.matmul(s, other), BSR, 1)
        assert_means(s, dense)
