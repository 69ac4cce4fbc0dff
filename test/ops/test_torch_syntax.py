"""torch's own spelling: on a RaggedSparse, and after extend_torch() on torch's sparse tensors."""

import warnings

import pytest
import torch
import torch._dynamo.backends.common
from torch.nn import functional
from torch.testing import assert_close

import oracle
import torch_sparse_ext as tse
from calls import as_dense, as_leaf, convert, gradient_as_dense
from expressions import CONVERSIONS, EXPRESSIONS, ON_ANY_ARRAY, ramp
from oracle import BLOCKED, BSR, COO, CSR, LAYOUTS
from peers import pytorch_geometric
from strategies import KINDS, kind_name

UNEVEN = [[[0.0, 6]], [[2, 4]]]


@pytest.fixture
def extended():
    with tse.extend_torch():
        yield


def mistake(name, s, x, stored):
    """What is wrong with one expression on `s`, which is `x`, or None."""
    function = EXPRESSIONS[name]
    x = x.clone().requires_grad_()
    expected = x * 1 if name in CONVERSIONS else function(x)
    try:
        with torch.inference_mode():
            inferred = function(s)
        tracked, leaf = as_leaf(s)
        result = function(tracked)
        assert inferred.layout == result.layout
        for each in (inferred, function(s), result):
            if each.layout != torch.strided and name != "s @ t":  # torch leaves that unsorted.
                oracle.assert_valid(each)
            assert_close(as_dense(each), expected)
        if expected.requires_grad:
            weights = torch.randn_like(expected)
            (grad,) = torch.autograd.grad(as_dense(result), leaf, weights)
            grad = gradient_as_dense(s, grad) if isinstance(s, tse.RaggedSparse) else as_dense(grad)
            assert_close(grad * stored, torch.autograd.grad(expected, x, weights)[0] * stored)
    except Exception as error:
        return f"{type(error).__name__}: {error}"[:300]
    return None


@pytest.mark.parametrize("batch", [(), (2,)], ids=["matrix", "uneven batch"])
@pytest.mark.parametrize("kind", KINDS, ids=kind_name)
def test_every_expression(device, extended, kind, batch):
    layout, is_ragged = kind
    x = torch.randn(*batch, 4, 6).double() * (torch.rand(*batch, 4, 6) < 0.6)
    x[(0,) * len(batch)][:2, :4] = 0
    s = convert(x, layout, 2 if layout in BLOCKED else None, is_ragged)
    names = ON_ANY_ARRAY if is_ragged else EXPRESSIONS
    if device == "emulated":  # torch's product for the CPU is unsorted, and a GPU would assert.
        names = [name for name in names if name != "a part of s @ t"]
    mistakes = {name: mistake(name, s, x, x != 0) for name in names}
    assert {name: text for name, text in mistakes.items() if text} == {}


def test_the_lines_that_torch_refuses(extended):
    x = torch.tensor(UNEVEN, requires_grad=True)
    s = x.to_sparse_bsr((1, 1))
    assert s.layout == BSR
    s.reshape(1, 2, 1, 2).to_dense().sum().backward()
    assert x.grad.tolist() == [[[0, 1]], [[1, 1]]]


@pytest.mark.parametrize("function", [torch.softmax, torch.log_softmax, torch.sparse.softmax])
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_softmax_is_over_the_stored_entries(extended, layout, function):
    x = torch.tensor(UNEVEN)
    expected = x.masked_fill(x == 0, -torch.inf).softmax(-1)
    expected = expected.log().nan_to_num(neginf=0) if function is torch.log_softmax else expected
    s = convert(x, layout, 1 if layout in BLOCKED else None)
    assert_close(function(s.neg().abs(), -1).to_dense(), expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda s: s + 1,
        lambda s: s == 0,
        lambda s: s.clamp(min=1),
        lambda s: 1 / s,
        lambda s: s / s,
        lambda s: torch.where(s > 0, s, 1),
        lambda s: functional.pad(s, (1, 1), value=2),
    ],
)
def test_what_would_fill_the_tensor_is_refused(extended, function):
    with pytest.raises(RuntimeError):
        function(torch.tensor(UNEVEN).to_sparse_csr())


@pytest.mark.parametrize("function", [torch.relu, torch.abs, torch.neg, torch.ceil])
@pytest.mark.parametrize("then", [lambda s: (s @ torch.ones(3, 2)).sum(), torch.sum])
def test_torchs_own_functions_of_a_batch_take_our_gradients(extended, function, then):
    x = torch.tensor([[1.5, 0, -2], [0, -3, 4]])
    dense = torch.stack([x, -x]).requires_grad_()
    s = dense.detach().to_sparse_csr().requires_grad_()
    then(function(s)).backward()
    then(function(dense)).backward()
    assert_close(s.grad.to_dense()[dense != 0], dense.grad[dense != 0])


def test_torchs_topk_names_ours(extended):
    s = torch.tensor(UNEVEN).to_sparse_csr()
    for each in (s, tse.to_ragged(s)):
        with pytest.raises((RuntimeError, TypeError), match=r"torch_sparse_ext\.topk"):
            torch.topk(each, 1)


def test_handles_nest_and_restore_torch(capfd):
    def works():
        try:
            return torch.eye(2).to_sparse().reshape(4).is_sparse
        except RuntimeError:
            return False

    def tables():
        return [torch._C._dispatch_dump_table(f"aten::{name}") for name in ("reshape", "mm", "sum")]

    before = tables()
    assert not works()
    capfd.readouterr()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        first, second = tse.extend_torch(), tse.extend_torch()
        first.remove()
        first.remove()
        assert works()
        second.remove()
    assert (works(), tables(), capfd.readouterr().err) == (False, before, "")


def test_a_linear_layer_takes_a_sparse_batch(extended):
    layer, x = torch.nn.Linear(6, 3), torch.randn(2, 4, 6).relu()
    results = [layer(each) for each in (x.to_sparse_csr(), x)]
    grads = [torch.autograd.grad(each.sin().sum(), layer.parameters()) for each in results]
    assert_close(*results)
    assert_close(*grads)


def test_sparse_gradients_of_an_embedding_train_as_before():
    def trained():
        torch.manual_seed(0)
        table = torch.nn.Embedding(9, 4, sparse=True)
        for optimizer in (torch.optim.SparseAdam, torch.optim.Adagrad, torch.optim.SGD):
            step = optimizer(table.parameters(), lr=0.1).step
            for rows in ([1, 1, 5], [5, 0]):
                table(torch.tensor(rows)).square().sum().backward()
                step()
        return table.weight, table.weight.grad._indices()

    before = trained()
    with tse.extend_torch():
        assert_close(trained(), before, rtol=0, atol=0)


def dense_program(x, w):
    y = functional.linear(x.reshape(-1, 2, 6), w).softmax(-1) @ w
    return torch.cat([y[:, :1], y.amax(1, keepdim=True)]).sum(0) + torch.einsum("ij->j", w)


@pytest.mark.integration
def test_dense_programs_are_traced_and_mapped_as_before():
    class Program(torch.nn.Module):
        def forward(self, x, w):
            return dense_program(x, w)

    def outcomes():
        torch.compiler.reset()
        graphs, inputs = [], (ramp(8, 12), ramp(3, 6))

        def keep(graph, _):
            graphs.append([str(node.target) for node in graph.graph.nodes])
            return graph

        backend = torch._dynamo.backends.common.aot_autograd(fw_compiler=keep)
        compiled = torch.compile(dense_program, backend=backend, fullgraph=True, dynamic=True)
        results = [compiled(ramp(rows, 12), inputs[1]) for rows in (8, 10)]
        results.append(torch.vmap(dense_program, (0, None))(ramp(2, 8, 12), inputs[1]))
        program = torch.export.export(Program(), inputs)
        return results, [*graphs, str(program.graph), str(program.run_decompositions().graph)]

    before = outcomes()
    with tse.extend_torch():
        during = outcomes()
    for results, graphs in (during, outcomes()):
        assert_close(results, before[0], rtol=0, atol=0)
        assert graphs == before[1]


@pytest.mark.integration
@pytest.mark.parametrize("name", ["GCNConv", "SAGEConv", "GATConv"])
def test_unchanged_layers_of_pytorch_geometric(name):
    layer = getattr(pytorch_geometric().nn, name)(5, 4)
    edges, x = (torch.rand(9, 9) < 0.3).fill_diagonal_(False), torch.randn(9, 5, requires_grad=True)

    def outcome(graph):
        out = layer(x, graph)
        return out, torch.autograd.grad(out.sin().sum(), (x, *layer.parameters()))

    expected = outcome(edges.nonzero().T.flip(0))
    with tse.extend_torch():
        assert_close(outcome(edges.float().to_sparse_csr()), expected)


@pytest.mark.parametrize("layout", [COO, CSR], ids=str)
def test_our_product_runs_where_it_is_faster(extended, layout):
    s, x = torch.eye(3).to_sparse(layout=layout), torch.ones(3, 2)
    with torch.profiler.profile() as profile:
        torch.sparse.mm(s, x), s @ x, torch.addmm(x, s, x), torch.mv(s, x[:, 0])
    assert sum(event.name.startswith("sparse_ext::product") for event in profile.events()) == 4
