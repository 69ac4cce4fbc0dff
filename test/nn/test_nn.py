import copy

import pytest
import torch
from torch.optim import swa_utils
from torch.testing import assert_close
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

import torch_sparse_ext as tse
from layers import DenseTwin, pruned, sparse_layer
from oracle import BSR, COMPRESSED, CSR, dense_of, stored_in
from strategies import Case, every_kind, name_of

each_layout = pytest.mark.parametrize("layout", COMPRESSED, ids=str)


@each_layout
@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW])
def test_training_with_accumulation_and_clipping(device, layout, optimizer):
    layer = sparse_layer(layout=layout).double()
    twin = DenseTwin(layer)
    batches = torch.randn(3, 2, 3, 5, 6).double()
    for model in (layer, twin):
        stepper = optimizer(model.parameters(), lr=0.05, weight_decay=0.01)
        for parts in batches:
            stepper.zero_grad()
            for x in parts:
                model(x).square().mean().backward()
            assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1) > 0.1
            stepper.step()
    assert_close(layer.weight().to_dense(), twin.weight)
    assert_close(layer.bias, twin.bias)


@each_layout
@pytest.mark.parametrize("leading", [(), (5,), (2, 3, 5), (0,)])
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_matrix_is_a_drop_in_for_linear(device, layout, leading, has_bias):
    linear = torch.nn.Linear(6, 8, has_bias)
    linear.weight.data = pruned((8, 6))
    blocksize = 2 if layout in (BSR, torch.sparse_bsc) else None
    layer = tse.nn.SparseLinear.from_dense(
        linear.weight, linear.bias, layout=layout, blocksize=blocksize
    )
    x = torch.randn(*leading, 6, requires_grad=True)
    actual, expected = layer(input=x), linear(x)
    assert_close(actual, expected)
    assert actual.is_contiguous()
    assert_close(*(torch.autograd.grad(out.relu_().sum(), x) for out in (actual, expected)))
    assert (layer.in_features, layer.out_features) == (6, 8)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(device, reentrant):
    layer = sparse_layer()
    twin = copy.deepcopy(layer)
    x = torch.randn(3, 5, 6, requires_grad=True)
    checkpoint(lambda x: layer(x).sin(), x, use_reentrant=reentrant).sum().backward()
    twin(x).sin().sum().backward()
    assert torch.equal(layer.weight.values.grad, twin.weight.values.grad)


def test_a_copy_is_independent(device):
    layer = sparse_layer()
    x = torch.randn(3, 5, 6)
    expected = layer(x)
    other = copy.deepcopy(layer)
    assert torch.equal(other(x), expected)
    for tensor in other.state_dict().values():
        tensor.zero_()
    assert torch.equal(layer(x), expected)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_to_dtype_and_inference_mode(device, dtype):
    layer = sparse_layer().to(dtype)
    x = torch.randn(3, 5, 6, dtype=dtype)
    with torch.inference_mode():
        actual = layer(x)
    assert_close(
        actual, DenseTwin(layer)(x), **({"atol": 0.05, "rtol": 0.02} if dtype.itemsize == 2 else {})
    )
    layer(x).sum().backward()  # Nothing from inference mode was kept.
    assert layer.weight.values.grad.dtype == dtype


def test_a_sparse_weight_of_any_dense_shape(device):
    r = Case(CSR, (2, 3, 4), (5,), ragged=True).build()
    weight = tse.nn.SparseWeight(r)
    assert [name for name, _ in weight.named_parameters()] == ["values"]
    weight().to_dense().sum().backward()
    assert torch.equal(weight.values.grad, torch.ones_like(r.values))
    assert torch.equal(weight().to_dense(), dense_of(r))


@pytest.mark.parametrize("use_buffers", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.9999)},
        {"multi_avg_fn": swa_utils.get_swa_multi_avg_fn()},
        {"avg_fn": swa_utils.get_ema_avg_fn(0.9999)},
    ],
)
def test_weight_averaging_leaves_the_pattern_alone(device, use_buffers, options):
    layer = tse.nn.SparseLinear.from_dense(torch.eye(12)[11:], layout=CSR)
    average = swa_utils.AveragedModel(
        torch.nn.Sequential(layer), use_buffers=use_buffers, **options
    )
    for _ in range(3):
        average.update_parameters(torch.nn.Sequential(layer))
    assert_close(average(torch.arange(12.0)), torch.tensor([11.0]))
    assert_close(average.module[0].state_dict(), layer.state_dict())
    assert len(list(layer.buffers())) == len(list(average.module.buffers())) == 3


def test_the_state_of_another_layout_is_refused(device):
    layer, x = sparse_layer((6, 6), CSR), torch.randn(2, 6)
    alike = sparse_layer((6, 6), CSR, density=0.9)
    assert_close(torch.func.functional_call(layer, alike.state_dict(), x, strict=True), alike(x))
    if device == "cuda":
        pytest.skip("a device-side assert cannot be recovered from")
    other = tse.nn.SparseLinear(
        tse.to_ragged(layer.weight().detach(), torch.sparse_csc), layer.bias
    )
    with pytest.raises(RuntimeError, match=r"expected the state of a torch.sparse_csr"):
        torch.func.functional_call(layer, other.state_dict(), x)
    for key, tensor in layer.state_dict().items():
        tensor.copy_(other.state_dict()[key])
    with pytest.raises(RuntimeError, match="load_state_dict takes any layout"):
        layer(x)
    layer.load_state_dict(layer.state_dict())
    assert_close(layer(x), other(x))


def test_type_leaves_the_indices_integers():
    layer, x = sparse_layer(), torch.randn(3, 5, 6)
    expected = layer(x)
    assert_close(layer.type(torch.float64)(x.double()).float(), expected)


def test_bad_arguments():
    r = Case(CSR, (2, 3, 4), ragged=True).build()
    with pytest.raises(TypeError, match="expected a RaggedSparse, got Tensor"):
        tse.nn.SparseLinear(r.to_padded())
    with pytest.raises(RuntimeError, match=r"bias of shape \[2, 3\], got \[3\]"):
        tse.nn.SparseLinear(r, torch.ones(3))
    with pytest.raises(RuntimeError, match=r"sparse_ext::SparseLinear: .*inner sizes"):
        tse.nn.SparseLinear(r)(torch.ones(5).double())
    with pytest.raises(RuntimeError, match="dense_dim 0"):
        tse.nn.SparseLinear(r.with_values(r.values[:, None]))


@pytest.mark.parametrize("case", every_kind((2, 4, 4), dtype=torch.float32), ids=name_of)
def test_autocast(device, case):
    s = case.build()
    x = torch.randint(-2, 3, (2, 4, 4)).float().requires_grad_()
    with torch.autocast(x.device.type, torch.bfloat16):
        outputs = (
            tse.matmul(s, x),
            tse.matmul(x.bfloat16(), s),
            tse.to_dense(tse.masked_matmul(x, x, s)),
        )
        dense = dense_of(s).float()
        expected = (
            dense @ x,
            x @ dense,
            (x @ x) * stored_in(s),
        )
        assert tse.matmul(s.to(torch.float64), x.double()).dtype == torch.float64
    assert_close(outputs, expected, rtol=0, atol=0)
    assert_close(*(torch.autograd.grad(sum(each).sum(), x) for each in (outputs, expected)))


@pytest.mark.parametrize(
    "case", [*every_kind((2, 4, 4)), *every_kind((4, 4)), Case(torch.sparse_coo, (4,))], ids=name_of
)
@pytest.mark.parametrize("shape", [(3, 4), (3, 4, 4), (3, 2, 4, 4), (3, 5, 1, 4, 4)])
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.filterwarnings("error:There is a performance drop")
def test_vmap_over_the_strided_operand(device, case, shape, dim):
    s = case.build()
    x = torch.randn(shape).double().movedim(0, dim).requires_grad_()
    for order in (1, -1):
        actual = torch.vmap(lambda d, order=order: tse.matmul(*(s, d)[::order]), dim)(x)
        expected = torch.stack([torch.matmul(*(dense_of(s), d)[::order]) for d in x.unbind(dim)])
        assert_close(actual, expected)
        assert_close(*(torch.autograd.grad(out.sin().sum(), x) for out in (actual, expected)))


def test_vmap_over_a_layer_and_not_over_its_indices(device):
    layer, x = sparse_layer(), torch.randn(4, 3, 5, 6)
    assert_close(torch.vmap(layer)(x), layer(x))
    weights = pytree.tree_map(lambda array: array.expand(4, *array.shape), layer.weight().mT)
    with pytest.raises(RuntimeError, match="not over indices"):
        torch.vmap(lambda weight: x @ weight)(weights)
