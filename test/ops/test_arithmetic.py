"""Sums and elementwise products, and the elementwise functions of a RaggedSparse."""

import math
import operator

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import oracle
import strategies
import torch_sparse_ext as tse
from calls import ComponentCalls
from checks import assert_stores, check_against_dense
from oracle import BSR, CSR, dense_of, stored_in
from strategies import ARITHMETIC, Case, cases, cases_of_shape, every_kind, name_of
from torch_sparse_ext._ragged.methods import TORCH_FUNCTIONS

SHAPE = (2, 4, 6)
RAGGED = every_kind(SHAPE)[5:]


@st.composite
def pairs(draw):
    first = draw(cases(ARITHMETIC))
    shape = draw(strategies.broadcasting(first.shape))
    dtypes = [first.dtype] * 3 + ([torch.float32] if first.shape and shape else [])
    return first, draw(cases_of_shape(shape, dtypes))


def type_of_result(a, b):
    if isinstance(b, tse.RaggedSparse) and torch.is_tensor(a):
        return tse.to_ragged(
            torch.eye(2), CSR if a.is_sparse else a.layout, oracle.blocksize_of(a) and 1
        )
    return a


@given(pairs(), st.sampled_from([1, 1, -1, 2]))
def test_a_sum_stores_the_union(device, pair, alpha):
    a, b = (case.build() for case in pair)
    alpha = 1 if torch.bool in (a.dtype, b.dtype) else alpha
    result = check_against_dense(
        lambda a, b: tse.add(a, b, alpha=alpha), lambda a, b: torch.add(a, b, alpha=alpha), a, b
    )
    assert_stores(result, stored_in(a) | stored_in(b), type_of_result(a, b))


@given(pairs())
def test_a_product_stores_the_intersection(device, pair):
    a, b = (case.build() for case in pair)
    result = check_against_dense(tse.mul, torch.mul, a, b)
    stored = [
        oracle.whole_cells(each, oracle.dense_dim_of(result), oracle.blocksize_of(result))
        for each in torch.broadcast_tensors(stored_in(a), stored_in(b))
    ]
    assert_stores(result, stored[0] & stored[1], type_of_result(a, b))


@given(cases(ARITHMETIC), st.data(), st.booleans())
def test_with_a_strided_operand(device, case, data, is_first):
    shape = data.draw(strategies.broadcasting(case.shape))
    s, x = case.build(), strategies.random_values(shape, case.dtype, exact=True)
    x = strategies.restrided(x, data.draw(strategies.stridings))
    operands = (s, x) if is_first else (x, s)
    result = check_against_dense(tse.mul, torch.mul, *operands)
    assert_stores(result, stored_in(s).expand(result.shape), s)
    assert check_against_dense(tse.add, torch.add, *operands).layout == torch.strided
    assert_stores(
        check_against_dense(lambda s: tse.mul(2.5, s), lambda s: 2.5 * s, s), stored_in(s), s
    )


def test_long_lines(device):
    a, b = (Case(CSR, (3, 3000), ragged=True, seed=seed).build() for seed in (0, 1))
    for function in (operator.add, operator.mul):
        check_against_dense(function, function, a, b)
        check_against_dense(function, function, a.float(), b.float())


@pytest.mark.parametrize("case", every_kind(SHAPE, density=0.3), ids=name_of)
def test_what_is_missing_takes_no_part(device, case):
    s = case.build(exact=False)
    everywhere = torch.full(SHAPE, math.inf).double()
    expected = torch.where(stored_in(s), dense_of(s) * math.inf, 0)
    for other in (everywhere, everywhere[0, 0], tse.to_ragged(everywhere, BSR, (4, 3))):
        for order in (1, -1):
            oracle.assert_same(tse.to_dense(tse.mul(*(s, other)[::order])), expected)


@pytest.mark.parametrize("case", RAGGED, ids=name_of)
def test_operands_with_one_pattern_need_no_merge(device, case):
    r = case.build()
    with ComponentCalls() as record:
        results = [r - r, r + r.abs() * 2, r * r.relu(), (r > 0) | (r < 0), r.maximum(-r)]
    assert {operator.name() for operator, _ in record.calls} <= {"sparse_ext::_check_pattern"}
    assert all(each.plain_indices is r.plain_indices for each in results)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_are_rounded_once(device, dtype):
    a, b = (case.but(dtype=dtype).build(exact=False) for case in RAGGED[:2])
    exact = dense_of(a).float() + dense_of(b).float() * 0.3
    assert torch.equal(tse.add(a, b, alpha=0.3).to_dense(), exact.to(dtype))
    x = torch.ones(1, 1, dtype=dtype, requires_grad=True)
    (tse.to_ragged(torch.ones(1, 3000, dtype=dtype), CSR) * x).values.sum().backward()
    assert x.grad == torch.tensor(3000.0).to(dtype)


def ones(r):
    return torch.ones(r.shape[-1], dtype=torch.float64)


KEEPING_ZERO = {
    "numbers": lambda r: (2 * r * 3 / 4 + 0 - 0) % 1 + r.long() // 2,
    "NumPy's numbers": lambda r: r * np.float32(2) + r / np.int64(2),
    "signs": lambda r: abs(-r) - (+r),
    "a division": lambda r: r / (ones(r).cumsum(0)),
    "a rounded division": lambda r: torch.div(r, 2 * ones(r), rounding_mode="floor"),
    "powers": lambda r: r**2 + torch.pow(r, exponent=3 * ones(r)),
    "clamp": lambda r: r.clamp(-1, 0.5) + torch.clamp(r, min=-ones(r)) + r.clamp(max=1.5),
    "layers": lambda r: functional.leaky_relu(r, 0.2) + torch.nn.GELU()(r) + torch.nn.ReLU6()(r),
    "comparisons": lambda r: ((r != 0) & (r < -1)) | ((r > 0.5) ^ (r >= 2)) | (r == 1),
    "mirrored": lambda r: (0.5 < r) | (ones(r) <= r) | (r <= -ones(r)[0]),  # noqa: SIM300
    "two patterns": lambda r: torch.maximum(r, r[..., [1, 0, 3, 2, 5, 5]]) - r.minimum(r[0]),
    "two patterns compared": lambda r: (r > r[0]) | ((r[1] < r) & (r[:, :1] != 0)),
    "integers": lambda r: (r.long() | r[0].int()) & 6,
    "a mask": lambda r: r * (r > 0) + r[0].mT.mT * (ones(r) > 0),
    "Python's sum": lambda r: sum([r, r[0], r[1]]),
    "strided": lambda r: (ones(r) - r) + (r - ones(r)) * 2 + ones(r)[0] * r,
}


@pytest.mark.parametrize("case", RAGGED, ids=name_of)
@pytest.mark.parametrize("name", KEEPING_ZERO)
def test_operators(device, case, name):
    check_against_dense(KEEPING_ZERO[name], KEEPING_ZERO[name], case.build())


def test_each_function_of_one_tensor_agrees_with_dense_or_says_what_to_do():
    r = RAGGED[3].build(exact=False) / 8
    served = refused = 0
    others = {functional.dropout, functional.softmax, functional.log_softmax, functional.normalize}
    for function in (f for f in TORCH_FUNCTIONS.keys() - others if not hasattr(f, "__objclass__")):
        try:
            expected = function(r.to_dense())
        except (TypeError, RuntimeError, IndexError, ValueError):
            continue
        if not torch.is_tensor(expected) or expected.shape != r.shape:
            continue
        if function(torch.zeros(1, 1)) == 0:
            torch.testing.assert_close(function(r).to_dense(), expected, equal_nan=True)
            served += 1
        else:
            with pytest.raises(TypeError, match="with_values"):
                function(r)
            refused += 1
    assert served > 55 and refused > 20


@pytest.mark.parametrize(
    "use",
    [
        *(lambda r: r + 1, lambda r: 1 - r, lambda r: 1 / r, lambda r: r / r, lambda r: 2**r),
        *(lambda r: r**0, lambda r: r**-1, lambda r: r == 0, lambda r: r != 1, lambda r: r >= 0),
        *(lambda r: r > -1, lambda r: r < 1, lambda r: r <= 0, lambda r: r.clamp(min=1)),
        *(lambda r: r.clamp(max=-1), lambda r: ~(r > 0), lambda r: (r > 0) | True),
        *(lambda r: r > -ones(r), lambda r: ones(r) / r, lambda r: functional.hardtanh(r, 1, 2)),
        lambda r: functional.threshold(r, 1, 5),
    ],
)
def test_what_would_fill_the_matrix_points_to_with_values(use):
    with pytest.raises(TypeError, match="with_values"):
        use(RAGGED[0].build())


def test_dropout(device):
    r = tse.to_ragged(torch.ones(40, 40).tril(), CSR)
    dropped = functional.dropout(r, 0.5)
    assert dropped.plain_indices is r.plain_indices
    assert dropped.values.unique().tolist() == [0, 2]
    assert torch.equal(torch.nn.Dropout().eval()(r).values, r.values)


def test_in_place_operators(device):
    r, x = RAGGED[2].build(), torch.ones(SHAPE).double()
    before, alias = r, x[:]
    dense = dense_of(r)
    x += r
    x *= r
    x -= r
    r *= 2
    oracle.assert_same(alias, (1 + dense) * dense - dense)
    oracle.assert_same(dense_of(before) * 2, dense_of(r))


@pytest.mark.parametrize("dtype", [torch.int32, torch.float16])
def test_a_scalar_has_no_say_in_the_dtype(device, dtype):
    r = RAGGED[0].build().to(dtype)
    scalars = torch.tensor([2, 3] if dtype == torch.int32 else [2.0, 3.0])
    assert torch.vmap(lambda scalar: (r * scalar).values)(scalars).dtype == dtype


@pytest.mark.parametrize(
    "function",
    [
        tse.mul,
        tse.matmul,
        lambda s, x: tse.mul(s, x.to_sparse()),
        lambda s, x: tse.matmul(s, x.to_sparse()),
        lambda s, x: tse.amax(s, 0),
    ],
)
def test_values_that_change_before_backward_are_noticed(function):
    values, x = torch.ones(2), torch.eye(2, requires_grad=True)
    s = torch.sparse_csr_tensor([0, 1, 2], [0, 1], values, (2, 2)).requires_grad_()
    out = function(s, x)
    values.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        (out if out.layout == torch.strided else tse.to_dense(out)).sum().backward()


def test_bad_operands():
    r = RAGGED[0].build()
    with pytest.raises(RuntimeError, match=r"add: expected operands whose shapes broadcast"):
        r + r.mT
    with pytest.raises(RuntimeError, match=r"add: expected an alpha"):
        (r > 0) - (r > 1)
    with pytest.raises(RuntimeError, match=r"add: expected an alpha"):
        tse.add(r.long(), r.long(), alpha=0.5)
    with pytest.raises(RuntimeError, match=r"mul: expected the other operand on cpu"):
        r * torch.ones(6, device="meta")
    with pytest.raises(TypeError, match=r"mul: expected a sparse tensor"):
        r * [1]
    with pytest.raises(TypeError, match=r"a mask such as"):
        r | r
