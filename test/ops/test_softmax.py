import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import oracle
import strategies
import torch_sparse_ext as tse
from calls import convert_like
from checks import check_softmax
from oracle import BSC, BSR, CSR, dense_of
from strategies import REAL, Case, cases


@given(cases(REAL, min_dims=1), st.data())
def test_along_any_dimension(device, case, data):
    rank = len(case.shape)
    check_softmax(case.build(exact=not case.coalesced), data.draw(st.integers(-rank, rank - 1)))


@pytest.mark.parametrize("dtype", REAL, ids=str)
@pytest.mark.parametrize(
    "case",
    [
        Case(CSR, (2, 5, 300), ragged=True),
        Case(CSR, (6, 9), (37,)),
        Case(BSR, (2, 64, 128), (), (32, 32), True),
        Case(BSR, (10, 57), (), (5, 19)),
        Case(BSC, (2, 48, 66), (), (16, 33), True),
    ],
    ids=strategies.name_of,
)
def test_rows_longer_than_a_vector(device, case, dtype):
    for dim in (-1, -2):
        check_softmax(case.but(dtype=dtype).build(exact=False), dim)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_exponential_over_its_whole_range(device, dtype):
    info = torch.finfo(dtype)
    gaps = torch.linspace(math.log(info.tiny) + 0.5, 0, 4001, dtype=dtype)
    x = torch.stack([gaps, torch.zeros_like(gaps)], 1)
    r = tse.to_ragged(x, CSR, mask=torch.ones_like(x, dtype=torch.bool))
    torch.testing.assert_close(
        dense_of(tse.softmax(r)), x.double().softmax(1), rtol=4 * info.eps, atol=0
    )


@pytest.mark.parametrize("case", strategies.every_kind((6, 2), density=1.0), ids=strategies.name_of)
def test_infinities_and_nan(device, case):
    inf, nan = math.inf, math.nan
    x = torch.tensor([[-inf, -inf], [-inf, 3], [nan, -inf], [inf, 1], [1e30, -1e30], [1, nan]])
    expected = torch.tensor([[0, 0], [0, 1], [nan, nan], [nan, nan], [1, 0], [nan, nan]])
    oracle.assert_same(dense_of(tse.softmax(convert_like(x, case))), expected)


def test_coo_memory_does_not_follow_the_number_of_rows(device):
    indices = torch.tensor([[5, 5, 10**12], [1, 7, 3]])
    s = tse.from_triplets(torch.zeros(3), indices, (10**13, 10))
    assert tse.softmax(s).values().tolist() == [0.5, 0.5, 1]
