import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck

import oracle
import strategies
import torch_sparse_ext as tse
from calls import as_leaf, convert, convert_like, from_triplets, gradient_as_dense
from oracle import BSR, COO, CSC, CSR, dense_of, stored_in
from strategies import Case, cases, every_kind, formats_for, name_of, random_values

DOUBLES = [torch.float64, torch.complex128]
FLAT_AND_BATCHED = [
    *every_kind((4, 6))[:5],
    *every_kind((2, 4, 6)),
    Case(COO, (4, 6), coalesced=False),
]
each_kind = pytest.mark.parametrize("case", FLAT_AND_BATCHED, ids=name_of)


def check_both_orders(function, *inputs, ragged=False):
    """Only a RaggedSparse can hold tangents and batches of gradients."""
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    options = {"fast_mode": True, "check_batched_grad": ragged}
    assert gradcheck(
        function, inputs, check_forward_ad=ragged, check_batched_forward_grad=ragged, **options
    )
    assert gradgradcheck(function, inputs, check_fwd_over_rev=ragged, **options)


def triplets_of(case):
    """Strided values, and a differentiable function from them to a tensor like the case's."""
    coo = case.but(layout=COO, blocksize=None, ragged=False, coalesced=False).build(exact=False)
    options = case.shape, case.layout, case.blocksize, case.ragged
    return coo._values(), lambda values: from_triplets(values, coo._indices(), *options)


@given(cases(DOUBLES), st.data())
def test_structure_gradients_follow_the_stored_pattern(device, case, data):
    s, leaf = as_leaf(case.build())
    dims = data.draw(st.permutations(range(len(s.shape))))
    shape = data.draw(strategies.shapes_like(s.shape, 0))
    layout, blocksize, dense_dim = data.draw(formats_for(shape))
    result = tse.reshape(
        tse.permute(s, dims), shape, layout=layout, blocksize=blocksize, dense_dim=dense_dim
    )
    weights = random_values(shape, case.dtype, exact=True)
    (grad,) = torch.autograd.grad(tse.to_dense(result), leaf, weights)
    dense = dense_of(s.detach()).requires_grad_()
    (expected,) = torch.autograd.grad(dense.permute(dims).reshape(shape), dense, weights)
    oracle.assert_same(gradient_as_dense(s, grad), expected * stored_in(s.detach()))


@given(cases(DOUBLES), st.data())
def test_a_gradient_of_any_layout_reaches_a_strided_source_but_not_through_padding(
    device, case, data
):
    x = dense_of(case.build()).requires_grad_()
    s = convert_like(x, case.but(ragged=False))
    layout, blocksize, dense_dim = data.draw(formats_for(x.shape, [COO, case.layout]))
    weights = random_values(x.shape, case.dtype, exact=True)
    grad = weights if case.ragged else convert(weights, layout, blocksize, dense_dim=dense_dim)
    stored = oracle.whole_cells(x != 0, len(case.dense_shape), case.blocksize)
    oracle.assert_same(torch.autograd.grad(s, x, grad)[0], weights * stored)


SMALL = [*every_kind((2, 4, 4)), Case(COO, (2, 4), (4,)), Case(BSR, (2, 4), (4,), (1, 2))]


@pytest.mark.parametrize("dtype", DOUBLES, ids=str)
@pytest.mark.parametrize("case", SMALL, ids=name_of)
class TestGradcheck:
    def test_reshape_and_permute(self, device, case, dtype):
        values, build = triplets_of(case.but(dtype=dtype))
        check_both_orders(
            lambda v: tse.to_dense(tse.transpose(tse.reshape(build(v), (4, 2, 4)), 0, 2)) ** 2,
            values,
            ragged=case.ragged,
        )

    def test_conversion(self, device, case, dtype):
        mask = stored_in(case.build())
        check_both_orders(
            lambda x: tse.to_dense(convert_like(x * mask, case)) ** 2,
            random_values(case.shape, dtype),
            ragged=case.ragged,
        )

    def test_matmul(self, device, case, dtype):
        values, build = triplets_of(case.but(dtype=dtype))
        for shape in [(3, 1, 4, 4), (4,)]:
            other = random_values(shape, dtype)
            check_both_orders(
                lambda v, d: tse.matmul(build(v), d), values, other, ragged=case.ragged
            )
            check_both_orders(
                lambda v, d: tse.matmul(d, build(v)), values, other, ragged=case.ragged
            )

    def test_masked_matmul(self, device, case, dtype):
        mask = case.but(dtype=torch.bool).build()
        scale = 0.5 + 2j if dtype.is_complex else 0.5
        x, y = random_values((2, 1, 4, 3), dtype), random_values((2, 3, 4), dtype)
        check_both_orders(
            lambda x, y: tse.to_dense(tse.masked_matmul(x, y, mask, scale=scale, fill=2)),
            x,
            y,
            ragged=case.ragged,
        )


@pytest.mark.parametrize("case", SMALL, ids=name_of)
@pytest.mark.parametrize("dim", [0, -2, -1])
def test_softmax_gradcheck(device, case, dim):
    values, build = triplets_of(case)
    check_both_orders(
        lambda v: tse.to_dense(tse.softmax(build(v), dim)), values, ragged=case.ragged
    )


def test_mask_stack_and_slice_gradcheck(device):
    mask = torch.rand(3, 4, 4) < 0.4

    def function(x):
        r = tse.to_ragged(x, BSR, 2, mask=mask)
        again = tse.to_ragged(tse.stack([r[2], tse.to_sparse_csc(r[0])]), CSC, mask=~mask[:2].mT)
        return tse.to_dense(again.to_padded()) ** 2

    check_both_orders(function, torch.randn(3, 4, 4).double())


@each_kind
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64], ids=str)
@pytest.mark.parametrize("index_dtype", [torch.int64, torch.int32], ids=str)
def test_a_leaf_used_twice_with_backward_twice(device, case, dtype, index_dtype):
    s, leaf = as_leaf(case.but(dtype=dtype, index_dtype=index_dtype).build())
    other = random_values((6, 3), dtype, exact=True)
    for _ in range(2):
        (tse.matmul(s, other).sum() + tse.to_dense(s).sum()).real.backward()
    expected = 2 * (oracle.wide(other).sum(1).conj() + 1) * stored_in(s.detach())
    oracle.assert_same(gradient_as_dense(s, leaf.grad), expected)
    if not case.ragged:
        is_flat_csr = case.layout == CSR and len(case.shape) == 2 and dtype.itemsize > 2
        assert leaf.grad.layout == (CSR if is_flat_csr else COO)


@each_kind
def test_second_derivatives_through_a_leaf(device, case):
    s, leaf = as_leaf(case.build())
    (grad,) = torch.autograd.grad(tse.to_dense(s).pow(3).sum(), leaf, create_graph=True)
    first = tse.to_dense(s.with_values(grad) if case.ragged else grad)
    (second,) = torch.autograd.grad(first.sum(), leaf)
    oracle.assert_same(first.detach(), 3 * dense_of(s.detach()) ** 2)
    oracle.assert_same(gradient_as_dense(s, second), 6 * dense_of(s.detach()))


@pytest.mark.parametrize(
    "case", [case for case in FLAT_AND_BATCHED if not case.ragged], ids=name_of
)
@pytest.mark.parametrize("observer", ["none", "retain_grad", "hook", "grad"])
def test_an_intermediate_used_twice(device, case, observer):
    x = dense_of(case.build(exact=False)).requires_grad_()
    s = convert_like(x, case)
    seen = []
    if observer == "retain_grad":
        s.retain_grad()
    if observer == "hook":
        s.register_hook(seen.append)
    loss = tse.to_dense(s).sum() + tse.matmul(s, torch.full((6,), 2.0).double()).sum()
    if observer == "grad":
        x.grad, *seen = torch.autograd.grad(loss, (x, s))
    else:
        loss.backward()
    oracle.assert_same(x.grad, 3.0 * (x != 0))
    if observer != "none":
        grad = s.grad if observer == "retain_grad" else seen[0]
        oracle.assert_same(dense_of(grad), 3.0 * stored_in(s.detach()))


def test_mixed_with_torchs_own_operators(device):
    x = dense_of(Case(CSR, (4, 6)).build(exact=False)).requires_grad_()
    ones = torch.ones(6, 1).double()
    for loss in (
        tse.matmul(x.to_sparse_csr(), ones).sum(),
        tse.matmul(x.to_sparse(), ones).sum(),
        tse.to_sparse_csr(x).values().sum(),
        tse.to_sparse_csr(x).sum(),
        tse.to_sparse_coo(x).coalesce().values().sum(),
        torch.sparse.mm(tse.to_sparse_coo(x), ones).sum(),
    ):
        oracle.assert_same(torch.autograd.grad(loss, x)[0], (x != 0).double())


def test_repeats_in_a_coo_tensor_of_torchs_making(device):
    values = torch.tensor([1.0, 2, 3], requires_grad=True)
    s = torch.sparse_coo_tensor(torch.tensor([[0, 0, 0], [1, 0, 1]]), values, (1, 2))
    tse.matmul(s, torch.tensor([10.0, 20])).sum().backward()
    assert values.grad.tolist() == [20, 10, 20]


@each_kind
@pytest.mark.parametrize("through", ["the sparse tensor", "its source"])
def test_changing_values_before_backward_raises(device, case, through):
    values = oracle.values_of(case.build()).clone()
    s = strategies.with_values(case.build(), values)
    loss = tse.matmul(s, torch.ones(6, 2).double().requires_grad_()).sum()
    (values if through == "its source" else oracle.values_of(s)).mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_changing_the_values_of_triplets_before_backward_raises(device):
    values = torch.ones(2, requires_grad=True)
    s = tse.from_triplets(values, torch.tensor([[0, 1], [0, 1]]), (2, 2))
    loss = tse.matmul(s, torch.ones(2, 2, requires_grad=True)).sum()
    with torch.no_grad():
        values.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("case", every_kind((4, 6))[:5], ids=name_of)
def test_two_leaves_do_not_share_a_gradient(device, case):
    a, b = (case.build().requires_grad_() for _ in range(2))
    values = [
        tse.to_ragged(leaf, CSR if case.layout == COO else case.layout).values for leaf in (a, b)
    ]
    (values[0] + values[1]).square().sum().backward()
    expected = dense_of(b.grad)
    oracle.values_of(a.grad).div_(2)
    oracle.assert_same(dense_of(b.grad), expected)


def test_a_leaf_does_not_keep_the_callers_gradient(device):
    values = torch.ones(2, requires_grad=True)
    s = tse.from_triplets(values, [[0, 1], [0, 1]], (2, 2), layout=CSR)
    grad = s.detach()
    s.backward(grad)
    values.grad.zero_()
    assert grad.values().tolist() == [1, 1]


@each_kind
@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_anomaly_mode(device, case):
    s, leaf = as_leaf(case.build())
    for is_on in (False, True, False):
        with torch.autograd.set_detect_anomaly(is_on):
            tse.to_dense(s).sum().backward()
    oracle.assert_same(gradient_as_dense(s, leaf.grad), 3.0 * stored_in(s.detach()))
    with torch.autograd.detect_anomaly():
        (grad,) = torch.autograd.grad(tse.to_dense(s).sum(), leaf)
    oracle.assert_same(gradient_as_dense(s, grad), 1.0 * stored_in(s.detach()))


def test_a_csr_leaf_wider_than_32_bits():
    width = 2**31 + 5
    s = tse.from_triplets(
        torch.ones(2), [[0, 1], [3, width - 1]], (2, width), layout=CSR
    ).requires_grad_()
    for _ in range(2):
        sum(tse.to_ragged(s, CSR).values.sum() * factor for factor in (1, 2)).backward()
    assert (s.grad.layout, s.grad.values().tolist()) == (CSR, [6, 6])


def test_two_graphs_on_one_leaf_run_backward_apart(device):
    s = Case(CSR, (4, 6)).build().requires_grad_()
    losses = [tse.to_dense(s).sum() for _ in range(2)]
    for loss in losses:
        loss.backward()
    oracle.assert_same(dense_of(s.grad), 2.0 * stored_in(s.detach()))


@each_kind
def test_an_inference_tensor_as_the_sparse_operand(device, case):
    with torch.inference_mode():
        s = case.build()
        expected = tse.matmul(tse.softmax(s), torch.ones(6).double())
    other = torch.ones(6).double().requires_grad_()
    result = tse.matmul(tse.softmax(s), other)
    tse.matmul(s, other).sum().backward()
    assert torch.equal(result, expected)
    with torch.inference_mode():
        oracle.assert_same(other.grad, dense_of(s).reshape(-1, 6).sum(0))


@pytest.mark.parametrize("hook", ["none", "tensor", "accumulated", "node"])
@pytest.mark.parametrize("beside", ["nothing", "csr", "another pattern", "strided"])
def test_a_csr_leaf_accumulates_whatever_watches_or_joins_it(hook, beside):
    dense, x, seen = torch.tensor([[1.0, 0], [2, 3]]), torch.ones(2, 1), []
    leaf, step = dense.to_sparse_csr().requires_grad_(), (dense != 0).float()
    start = {"another pattern": torch.eye(2).flip(0)}.get(beside, torch.zeros(2, 2))
    leaf.grad = start.to_sparse_csr() if start.any() else None
    if hook == "tensor":
        leaf.register_hook(lambda grad: seen.append(grad.to_dense()))
    if hook == "accumulated":
        leaf.register_post_accumulate_grad_hook(lambda t: seen.append(t.grad.to_dense() - start))
    step = {"csr": 2 * step, "strided": step + 1}.get(beside, step)
    for _ in range(3):
        loss = tse.matmul(leaf, x).sum()
        if beside in ("csr", "strided"):
            other = torch.sparse.mm(leaf, x, "sum") if beside == "csr" else torch.mm(leaf, x)
            loss = loss + other.sum()
        if hook == "node":
            node = loss.grad_fn
            while not hasattr(node, "variable"):
                node = node.next_functions[0][0]
            handle = node.register_prehook(lambda grads: seen.append(grads[0].to_dense()))
        loss.backward()
        if hook == "node":
            handle.remove()
    assert torch.equal(leaf.grad.to_dense(), start + 3 * step)
    factors = {"none": [], "accumulated": [1, 2, 3]}.get(hook, [1, 1, 1])
    assert [each.tolist() for each in seen] == [(n * step).tolist() for n in factors]
