"""A padded batch stands for the ragged one: padding changes no result and no gradient."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import oracle
import torch_sparse_ext as tse
from calls import as_leaf, convert, gradient_as_dense
from devices import error_start
from layers import reloaded
from oracle import BLOCKED, BSR, COMPRESSED, CSC, CSR
from strategies import Case

UNEVEN = [[[0.0, 6]], [[2, 4]]]


def rebuilt(s):
    arrays = [array.clone() for array in oracle.arrays_of(s)]
    return torch.sparse_compressed_tensor(*arrays, s.shape, layout=s.layout)


COPIES = {
    "clone": torch.clone,
    "detach": torch.detach,
    "copy": lambda s: s.to(s.device, copy=True),
    "from its arrays": rebuilt,
    "through float32": lambda s: s.float().to(s.dtype),
    "through bfloat16": lambda s: s.bfloat16().to(s.dtype),
    "save": reloaded,
    "our transposes": lambda s: tse.transpose(tse.transpose(s, -1, -2), -1, -2),
    "our reshapes": lambda s: tse.squeeze(tse.unsqueeze(s, 0), 0),
    "our product": lambda s: tse.mul(tse.mul(s, -1), -1),
    "more padding": lambda s: convert(
        s, s.layout, oracle.blocksize_of(s), nse=min(s._nnz() + 1, cells_of_a_matrix(s))
    ),
}


def cells_of_a_matrix(s):
    return math.prod(s.shape[-2:]) // math.prod(oracle.blocksize_of(s) or ())


def with_infinity(x):
    return x.index_fill(0, torch.tensor([0]), math.inf)


# Each takes the batch, a strided square matrix of its width, and a ragged batch of its shape.
OPERATORS = {
    "to_dense": lambda s, x, r: tse.to_dense(s),
    "to_ragged": lambda s, x, r: tse.to_ragged(s, CSC),
    "to_ragged at a mask": lambda s, x, r: tse.to_ragged(x.expand(s.shape), CSR, mask=s),
    "to_sparse_coo": lambda s, x, r: tse.to_sparse_coo(s),
    "to_sparse_csr": lambda s, x, r: tse.to_sparse_csr(s),
    "to_sparse_csc": lambda s, x, r: tse.to_sparse_csc(s),
    "to_sparse_bsr": lambda s, x, r: tse.to_sparse_bsr(s, (2, 1)),
    "to_sparse_bsc": lambda s, x, r: tse.to_sparse_bsc(s, (1, 2)),
    "reshape": lambda s, x, r: tse.reshape(s, (2, -1, 4)),
    "reshape each matrix": lambda s, x, r: tse.reshape(s, (1, 3, 2, 8)),
    "reshape to COO": lambda s, x, r: tse.reshape(s, (-1,), layout=oracle.COO),
    "flatten": lambda s, x, r: tse.flatten(s, 0, 1),
    "unflatten": lambda s, x, r: tse.unflatten(s, 1, (2, 2)),
    "permute": lambda s, x, r: tse.permute(s, (1, 0, 2)),
    "transpose": lambda s, x, r: tse.transpose(s, 1, 2),
    "unsqueeze": lambda s, x, r: tse.unsqueeze(s, 1),
    "squeeze": lambda s, x, r: tse.squeeze(s),
    "stack": lambda s, x, r: tse.stack([s, r]),
    "cat": lambda s, x, r: tse.cat([s, s], 2),
    "cat with ragged": lambda s, x, r: tse.cat([r, s]),
    "block_diag": lambda s, x, r: tse.block_diag(s, s),
    "index_select": lambda s, x, r: tse.index_select(s, 1, torch.tensor([3, 0, 0, 1])),
    "a matrix": lambda s, x, r: tse.softmax(s.detach()[0]),
    "tril": lambda s, x, r: tse.tril(s),
    "triu": lambda s, x, r: tse.triu(s, 1),
    "diagonal": lambda s, x, r: tse.diagonal(s),
    "add": lambda s, x, r: tse.add(s, r, alpha=2),
    "add to itself": lambda s, x, r: tse.add(s, s),
    "add to strided": lambda s, x, r: tse.add(x, s),
    "mul": lambda s, x, r: tse.mul(s, r),
    "mul by inf": lambda s, x, r: tse.mul(s, with_infinity(x)),
    "mul by a number": lambda s, x, r: tse.mul(s, math.inf),
    "s @ inf": lambda s, x, r: tse.matmul(s, with_infinity(x)),
    "inf @ s": lambda s, x, r: tse.matmul(with_infinity(x.mT).mT, s),
    "s @ r": lambda s, x, r: tse.matmul(s, r),
    "s @ s": lambda s, x, r: tse.matmul(s, s),
    "topk": lambda s, x, r: tse.topk(s, 2),
    "pooling": lambda s, x, r: tse.amax(s, 2, stored_only=True, layout=oracle.COO),
    "masked_matmul": lambda s, x, r: tse.masked_matmul(x, x, s),
    "attention": lambda s, x, r: tse.attention(x, x, x, s.detach().to(torch.bool)),
}
for _dim in range(3):
    OPERATORS[f"softmax {_dim}"] = lambda s, x, r, dim=_dim: tse.softmax(s, dim)
for _name in ("sum", "mean", "amax", "amin"):
    OPERATORS[f"{_name} product"] = lambda s, x, r, name=_name: tse.matmul(s, x, reduce=name)
    for _dim in (None, 0, 1, 2):
        for _only in (False, True):
            OPERATORS[f"{_name} {_dim} {_only}"] = lambda s, x, r, f=_name, d=_dim, only=_only: (
                getattr(tse, f)(s, d, stored_only=only)
            )


def uneven_batch(layout, seed):
    """Ragged, with small integers, zero among them."""
    blocksize = (2, 2) if layout in BLOCKED else None
    return Case(layout, (3, 4, 4), blocksize=blocksize, ragged=True, density=0.4, seed=seed).build()


def meaning_of(result):
    if result.layout == torch.strided:
        return None, result
    return oracle.stored_in(tse.to_sparse_coo(result.detach())), tse.to_dense(result)


def outcome(function, s, x, r):
    """The result's pattern and values, and the gradients."""
    without_gradients = meaning_of(function(s, x, r))
    (s, leaf), x = as_leaf(s), x.clone().requires_grad_()
    pattern, dense = meaning_of(function(s, x, r))
    assert_close(without_gradients, (pattern, dense), equal_nan=True)
    weights = torch.linspace(1, 2, dense.numel(), dtype=dense.dtype).view(dense.shape)
    if not dense.requires_grad:
        return pattern, dense
    own, other = torch.autograd.grad(dense, (leaf, x), weights, allow_unused=True)
    return pattern, dense, None if own is None else gradient_as_dense(s, own), other


@settings(max_examples=settings().max_examples // 2)
@given(
    st.sampled_from(COMPRESSED),
    st.integers(0, 999),
    st.lists(st.sampled_from(sorted(COPIES)), max_size=3),
    st.lists(st.sampled_from(sorted(OPERATORS)), min_size=6, max_size=6),
)
def test_padded_equals_ragged(device, layout, seed, copies, names):
    check_both_forms(layout, seed, copies, names)


@pytest.mark.parametrize("copies", [[], ["clone"]], ids=["as made", "copied"])
@pytest.mark.parametrize("layout", [CSR, oracle.BSC], ids=str)
def test_every_operator(device, layout, copies):
    check_both_forms(layout, 1, copies, OPERATORS)


def check_both_forms(layout, seed, copies, names):
    ragged, other = uneven_batch(layout, seed), uneven_batch(layout, seed + 1)
    padded, x = ragged.to_padded(nse=with_room(ragged)), torch.randint(1, 4, (4, 4)).double()
    for name in copies:
        padded = COPIES[name](padded)
    oracle.assert_valid(padded)
    for name in names:
        actual, expected = (outcome(OPERATORS[name], s, x, other) for s in (padded, ragged))
        assert_close(actual, expected, equal_nan=True, msg=lambda text, n=name: f"{n}: {text}")


def with_room(r):
    """An NSE that pads some matrix, unless all are full."""
    return min(int(r.nse.max()) + 1, cells_of_a_matrix(r))


def test_the_table_has_every_function_that_takes_a_sparse_tensor():
    others = "RaggedSparse TripletPlan block_mask build_info diag from_scipy from_triplets nn"
    used = {name for function in OPERATORS.values() for name in function.__code__.co_names}
    used |= {
        "sum",
        "mean",
        "amax",
        "amin",
        "to_scipy",
        "window_mask",
        "document_mask",
        "linalg",  # Its own tests take padded batches.
        "collate",
        "extend_torch",
        "eye",
        "TorchExtension",
        *others.split(),
    }
    assert set(tse.__all__) <= used


def test_the_mean_of_neighbours(device):
    s = tse.to_sparse_csr(torch.tensor(UNEVEN))
    assert tse.matmul(s, torch.ones(2), reduce="mean").tolist() == [[6], [3]]
    assert tse.to_dense(tse.softmax(s))[0].tolist() == [[0, 1]]


def test_scipy_gets_no_padding():
    assert tse.to_scipy(tse.to_sparse_csr(torch.tensor(UNEVEN)).clone()).nnz == 3


@pytest.mark.parametrize("change", [torch.neg, torch.abs, lambda s: s.long().float()])
def test_an_erased_mark_is_an_error_whose_advice_works(host_device, change):
    s = change(tse.to_sparse_csr(torch.tensor(UNEVEN)))
    for function in (
        tse.softmax,
        tse.to_sparse_coo,
        lambda s: tse.to_ragged(s, CSR),
        lambda s: tse.mean(s, stored_only=True),
        lambda s: tse.softmax(tse.transpose(s, 1, 2)),
        lambda s: tse.softmax(tse.add(s, s)),
        lambda s: tse.softmax(s[0]),
    ):
        with pytest.raises(RuntimeError, match="keep_zeros=True"):
            function(s)
    assert tse.to_ragged(s, CSR, keep_zeros=False).nse.tolist() == [1, 2]
    assert tse.to_ragged(s, CSR, keep_zeros=True).nse.tolist() == [2, 2]
    assert torch.equal(tse.matmul(s, torch.ones(2)), s.to_dense().sum(2))


@pytest.mark.parametrize("zero", [0.0, -0.0])
@pytest.mark.parametrize("layout", [CSR, BSR], ids=str)
def test_a_true_zero_counts(device, layout, zero):
    x = torch.tensor([[[zero, 0, 0]], [[1, 1, 1]]])
    mask = torch.tensor([[[True, False, True]], [[True, True, True]]])
    blocksize = 1 if layout == BSR else None
    r = tse.to_ragged(x, layout, blocksize, mask=mask)
    padded = r.to_padded()
    for s in (padded, padded.clone(), reloaded(padded)):
        assert tse.to_dense(tse.softmax(s))[0].tolist() == [[0.5, 0, 0.5]]
    for s in (padded[0], r[0].to_padded()):
        assert tse.to_dense(tse.softmax(s)).tolist() == [[0.5, 0, 0.5]]


def test_a_zero_in_one_matrix_from_elsewhere_counts(device):
    s = torch.sparse_csr_tensor([0, 2], [0, 1], [0.0, 0.0], (1, 3))
    assert tse.to_dense(tse.softmax(s)).tolist() == [[0.5, 0.5, 0]]


@pytest.mark.parametrize("matrices", [1, 3])
def test_a_minus_zero_in_every_matrix_from_elsewhere_is_an_error(host_device, matrices):
    distances = torch.tensor([[0.0, 0, 2]]).expand(matrices, 1, 3)
    offsets, columns = (torch.tensor([[0, 2]] * matrices) for _ in range(2))
    s = torch.sparse_csr_tensor(offsets, columns, -distances[:, 0, ::2], distances.shape)
    with pytest.raises(RuntimeError, match="keep_zeros=True"):
        tse.softmax(s)
    weights = tse.softmax(tse.to_ragged(s, CSR, keep_zeros=True)).values.view(matrices, 2)
    assert_close(weights, (-distances[:, 0, ::2]).softmax(1))


def test_too_few_offsets_are_refused_before_the_search_for_padding():
    offsets, columns = torch.tensor([[0, 1]]), torch.tensor([0, 0])
    s = torch.sparse_csr_tensor(offsets, columns, torch.ones(2), (3, 1), check_invariants=False)
    with pytest.raises(RuntimeError, match="to be vectors"):
        tse.softmax(s)


@pytest.mark.parametrize("offset", [-(2**63), 2**63 - 1])
def test_the_search_for_padding_takes_any_offset(offset):
    offsets, columns = torch.tensor([0, 1, offset, 2]), torch.tensor([0, 0])
    s = torch.sparse_csr_tensor(offsets, columns, torch.zeros(2), (3, 1), check_invariants=False)
    with pytest.raises(RuntimeError, match="compressed_indices must"):
        tse.softmax(s)


def test_padding_that_was_written_to_is_data():
    s = tse.to_sparse_csr(torch.tensor(UNEVEN))
    s.values().data[0, 0] = 2
    assert tse.matmul(s, torch.ones(2), reduce="mean").tolist() == [[4], [3]]


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool, torch.complex64, torch.float16])
def test_every_dtype_is_known_as_made(host_device, dtype):
    s = tse.to_sparse_csr(torch.tensor(UNEVEN).to(dtype))
    assert tse.to_ragged(s, CSR).nse.tolist() == [1, 2]
    if dtype.is_floating_point or dtype.is_complex:
        assert tse.to_ragged(s.clone(), CSR).nse.tolist() == [1, 2]
    else:
        with pytest.raises(RuntimeError, match=error_start(host_device)):
            tse.to_ragged(s.clone(), CSR)


def test_in_inference_mode(device):
    with torch.inference_mode():
        s = tse.to_sparse_csr(torch.tensor(UNEVEN))
        assert tse.mean(s, 2, stored_only=True).tolist() == [[6], [3]]
