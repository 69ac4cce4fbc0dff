"""einsum, tensordot and kron, and the smaller functions that build or pick from an array."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import oracle
import torch_sparse_ext as tse
from checks import check_against_dense
from oracle import BSR, COO, CSC, CSR
from strategies import RAGGED_KINDS, cases, cases_of_shape, random_values

SIZES = {"a": 2, "b": 3, "c": 4, "d": 1, "Z": 2}
terms = st.text("abcdZ", min_size=1, max_size=3)


def operand(data, shape, is_sparse):
    return (
        data.draw(cases_of_shape(shape)).build()
        if is_sparse
        else random_values(shape, torch.float64, True)
    )


@given(st.lists(terms, min_size=1, max_size=2), st.data())
def test_einsum(device, inputs, data):
    letters = sorted(set("".join(inputs)))
    output = data.draw(st.lists(st.sampled_from(letters), unique=True) | st.none())
    equation = ",".join(inputs) + ("" if output is None else "->" + "".join(output))
    strided = data.draw(st.sampled_from([None, *range(len(inputs))])) if len(inputs) > 1 else None
    squashed = data.draw(st.sampled_from("abxyz"))  # The first operand broadcasts there.
    operands = [
        operand(data, tuple(1 if (i, c) == (0, squashed) else SIZES[c] for c in term), i != strided)
        for i, term in enumerate(inputs)
    ]

    def function(*each):
        return torch.einsum(equation, *each)

    with tse.extend_torch():
        result = check_against_dense(function, function, *operands)
    assert (result.layout == torch.strided) == (strided is not None or result.dim() == 0)


shapes = st.lists(st.sampled_from([2, 3, 1, 2, 0]), min_size=1, max_size=3).map(tuple)


@given(shapes, shapes, st.sampled_from([None, 0, 1]), st.data())
def test_kron(device, first, second, strided, data):
    operands = [operand(data, shape, i != strided) for i, shape in enumerate((first, second))]
    with tse.extend_torch():
        assert check_against_dense(torch.kron, torch.kron, *operands).layout != torch.strided


@pytest.mark.parametrize("dims", [0, 1, ([0, 1], [1, 0]), ([-1], [0])], ids=str)
def test_tensordot(device, dims):
    a, b = (tse.to_ragged(torch.randn(shape).double().relu()) for shape in ((3, 4), (4, 3)))
    for other in (b, b.to_dense()):
        check_against_dense(*[lambda x, y: torch.tensordot(x, y, dims)] * 2, a, other)


@pytest.mark.parametrize(
    "equation",
    ["ij", "ij,jk,kl", "ij,jk->ii", "ij,jk->x", "i1,jk", "ijk,jk", "ij,ij", "ii,jk", "......,jk"],
)
def test_a_bad_equation(equation):
    with pytest.raises(RuntimeError, match="sparse_ext::einsum: expected"):
        torch.einsum(equation, tse.to_ragged(torch.ones(2, 3)), torch.ones(3, 4))


def test_a_result_that_is_too_large_is_refused():
    eye = tse.eye(10**6)
    row = tse.to_ragged(torch.ones(1, 10**6))
    for call in (
        lambda: torch.kron(row, row),
        lambda: torch.einsum("ij,k->ijk", eye, torch.ones(2)),
        lambda: torch.einsum("ij,ik->jk", row, row),
    ):
        with pytest.raises(RuntimeError, match="too large"):
            call()


@given(cases([torch.float64], kinds=RAGGED_KINDS, sizes=st.integers(2, 4)), st.data())
def test_margins(device, case, data):
    count = 2 * data.draw(st.integers(1, len(case.shape)))
    margins = data.draw(st.lists(st.integers(-1, 4), min_size=count, max_size=count))
    margins = [max(each, 0) if i % 2 else each for i, each in enumerate(margins)]
    check_against_dense(*[lambda s: functional.pad(s, margins)] * 2, case.build())


@given(cases([torch.float64], kinds=RAGGED_KINDS, sizes=st.integers(1, 3)), st.data())
def test_elements(device, case, data):
    count = data.draw(st.integers(2, len(case.sparse_shape)))
    picks = [
        torch.randint(-size, size, (3, 1)[: i % 2 + 1]) for i, size in enumerate(case.sparse_shape)
    ]
    first = len(picks) - count
    for index in (
        (*[slice(None)] * first, *picks[first:]),
        tuple(int(each.flatten()[0]) for each in picks),
    ):
        result = check_against_dense(*[lambda s, i=index: s[i]] * 2, case.build())
        assert result.layout == torch.strided


def test_masked_fill_fills_only_stored_entries(device):
    r = tse.to_ragged(torch.tensor([[0.0, 1], [2, 3]]))
    assert r.masked_fill(torch.tensor([[True], [False]]), 7).to_dense().tolist() == [[0, 7], [2, 3]]
    assert r.masked_fill(r.T > 1.5, -1).to_dense().tolist() == [[0, -1], [2, -1]]


@pytest.mark.parametrize("offset", [-2, 0, 1])
@pytest.mark.parametrize("shape", [(3,), (2, 3), (0,)], ids=str)
def test_diag_with_an_offset(device, shape, offset):
    v = torch.randn(shape)
    oracle.assert_means(tse.diag(v, offset), v.diag_embed(offset))
    oracle.assert_means(tse.eye(3, dtype=torch.float64), torch.eye(3), torch.eye(3) > 0)


def test_to_ragged_takes_scipy_and_keeps_a_compressed_layout():
    scipy_sparse = pytest.importorskip("scipy.sparse")
    x = torch.tensor([[0.0, 1], [2, 0]])
    for given_, layout in (
        (x, CSR),
        (x.to_sparse(), CSR),
        (x.to_sparse_bsr(1), BSR),
        (scipy_sparse.csc_array(x.numpy()), CSC),
        (scipy_sparse.lil_matrix(x.numpy()), CSR),
    ):
        r = tse.to_ragged(given_)
        assert (r.layout, r.to_dense().tolist()) == (layout, x.tolist())


def test_a_data_loader():
    x, y = torch.randn(7, 5).relu(), torch.arange(7)
    loader = DataLoader(TensorDataset(tse.to_ragged(x), y), 3, shuffle=True, collate_fn=tse.collate)
    for rows, labels in loader:
        assert isinstance(rows, tse.RaggedSparse)
        assert torch.equal(rows.to_dense(), x[labels])
    assert tse.collate([{"s": x.to_sparse(layout=COO), "n": 1}] * 2)["s"].shape == (2, 7, 5)


def test_einsum_of_vast_and_nearly_empty_operands(device):
    small = [torch.randn(2, 3, 4).double().relu().to_sparse() for _ in range(2)]
    shape = 2, 10**8, 10**9
    a, b = (torch.sparse_coo_tensor(each.indices(), each.values(), shape) for each in small)
    with tse.extend_torch():
        result = torch.einsum("bik,bjk->bji", a, b)
    assert result.shape == (2, 10**8, 10**8)
    corner = torch.sparse_coo_tensor(result.indices(), result.values(), (2, 3, 3))
    torch.testing.assert_close(corner.to_dense(), small[1].to_dense() @ small[0].to_dense().mT)
