import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import devices
import oracle
import strategies
import torch_sparse_ext as tse
from calls import as_leaf, gradient_as_dense
from checks import check_masked_matmul, check_matmul
from oracle import BSC, BSR, COO, CSC, CSR, dense_of, stored_in, wide
from strategies import NUMBERS, Case, cases, random_values, restrided, stridings

widths = st.sampled_from([1, 2, 3, 4, 7, 8, 16, 17, 40, 0])


@st.composite
def batches_for(draw, batch):
    """Batch shapes that broadcast with `batch`."""
    own = [draw(st.sampled_from([size, size, 1] if size != 1 else [1, 2])) for size in batch]
    full = [*draw(st.lists(st.integers(1, 2), max_size=1)), *own]
    return tuple(full[draw(st.integers(0, len(full))) :])


@pytest.mark.parametrize("sparse_is_left", [True, False])
@pytest.mark.parametrize("other_rank", [1, 2, 3, 4])
@pytest.mark.parametrize("rank", [1, 2, 3, 4])
def test_every_pair_of_ranks(device, rank, other_rank, sparse_is_left):
    for sparse_dim in range(rank + 1):
        s = Case(COO, (3,) * sparse_dim, (3,) * (rank - sparse_dim), density=0.8).build()
        check_matmul(s, random_values((3,) * other_rank, s.dtype), sparse_is_left)


@given(cases(NUMBERS, min_dims=1), st.booleans(), widths, stridings, st.data())
def test_matmul(device, case, sparse_is_left, width, striding, data):
    s = case.build(exact=not case.coalesced)
    inner = s.shape[-1 if sparse_is_left or len(s.shape) == 1 else -2]
    matrix = (inner, width) if sparse_is_left else (width, inner)
    shape = (
        (inner,)
        if data.draw(st.integers(0, 5)) == 5
        else (*data.draw(batches_for(s.shape[:-2])), *matrix)
    )
    check_matmul(s, restrided(random_values(shape, case.dtype), striding), sparse_is_left)


@given(cases([torch.bool, torch.float32], min_dims=2), st.sampled_from(NUMBERS), widths, st.data())
def test_masked_matmul(device, case, dtype, depth, data):
    mask = case.build()
    *batch, rows, columns = mask.shape
    batch = data.draw(batches_for(batch))
    x = random_values((*batch, rows, depth), dtype)
    y = random_values((*batch[data.draw(st.integers(0, len(batch))) :], depth, columns), dtype)
    scale = data.draw(st.sampled_from([1, 2, 0.5j if dtype.is_complex else 3]))
    x, y = (restrided(operand, data.draw(stridings)) for operand in (x, y))
    check_masked_matmul(x, y, mask, scale, fill=5 if mask.dtype == torch.bool else 0)


TILE_SHAPES = [
    (CSR, None, 147),
    (CSC, None, 272),
    (BSR, (16, 16), 64),
    (BSC, (16, 32), 83),
    (BSR, (32, 32), 136),
    (BSC, (32, 32), 48),
    (BSR, (13, 9), 35),
    (BSR, (40, 19), 5),
    (BSC, (4, 4), 72),
    (BSR, (7, 2), 1),
]


@pytest.mark.parametrize("dtype", [*strategies.REAL, torch.complex64, torch.int8], ids=str)
@pytest.mark.parametrize(("layout", "blocksize", "width"), TILE_SHAPES, ids=str)
@pytest.mark.parametrize("striding", ["contiguous", "transposed", "offset"])
def test_every_tile(device, dtype, layout, blocksize, width, striding):
    rows, columns = (3 * blocksize[0], 4 * blocksize[1]) if blocksize else (37, 50)
    case = Case(layout, (2, rows, columns), (), blocksize, True, dtype=dtype, striding=striding)
    s = case.build(exact=False)

    def operand(*shape):
        return restrided(random_values((2, *shape), dtype), striding)

    check_matmul(s, operand(columns, width), True)
    check_matmul(s, operand(width, rows), False)
    check_masked_matmul(
        operand(rows, width), operand(width, columns), case.but(dtype=torch.bool).build(), 2, 3
    )


@pytest.mark.parametrize("rows", [2**13, 2**16])
def test_a_large_result_whose_rows_are_mostly_empty(rows):
    """The CPU writes those rows, or all, past its caches."""
    weight = torch.randint(-2, 3, (rows, 16)).float() * (torch.rand(rows, 1) < 0.2)
    x = torch.randint(-2, 3, (16, 256)).float()
    assert torch.equal(tse.to_ragged(weight, CSR) @ x, weight @ x)


def long_row(dtype):
    """One row holds nearly all entries, and the matrix is too wide for a packed panel."""
    x = random_values((2, 4, 40_000), dtype) * (torch.rand(2, 4, 40_000) < 0.001)
    x[1, 2] = random_values((40_000,), dtype)
    return tse.to_ragged(x, CSR)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("width", [1, 33])
def test_a_very_long_row(dtype, width):
    s = long_row(dtype)
    check_matmul(s, random_values((3, 2, 40_000, width), dtype), True)
    check_matmul(s.mT, random_values((width, 40_000), dtype), False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("blocksize", [None, (16, 16), (3, 5)], ids=str)
def test_the_same_bits_on_1_2_and_5_threads(dtype, blocksize):
    case = Case(
        BSR if blocksize else CSR, (3, 480, 480), (), blocksize, True, dtype=dtype, density=0.2
    )
    s, heavy = case.build(exact=False), long_row(dtype)
    x, y = (random_values((3, 480, 200), dtype).requires_grad_() for _ in range(2))
    vector = random_values((40_000,), dtype)

    def results(count):
        with devices.threads(count):
            out = tse.softmax(tse.masked_matmul(x, y.mT, s, scale=0.1)) @ y + (x.mT @ s).mT
            return [
                out,
                *torch.autograd.grad(out.square().sum(dtype=torch.float64), (x, y)),
                heavy @ vector,
            ]

    expected = results(1)
    for count in (2, 5):
        torch.testing.assert_close(results(count), expected, rtol=0, atol=0)
    check_matmul(s, x.detach(), True)
    check_matmul(s, x.detach().mT, False)
    check_masked_matmul(x.detach(), y.detach().mT, s)


@pytest.mark.parametrize(
    "case", strategies.every_kind((32, 48), (16, 16), dtype=torch.half), ids=strategies.name_of
)
def test_what_is_not_stored_never_meets_an_infinity(device, case):
    s = case.but(density=0.3).build()
    s = strategies.with_values(s, torch.ones_like(oracle.values_of(s)))
    other = torch.ones(48, 20, dtype=case.dtype)
    other[17] = math.inf
    expected = dense_of(s).sum(1).masked_fill(stored_in(s)[:, 17], math.inf)
    oracle.assert_same(tse.matmul(s, other), expected[:, None].expand(-1, 20))


def test_an_expanded_operand(device):
    s = Case(BSC, (3, 8, 12), (), (2, 3), True).build()
    check_matmul(s, torch.tensor(2.0).double().expand(3, 12, 40), True)
    check_matmul(s, torch.randn(40, 1).double().expand(3, 40, 8), False)
    check_masked_matmul(torch.randn(1, 9).expand(8, 9), torch.randn(9, 1).expand(3, 9, 12), s)


def gradients_beside_dense(function, twin, s, *operands):
    """Exact, for small integers. `twin` takes the dense `s` and where it stores."""
    s, leaf = as_leaf(s)
    dense = dense_of(s.detach()).requires_grad_()
    stored = stored_in(s.detach())
    ours = [operand.detach().requires_grad_() for operand in operands]
    theirs = [wide(operand.detach()).requires_grad_() for operand in operands]
    out, expected = function(s, *ours), twin(dense, stored, *theirs)
    weights = random_values(out.shape, out.dtype, exact=True)
    grads = torch.autograd.grad(out, [leaf, *ours], weights, allow_unused=True)
    wanted = torch.autograd.grad(expected, [dense, *theirs], wide(weights), allow_unused=True)
    for actual, exact in zip((out, *grads[1:]), (expected, *wanted[1:]), strict=True):
        oracle.assert_same(actual.detach(), exact.detach().to(actual.dtype))
    if wanted[0] is not None:
        oracle.assert_same(gradient_as_dense(s, grads[0]), (wanted[0] * stored).to(s.dtype))


@st.composite
def broadcast_operands(draw, batch, matrix, dtype):
    """Broadcast by its shape, by its strides, or both, and perhaps transposed or conjugated."""
    shape = (*draw(batches_for(batch)), *matrix)
    distinct = [draw(st.sampled_from([size, size, size, 1])) for size in shape]
    operand = restrided(random_values(distinct, dtype, exact=True), draw(stridings)).expand(shape)
    return operand.conj() if draw(st.booleans()) else operand


@given(
    st.sampled_from(strategies.KINDS[5:]),
    st.lists(st.integers(1, 3), max_size=3),
    st.sampled_from([(4, 6), (4, 3000), (3000, 4), (60, 80)]),
    st.sampled_from([torch.float32, torch.bfloat16, torch.complex64]),
    st.sampled_from([1, 3, 17]),
    st.data(),
)
def test_broadcast_and_mostly_unread_operands(device, kind, batch, matrix, dtype, width, data):
    layout, ragged = kind
    blocksize = (2, 2) if layout in oracle.BLOCKED else None
    density = data.draw(st.sampled_from([12, 40])) / math.prod(matrix)
    s = Case(layout, (*batch, *matrix), (), blocksize, ragged, dtype=dtype, density=density).build()
    x = data.draw(broadcast_operands(batch, (matrix[0], width), dtype))
    y = data.draw(broadcast_operands(batch, (width, matrix[1]), dtype))
    gradients_beside_dense(lambda s, y: s @ y.mT, lambda a, _, y: a @ y.mT, s, y)
    gradients_beside_dense(lambda s, x: x.mT @ s, lambda a, _, x: x.mT @ a, s, x)
    gradients_beside_dense(
        lambda s, x, y: tse.masked_matmul(x, y, s, scale=0.5).to_dense(),
        lambda _, stored, x, y: (x @ y) * stored * 0.5,
        s,
        x,
        y,
    )


@pytest.mark.parametrize(
    "case", strategies.every_kind((1, 512), (1, 16), density=4), ids=strategies.name_of
)
@pytest.mark.parametrize("order", [1, -1])
def test_a_half_gradient_is_rounded_after_its_scale(device, case, order):
    mask = (case if case.ragged else case.but(density=1)).build()
    one, large = torch.ones(1, 1).half().requires_grad_(), torch.full((1, 512), 200.0).half()
    x, y, mask = (one, large, mask) if order == 1 else (large.mT, one, tse.transpose(mask, 0, 1))
    tse.to_dense(tse.masked_matmul(x, y, mask, scale=0.125)).sum().backward()
    assert one.grad.item() == 12800


@pytest.mark.parametrize("layout", [CSR, CSC])
def test_a_half_gradient_is_rounded_after_its_sum_over_the_batch(device, layout):
    r = tse.to_ragged(torch.tensor([40000.0, 40000, -40000, -39968]).half().view(2, 1, 2), layout)
    x = torch.ones(2, 1).half().requires_grad_()
    tse.matmul(r.mT, x.mT[:, :1].expand(1, 1)).backward(torch.ones(2, 2, 1).half())
    assert x.grad.tolist() == [[32], [0]]


@pytest.mark.parametrize("layout", [CSR, CSC])
def test_a_shared_operands_gradient_has_the_same_bits_on_any_threads(layout):
    r = tse.to_ragged(torch.randn(100_003, 1, 1), layout)
    weights = torch.randn(100_003, 1, 1)

    def gradients(count):
        x = torch.ones(1, 1, requires_grad=True)
        with devices.threads(count):
            outputs = r @ x, x @ r, tse.masked_matmul(x, weights, r).to_dense()
            return [torch.autograd.grad(out, x, weights)[0].item() for out in outputs]

    assert gradients(1) == gradients(2) == gradients(3) == gradients(8)


@pytest.mark.parametrize("layout", [COO, CSR])
def test_operators_and_torch_matmul(device, layout):
    r = tse.to_ragged(Case(layout, (4, 4)).build(), CSR)
    other = torch.randn(4, 4).double()
    torch.testing.assert_close(r @ other, dense_of(r) @ other)
    torch.testing.assert_close(other @ r, other @ dense_of(r))
    torch.testing.assert_close(torch.matmul(r, other), dense_of(r) @ other)
