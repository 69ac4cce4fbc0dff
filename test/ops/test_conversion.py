import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import oracle
import strategies
import torch_sparse_ext as tse
from calls import convert, convert_like
from oracle import BLOCKED, BSC, BSR, COMPRESSED, COO, CSC, CSR, assert_means, assert_same
from strategies import Case, cases, formats_for, restrided


def strided_input(case):
    return restrided(
        oracle.dense_of(case.but(striding="contiguous").build()).to(case.dtype), case.striding
    )


@given(cases(), st.data())
def test_from_strided(device, case, data):
    x = strided_input(case)
    layout, blocksize, dense_dim = data.draw(formats_for(x.shape))
    options = {} if layout == COO else {"index_dtype": case.index_dtype}
    before = x.clone()
    s = convert(x, layout, blocksize, case.ragged and layout != COO, dense_dim=dense_dim, **options)
    assert_means(s, x, oracle.wide(x) != 0)
    assert (s.layout, s.dtype, oracle.dense_dim_of(s)) == (layout, x.dtype, dense_dim)
    assert oracle.blocksize_of(s) == blocksize
    assert oracle.arrays_of(s)[0].dtype == options.get("index_dtype", torch.int64)
    assert_same(tse.to_dense(s), x)
    assert_same(x, before)


@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.half, torch.float, torch.double, torch.cdouble]
)
@pytest.mark.parametrize("striding", ["contiguous", "transposed", "sliced", "offset"])
@pytest.mark.parametrize("shape", [(3, 16, 1104), (2, 70, 130), (1, 2, 17000), (600, 8)])
def test_long_lines_take_the_vector_paths(device, dtype, striding, shape):
    density = torch.rand(*shape[:-1], 1) ** 4
    x = restrided((torch.rand(shape) < density).mul(torch.randint(1, 9, shape)).to(dtype), striding)
    for layout, ragged in [(CSR, True), (CSR, False), (CSC, False), (BSR, False), (BSC, True)]:
        assert_means(convert(x, layout, (2, 2) if layout in BLOCKED else None, ragged), x, x != 0)


@given(cases(), st.data())
def test_between_layouts(device, case, data):
    s = case.build()
    layout, blocksize, dense_dim = data.draw(formats_for(s.shape))
    ragged = layout != COO and data.draw(st.booleans())
    result = convert(s, layout, blocksize, ragged, dense_dim=dense_dim)
    assert_means(result, oracle.dense_of(s), oracle.stored_in(s))
    assert (result.layout, oracle.dense_dim_of(result)) == (layout, dense_dim)
    assert isinstance(result, tse.RaggedSparse) == ragged
    if layout == COO:
        assert result.is_coalesced()
    elif case.layout != COO:
        assert oracle.arrays_of(result)[0].dtype == case.index_dtype
    assert_same(tse.to_dense(s), oracle.dense_of(s))


@pytest.mark.parametrize("source", [CSR, CSC, BSR])
@pytest.mark.parametrize("target", oracle.LAYOUTS)
def test_between_layouts_at_a_threaded_size(device, source, target):
    side = 96 if device == "emulated" else 480
    blocksize = (2, 4) if source in BLOCKED else None
    s = Case(
        source, (3, side, side), (), blocksize, ragged=True, dtype=torch.float32, density=0.2
    ).build()
    result = convert(s, target, (4, 3) if target in BLOCKED else None, target != COO)
    assert_means(result, oracle.dense_of(s), oracle.stored_in(s))


@given(cases(kinds=[(layout, True) for layout in COMPRESSED]), st.booleans(), st.integers(0, 3))
def test_padding_takes_the_first_free_positions(device, case, from_strided, extra):
    r = case.build()
    x = oracle.dense_of(r).to(case.dtype)
    if x.numel() == 0:
        return
    if from_strided:
        r = convert_like(x, case)
    height, width = case.blocksize or (1, 1)
    rows, columns = case.sparse_shape[-2:]

    def in_stored_order(s):
        grid = oracle.stored_in(s).view(r.nse.numel(), rows, columns, -1)[:, ::height, ::width, 0]
        return (grid.mT if case.layout in oracle.COLUMN_MAJOR else grid).flatten(1)

    stored = in_stored_order(r)
    nse = min(int(r.nse.max()) + extra, stored.shape[1])
    options = {"nse": nse} if extra else {}
    padded = convert_like(x if from_strided else r, case.but(ragged=False), **options)
    assert_means(padded, x)
    missing = nse - stored.sum(1, keepdim=True)
    assert torch.equal(in_stored_order(padded), stored | ((~stored).cumsum(1) <= missing))


@pytest.mark.parametrize("layout", COMPRESSED)
@pytest.mark.parametrize("dense_shape", [(), (3,)])
def test_equal_nse_gives_what_torch_gives(device, layout, dense_shape):
    blocksize = (2, 3) if layout in BLOCKED else None
    x = oracle.dense_of(Case(layout, (2, 3, 4, 6), dense_shape, blocksize).build(exact=False))
    expected = x.to_sparse(layout=layout, blocksize=blocksize, dense_dim=len(dense_shape))
    ours = convert(x, layout, blocksize, dense_dim=len(dense_shape))
    torch.testing.assert_close(oracle.arrays_of(ours), oracle.arrays_of(expected), rtol=0, atol=0)


@given(cases(min_dims=2), st.data())
def test_mask_sets_the_pattern(device, case, data):
    s = case.build()
    dense = oracle.dense_of(s)
    layout, blocksize, dense_dim = data.draw(formats_for(s.shape, COMPRESSED))
    mask = torch.rand(s.shape[: len(s.shape) - dense_dim]) < 0.4
    x = s if data.draw(st.booleans()) else dense.to(case.dtype)
    r = tse.to_ragged(x, layout, blocksize, dense_dim=dense_dim, mask=mask)
    full_mask = mask.view(*mask.shape, *[1] * dense_dim).expand(s.shape)
    assert_means(r, dense * full_mask, full_mask)


@pytest.mark.parametrize(
    "dtype", [d for d in strategies.EVERY_DTYPE if d.is_floating_point or d.is_complex]
)
def test_nan_is_stored_and_negative_zero_is_not(device, dtype):
    x = torch.tensor([[-0.0, math.nan, 0, 1]] * 2).repeat(1, 40).to(dtype)
    expected = torch.tensor([False, True] * 80).expand(2, -1)
    for layout in (CSR, CSC):
        assert torch.equal(oracle.stored_in(tse.to_ragged(x, layout)), expected)


def test_an_imaginary_part_alone_is_stored(device):
    for dtype in strategies.COMPLEX:
        x = torch.tensor([[1j, complex(-0.0, -0.0), 2]], dtype=dtype)
        assert tse.to_sparse_csr(x).col_indices().tolist() == [0, 2]


@pytest.mark.parametrize(
    "case", strategies.every_kind((3, 4, 6), dtype=torch.complex64), ids=strategies.name_of
)
def test_views_convert_like_their_copies(device, case):
    base = oracle.dense_of(case.build()).to(case.dtype)
    with torch.inference_mode():
        inferred = base.clone()
    views = [
        base.mT,
        base[:, 1:3, ::3],
        base[:1].expand(5, -1, -1),
        base[:, :1, :1].expand(-1, 4, 6),
        base.flatten().as_strided((3, 4, 4), (2, 1, 1)),
        base.conj(),
        base.conj().imag,
        torch.nn.Parameter(base),
        inferred,
    ]
    for view in views:
        expected = convert_like(view.detach().resolve_conj().resolve_neg().contiguous(), case)
        assert_means(expected, view.detach())
        actual = convert_like(view, case)
        torch.testing.assert_close(
            oracle.arrays_of(actual), oracle.arrays_of(expected), rtol=0, atol=0
        )


def test_a_buffer_that_is_not_aligned():
    x = torch.frombuffer(bytearray(4 * 6 + 1), dtype=torch.uint8)[1:]
    x.copy_(torch.tensor([-0.0, 1, 0, 0, 2, 0]).view(torch.uint8))
    x = torch.from_numpy(x.numpy().view("float32")).view(2, 3)
    assert tse.to_sparse_csr(x).col_indices().tolist() == [1, 1]


@pytest.mark.parametrize("case", strategies.every_kind((4, 6))[1:5], ids=strategies.name_of)
def test_a_result_never_shares_indices_with_its_input(device, case):
    s = case.build()
    before = oracle.dense_of(s)
    for result in (
        convert_like(s, case),
        tse.softmax(s),
        tse.to_ragged(s, case.layout).to_padded(),
    ):
        for index in oracle.arrays_of(result)[:2]:
            index.zero_()
    assert_means(s, before)
