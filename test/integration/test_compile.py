import contextlib
import copy
import math
import operator

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils import _pytree as pytree

import torch_sparse_ext as tse
from calls import ComponentCalls, as_leaf, component_names
from layers import sparse_layer
from oracle import BSC, BSR, COO, CSC, CSR
from strategies import every_kind, name_of, when_thorough

pytestmark = pytest.mark.integration

SHAPE = (2, 8, 8)
RAGGED = every_kind(SHAPE, dtype=torch.float32, density=0.4)[5:]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def attention(r, x):
    scores = tse.masked_matmul(x, x.mT, r.with_values(r.values > -1), scale=0.5, fill=-math.inf)
    return (tse.softmax(scores) @ x).nan_to_num() + r @ x


def shapes(r, x):
    moved = tse.permute(tse.reshape(r, (4, -1, 8)), (2, 0, 1))
    return tse.unsqueeze(tse.flatten(moved, 0, 1), 0).to_dense().view(SHAPE) * x


def conversions(r, x):
    masked = tse.to_ragged(x, BSC, 2, mask=x > 0)
    return tse.to_ragged(x.relu(), CSR) @ tse.to_dense(tse.to_ragged(r, BSR, (4, 1))) + x @ masked


def triplets(r, x):
    indices = (x.detach().view(4, -1)[1:] > 0).long()
    return tse.RaggedSparse.from_triplets(x.view(4, -1)[0], indices, SHAPE, layout=CSC) @ (x @ r.mT)


def batches(r, x):
    return tse.stack([r[1], r[0]]) @ x + tse.softmax(r, 0).to_dense() + tse.softmax(r, 1).to_dense()


def arrays(r, x):
    other = tse.to_ragged(x, CSC, mask=x > 0.5)
    mixed = (r - other).relu() * x[0, 0] + r[0] * other + r.filter(r.coordinates()[1] > 0)
    rows = torch.cat([mixed[:, torch.tensor([2, 0, 2])], other.triu()[:, 3:]], 1)
    plan = tse.TripletPlan((x.detach().view(4, -1)[1:] > 0).long(), SHAPE)
    product = rows[..., torch.arange(8).flip(0)] @ plan(x.view(4, -1)[0])
    sums = r.sum(2) + product.amax(1) + mixed.sum(0).mean(0) + other.diagonal()
    return tse.matmul(product, x, reduce="amax") + sums[..., None]


def assert_same_as_eager(compiled, function, case):
    r, values = as_leaf(case.build(exact=False).clone())
    x = torch.randn(case.shape, requires_grad=True)
    actual, expected = compiled(r, x), function(r, x)
    assert_close(actual, expected)
    assert_close(
        *(torch.autograd.grad(out.sin().sum(), (values, x)) for out in (actual, expected)),
        rtol=1e-4,
        atol=1e-4,
    )


def some_pairs(choices, every):
    """Each choice with the layouts. Compiling is slow, so the usual run takes a share of them."""
    layouts = [RAGGED[0], RAGGED[1], RAGGED[3], RAGGED[2]]  # Two apart differ in every way.
    step = every // 2
    return [
        pytest.param(
            choice,
            case,
            marks=[when_thorough] * bool((j - i * step) % every),
            id=f"{i}-{name_of(case)}",
        )
        for i, choice in enumerate(choices)
        for j, case in enumerate(layouts)
    ]


@pytest.mark.parametrize(
    ("function", "case"), some_pairs([attention, shapes, conversions, triplets, batches], every=2)
)
def test_one_graph_serves_every_nse(function, case):
    backend = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(function, backend=backend, fullgraph=True)
    for density in (0.3, 0.45, 0.6, 0.75):
        assert_same_as_eager(compiled, function, case.but(density=density))
    assert backend.frame_count <= 2  # The second makes the NSE a variable.


@pytest.mark.parametrize("case", [RAGGED[0], RAGGED[3]], ids=name_of)
def test_inductor(device, case):
    if device == "emulated":
        pytest.skip("the same graph as on the CPU")

    def everything(r, x):
        return sum(
            function(r, x) for function in (attention, shapes, conversions, triplets, batches)
        )

    assert_same_as_eager(torch.compile(everything, fullgraph=True), everything, case)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=when_thorough)])
def test_the_array_operations(backend):
    assert_same_as_eager(torch.compile(arrays, backend=backend, fullgraph=True), arrays, RAGGED[3])


@pytest.mark.parametrize(
    "multiply", [lambda a, b: a @ b, operator.imatmul, torch.matmul, tse.matmul]
)
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("mode", [contextlib.nullcontext, lambda: torch.device("cpu")])
def test_operands_keep_their_order(multiply, order, mode):
    r, x = RAGGED[0].build(), torch.randn(SHAPE)
    compiled = torch.compile(
        lambda r, x: multiply(*(r, x + 1)[::order]), backend="eager", fullgraph=True
    )
    with mode():
        assert_close(compiled(r, x), torch.matmul(*(r.to_dense(), x + 1)[::order]))


ORDERED = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lt", "le", "gt", "ge", "eq"]
ORDERED += ["ne", "and_", "or_", "xor", "iadd", "isub", "imul", "itruediv", "ipow"]


@pytest.mark.parametrize("name", ORDERED)
@pytest.mark.parametrize("order", [1, -1])
def test_other_binary_operators_are_as_in_eager_mode(name, order):
    def function(r, x):
        return getattr(operator, name)(*(r, x + 1)[::order])

    r, x = RAGGED[0].build(), torch.rand(SHAPE)
    r, x = (r.long(), x.long()) if name in ("and_", "or_", "xor") else (r, x)
    for other in (x, 1):
        try:
            expected = function(r, other)
        except TypeError:
            with pytest.raises((TypeError, RuntimeError), match="sparse_ext::"):
                torch.compile(function, backend="eager")(r, other)
        else:
            with torch.device("cpu"):
                actual = torch.compile(function, backend="eager", fullgraph=True)(r, other)
            assert type(actual) is type(expected)
            assert_close(actual.to_dense(), expected.to_dense(), equal_nan=True)
        torch.compiler.reset()


def anything(r, x):
    """For a batch of square matrices of any size."""
    batch, side = x.shape[:2]
    scores = tse.softmax(tse.masked_matmul(x, x[0].mT, r), -2)
    moved = tse.transpose(tse.unflatten(tse.flatten(r, 0, 1), 0, (-1, side)), 1, 2)
    masked = tse.to_ragged(r, CSC, mask=x > 0)
    rows = tse.to_ragged(x.relu(), CSR).reshape(batch * side, -1)
    stacked = tse.stack([r[1], r[1:-1][0]])
    return (
        scores @ x + x @ moved + masked.to_dense() + (stacked @ x[0]).sum(0)
    ) * r.nbytes / 1e3 + (rows @ x[0]).view(x.shape)


@pytest.mark.parametrize(("dynamic", "case"), some_pairs([None, True], every=4))
def test_one_graph_serves_every_shape(case, dynamic):
    backend = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(anything, backend=backend, fullgraph=True, dynamic=dynamic)
    for size in range(5, 9):
        shape = (size, 2 * size + 2, 2 * size + 2)
        assert_same_as_eager(compiled, anything, case.but(sparse_shape=shape))
    assert backend.frame_count <= 2


@pytest.mark.parametrize("dynamic", [None, True])
def test_identities_of_twelve_sizes(dynamic):
    backend = CompileCounterWithBackend("inductor" if dynamic else "aot_eager")
    compiled = torch.compile(lambda r, x: r @ x, backend=backend, fullgraph=True, dynamic=dynamic)
    for size in range(2, 14):
        x = torch.randn(size, 3)
        assert torch.equal(compiled(tse.to_ragged(torch.eye(size), CSR), x), x)
    assert backend.frame_count <= 2


@pytest.mark.parametrize("layout", [CSR, BSC], ids=str)
@pytest.mark.parametrize("growth", [0, 2], ids=["of one shape", "of any shape"])
@pytest.mark.parametrize("dynamic", [None, True])
def test_one_graph_serves_every_layer(layout, growth, dynamic):
    backend = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(
        lambda layer, x: layer(x), backend=backend, fullgraph=True, dynamic=dynamic
    )
    for index in range(12):
        layer = sparse_layer((16 + growth * index, 12 + growth * index), layout, 0.3 + index / 20)
        x = torch.randn(5, layer.in_features, requires_grad=True)
        outputs = compiled(layer, x), layer(x)
        assert_close(*outputs)
        assert_close(*(torch.autograd.grad(out.sum(), [x, *layer.parameters()]) for out in outputs))
    assert backend.frame_count <= 2
    assert torch._dynamo.config.force_parameter_static_shapes  # Other modules are as before.


def test_a_compiled_transform_and_iteration():
    def function(r, x):
        return torch.func.grad(lambda x: sum((m @ x).sin().sum() for m in r))(x)

    r, x = RAGGED[2].build(), torch.randn(8, 3)
    assert_close(torch.compile(function, backend="aot_eager", fullgraph=True)(r, x), function(r, x))


def test_the_state_of_another_layout_is_refused_when_compiled():
    layer, x = sparse_layer((6, 6), CSR), torch.randn(2, 6)
    call = torch.compile(
        lambda state: torch.func.functional_call(layer, state, x),
        backend="aot_eager",
        fullgraph=True,
    )
    assert_close(call(copy.deepcopy(layer).state_dict()), layer(x))
    with pytest.raises(RuntimeError, match=r"expected the state of a torch.sparse_csr"):
        call(sparse_layer((6, 6), CSC).state_dict())


def test_a_ragged_result_leaves_the_graph():
    x = torch.randn(SHAPE).relu()
    convert = torch.compile(
        lambda x: tse.to_ragged(x, BSR, 2).mT, backend="aot_eager", fullgraph=True
    )
    assert torch.equal(convert(x).to_dense(), x.mT)


def test_bad_data_is_still_refused():
    def build(compressed, plain):
        return tse.RaggedSparse(compressed, plain, torch.ones(2), (2, 2), CSR).to_dense()

    compiled = torch.compile(build, backend="aot_eager", fullgraph=True)
    with pytest.raises(RuntimeError, match="plain_indices"):
        compiled(torch.tensor([0, 1, 2]), torch.tensor([0, 2]))


@pytest.mark.parametrize("shape", [(8, 6), (3, 8, 6)])
def test_a_compiled_layer_under_autocast(shape):
    layer = sparse_layer(shape)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    for tokens in (5, 7, 9):
        x = torch.randn(3, tokens, 6)
        with torch.autocast("cpu", torch.bfloat16):
            outputs = compiled(x), layer(x)
        assert_close(*outputs)
        assert_close(*(torch.autograd.grad(out.sum(), list(layer.parameters())) for out in outputs))


@pytest.mark.parametrize("shape", [(8, 6), (3, 8, 6)])
@pytest.mark.parametrize("strict", [False, True])
def test_export(tmp_path, shape, strict):
    layer = sparse_layer(shape)
    tokens = {"x": {1: torch.export.Dim("tokens")}}
    program = torch.export.export(
        layer, (torch.randn(3, 5, 6),), dynamic_shapes=tokens, strict=strict
    )
    torch.export.save(program, tmp_path / "layer.pt2")
    x = torch.randn(3, 9, 6)
    for each in (torch.export.load(tmp_path / "layer.pt2"), program.run_decompositions()):
        assert_close(each.module()(x), layer(x))


def test_opcheck_on_every_component_operator():
    with ComponentCalls() as record:
        for case in (RAGGED[0], RAGGED[3]):
            r, values = as_leaf(case.build(exact=False))
            x = torch.randn(SHAPE, requires_grad=True)
            loss = (
                sum(f(r, x) for f in (attention, shapes, conversions, triplets, batches, arrays))
                .sin()
                .sum()
            )
            sum(
                grad.sum() for grad in torch.autograd.grad(loss, (values, x), create_graph=True)
            ).backward()
            tse.to_dense(tse.reshape(tse.to_sparse_coo(r.detach().to_padded()), (-1,), layout=COO))
            tse.to_sparse_csr(x.detach().relu(), nse=64)
            tse.topk(r.detach()[..., 2:], 2)
            for create_graph in (False, True):
                out = tse.attention(x, x[0], x, r > 0, bias=x[0], dropout_p=0.5)
                torch.autograd.grad(out.sum(), x, create_graph=create_graph)
        for layout in (CSR, BSC):
            layer = sparse_layer(SHAPE, layout, compact=True)
            layer(x[0], torch.tensor([3, 7])).sum().backward()
        A = tse.diag(torch.arange(1.0, 5, dtype=torch.float64, requires_grad=True))
        results = tse.linalg.solve(A, A.values), *tse.linalg.eigsh(A, 2), tse.linalg.slogdet(A)[1]
        sum(each.sum() for each in results).backward()
    untraceable = {"sparse_ext::_prepare"}  # The number of its results depends on the data.
    assert {function.name() for function, _ in record.calls} == component_names("CPU") - untraceable
    products = torch.ops.sparse_ext._multiply.default, torch.ops.sparse_ext._sample.default
    one_for_each_layout = {
        (
            function,
            *[
                each[0]
                for each in arguments
                if type(each) is list and each and type(each[0]) is int
            ][:1],
            *[len(each) for each in arguments if type(each) is list and function in products],
        ): arguments
        for function, arguments in record.calls
    }
    for (function, *_), arguments in one_for_each_layout.items():
        constant = "_attention_backward", "_factor", "_inverse_at_entries"
        is_differentiable = not function.name().endswith(constant)
        if not is_differentiable:
            arguments = pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, arguments)
        elif "attention" in function.name():
            arguments = [each.detach().requires_grad_() for each in arguments[0]], *arguments[1:]
        fresh = [
            each.detach().clone().requires_grad_()
            if torch.is_tensor(each) and each.is_floating_point() and is_differentiable
            else each
            for each in arguments
        ]
        torch.library.opcheck(function, fresh)
