"""Variances, norms, counts, ranks and pooling, against the dense tensor."""

import math

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.testing import assert_close

import torch_sparse_ext as tse
from checks import check_against_dense
from oracle import COO, CSR, dense_of, stored_in
from strategies import RAGGED_KINDS, cases

sizes = st.sampled_from([2, 3, 1, 4])
doubles = [torch.float64]


def dims_of(case):
    return st.lists(st.integers(0, len(case.shape) - 1), min_size=1, unique=True) | st.none()


REDUCTIONS = {
    "var": lambda s, dim, keep: torch.var(s, dim, correction=0.5, keepdim=keep),
    "std": lambda s, dim, keep: torch.std(s, dim, correction=0, keepdim=keep),
    "any": lambda s, dim, keep: torch.any(s, dim, keep),
    "all": lambda s, dim, keep: torch.all(s, dim, keep),
    "count_nonzero": lambda s, dim, keep: torch.count_nonzero(s, dim),
    "nonzero": lambda s, dim, keep: torch.nonzero(s),
}
for _order in (0, 1, 2, 3, math.inf, -math.inf):
    REDUCTIONS[f"norm {_order}"] = lambda s, dim, keep, p=_order: torch.linalg.vector_norm(
        s, p, dim, keep
    )


@given(
    cases([torch.float64, torch.complex128], min_dims=1, sizes=sizes),
    st.sampled_from(sorted(REDUCTIONS)),
    st.booleans(),
    st.data(),
)
def test_reductions(device, case, name, keepdim, data):
    dim = data.draw(dims_of(case))

    def function(s):
        result = REDUCTIONS[name](s, dim, keepdim)
        return result.detach() if name == "norm 0" else result

    with tse.extend_torch():
        check_against_dense(lambda s: function(s).to_dense(), function, case.build(exact=False))


@given(
    cases([*doubles, torch.int32, torch.bfloat16], min_dims=1, sizes=sizes),
    st.sampled_from([torch.max, torch.min]),
    st.booleans(),
    st.data(),
)
def test_extremes_with_their_places(device, case, function, keepdim, data):
    """Small integers tie often, also with the missing entries."""
    s, dim = case.build(), data.draw(st.integers(-len(case.shape), len(case.shape) - 1))
    argument = torch.argmax if function is torch.max else torch.argmin
    with tse.extend_torch():
        for call in (
            lambda s: function(s, dim, keepdim).values,
            lambda s: function(s, dim, keepdim).indices,
            lambda s: argument(s, keepdim=keepdim),
        ):
            check_against_dense(call, call, s)


@pytest.mark.parametrize("function", [torch.argmax, torch.argmin])
def test_nan_is_the_extreme(device, function):
    x = torch.tensor([[0, -3, math.nan, 5, math.nan], [math.nan, 0, 0, 9, -9]])
    assert function(tse.to_ragged(x), 1).tolist() == [2, 0]


def test_a_variance_does_not_cancel(device):
    x = torch.tensor([[1e6, 1e6 + 1, 1e6 + 2], [0, 3e20, 0]])
    assert_close(tse.to_ragged(x[:1]).var(1), torch.ones(1))
    assert tse.to_ragged(torch.full((1, 3), 3e20)).var(1).item() < 1e28
    assert_close(tse.to_ragged(x.double()).std(1), x.double().std(1))


def test_a_norm_of_negative_order():
    x = torch.tensor([[1.0, 2], [0, 3]])
    assert_close(tse.to_ragged(x).norm(-1, 1), x.norm(-1, 1))


@given(
    cases([*doubles, torch.int64, torch.float16], min_dims=1),
    st.integers(0, 4),
    st.booleans(),
    st.data(),
)
def test_topk(device, case, k, largest, data):
    s, dim = case.build(), data.draw(st.integers(-len(case.shape), len(case.shape) - 1))
    x, stored = dense_of(s), stored_in(s)
    keys = (x.double() * (1 if largest else -1)).masked_fill(~stored, -math.inf)
    keep = stored & (keys.argsort(dim=dim, descending=True, stable=True).argsort(dim) < k)
    result = check_against_dense(
        lambda s: tse.topk(s, k, dim, largest=largest), lambda x: x * keep, s
    )
    assert (type(result), result.layout) == (type(s), s.layout)
    assert torch.equal(stored_in(tse.to_sparse_coo(result)), keep)


def test_topk_of_long_lines_with_nan(device):
    x = torch.randn(3, 700)
    x[0, 5] = math.nan
    for largest in (True, False):
        places = tse.topk(tse.to_ragged(x), 70, largest=largest).plain_indices.view(3, 70)
        assert torch.equal(places, x.topk(70, largest=largest).indices.sort().values)


@given(cases(doubles, kinds=RAGGED_KINDS), st.data())
def test_log_softmax(device, case, data):
    r, dim = case.build(exact=False), data.draw(st.integers(0, len(case.shape) - 1))
    stored = stored_in(r)
    assume(stored.numel() > 0)

    def twin(x):
        has_entries = stored.any(dim, keepdim=True)
        return (
            x.masked_fill(~stored & has_entries, -math.inf).log_softmax(dim).masked_fill(~stored, 0)
        )

    check_against_dense(lambda r: r.log_softmax(dim), twin, r)


@pytest.mark.parametrize(
    "row", [[1e30, 1e30, 1e30], [3, -200, 1], [1, -math.inf, 2], [-3e38, 5, 6]]
)
def test_log_softmax_far_from_zero(device, row):
    x = torch.tensor([row], dtype=torch.float32)
    assert_close(tse.to_ragged(x).log_softmax(1).to_dense(), x.log_softmax(1))


@given(
    cases(doubles, min_dims=1, sizes=sizes),
    st.sampled_from(["sum", "mean", "amax", "amin"]),
    st.booleans(),
    st.data(),
)
def test_pooling_stays_sparse(device, case, name, keepdim, data):
    dim = data.draw(dims_of(case))
    result = check_against_dense(
        lambda s: getattr(tse, name)(s, dim, keepdim, layout=COO),
        lambda x: getattr(x, name)(dim or tuple(range(x.dim())), keepdim),
        case.build(exact=False),
    )
    assert (type(result), result.layout) == (torch.Tensor, COO)


@pytest.mark.parametrize(
    "function",
    [
        lambda r: r.var(0),
        lambda r: r.std(),
        lambda r: r.norm(3, 1),
        lambda r: torch.nn.functional.normalize(r).to_dense(),
        lambda r: r.log_softmax(1).to_dense(),
        lambda r: r.max(1).values,
        lambda r: tse.topk(r, 2).to_dense(),
        lambda r: torch.kron(r, r).to_dense(),
        lambda r: torch.einsum("ij,kj->ki", r, r).to_dense(),
        lambda r: r[[0, 0, 2], [1, 1, 3]],
    ],
)
def test_second_derivatives_and_forward_mode(function):
    r = tse.to_ragged(torch.randn(3, 4).double() * (torch.arange(12).view(3, 4) % 5 > 0), CSR)
    inputs = (r.values.clone().requires_grad_(),)

    def of_values(values):
        return function(r.with_values(values))

    assert torch.autograd.gradcheck(of_values, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(of_values, inputs, fast_mode=True)
