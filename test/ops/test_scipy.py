import numpy as np
import pytest
import torch
from hypothesis import given

import oracle
import strategies
import torch_sparse_ext as tse
from oracle import BSR, COO, CSC, CSR, dense_of, stored_in
from strategies import cases

sparse = pytest.importorskip("scipy.sparse")

DTYPES = [torch.float32, torch.float64, torch.bool, *strategies.COMPLEX, *strategies.INTEGER]
LAYOUTS = {"csr": CSR, "csc": CSC, "bsr": BSR}


def example(name, container="array"):
    dense = np.array([[0.0, 5, 0, 1], [7, 0, 2, 0]])
    options = {"blocksize": (1, 2)} if name == "bsr" else {}
    return getattr(sparse, f"{name}_{container}")(dense, **options)


def assert_equal(s, m):
    oracle.assert_means(s, torch.from_numpy(m.toarray()))


@given(cases(DTYPES, min_dims=1))
def test_there_and_back(case):
    s = case.build()
    m = tse.to_scipy(s)
    assert m.dtype == torch.empty(0, dtype=case.dtype).numpy().dtype
    oracle.assert_means(tse.from_scipy(m), dense_of(s), stored_in(s))
    if m.nnz > 0:
        oracle.assert_same(torch.from_numpy(m.toarray()), dense_of(s))


@pytest.mark.parametrize("container", ["array", "matrix"])
@pytest.mark.parametrize("name", ["coo", "csr", "csc", "bsr", "dia", "dok", "lil"])
def test_every_format(name, container):
    m = example(name, container)
    s = tse.from_scipy(m)
    assert s.layout == LAYOUTS.get(name, COO)
    assert_equal(s, m)


@pytest.mark.parametrize("name", ["coo", *LAYOUTS])
def test_values_are_shared(name):
    m = example(name)
    back = tse.to_scipy(tse.from_scipy(m))
    assert back.format == name
    assert np.shares_memory(back.data, m.data)


@pytest.mark.parametrize("name", LAYOUTS)
def test_unsorted_and_repeated_indices(name):
    values = np.arange(1.0, 5)
    values = values.reshape(4, 1, 1) * np.ones((2, 3)) if name == "bsr" else values
    shape = (6, 9) if name == "bsr" else (3, 3)
    m = getattr(sparse, f"{name}_array")((values, [2, 0, 2, 1], [0, 3, 3, 4]), shape=shape)
    m.has_canonical_format = True  # SciPy does not notice changes to its arrays.
    assert_equal(tse.from_scipy(m), m)
    assert m.indices.tolist() == [2, 0, 2, 1]


@pytest.mark.parametrize("name", ["coo", *LAYOUTS])
def test_arrays_that_torch_cannot_share(name):
    for change in (
        lambda a: a.astype(">f8"),
        lambda a: a[::-1],
        lambda a: np.broadcast_to(a[:1], a.shape),
    ):
        m = example(name)
        m.data = change(m.data)
        s = tse.from_scipy(m)
        m.data = np.array(m.data, dtype=np.float64)
        assert_equal(s, m)


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize(
    ("array", "value"), [("indices", 9), ("indices", -1), ("indptr", 9), ("indptr", -1)]
)
@pytest.mark.parametrize("place", [0, -1])
def test_a_malformed_matrix(name, array, value, place):
    m = example(name)
    getattr(m, array)[place] = value
    with pytest.raises(RuntimeError, match=r"sparse_ext::.*(expected|must)"):
        tse.from_scipy(m)


@given(
    cases([torch.float64], strategies.KINDS[1:], most_dense=0).filter(
        lambda case: 0 not in case.shape
    )
)
def test_reshape_and_conversion_agree_with_scipy(case):
    s = case.build()
    shape = (s.shape[-1], s.shape.numel() // s.shape[-1])
    expected = tse.to_scipy(s).tocoo().reshape(shape).tocsc()
    actual = tse.to_scipy(tse.to_sparse_csc(tse.reshape(s, shape, layout=CSR)))
    for array in ("indptr", "indices", "data"):
        assert np.array_equal(getattr(actual, array), getattr(expected, array))


@pytest.mark.parametrize("name", ["coo", *LAYOUTS])
def test_a_default_device_does_not_matter(name):
    m = example(name)
    m.has_canonical_format = False
    with torch.device("meta"):
        s = tse.from_scipy(m)
    assert_equal(s, m)


def test_what_scipy_cannot_take():
    with pytest.raises(TypeError, match="from_scipy: expected a SciPy sparse array, got ndarray"):
        tse.from_scipy(np.eye(2))
    with pytest.raises(TypeError, match="to_scipy: expected a sparse tensor"):
        tse.to_scipy(torch.eye(2))
    with pytest.raises(TypeError, match="bfloat16"):
        tse.to_scipy(torch.eye(2).bfloat16().to_sparse())


@pytest.mark.parametrize("step", [2, -1])
@pytest.mark.parametrize("nse", [0, 1])
def test_short_arrays_with_odd_strides(step, nse):
    m = sparse.csr_array((1, 2))
    m.indptr[1] = nse
    m.indices, m.data = np.ones(2, m.indptr.dtype)[::step][:nse], np.ones(2)[::step][:nse]
    oracle.assert_means(tse.from_scipy(m), torch.tensor([[0.0, nse]]).double())
