"""`layer.weight` acts as a tensor would, and `layer.weight()` is a snapshot of the pattern."""

import copy
import math
import operator

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils import _pytree as pytree

import torch_sparse_ext as tse
from layers import assert_same_state, layer_of, pruned, reloaded, sparse_layer
from oracle import BSR, COMPRESSED, CSR, stored_in

CASTS = [
    *map(operator.methodcaller, ("half", "bfloat16", "double", "float", "cpu")),
    lambda w: w.to(torch.half),
    lambda w: w.type(torch.half),
    lambda w: w.to("meta"),
]


@pytest.mark.parametrize("cast", CASTS)
@pytest.mark.parametrize("origin", [lambda layer: layer, copy.deepcopy, reloaded])
def test_a_cast_gives_a_value_and_leaves_the_layer(cast, origin):
    layer = origin(layer_of([[1.0001, 0]]))
    before, expected = copy.deepcopy(layer.state_dict()), cast(layer.weight.to_dense())
    value = cast(layer.weight)
    assert isinstance(value, tse.RaggedSparse)
    assert_close(value.to_dense(), expected)
    assert_same_state(layer, before)


def test_a_weight_outside_a_layer_converts_as_a_module():
    weight = tse.nn.SparseWeight(layer_of([[1, 0]]).weight())
    assert weight.half() is weight
    assert weight.values.dtype == torch.half


@pytest.mark.parametrize(
    "read",
    [
        lambda w: w.float().abs().mean(),
        lambda w: w.data.square().sum(0),
        lambda w: (w != 0).sum(),
        lambda w: (-w - w).amax(1),
        lambda w: (w[2:6] > 0).sum() + len(w),
        lambda w: w.detach().clone().reshape(4, 12).sum(1),
    ],
)
@pytest.mark.parametrize("compact", [False, True])
def test_reads(read, compact):
    layer = sparse_layer((8, 6), CSR, compact=compact).bfloat16()
    assert_close(read(layer.weight), read(layer.weight().to_dense()))
    assert layer.weight.dtype == torch.bfloat16


def test_comparisons():
    first, second = layer_of([[1, 0]]).weight, layer_of([[1, 0]]).weight
    with pytest.raises(TypeError, match="would not keep the missing entries zero"):
        _ = first == 0
    assert (first == 1).to_dense().tolist() == [[True, False]]
    assert [first, second].index(second) == 1


WRITES = [
    lambda w, x: operator.imul(w, 2),
    lambda w, x: operator.itruediv(w, x.abs() + 1),
    lambda w, x: operator.isub(w, w * 3),
    lambda w, x: w.mul_(x[0]).div_(2),
    lambda w, x: w.add_(x * (w != 0), alpha=2),
    lambda w, x: w.masked_fill_(x > 0, 0),
    lambda w, x: w.clamp_(-0.1, max=0.2),
    lambda w, x: w.copy_(w * x),
    lambda w, x: w.zero_(),
    lambda w, x: setattr(w, "data", torch.zeros_like(x)),
]


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("layout", COMPRESSED, ids=str)
@pytest.mark.parametrize("through_data", [False, True])
def test_a_write_gives_the_dense_layers_result(device, write, layout, through_data):
    layer, x = sparse_layer((8, 6), layout, compact=True), torch.randn(8, 6)
    dense = nn.Parameter(layer.weight.to_dense().detach())
    with torch.set_grad_enabled(through_data):
        write(layer.weight.data if through_data else layer.weight, x)
    with torch.no_grad():
        write(dense, x)
    assert_close(layer(torch.eye(6)) - layer.bias, dense.mT)


def test_assignments_that_python_makes_of_arithmetic():
    layer = layer_of([[1, 0, 2]])
    values = layer.weight.values
    layer.weight.data *= 2
    with torch.no_grad():
        layer.weight += torch.ones(3)
    assert layer.weight.values is values
    assert layer.weight.to_dense().tolist() == [[3, 0, 5]]


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda m: m.weight.mul_(2), "leaf Variable"),
        (lambda m: setattr(m.weight, "data", torch.ones(1, 3)), "zeros outside"),
        (lambda m: setattr(m.weight, "data", torch.zeros(3, 1)), "expected data with"),
        (lambda m: setattr(m.weight, "data", m.weight.half()), "expected data with"),
        (lambda m: m.weight.data.copy_(torch.tensor(1.0)), "zeros outside"),
        (lambda m: m.weight.data.copy_(layer_of([[0, 1, 0]]).weight), "zeros outside"),
        (lambda m: operator.iadd(m.weight.data, torch.ones(1, 3)), "zeros outside"),
        (lambda m: m.weight.data.mul_(torch.ones(2, 3)), "broadcasts to"),
        (lambda m: operator.setitem(m.weight.data, 0, 1), "assignment to a part"),
        (lambda m: m.weight.detach().copy_(m.weight * 2), "copy_ into a weight"),
        (lambda m: setattr(m, "weight", nn.Parameter(torch.ones(1, 3))), "got Parameter"),
        (lambda m: setattr(m, "weight", None), "got NoneType"),
        (lambda m: nn.init.eye_(m.weight), "out="),
        (lambda m: nn.init.orthogonal_(m.weight), "SparseWeight"),
    ],
)
def test_a_write_that_cannot_take_effect_raises(write, message):
    layer = layer_of([[1, 0, 2]])
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises((RuntimeError, TypeError, AttributeError), match=message):
        write(layer)
    assert_same_state(layer, before)


def test_another_weight_takes_effect():
    layer, other = layer_of([[1, 0, 2]], compact=True), layer_of([[0, 3], [4, 0]])
    layer.weight = layer.weight.double()
    assert (layer(torch.ones(3).double()).item(), layer.weight.compact) == (3, True)
    layer.weight = other.weight
    other.weight.data.mul_(2)
    assert (layer(torch.ones(2)).tolist(), layer.in_features) == ([6, 8], 2)


def test_the_gradient():
    layer = layer_of([[1, 0, 2]])
    layer(torch.tensor([3.0, 4, 5])).backward()
    for grad in (layer.weight.grad, layer.weight().grad):
        assert grad.to_dense().tolist() == [[3, 0, 5]]
    layer.weight.grad = layer.weight.grad * 2
    assert layer.weight().values.grad.tolist() == [6, 10]
    layer.weight.grad = None
    assert layer.weight.values.grad is None


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *((f"{name}_", ()) for name in ("uniform", "normal", "zeros", "ones")),
        *(
            (f"{name}_{kind}_", ())
            for name in ("xavier", "kaiming")
            for kind in ("uniform", "normal")
        ),
        ("constant_", (3.0,)),
        ("trunc_normal_", (0, 1, -0.5, 0.5)),
        ("trunc_normal_", (0, 1, 1, 1.5)),
    ],
)
@pytest.mark.parametrize("through_data", [False, True])
def test_initializers_draw_the_stored_values_as_for_the_dense_shape(
    device, name, arguments, through_data
):
    layer = tse.nn.SparseLinear.from_dense(pruned((40, 200)), layout=BSR, blocksize=2)
    pattern, weight = stored_in(layer.weight()), layer.weight.data if through_data else layer.weight
    assert getattr(nn.init, name)(weight, *arguments) is weight
    expected, values = getattr(nn.init, name)(torch.empty(40, 200), *arguments), layer.weight.values
    assert torch.equal(stored_in(layer.weight()), pattern)
    assert math.isclose(values.std().item(), expected.std().item(), rel_tol=0.1)
    assert abs(values.mean() - expected.mean()) <= 0.1 * expected.std()


ALIASES = [
    lambda r: r,
    lambda r: r[:],
    lambda r: r.mT,
    lambda r: +r,
    lambda r: r.conj(),
    lambda r: r.detach(),
    lambda r: r.reshape(1, 1, 3)[0],
    lambda r: r.expand(1, 3),
    lambda r: r.with_values(r.values),
    lambda r: tse.to_ragged(r, CSR),
    lambda r: pytree.tree_map(lambda array: array, r),
    lambda r: tse.RaggedSparse(r.compressed_indices, r.plain_indices, r.values, r.shape, CSR),
]


def loading(rows, **options):
    return lambda layer: layer.load_state_dict(layer_of(rows).state_dict(), **options)


@pytest.mark.parametrize("alias", ALIASES)
@pytest.mark.parametrize(
    "change",
    [
        loading([[0, 7, 8]]),
        loading([[6, 7, 8]]),
        loading([[0, 7, 8]], assign=True),
        lambda layer: layer.set_pattern(torch.tensor([[False, True, True]])),
        lambda layer: layer.to("meta"),
    ],
)
@pytest.mark.parametrize("kind", ["trained", "frozen", "in a flat buffer"])
def test_no_change_of_pattern_touches_a_snapshot(alias, change, kind):
    layer = layer_of([[1, 0, 2]]).requires_grad_(kind != "frozen")
    if kind == "in a flat buffer":
        layer.weight.values.data = torch.tensor([9.0, 1, 2, 9])[1:3]
    taken = alias(layer.weight())
    change(layer)
    assert taken.to_dense().flatten().tolist() == [1, 0, 2]


def test_values_in_an_engines_flat_buffer_stay_there():
    layer, flat = layer_of([[1, 0, 2]]), torch.tensor([9.0, 1, 2, 9])
    layer.weight.values.data = flat[1:3]
    loading([[0, 7, 8]])(layer)
    assert flat.tolist() == [9, 7, 8, 9]


@pytest.mark.integration
def test_a_snapshot_is_an_argument_of_a_compiled_function():
    torch.compiler.reset()
    layer = layer_of([[1, 0, 2]])
    product = torch.compile(lambda r, x: r @ x, backend="aot_eager", fullgraph=True)
    product(layer.weight(), torch.tensor([3.0, 4, 5])).backward()
    assert layer.weight.values.grad.tolist() == [3, 5]
    old = layer.weight().detach()
    loading([[0, 7, 8]])(layer)
    assert [product(r, torch.ones(3)).item() for r in (old, layer.weight())] == [3, 15]
