"""The sizes at which the CUDA kernels change their ways, and what the emulation counts of them."""

import contextlib
import itertools
import math

import pytest
import torch

import oracle
import torch_sparse_ext as tse
from calls import as_leaf, convert
from checks import check_masked_matmul, check_matmul, check_softmax
from devices import launched
from memory import HAS_SEALS
from oracle import BLOCKED, BSC, BSR, COMPRESSED, COO, CSC, CSR, dense_of
from strategies import NUMBERS, REAL, Case, name_of, random_values, restrided
from torch_sparse_ext._core.formats import Format

TILED = [torch.bfloat16, torch.float16, torch.float32]
ORDERS = ["contiguous", "transposed"]


@contextlib.contextmanager
def allowing_tf32():
    before = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = before


def uneven_blocks(blocksize, dtype, exact=False):
    """Lines of 3, 0 and 2 blocks."""
    stored = torch.tensor([[1, 1, 1], [0, 0, 0], [1, 0, 1]], dtype=torch.bool)
    mask = stored.repeat_interleave(blocksize[0], 0).repeat_interleave(blocksize[1], 1)
    return tse.to_ragged(random_values(mask.shape, dtype, exact), BSR, blocksize, mask=mask)


def check_every_order(s, width, exact=False):
    def operand(order, *shape):
        return restrided(random_values(shape, s.dtype, exact), order)

    rows, columns = s.shape
    mask = s.with_values(random_values(s.values.shape, torch.bool))
    for first, second in itertools.product(ORDERS, ORDERS):
        blocks = s.with_values(restrided(s.values, first))
        if first == second:
            check_matmul(blocks, operand(second, columns, width), True)
        else:  # With the result down its columns.
            check_matmul(blocks.mT, operand(second, columns, width).mT, False)
        check_masked_matmul(operand(first, rows, 72), operand(second, 72, columns), mask, 2, 3)


@pytest.mark.parametrize("dtype", TILED, ids=str)
@pytest.mark.parametrize(
    ("blocksize", "width"),
    [
        ((16, 48), 72),
        ((32, 16), 8),
        ((64, 32), 40),
        ((32, 48), 232),
        ((64, 48), 216),
        ((128, 48), 104),
    ],
    ids=str,
)
def test_tiles_in_every_order(device, dtype, blocksize, width):
    check_every_order(uneven_blocks(blocksize, dtype), width)


@pytest.mark.parametrize("rows", [16, 32, 64])
def test_tf32_tiles_are_exact_on_small_integers(device, rows):
    with allowing_tf32():
        check_every_order(uneven_blocks((rows, 48), torch.float32, exact=True), 72, exact=True)


def test_tf32_follows_torchs_setting(emulation):
    x = torch.full((16, 16), 1 + 2**-11 + 2**-20)
    identity = tse.to_ragged(torch.eye(16), BSR, 16)

    def products():
        return torch.stack([identity @ x, tse.masked_matmul(torch.eye(16), x, identity).values[0]])

    assert (products() == x).all()
    with allowing_tf32():
        assert (products() == 1 + 2**-10).all()


@pytest.mark.parametrize("dtype", TILED, ids=str)
def test_more_blocks_in_a_line_than_are_staged(device, dtype):
    s = Case(BSR, (16, 16 * 131), (), (16, 16), True, dtype=dtype, density=4).build(exact=False)
    check_matmul(s, random_values((16 * 131, 8), dtype), True)


@pytest.mark.parametrize("dtype", TILED, ids=str)
def test_tiles_read_nothing_beside_their_operands(device, dtype):
    def among_nans(rows, columns):
        whole = torch.full((rows + 16, columns + 16), math.nan, dtype=dtype)
        return whole[8:-8, 8:-8].copy_(random_values((rows, columns), dtype))

    s = tse.to_ragged(torch.eye(32, dtype=dtype)[:16], BSR, 16)
    x = among_nans(32, 24)
    x[16:] = math.inf
    assert torch.equal(s @ x, x[:16])
    check_masked_matmul(among_nans(16, 24), among_nans(32, 24).mT, s)
    check_masked_matmul(among_nans(24, 16).mT, among_nans(24, 32), s)


@pytest.mark.parametrize("width", [7, 24])
@pytest.mark.parametrize("layout", [BSR, BSC], ids=str)
def test_a_training_step_stays_on_tensor_cores(emulation, layout, width):
    """Also with rows that are not whole vectors, and with the gradient of a sum."""
    case = Case(layout, (2, 64, 96), (), (32, 32), True, dtype=torch.bfloat16)
    s, leaf = as_leaf(case.build())
    x = torch.randn(96, width, dtype=torch.bfloat16, requires_grad=True)
    with launched() as names:
        torch.autograd.grad((s @ x).sum(), (leaf, x))
    products = [name for name in names if "multiply_" in name or "sample_" in name]
    assert len(products) == 3
    assert all("Tile<c10::BFloat16, true" in name for name in products)


@pytest.mark.parametrize("dtype", NUMBERS, ids=str)
def test_general_tiles_of_every_dtype(device, dtype):
    check_every_order(uneven_blocks((8, 9), dtype), 5)


@pytest.mark.parametrize("dtype", NUMBERS, ids=str)
@pytest.mark.parametrize("depth", [19, 32])
def test_masked_products_of_single_elements_in_every_dtype(device, dtype, depth):
    mask = with_lengths([5, 0, 1, 4, 3, 0, 9, 2], dtype, width=11)
    x, y = (random_values((2, size, depth), dtype) for size in (4, 11))
    check_masked_matmul(x, y.mT, mask)


def test_code_for_turing_takes_the_general_tiles(emulation):
    emulation.emulation_set_architecture(75)
    try:
        with launched() as names:
            check_every_order(uneven_blocks((16, 16), torch.float16), 8)
    finally:
        emulation.emulation_set_architecture(80)
    assert sum("general_tiles" in name for name in names) == 8


def with_lengths(lengths, dtype, width=1400, exact=False):
    """Two CSR matrices whose rows have these many entries."""
    counts = torch.tensor(lengths).view(2, -1, 1)
    mask = torch.rand(*counts.shape[:2], width).argsort(-1) < counts
    return tse.to_ragged(random_values(mask.shape, dtype, exact), CSR, mask=mask)


# Long rows that start on a window's edge and within one, follow each other, and end the pattern.
LENGTHS = [512, 256, 3, 257, 700, 0, 1, 1400, 255, 300]


@pytest.mark.parametrize("dtype", NUMBERS, ids=str)
@pytest.mark.parametrize("width", [1, 5, 16])
def test_long_rows_of_every_dtype(device, dtype, width):
    s = with_lengths(LENGTHS, dtype)
    check_matmul(s, random_values((2, 1400, width), dtype), True)


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("width", [1, 3, 136])
def test_long_rows_against_the_layout_and_in_blocks(device, index_dtype, width):
    s = with_lengths(LENGTHS, torch.float32)
    for layout, blocksize in [(CSR, None), (CSC, None), (BSR, (5, 2))]:
        other = tse.to_ragged(s, layout, blocksize, index_dtype=index_dtype)
        check_matmul(other, random_values((1400, width), s.dtype), True)


@pytest.mark.parametrize("width", [1, 4])
def test_long_rows_in_a_batch_that_repeats_the_pattern(device, width):
    s = tse.reshape(with_lengths(LENGTHS, torch.float64), (2, 1, 5, 1400))
    check_matmul(s, random_values((3, 2, 2, 1400, width), s.dtype), True)


@pytest.mark.parametrize("width", [1, 8])
def test_a_row_of_50000_entries_is_shared_out(emulation, width):
    s = with_lengths([50_000] + [2] * 39, torch.float32, 50_000)
    x = torch.randn(50_000, width)
    emulation.emulation_traffic()
    out = s @ x
    assert emulation.emulation_traffic().most_of_a_thread < 8192
    torch.testing.assert_close(out, (dense_of(s) @ x.double()).float(), atol=1e-3, rtol=1e-5)


@pytest.mark.parametrize("layout", [CSR, CSC], ids=str)
@pytest.mark.parametrize("width", [1, 8])
@pytest.mark.parametrize(
    ("lengths", "expected"), [(LENGTHS, 2), ([200] * 10, 1)], ids=["long", "short"]
)
def test_launches_on_a_known_pattern(emulation, layout, width, lengths, expected):
    s, x = tse.to_ragged(with_lengths(lengths, torch.float32), layout), torch.randn(1400, width)
    first, second, _ = s @ x, s @ x, s @ x
    with launched() as names:
        third = s @ x
    has_checksum = layout == CSC and not HAS_SEALS
    assert len(names) == expected + has_checksum
    assert torch.equal(first, second) and torch.equal(first, third)


@pytest.mark.parametrize("is_seen", [True, False])
def test_rows_that_grow_after_they_were_measured(device, is_seen):
    if device == "cpu" and not is_seen:
        pytest.skip("the CPU keeps indices of its own")
    s, other = (
        with_lengths(lengths, torch.float32) for lengths in ([200] * 10, [1100] + [100] * 9)
    )
    arrays = [array if is_seen else array.data for array in oracle.arrays_of(s)[:2]]
    x = torch.randn(1400, 20)
    for _ in range(3):
        check_matmul(s, x, True)
    for array, new in zip(arrays, oracle.arrays_of(other), strict=False):
        array.copy_(new)
    torch.testing.assert_close(s @ x, other.with_values(s.values) @ x, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("dtype", REAL, ids=str)
@pytest.mark.parametrize("kind", ["elements", "blocks", "hybrid"])
def test_softmax_of_rows_that_outgrow_a_group(device, dtype, kind):
    s = with_lengths([1, 9, 40, 0, 1400, 1300] + [2] * 594, dtype)
    if kind == "blocks":
        values = random_values((len(s.values), 2, 8), dtype)
        s = tse.RaggedSparse(s.compressed_indices, s.plain_indices, values, (2, 600, 8 * 1400), BSR)
    elif kind == "hybrid":
        s = s.with_values(random_values((len(s.values), 3), dtype))
    s, leaf = as_leaf(s)
    out = tse.softmax(s, 2).values
    grad = random_values(out.shape, dtype)
    (actual,) = torch.autograd.grad(out, leaf, grad)
    axes = (0, 2) if kind == "blocks" else (0,)
    for begin, end in itertools.pairwise(s.compressed_indices[:9].tolist()):
        x, y, g = (tensor.detach()[begin:end].double() for tensor in (leaf, out, grad))
        exact = x.exp() / x.exp().sum(axes, keepdim=True)
        oracle.assert_product(out.detach()[begin:end], exact, exact, 64)
        size = y * (g.abs() + (g * y).abs().sum(axes, keepdim=True))
        oracle.assert_product(
            actual[begin:end], y * (g - (g * y).sum(axes, keepdim=True)), size, 64
        )


@pytest.mark.parametrize(
    "case",
    [
        Case(CSR, (8, 200), density=4),
        Case(BSR, (64, 512), (), (32, 32), dtype=torch.bfloat16, density=1),
    ],
    ids=name_of,
)
def test_softmax_reads_a_short_row_once(emulation, case):
    if case.layout == CSR and not HAS_SEALS:
        pytest.skip("validating the indices reads more than the softmax does")
    s = case.but(ragged=True).build(exact=False).clone()
    check_softmax(s, -1)
    tse.softmax(s)  # The pattern is now known.
    emulation.emulation_traffic()
    tse.softmax(s)
    traffic, size = emulation.emulation_traffic(), s.values.nbytes
    offsets = 16 * 32 * s.shape[0] + 1024  # Each lane reads its row's two.
    assert size <= traffic.total <= size + offsets < 2 * size
    assert traffic.in_vectors == (size if case.blocksize else 0)


@pytest.mark.parametrize("dtype", [*NUMBERS, torch.bool], ids=str)
@pytest.mark.parametrize("dense_shape", [(), (3,), (41,)], ids=str)
def test_runs_of_repeats_around_a_windows_length(device, dtype, dense_shape):
    counts = torch.tensor([129, 127, 128, 0, 1, 130, 600, 255, 2, 129])
    rows = torch.arange(10).repeat_interleave(counts)
    rows = rows[torch.randperm(len(rows))]
    values = random_values((len(rows), *dense_shape), dtype, exact=True)
    s = tse.to_sparse_coo(tse.from_triplets(values, rows[None], (10, *dense_shape)))
    exact = torch.stack([oracle.wide(values[rows == row]).sum(0) for row in range(10)])
    assert torch.equal(tse.to_dense(s), exact.to(dtype))


def test_many_repeats_are_shared_out(emulation):
    count = 50_000
    s = tse.from_triplets(torch.ones(count), torch.zeros(1, count, dtype=torch.int64), (1,))
    emulation.emulation_traffic()
    assert tse.to_sparse_coo(s).values().tolist() == [count]
    assert emulation.emulation_traffic().most_of_a_thread < count // 10


# A dtype for each size of word in which values move.
WORDS = [torch.uint8, torch.int16, torch.float32, torch.float64, torch.complex128]


@pytest.mark.parametrize("dtype", WORDS, ids=str)
@pytest.mark.parametrize("shape", [(5,), (4, 5), (3, 4, 5)], ids=str)
def test_words_of_every_size_between_coo_and_strided(device, dtype, shape):
    s = Case(COO, shape, dtype=dtype).build(exact=False)
    dense = tse.to_dense(s)
    assert torch.equal(oracle.wide(dense), dense_of(s))
    code = Format(COO, True, (1, 1), 0, shape).encode()
    assert torch.equal(torch.ops.sparse_ext._gather_dense(dense, [s.indices()], code), s.values())


@pytest.mark.parametrize("dtype", WORDS, ids=str)
@pytest.mark.parametrize("width", [1, 3])
def test_words_of_every_size_into_new_blocks(device, dtype, width):
    x = random_values((6, 6), dtype)
    s = tse.reshape(tse.to_ragged(x, BSR, (3, width)), (12, 3))
    assert torch.equal(s.to_dense(), x.view(12, 3))


@pytest.mark.parametrize("dtype", WORDS, ids=str)
@pytest.mark.parametrize("width", [1, 3])
def test_words_of_every_size_to_rows(device, dtype, width):
    rows = random_values((3, width), dtype)
    spread = torch.ops.sparse_ext._spread_values(rows, torch.tensor([3, 0, 2]), None, 4)
    assert torch.equal(spread, torch.stack([rows[1], torch.zeros_like(rows[0]), rows[2], rows[0]]))
    indices = torch.tensor([[7, 7, 9000], [0, 2, 1]])
    nearly_empty = tse.RaggedSparse.from_triplets(
        random_values((3,), dtype), indices, (10_000, 3), layout=CSC
    )
    check_matmul(nearly_empty, rows, True)


@pytest.mark.parametrize("layout", COMPRESSED, ids=str)
@pytest.mark.parametrize("ragged", [False, True])
def test_conversion_is_four_launches_and_reads_vectors(emulation, layout, ragged):
    x = torch.randn(3, 64, 128) * (torch.rand(3, 1, 128) < 0.02)
    emulation.emulation_traffic()
    with launched() as names:
        s = convert(x, layout, 16 if layout in BLOCKED else None, ragged=ragged)
    assert len(names) <= 4
    assert emulation.emulation_traffic().in_vectors >= x.nbytes
    assert torch.equal(dense_of(s), x.double())


@pytest.mark.parametrize(
    ("layout", "shape", "launches"),
    [
        (COO, (2, 24, 4), 1),
        (CSR, (2, 24, 4), 1),
        (CSC, (2, 24, 4), 4),
        (BSR, (2, 12, 8), 1),
        (BSC, (2, 12, 8), 4),
        (BSR, (2, 24, 4), 4),
    ],
    ids=str,
)
def test_the_launches_of_a_reshape(emulation, layout, shape, launches):
    """Beside ATen's sort and scan. The last two gather their blocks anew."""
    x = torch.randn(4, 6, 8).relu()
    s = convert(x, layout, 2 if layout in BLOCKED else None, ragged=layout != COO)
    tse.reshape(s, shape)  # The pattern is now known.
    with launched() as names:
        tse.reshape(s, shape)
    has_validation = layout != COO and not HAS_SEALS
    assert len(names) <= launches + has_validation


@pytest.mark.parametrize("dtype", TILED[:2], ids=str)
@pytest.mark.parametrize(
    ("shape", "blocksize"), [((2, 272, 96), (16, 16)), ((208, 48 * 87), (16, 48))], ids=str
)
def test_lines_of_low_blocks_share_their_panels(device, dtype, shape, blocksize):
    """With a band that is not full, and with more slices than a table holds."""
    s = Case(BSR, shape, (), blocksize, True, dtype=dtype, density=0.5).build(exact=False)
    for first, second in itertools.product(ORDERS, ORDERS if len(shape) > 2 else ORDERS[:1]):
        blocks = s.with_values(restrided(s.values, first))
        x = restrided(random_values((shape[-1], 104), dtype), second)
        check_matmul(blocks, x, True) if first == second else check_matmul(blocks.mT, x.mT, False)


def test_experts_with_a_bias_share_their_panels(emulation):
    weight = Case(BSR, (2, 240, 32), (), (16, 16), True, dtype=torch.bfloat16, density=0.5).build()
    bias, x = (random_values(shape, weight.dtype, True) for shape in [(2, 240), (250, 32)])
    with launched() as names:
        actual = tse.nn.SparseLinear(weight, bias)(x, torch.tensor([100, 245]))
    dense, parts = dense_of(weight), x.double().split([100, 145, 5])
    expected = [parts[i] @ dense[i].mT + bias[i] for i in range(2)] + [torch.zeros(5, 240)]
    assert torch.equal(actual, torch.cat(expected).to(x.dtype))
    assert any("band_tiles" in name for name in names)
