import math
import operator

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import torch_sparse_ext as tse
from calls import ComponentCalls, as_leaf, component_names
from layers import sparse_layer
from oracle import BSC, BSR, COO, CSC, CSR
from strategies import every_kind, name_of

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


def assert_same_as_eager(compiled, function, case):
    r, values = as_leaf(case.build(exact=False))
    x = torch.randn(SHAPE, requires_grad=True)
    actual, expected = compiled(r, x), function(r, x)
    assert_close(actual, expected)
    assert_close(
        *(torch.autograd.grad(out.sin().sum(), (values, x)) for out in (actual, expected)),
        rtol=1e-4,
        atol=1e-4,
    )


@pytest.mark.parametrize("case", RAGGED, ids=name_of)
@pytest.mark.parametrize("function", [attention, shapes, conversions, triplets, batches])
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


@pytest.mark.parametrize(
    "multiply", [lambda a, b: a @ b, operator.imatmul, torch.matmul, tse.matmul]
)
@pytest.mark.parametrize("order", [1, -1])
def test_operands_keep_their_order(multiply, order):
    r, x = RAGGED[0].build(), torch.randn(SHAPE)
    compiled = torch.compile(lambda a, b: multiply(a, b), backend="eager", fullgraph=True)
    assert_close(compiled(*(r, x)[::order]), torch.matmul(*(r.to_dense(), x)[::order]))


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
                sum(f(r, x) for f in (attention, shapes, conversions, triplets, batches))
                .sin()
                .sum()
            )
            sum(
                grad.sum() for grad in torch.autograd.grad(loss, (values, x), create_graph=True)
            ).backward()
            tse.to_dense(tse.reshape(tse.to_sparse_coo(r.detach().to_padded()), (-1,), layout=COO))
            tse.to_sparse_csr(x.detach().relu(), nse=64)
    assert {function.name() for function, _ in record.calls} == component_names("CPU")
    one_for_each_layout = {
        (
            function,
            *[
                each[0]
                for each in arguments
                if type(each) is list and each and type(each[0]) is int
            ][:1],
        ): arguments
        for function, arguments in record.calls
    }
    for (function, *_), arguments in one_for_each_layout.items():
        fresh = [
            each.detach().clone().requires_grad_()
            if torch.is_tensor(each) and each.is_floating_point()
            else each
            for each in arguments
        ]
        torch.library.opcheck(function, fresh)
