"""Small inputs on which an array might differ from the dense tensor without a word."""

import copy
import io
import operator

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import torch_sparse_ext as tse
from oracle import BSR, COMPRESSED, COO, CSC, CSR

A = [[0.0, 1, 2], [3, 0, 0], [0, 4, 0]]


def csr(x, **options):
    return tse.to_ragged(torch.as_tensor(x), CSR, **options)


@pytest.mark.parametrize("layout", [CSR, CSC], ids=str)
def test_a_condition_on_another_pattern(device, layout):
    a = tse.to_ragged(torch.tensor(A), layout)
    for condition in (a.T > 0, tse.to_ragged(a.T > 0, layout), tse.to_sparse_coo(a.T > 0)):
        assert a.filter(condition).to_dense().tolist() == [[0, 1, 0], [3, 0, 0], [0, 0, 0]]
    with pytest.raises(RuntimeError, match=r"filter: expected a bool condition of shape \[3, 3\]"):
        a.filter(a[:2] > 0)


@pytest.mark.parametrize("assign", [operator.iadd, operator.isub, operator.imul])
def test_in_place_on_a_strided_tensor(device, assign):
    r, x = csr([[0.5, 0, -0.5]]), torch.arange(6.0).view(2, 3)
    expected = assign(x.clone(), r.to_dense())
    assert assign(x, r.double()) is x
    assert_close(x, expected)
    whole = torch.ones(1, 3, dtype=torch.int64)
    for target in (whole, torch.ones(3), torch.ones(3).expand(2, 3)):
        with pytest.raises(RuntimeError, match=r"sparse_ext::\w+_: expected"):
            assign(target, r)
        assert (target == 1).all()


def test_in_place_on_a_strided_tensor_has_gradients():
    r, x = csr(A).double(), torch.randn(3, 3, dtype=torch.float64, requires_grad=True)
    for assign in (operator.iadd, operator.imul):
        assert torch.autograd.gradcheck(
            lambda x, values, f=assign: f(x.clone(), r.with_values(values)),
            (x, r.values.clone().requires_grad_()),
        )


@pytest.mark.parametrize("assign", [operator.iadd, operator.isub, operator.imul])
def test_in_place_keeps_the_dtype(device, assign):
    r = csr(A)
    result = assign(r, r.double().T)
    assert_close(result.to_dense(), assign(r.to_dense(), r.to_dense().T))
    for other in (r, r.long().expand(2, 3, 3)):
        with pytest.raises(RuntimeError, match="in place: expected a result that fits"):
            assign(r.long(), other)


@pytest.mark.parametrize(
    ("dtype", "function"),
    [
        (torch.float16, lambda r: r >= 1e-8),
        (torch.float16, lambda r: r >= torch.tensor(1e-8)),
        (torch.float16, lambda r: r <= -1e-8),
        (torch.float16, lambda r: r == 1e-8),
        (torch.float32, lambda r: r >= 1e-50),
        (torch.float32, lambda r: torch.threshold(r, -1e-50, 5)),
        (torch.int64, lambda r: r >= 1e-50),
        (torch.uint8, lambda r: r >= 256),
        (torch.uint8, lambda r: r < -1),
        (torch.int8, lambda r: r > 200),
        (torch.int8, lambda r: r == 256),
    ],
)
def test_zero_is_judged_as_the_operator_sees_it(dtype, function):
    x = torch.tensor([[0, 1]], dtype=dtype)
    try:
        result = function(csr(x))
    except TypeError:
        assert function(x)[0, 0] != 0
    else:
        assert_close(result.to_dense(), function(x))


@pytest.mark.parametrize("triangle", [torch.tril, torch.triu])
def test_torchs_triangles_cut_the_last_two_dimensions(device, triangle):
    x = torch.ones(2, 2, 2)
    assert torch.equal(triangle(csr(x, dense_dim=1)).to_dense(), triangle(x))


@pytest.mark.parametrize("reduce", [torch.sum, torch.mean])
def test_a_sum_over_dense_dimensions_does_not_overflow(device, reduce):
    x = torch.tensor([[[3e38, 3e38, -3e38]]])
    assert_close(reduce(csr(x, dense_dim=1)), reduce(x.double()).float())


def test_advice_works():
    r = csr(A)
    with pytest.raises(TypeError, match=r"use r.with_values\(f\(r.values\)\)"):
        torch.exp(r)
    assert_close(r.with_values(r.values.exp()).to_dense(), r.to_dense().exp() * (r.to_dense() != 0))
    with pytest.raises(TypeError, match=r"use to_dense\(\) first"):
        torch.cumsum(r, 1)


@pytest.mark.parametrize("alpha", [np.float32(2), np.int64(2), torch.tensor(2.0)], ids=type)
def test_alpha_may_be_any_scalar(alpha):
    r = csr(A)
    assert torch.equal(tse.add(r, r, alpha=alpha).values, 3 * r.values)
    assert torch.equal(torch.sub(r, r, alpha=alpha).values, -r.values)
    assert torch.equal(torch.zeros(3, 3).add_(r, alpha=alpha), 2 * r.to_dense())


@pytest.mark.parametrize(
    "function",
    [
        lambda r: r.sum(axis=1, keepdims=True),
        lambda r: torch.amax(r, axis=0),
        lambda r: torch.cat([r, r], axis=1),
        lambda r: torch.stack([r, r], axis=1),
        lambda r: r.unsqueeze(axis=1).squeeze(axis=1),
        lambda r: r.index_select(axis=1, index=torch.tensor([2])),
    ],
)
def test_numpys_names(function):
    assert torch.equal(function(csr(A)).to_dense(), function(torch.tensor(A)))


@pytest.mark.parametrize("function", [tse.mul, tse.add])
def test_indices_too_narrow_for_the_shape_are_refused(function):
    indices = [torch.tensor(each, dtype=torch.int32) for each in ([0, 1], [5])]
    s = torch.sparse_csr_tensor(*indices, [1.0], (1, 2**32), check_invariants=False)
    with pytest.raises(RuntimeError, match=r"int32|int64"):
        function(s, s)


@pytest.mark.parametrize("layout", COMPRESSED, ids=str)
def test_a_plan_can_be_moved_copied_and_saved(device, layout):
    indices, values = torch.randint(4, (2, 20)), torch.randn(20)
    options = {"layout": layout, "blocksize": None if layout in (CSR, CSC) else 2}
    plan, file = tse.TripletPlan(indices, (4, 4), **options), io.BytesIO()
    torch.save(plan, file)
    file.seek(0)
    expected = tse.to_dense(tse.from_triplets(values, indices, (4, 4), layout=COO))
    for twin in (plan.to(values.device), copy.copy(plan), copy.deepcopy(plan), torch.load(file)):
        assert_close(twin(values).to_dense(), expected)
    assert plan.to("meta")(values.to("meta")).values.is_meta
    assert plan.device == values.device


def test_a_damaged_plan_is_refused():
    plan = tse.TripletPlan(torch.tensor([[0, 0], [0, 2]]), (4, 4), layout=BSR, blocksize=2)
    plan._pattern[1] = plan._pattern[1].flip(0)
    with pytest.raises(RuntimeError, match="sparse_ext::"):
        copy.deepcopy(plan)
