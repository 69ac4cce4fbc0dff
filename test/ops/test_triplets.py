import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import devices
import oracle
import strategies
import torch_sparse_ext as tse
from calls import from_triplets
from oracle import COO, CSC, CSR, assert_means
from strategies import cases


@given(cases(), st.booleans())
def test_any_order_with_repeats(device, case, as_vectors):
    coo = case.but(layout=COO, blocksize=None, ragged=False, coalesced=False).build()
    indices = coo._indices().to(case.index_dtype)
    indices = tuple(indices) if as_vectors and len(indices) else indices
    s = from_triplets(coo._values(), indices, case.shape, case.layout, case.blocksize, case.ragged)
    assert_means(s, oracle.dense_of(coo), oracle.stored_in(coo))
    assert (s.layout, oracle.blocksize_of(s)) == (case.layout, case.blocksize)
    if case.layout != COO:
        assert oracle.arrays_of(s)[0].dtype == case.index_dtype
    elif math.prod(case.shape) > 0:
        assert torch.equal(s._indices(), coo._indices())
        assert not s.is_coalesced() or s._nnz() < 2


@pytest.mark.parametrize("spread", ["even", "one row", "one cell", "sorted", "huge"])
@pytest.mark.parametrize("layout", [COO, CSR, CSC])
def test_many_triplets(device, spread, layout):
    count = 5000 if device == "emulated" else 200_000
    size = (2**31, 2**31) if spread == "huge" and layout == COO else (3000, 50_000)
    row, column = (torch.randint(n, (count,)) for n in size)
    if spread in ("one row", "one cell"):
        row[count // 10 :] = 7
    if spread == "one cell":
        column[count // 10 :] = 9
    if spread == "sorted":
        row, column = row.sort().values, column.sort().values
    values = torch.randint(9, (count,)).double()
    expected = torch.sparse_coo_tensor(torch.stack([row, column]), values, size).coalesce()
    s = tse.from_triplets(values, (row, column), size, layout=layout)
    oracle.assert_valid(s)
    actual = tse.to_sparse_coo(s)
    assert torch.equal(actual.indices(), expected.indices())
    assert torch.equal(actual.values(), expected.values())


def test_repeats_add_up_in_the_callers_order_on_any_number_of_threads():
    values, indices = torch.randn(300_000), torch.randint(40, (2, 300_000))
    expected = torch.zeros(1600).double()
    with devices.threads(1):
        expected.index_add_(0, indices[0] * 40 + indices[1], values.double())
    for count in (1, 2, 5):
        with devices.threads(count):
            r = tse.RaggedSparse.from_triplets(values, indices, (40, 40))
        assert torch.equal(r.values, expected.float())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, *strategies.COMPLEX], ids=str)
@pytest.mark.parametrize("dense_shape", [(), (3,), (700,)])
def test_a_large_term_does_not_hide_the_repeats_after_it(device, dtype, dense_shape):
    large = 2 / torch.finfo(dtype).eps
    values = torch.ones(1001, *dense_shape, dtype=dtype)
    values[0] = large
    zeros, size = torch.zeros(2, 1001, dtype=torch.int64), (1, 1, *dense_shape)
    coo = tse.from_triplets(values, zeros, size)
    for s in (coo, tse.to_sparse_coo(coo), tse.RaggedSparse.from_triplets(values, zeros, size)):
        assert (tse.to_dense(s) == large + 1000).all()
    values[5] = math.inf
    assert (tse.to_dense(tse.from_triplets(values, zeros, size)) == math.inf).all()


@pytest.mark.parametrize("case", strategies.every_kind((2, 3), (1, 1)), ids=strategies.name_of)
def test_indices_as_lists_and_arrays(device, case):
    def dense(values, indices):
        options = case.shape, case.layout, case.blocksize, case.ragged
        return tse.to_dense(from_triplets(torch.tensor(values), indices, *options)).tolist()

    rows, columns = [1, 0, 1], [2, 1, 2]
    array = np.array([rows, columns])
    for indices in (
        [rows, columns],
        (tuple(rows), torch.tensor(columns)),
        array,
        array.astype(np.uint8),
        np.asfortranarray(array, ">i4"),
        (array[0, ::-1], array[1].astype(np.int32)),
    ):
        assert dense([1.0, 2, 3], indices) == [[0, 2, 0], [0, 0, 4]]
    assert dense([], [[], []]) == [[0, 0, 0], [0, 0, 0]]
    for indices in ([[0.5], [1]], [["a"], ["b"]], None, 3):
        with pytest.raises((RuntimeError, TypeError), match=r"from_triplets: expected .*indices"):
            dense([1.0], indices)


def test_half_precision_repeats_add_up_in_float32(device):
    ones, zeros = torch.ones(600, dtype=torch.bfloat16), torch.zeros(2, 600, dtype=torch.int64)
    assert tse.from_triplets(ones, zeros, (1, 1), layout=CSR).values().tolist() == [600]


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
def test_coo_on_meta_tensors(index_dtype):
    values = torch.empty(5, 3, device="meta", requires_grad=True)
    indices = torch.empty(2, 5, dtype=index_dtype, device="meta")
    for form in (indices, tuple(indices)):
        s = tse.from_triplets(values, form, (4, 6, 3))
        assert (s.device.type, s.layout, s.shape, s.dense_dim()) == ("meta", COO, (4, 6, 3), 1)
        assert s.requires_grad


@pytest.mark.parametrize("case", strategies.every_kind((2, 3), (1, 1)), ids=strategies.name_of)
@pytest.mark.parametrize(
    ("row", "column", "detail"), [(0, 3, "3 .* size 3"), (1, -1, "-1 .* size 3")]
)
def test_a_bad_index_gives_itself_and_the_bound(host_device, case, row, column, detail):
    indices = torch.tensor([[row], [column]])
    message = f"from_triplets: .*index {detail}" if host_device == "cpu" else "device-side assert"
    for form in (indices, tuple(indices)):
        with pytest.raises(RuntimeError, match=message):
            from_triplets(torch.ones(1), form, case.shape, case.layout, case.blocksize, case.ragged)


@given(strategies.cases(kinds=strategies.RAGGED_KINDS), st.integers(0, 60))
def test_a_plan_gives_what_from_triplets_does(device, case, count):
    count = count if math.prod(case.sparse_shape) else 0
    indices = [torch.randint(max(n, 1), (count,)).to(case.index_dtype) for n in case.sparse_shape]
    options = {"layout": case.layout, "blocksize": case.blocksize}
    plan = tse.TripletPlan(indices, case.shape, **options)
    values = strategies.random_values((count, *case.dense_shape), case.dtype)
    values.requires_grad_(case.dtype == torch.float64)
    ours, theirs = (
        plan(values),
        tse.RaggedSparse.from_triplets(values, indices, case.shape, **options),
    )
    oracle.assert_means(ours, oracle.dense_of(theirs))
    assert ours.plain_indices is plan(values).plain_indices
    if values.requires_grad:
        weights = torch.randn(case.shape).double()
        grads = (torch.autograd.grad(r.to_dense(), values, weights) for r in (ours, theirs))
        torch.testing.assert_close(*grads, rtol=0, atol=0)


def test_a_plan_refuses_what_does_not_fit():
    with pytest.raises(RuntimeError, match=r"TripletPlan: .* index 3 is out of bounds"):
        tse.TripletPlan([[0, 3], [0, 1]], (2, 2))
    with pytest.raises(RuntimeError, match=r"TripletPlan: expected strided values of shape \[2\]"):
        tse.TripletPlan([[0, 1], [0, 1]], (2, 2))(torch.ones(3))


def mesh(side, dtype):
    corners = (torch.arange(side)[:, None] * (side + 1) + torch.arange(side)).view(-1, 1)
    nodes = corners + torch.tensor([0, 1, side + 2, side + 1])
    indices = torch.stack([nodes.repeat_interleave(4, 1), nodes.repeat(1, 4)]).flatten(1)
    return (
        strategies.random_values(indices.shape[1:], dtype),
        indices,
        ((side + 1) ** 2 + 3, (side + 1) ** 2),
    )


@pytest.mark.parametrize("dtype", strategies.REAL, ids=str)
@pytest.mark.parametrize("layout", [CSR, CSC], ids=str)
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
def test_nearly_sorted_triplets_match_the_general_route(dtype, layout, index_dtype):
    values, indices, size = mesh(60, dtype)
    indices[:, 3000:3100] = indices[:, 3000:3001]  # A long line.
    values[0] = -0.0

    def build(values):
        return tse.RaggedSparse.from_triplets(values, indices.to(index_dtype), size, layout=layout)

    # A gradient needs the maps of the general sort.
    actual, expected = build(values), build(values.clone().requires_grad_()).detach()
    for pair in zip(oracle.arrays_of(actual), oracle.arrays_of(expected), strict=True):
        assert torch.equal(*(array.view(torch.uint8) for array in pair))


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("index", [-1, 2**32 + 5])
def test_nearly_sorted_triplets_are_checked(dim, index):
    values, indices, size = mesh(20, torch.float32)
    indices[dim, 5000] = index
    with pytest.raises(RuntimeError, match=f"index {index} is out of bounds for dimension {dim}"):
        tse.RaggedSparse.from_triplets(values, indices, size)
