"""Bad arguments and malformed tensors: a clear error, and no input changed."""

import math
import re

import pytest
import torch

import oracle
import strategies
import torch_sparse_ext as tse
from devices import error_start
from oracle import BSR, COO, CSR
from strategies import Case, every_kind, name_of

# Each takes a sparse (2, 4, 6) tensor and its strided twin. The error has the operator, then these.
BAD_ARGUMENTS = [
    (
        "to_sparse_bsr",
        lambda s, x: tse.to_sparse_bsr(x, 4),
        "divides the matrix (4, 6), got (4, 4)",
    ),
    ("to_sparse_bsc", lambda s, x: tse.to_sparse_bsc(s, (0, 2)), "positive blocksize, got (0, 2)"),
    (
        "to_sparse_bsr",
        lambda s, x: tse.to_sparse_bsr(x, (1, 2, 3)),
        "an int or a pair, got [1, 2, 3]",
    ),
    ("to_sparse_csr", lambda s, x: tse.to_sparse_csr(x[0, 0]), "layout=torch.sparse_coo"),
    ("to_sparse_csr", lambda s, x: tse.to_sparse_csr(s, dense_dim=2), "dense_dim from 0 to 1"),
    ("to_sparse_csc", lambda s, x: tse.to_sparse_csc(x, nse=25), "capacity of 24, got 25"),
    ("to_sparse_csc", lambda s, x: tse.to_sparse_csc(s, nse=-1), "got -1"),
    ("to_sparse_csr", lambda s, x: tse.to_sparse_csr(s, index_dtype=torch.int16), "got Short"),
    ("to_sparse_coo", lambda s, x: tse.to_sparse_coo(x, dense_dim=-1), "got -1"),
    ("to_dense", lambda s, x: tse.to_dense(x), "s to be a sparse tensor, got layout Strided"),
    ("to_ragged", lambda s, x: tse.to_ragged(s, COO), "CSR, CSC, BSR or BSC, got Sparse"),
    ("to_ragged", lambda s, x: tse.to_ragged(x, BSR), "needs a blocksize"),
    ("to_ragged", lambda s, x: tse.to_ragged(s, CSR, 2), "takes no blocksize"),
    ("to_ragged", lambda s, x: tse.to_ragged(s, CSR, mask=x), "mask to be bool"),
    ("to_ragged", lambda s, x: tse.to_ragged(x, CSR, mask=x.mT > 0), "shape [2, 4, 6], got"),
    (
        "reshape",
        lambda s, x: tse.reshape(s, (5, 5)),
        "48 elements of the input's [2, 4, 6], got [5, 5]",
    ),
    ("reshape", lambda s, x: tse.reshape(s, (-1, -1)), "at most one -1"),
    ("reshape", lambda s, x: tse.reshape(s, (-2, -24)), "not negative"),
    ("reshape", lambda s, x: tse.reshape(s, (2**62, 4, 3)), "2^63 - 1 cells"),
    ("reshape", lambda s, x: tse.reshape(s, (48,), layout=CSR), "layout=torch.sparse_coo"),
    ("reshape", lambda s, x: tse.reshape(s, (6, 8), layout=torch.strided), "got Strided"),
    ("permute", lambda s, x: tse.permute(s, (0, 1)), "all 3 dimensions"),
    ("permute", lambda s, x: tse.permute(s, (0, 1, -2)), "without repeats"),
    ("permute", lambda s, x: tse.permute(s, (0, 1, 3)), "[-3, 2], got 3"),
    ("transpose", lambda s, x: tse.transpose(s, 0, -4), "[-3, 2], got -4"),
    ("flatten", lambda s, x: tse.flatten(s, 2, 1), "got 2 and 1"),
    ("reshape", lambda s, x: tse.to_ragged(s, CSR).reshape(-1), "at least 2 dimensions"),
    ("squeeze", lambda s, x: tse.squeeze(s, 0.5), "dim to be an int, got float"),
    ("softmax", lambda s, x: tse.softmax(s, "last"), "a value of type 'int' for argument 'dim'"),
    ("stack", lambda s, x: tse.stack([tse.to_sparse_coo(x.sum())]), "at least 2 dimensions"),
    ("unflatten", lambda s, x: tse.unflatten(s, 2, (4, -1)), "multiply to 6"),
    ("from_triplets", lambda s, x: tse.from_triplets(x[0, 0], x[0], (9,) * 4), "int32 or int64"),
    (
        "from_triplets",
        lambda s, x: tse.from_triplets(x[0, 0], x[0, :, :5].long(), (9,) * 4),
        "as many",
    ),
    ("from_triplets", lambda s, x: tse.from_triplets(x[0, 0], x[0].long(), (9, 9)), "2 sparse dim"),
    ("stack", lambda s, x: tse.stack([]), "at least one"),
    ("stack", lambda s, x: tse.stack([s, x]), "got a strided tensor"),
    ("stack", lambda s, x: tse.stack([s, tse.flatten(s, 0, 1)]), "got [2, 4, 6] and [8, 6]"),
    ("stack", lambda s, x: tse.stack([s, s.to(torch.float32)]), "one dtype"),
    ("matmul", lambda s, x: tse.matmul(s, s), "equal inner sizes"),
    ("matmul", lambda s, x: tse.matmul(x, x.mT), "expected a sparse operand"),
    ("matmul", lambda s, x: tse.matmul(s, x), "inner sizes, got shapes [2, 4, 6] and [2, 4, 6]"),
    ("matmul", lambda s, x: tse.matmul(x.new_ones(3, 1, 4), s), "batches broadcast"),
    ("matmul", lambda s, x: tse.matmul(s, x.sum()), "at least one dimension"),
    ("matmul", lambda s, x: tse.matmul(s, x.mT.float()), "got Double and Float"),
    ("matmul", lambda s, x: tse.matmul(s.to(torch.bool), x.mT), "got Bool and Double"),
    ("matmul", lambda s, x: tse.matmul(s, x.mT.to("meta")), "on meta"),
    ("masked_matmul", lambda s, x: tse.masked_matmul(x, x.mT, s), "(..., m, k), (..., k, n)"),
    (
        "masked_matmul",
        lambda s, x: tse.masked_matmul(x, x.new_ones(6, 6), x),
        "mask to be a sparse",
    ),
    (
        "masked_matmul",
        lambda s, x: tse.masked_matmul(x, x.new_ones(6, 6), s, scale=1j),
        "real scale",
    ),
    ("softmax", lambda s, x: tse.softmax(s, 3), "[-3, 2], got 3"),
    ("softmax", lambda s, x: tse.softmax(s.to(torch.int64)), "got Long"),
]


@pytest.mark.parametrize("case", every_kind((2, 4, 6)), ids=name_of)
def test_bad_arguments(device, case):
    s = case.build()
    x = oracle.dense_of(s)
    for name, call, detail in BAD_ARGUMENTS:
        with pytest.raises(
            (RuntimeError, IndexError, TypeError),
            match=f"sparse_ext::{name}: .*{re.escape(detail)}",
        ):
            call(s, x)
            pytest.fail(f"{name} did not say: {detail}")
    oracle.assert_means(s, oracle.dense_of(case.build()))
    oracle.assert_same(x, oracle.dense_of(s))


@pytest.mark.parametrize("case", every_kind((4, 4)), ids=name_of)
@pytest.mark.parametrize("other", [None, 3, [[1.0]]])
def test_what_is_no_tensor(case, other):
    s, x = case.build(), torch.ones(4, 4).double()
    for call in (
        lambda: tse.matmul(s, other),
        lambda: tse.matmul(other, s),
        lambda: tse.masked_matmul(other, x, s),
        lambda: tse.masked_matmul(x, x, other),
        lambda: tse.to_ragged(other, CSR),
        lambda: tse.to_sparse_csr(other),
        lambda: tse.reshape(other, (1, 1)),
        lambda: tse.transpose(other, 0, 1),
        lambda: tse.flatten(other),
        lambda: tse.unflatten(other, 0, (1, 1)),
        lambda: tse.squeeze(other),
        lambda: tse.unsqueeze(other, 0),
        lambda: tse.stack([s, other]),
        lambda: tse.to_ragged(s, CSR).with_values(other),
    ):
        with pytest.raises((RuntimeError, TypeError), match="sparse_ext::") as raised:
            call()
        assert not re.search(r"(::|\s)_\w|Declaration", str(raised.value))


@pytest.mark.parametrize("case", every_kind((2, 4, 6), density=0.9), ids=name_of)
def test_too_small_an_nse(host_device, case):
    for x in (case.build(), oracle.dense_of(case.build())):
        with pytest.raises(RuntimeError, match=error_start(host_device, "to_sparse_csr") + ".*nse"):
            tse.to_sparse_csr(x, nse=2)


def set_to(array, place, value):
    def damage(*indices):
        indices[array].view(-1)[place] = value

    return damage


OUT_OF_RANGE = {
    "too large": set_to(-1, -1, 6),
    "huge": set_to(-1, 0, 2**62),
    "negative": set_to(-1, 0, -1),
}
COMPRESSED_ONLY = {
    "repeated": set_to(1, 1, 0),
    "unsorted": set_to(1, 0, 2),
    "first offset": set_to(0, 0, 1),
    "falling offset": set_to(0, 2, 0),
    "negative offset": set_to(0, 1, -(2**40)),
    "overrunning offset": set_to(0, 1, 2**40),
    "last offset": set_to(0, -1, 1),
}
CONVERSIONS = [
    tse.to_dense,
    tse.to_sparse_coo,
    tse.to_sparse_csr,
    tse.to_sparse_csc,
    lambda s: tse.to_sparse_bsr(s, 3),
    lambda s: tse.to_ragged(s, CSR, mask=torch.ones(s.shape, dtype=torch.bool)),
    lambda s: tse.to_ragged(s, CSR, mask=torch.zeros(s.shape, dtype=torch.bool)),
    lambda s: tse.stack([s, s]),
]
OPERATORS = [
    tse.softmax,
    lambda s: tse.reshape(s, s.shape),
    lambda s: tse.reshape(s, (4, -1)),
    lambda s: tse.transpose(s, 0, -1),
    lambda s: tse.matmul(s, torch.ones(6).double()),
    lambda s: tse.matmul(s, torch.ones(6, 3).double()),
    lambda s: tse.matmul(torch.ones(6).double(), s),
    lambda s: tse.masked_matmul(torch.ones(6, 2), torch.ones(2, 6), s),
]


@pytest.mark.parametrize(
    "case", [*every_kind((6, 6), density=4), *every_kind((2, 6, 6), density=4)], ids=name_of
)
def test_malformed_indices(host_device, case):
    case = case if case.ragged else case.but(density=1)
    for name, damage in (OUT_OF_RANGE | ({} if case.layout == COO else COMPRESSED_ONLY)).items():
        s = case.build()
        damage(*oracle.arrays_of(s)[:-1])
        before = [array.clone() for array in oracle.arrays_of(s)]
        takes_any_order = name in ("repeated", "unsorted") and not case.ragged
        for operator in OPERATORS + ([] if takes_any_order else CONVERSIONS):
            with pytest.raises(RuntimeError, match=error_start(host_device) + ".*(expected|must)"):
                operator(s)
        assert all(map(torch.equal, before, oracle.arrays_of(s))), name


def test_entries_are_checked_safely_before_the_offsets_are(host_device):
    """The first entry's line starts below 0, which another warp will find, sooner or later."""
    offsets, plain = torch.tensor([0] * 150 + [-1, 1]), torch.tensor([0])
    for _ in range(16):
        with pytest.raises(RuntimeError, match="must not decrease"):
            tse.RaggedSparse(offsets, plain, torch.ones(1), (151, 2), CSR)


def in_any_order(case):
    """The case's values, at plain indices that repeat and are not sorted."""
    offsets, plain, values = oracle.arrays_of(case.build())
    plain = torch.randint_like(plain, 2)
    return torch.sparse_compressed_tensor(offsets, plain, values, case.shape, layout=case.layout)


@pytest.mark.parametrize(
    "case",
    [*every_kind((6, 6), density=0.8)[1:5], *every_kind((2, 6, 6), density=0.8)[1:5]],
    ids=name_of,
)
def test_conversions_take_compressed_indices_in_any_order(device, case):
    s = in_any_order(case).requires_grad_()
    expected, stored = oracle.dense_of(s.detach()), oracle.stored_in(s.detach())
    weights = strategies.random_values(case.shape, case.dtype, exact=True)
    for result in [convert(s) for convert in CONVERSIONS[:6]] + [
        tse.stack([s])[0],
        tse.to_ragged(s, case.layout),
    ]:
        dense = result if result.layout == torch.strided else tse.to_dense(result)
        oracle.assert_same(dense.detach(), expected)
        (grad,) = torch.autograd.grad(dense, s, weights)
        oracle.assert_means(grad, weights * stored)
    for operator in OPERATORS if device == "cpu" else []:
        with pytest.raises(RuntimeError, match=r"must be sorted.*to_sparse_csr, to_ragged"):
            operator(s)


def test_torchs_own_sparse_product_can_be_converted():
    a, b = torch.tensor([[[1.0, 1], [0, 0]], [[0, 2], [3, 0]]])
    product = a.to_sparse_csr() @ b.to_sparse_csr()
    for s in (
        tse.to_sparse_csr(product),
        tse.to_sparse_coo(product),
        tse.to_ragged(product, BSR, 1),
    ):
        oracle.assert_means(s, torch.tensor([[3.0, 2], [0, 0]]))


def test_coo_that_is_wrongly_marked_as_coalesced(host_device):
    s = torch.sparse_coo_tensor(
        torch.tensor([[1, 0, 0], [0, 1, 1]]), torch.ones(3), (2, 2), is_coalesced=True
    )
    for operator in (tse.to_dense, tse.to_sparse_csr, tse.to_sparse_csc, tse.softmax):
        with pytest.raises(RuntimeError, match="coalesced"):
            operator(s)


def test_a_result_too_large_to_allocate():
    side = math.isqrt(2**60)
    s = tse.from_triplets(torch.ones(1), torch.zeros(2, 1, dtype=torch.int64), (side, side))
    for call in (
        lambda: tse.to_dense(s),
        lambda: tse.reshape(s, (2**50, 2**10), layout=CSR),
        lambda: tse.reshape(s, (2**60, 1), layout=CSR),
        lambda: tse.to_sparse_bsr(s, side),
    ):
        with pytest.raises(RuntimeError, match="allocate"):
            call()


@pytest.mark.parametrize("case", every_kind((2, 4, 6), dtype=torch.complex128), ids=name_of)
@pytest.mark.parametrize("view", ["conjugate", "negative", "expanded", "parameter", "inference"])
def test_values_as_people_have_them(device, case, view):
    pattern = case.build()
    values = oracle.values_of(pattern).clone()
    with torch.inference_mode(view == "inference"):
        viewed = {
            "conjugate": values.conj,
            "negative": lambda: torch._neg_view(values),
            "expanded": lambda: values.new_full((), 1 + 2j).expand(values.shape),
            "parameter": lambda: torch.nn.Parameter(values, requires_grad=case.ragged),
            "inference": values.clone,
        }[view]()
    s = strategies.with_values(pattern, viewed)
    dense = oracle.dense_of(strategies.with_values(pattern, viewed.detach().clone()))
    other = strategies.random_values((6, 3), case.dtype, exact=True).conj()
    oracle.assert_same(tse.to_dense(s), dense)
    oracle.assert_same(tse.to_dense(tse.reshape(s, (6, 8))), dense.reshape(6, 8))
    oracle.assert_same(tse.to_dense(tse.permute(s, (2, 0, 1))), dense.permute(2, 0, 1))
    oracle.assert_same(tse.to_dense(tse.to_sparse_bsc(s, (4, 3))), dense)
    oracle.assert_same(tse.matmul(s, other), dense @ other)


def test_a_subclass_and_a_nested_tensor():
    x = oracle.dense_of(Case(CSR, (4, 6)).build())
    oracle.assert_means(tse.to_sparse_csr(torch.nn.Parameter(x)).detach(), x)
    with pytest.raises(RuntimeError, match="sparse_ext::"):
        tse.to_sparse_csr(torch.nested.nested_tensor([x, x[:2]], layout=torch.jagged))
