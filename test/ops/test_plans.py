"""Each of the CPU's product kernels is chosen where it should be, and is right there."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import devices
import memory
import oracle
import torch_sparse_ext as tse
from checks import check_matmul
from oracle import BSR, CSR
from strategies import REAL, Case, random_values, restrided, stridings

STRIPS, NO_TRANSPOSE = "in strips", "with no transpose"
VECTORS = tse.build_info()["instruction_set"]
MANY = {"portable": 400, "neon": 400, "avx2": 260, "avx512": 200}[VECTORS]


def kernels_of(call):
    with torch.profiler.profile() as profile:
        call()
    names = {event.name for event in profile.events()}
    return {name.split(" ", 1)[1] for name in names if name.startswith("sparse_ext::product ")}


def matrix(shape, density, dtype=torch.float32, block=None, **options):
    case = Case(BSR if block else CSR, shape, (), block, dtype=dtype, density=density, **options)
    return tse.to_ragged(case.build(exact=False), case.layout, keep_zeros=True)


@pytest.mark.parametrize(
    ("density", "block", "tokens", "kernel"),
    [
        (0.9, None, 1, "by a bitmap"),
        (0.01, None, 1, "by lines"),
        (0.5, (16, 16), 1, "by dots"),
        (0.6, None, 512, STRIPS),
        (0.9, (1, 4), 512, STRIPS),
        (0.02, None, 512, "by lines"),
        (0.5, (4, 4), 512, "by lines"),
    ],
)
def test_the_choice(density, block, tokens, kernel):
    if kernel == "by a bitmap" and VECTORS in ("portable", "neon"):
        kernel = "by lines"
    r, x = matrix((96, 384), density, block=block), torch.ones(384, tokens)
    assert [kernels_of(lambda: r @ x) for _ in range(3)] == [{kernel}] * 3


@settings(max_examples=settings().max_examples // 2)
@given(
    st.sampled_from([(), (2,)]),
    st.integers(24, 210),
    st.sampled_from([184, 192, 344, 384, 576]),
    st.sampled_from([(0.6, None), (1.0, None), (0.2, None), (0.97, (1, 4)), (1.0, (1, 8))]),
    st.sampled_from([torch.float32, torch.float32, torch.bfloat16, torch.float16]),
    st.sampled_from([torch.int32, torch.int64]),
    st.integers(0, 330),
    stridings,
    st.booleans(),
)
def test_strips(batch, rows, depth, fill, dtype, index_dtype, more, striding, transposes):
    density, block = fill
    shape = (*batch, rows, depth)
    r = matrix(shape, density, dtype, block, index_dtype=index_dtype, seed=more)
    if transposes:
        r = tse.to_ragged(r, oracle.BSC if block else oracle.CSC)
    x = restrided(random_values((depth, MANY + more), dtype), striding)
    first = r @ x
    check_matmul(r, x, True)
    with devices.threads(5):
        assert torch.equal(r @ x, first)


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize("tokens", [64, 72, 88, 104, 130, 200, 400, 1300])
@pytest.mark.parametrize("density", [0.2, 0.6])
def test_a_layer_with_any_number_of_tokens(density, tokens, compact):
    r, bias, x = matrix((101, 380), density), torch.randn(101), torch.randn(tokens, 380)
    layer, dense = tse.nn.SparseLinear(r, bias, compact=compact), r.to_dense()
    with torch.no_grad():
        direct = layer(x)
    assert torch.equal(layer(x), direct)
    torch.testing.assert_close(direct, x @ dense.T + bias, rtol=0, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("tokens", range(1, 14))
def test_a_bitmap_with_any_few_tokens(tokens, dtype):
    check_matmul(matrix((67, 200), 0.9, dtype), random_values((200, tokens), dtype), True)


def test_strips_skip_missing_entries_and_see_writes():
    r, x = matrix((48, 192), 0.7), torch.ones(192, 512)
    x[5] = math.inf
    assert kernels_of(lambda: r @ x) == {STRIPS}
    for _ in range(3):
        r.values.data.normal_()
        assert torch.equal((r @ x).isfinite(), (r.to_dense()[:, 5:6] == 0).expand(-1, 512))
        torch.testing.assert_close(r @ x.sign(), r.to_dense() @ x.sign(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("index", [-1, 10**6])
def test_strips_refuse_an_index_that_no_counter_saw(index):
    r, x = matrix((48, 192), 0.7, block=(1, 2)), torch.ones(192, 1024)
    alias = memory.unseen_alias(r.plain_indices)
    assert kernels_of(lambda: r @ x) == {STRIPS}
    alias[40] = index
    with pytest.raises(RuntimeError, match="sparse_ext::matmul: "):
        r @ x


def test_repeats_that_no_counter_saw_spoil_no_other_row_of_a_strip():
    r, x = matrix((48, 768), 1.0, block=(1, 2)), torch.ones(768, 1024)
    alias = memory.unseen_alias(r.plain_indices)
    assert kernels_of(lambda: r @ x) == {STRIPS}
    expected = r @ x
    alias[:384] = 0
    try:
        assert torch.equal((r @ x)[1:], expected[1:])
    except RuntimeError as error:  # Some kernels count a line's entries.
        assert "sparse_ext::matmul: " in str(error)


@pytest.mark.parametrize(("dtype", "columns"), [*zip(REAL, (50, 7, 70, 3), strict=True)], ids=str)
def test_a_large_matrix_against_its_layout(dtype, columns):
    x = torch.randint(-2, 3, (2100, 1500)).to(dtype)
    r, u = tse.to_ragged(x, CSR), torch.randint(-1, 2, (2100, columns)).to(dtype)
    assert kernels_of(lambda: r.mT @ u) == {NO_TRANSPOSE}
    assert torch.equal(r.mT @ u, (x.float().T @ u.float()).to(dtype))
    u = torch.randn_like(u)
    first = u.T @ r
    with devices.threads(5):
        assert torch.equal(u.T @ r, first)


@pytest.mark.parametrize(
    "columns",
    [
        slice(700, 1900),
        slice(5, None, 7),
        torch.arange(3000) % 3 == 0,
        torch.arange(2999, 0, -2),
        torch.arange(3000) * 7 % 900,
        torch.tensor([17, 5, 17]),
    ],
    ids=["a stretch", "a step", "a mask", "reversed", "repeated", "few"],
)
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
def test_columns_of_long_uneven_lines(columns, index_dtype):
    density = torch.rand(40, 1).square() * torch.linspace(1, 0, 3000) ** 4
    x = torch.randn(40, 3000) * (torch.rand(40, 3000) < density)
    r = tse.to_ragged(x, CSR, index_dtype=index_dtype)
    oracle.assert_means(r[:, columns], x[:, columns], x[:, columns] != 0)
