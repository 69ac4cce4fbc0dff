"""Lines and depths that are long enough for the CUDA kernels to cut them into pieces."""

import math

import pytest
import torch

import oracle
import torch_sparse_ext as tse
from calls import as_leaf
from checks import check_against_dense, check_masked_matmul, check_matmul
from oracle import BSR, CSR, dense_of
from strategies import NUMBERS, REAL, random_values, restrided


def with_lines(lengths, width, dtype, blocksize=None, exact=True):
    """Matrices whose lines have these many entries."""
    counts = torch.tensor(lengths).unsqueeze(-1)
    mask = torch.rand(*counts.shape[:-1], width).argsort(-1) < counts
    for dim, side in zip((-2, -1), blocksize or (), strict=False):
        mask = mask.repeat_interleave(side, dim)
    values = random_values(mask.shape, dtype, exact)
    return tse.to_ragged(values, BSR if blocksize else CSR, blocksize, mask=mask)


@pytest.mark.parametrize(
    ("dtype", "blocksize"),
    [
        *[(dtype, (16, 64)) for dtype in (torch.bfloat16, torch.float16, torch.float32)],
        (torch.float64, (9, 64)),
    ],
    ids=str,
)
def test_long_lines_of_blocks(device, dtype, blocksize):
    s = with_lines([[3, 35], [0, 17]], 130, dtype, blocksize, exact=False)
    check_matmul(s, random_values((130 * 64, 8), dtype), True)


@pytest.mark.parametrize("blocksize", [None, (16, 64)], ids=str)
@pytest.mark.parametrize("counts", [(1, 0, 2), (60, 3, 9)], ids=str)
def test_long_lines_of_experts(device, blocksize, counts):
    lengths, width = ([[3, 35], [17, 17], [18, 0]], 130) if blocksize else ([[3, 700]] * 3, 701)
    weight = with_lines(lengths, width, torch.float32, blocksize)
    bias = random_values(weight.shape[:2], weight.dtype, exact=True)
    x = random_values((sum(counts) + 1, weight.shape[2]), weight.dtype, exact=True)
    *parts, rest = x.split([*counts, 1])
    dense = dense_of(weight).float()
    expected = [part @ w.mT + b for part, w, b in zip(parts, dense, bias, strict=True)]
    actual = tse.nn.SparseLinear(weight, bias)(x, torch.tensor(counts).cumsum(0))
    assert torch.equal(actual, torch.cat([*expected, rest.new_zeros(1, weight.shape[1])]))


@pytest.mark.parametrize("dtype", NUMBERS, ids=str)
def test_a_long_depth_at_single_elements(device, dtype):
    mask = with_lines([[2, 0, 1], [3, 1, 0]], 5, dtype)
    x, y = (random_values((2, size, 1100), dtype) for size in (3, 5))
    check_masked_matmul(x, y.mT, mask)


@pytest.mark.parametrize("dtype", REAL, ids=str)
def test_a_long_depth_at_blocks(device, dtype):
    mask = with_lines([2, 0, 1], 3, torch.bool, (16, 16))
    x, y = (random_values((48, 1096), dtype) for _ in range(2))
    check_masked_matmul(restrided(x, "transposed"), y.mT, mask, 2, 3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("depth", "order"), [(24, "contiguous"), (5, "transposed"), (1030, "transposed")]
)
def test_masked_products_of_whole_tiles(device, dtype, depth, order):
    shape = (40, 56) if depth > 1000 else (2, 136, 144)
    stored = torch.rand(shape) < 0.5
    stored[..., 0, :], stored[..., 1, :] = True, False
    mask = tse.to_ragged(torch.rand(shape) < 0.9, CSR, mask=stored)
    x, y = (restrided(random_values((size, depth), dtype), order) for size in shape[-2:])
    check_masked_matmul(x, y.mT, mask, 2, 3)


LENGTHS = [5, 4200, 0, 17_000, 130, *[1] * 2700]


@pytest.fixture
def long_rows(device):
    """The last columns are empty. Values are small integers."""

    def build(dtype, *dense_shape):
        counts = torch.tensor(LENGTHS)
        offsets = torch.cat([counts.new_zeros(1), counts.cumsum(0)])
        plain = torch.arange(sum(LENGTHS)) - offsets[:-1].repeat_interleave(counts)
        values = torch.randint(-3, 4, (len(plain), *dense_shape)).to(dtype)
        shape = len(LENGTHS), max(LENGTHS) + 1, *dense_shape
        return tse.RaggedSparse(offsets, plain, values, shape, CSR)

    return build


def by_rows(values):
    return values.detach().double().split(LENGTHS)


@pytest.mark.parametrize("dtype", REAL, ids=str)
@pytest.mark.parametrize("dense_shape", [(), (3,)], ids=str)
def test_sums_of_long_rows(long_rows, dtype, dense_shape):
    r = long_rows(dtype, *dense_shape)
    expected = torch.stack([row.sum(0) for row in by_rows(r.values)])
    actual = torch.ops.sparse_ext._sum_lines(r.values, r.compressed_indices, None)
    assert torch.equal(actual, expected.to(dtype))
    assert torch.equal(r.sum((0, 1)), expected.sum(0).to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64], ids=str)
@pytest.mark.parametrize("reduce", ["amax", "amin"])
def test_extremes_of_long_rows(long_rows, dtype, reduce):
    r = long_rows(dtype)
    x = torch.randint(-99, 99, (r.shape[1], 2)).to(dtype)
    if dtype.is_floating_point:
        x[9000, 1] = math.nan
    terms = by_rows(r.values[:, None] * x[r.plain_indices])
    expected = [getattr(row, reduce)(0) if len(row) else row.sum(0) for row in terms]
    actual = tse.matmul(r, x, reduce=reduce)
    torch.testing.assert_close(
        actual.double(), torch.stack(expected), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.int8], ids=str)
def test_maxima_and_minima_of_long_rows(long_rows, dtype):
    r = long_rows(dtype)
    r = r.with_values(r.values - 4)
    stored = [row.max() if len(row) else row.sum() for row in by_rows(r.values)]
    assert torch.equal(tse.amax(r, 1, stored_only=True), torch.stack(stored).to(dtype))
    assert not r.amax(1).any()
    assert r.amin() == -7


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_gradient_of_extremes_along_a_long_column(device, dtype):
    """Both terms of every row tie."""
    r = tse.to_ragged(torch.ones(5000, 2, dtype=dtype), CSR)
    x = torch.ones(2, 3, dtype=dtype, requires_grad=True)
    tse.matmul(r, x, reduce="amax").sum().backward()
    assert (x.grad == 2500).all()


@pytest.mark.parametrize("dtype", REAL, ids=str)
@pytest.mark.parametrize("dense_shape", [(), (2,)], ids=str)
def test_softmax_of_a_row_that_outgrows_a_block(long_rows, dtype, dense_shape):
    r, leaf = as_leaf(long_rows(dtype, *dense_shape))
    leaf.detach()[4205 : 4205 + 16_384] -= 6
    leaf.detach()[4300:5000] = -math.inf
    out = tse.softmax(r, 1).values
    grad = random_values(out.shape, dtype)
    (actual,) = torch.autograd.grad(out, leaf, grad)
    exact = torch.cat([row.softmax(0) for row in by_rows(leaf)])
    oracle.assert_product(out.detach(), exact, exact, 64)
    pairs = list(zip(by_rows(out), by_rows(grad), strict=True))
    exact = torch.cat([y * (g - (g * y).sum(0)) for y, g in pairs])
    size = torch.cat([y * (g.abs() + (g * y).abs().sum(0)) for y, g in pairs])
    oracle.assert_product(actual, exact, size, 64)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int8, torch.bool], ids=str)
def test_runs_of_repeats_that_fill_spans(device, dtype):
    counts = [100, 12_188, 8192, 4097, 3]
    rows = torch.arange(5).repeat_interleave(torch.tensor(counts))
    values = random_values((len(rows), 5), dtype, exact=True)
    s = tse.to_sparse_coo(tse.from_triplets(values, rows[None], (5, 5)))
    exact = torch.stack([oracle.wide(run).sum(0) for run in values.split(counts)])
    assert torch.equal(tse.to_dense(s), exact.to(dtype))


def hub_and_short_rows(dtype, blocksize=None, rows=(300, 2, 1), width=300):
    """x has a long line, and its second names the long line of y."""
    x = with_lines(list(rows), width, dtype, blocksize, exact=False)
    lengths = torch.full((width,), 2)
    lengths[x.plain_indices[rows[0]]] = 700
    return x, with_lines(lengths.tolist(), 710, dtype, blocksize, exact=False)


WIDE = [torch.float32, torch.float64, torch.complex64, torch.complex128, torch.int64]


@pytest.mark.parametrize("dtype", WIDE, ids=str)
@pytest.mark.parametrize("blocksize", [None, (2, 2)], ids=str)
def test_sparse_products_of_long_lines(device, dtype, blocksize):
    x, y = hub_and_short_rows(dtype, blocksize)
    out = x @ y
    oracle.assert_valid(out)
    a, b = dense_of(x).cpu(), dense_of(y).cpu()
    oracle.assert_product(out.to_dense().cpu(), a @ b, a.abs() @ b.abs(), 8)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize("blocksize", [None, (2, 2)], ids=str)
def test_the_gradients_of_a_sparse_product_of_long_lines(device, dtype, blocksize):
    check_against_dense(torch.matmul, torch.matmul, *hub_and_short_rows(dtype, blocksize))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_extreme_terms_in_a_long_line_of_a_sparse_product(device, dtype):
    info, inf = torch.finfo(dtype), math.inf
    columns = [(inf, 1), (-inf, 1), (inf, -inf), (math.nan, 1), (info.max, -info.max / 2), (0, 0)]
    columns += [(info.tiny / 4, info.tiny / 8), (1, info.eps)]
    y = torch.zeros(300, len(columns), dtype=dtype)
    y[[3, 290]] = torch.tensor(columns, dtype=dtype).mT
    x = tse.to_ragged(torch.ones(1, 300, dtype=dtype), CSR)
    out = x @ tse.to_ragged(y, CSR, mask=torch.ones_like(y, dtype=torch.bool))
    torch.testing.assert_close(out.values, y[3] + y[290], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("lengths", [[4500, 0, 3], [2, 3, 1, 2]], ids=str)
def test_the_pattern_of_lines_with_many_terms(device, lengths):
    """The first line of y is long. It is too wide for all lines that name it to get a bitmap."""
    stored = torch.rand(len(lengths), 4500).argsort(-1) < torch.tensor(lengths)[:, None]
    stored[:, 0] = torch.tensor(lengths) > 0
    rows = torch.cat([torch.arange(4500), torch.zeros(9000, dtype=torch.int64)])
    indices = torch.stack([rows, torch.randint(3_000_000, rows.shape)])
    y = tse.RaggedSparse.from_triplets(torch.ones(len(rows)), indices, (4500, 3_000_000))
    out = tse.to_ragged(stored.float(), CSR) @ y
    expected = [indices[1, named[rows]].unique() for named in stored]
    assert out.compressed_indices.diff().tolist() == list(map(len, expected))
    assert torch.equal(out.plain_indices, torch.cat(expected))
