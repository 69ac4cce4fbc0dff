"""Each example checks itself against its dense version. Here they run at a small size."""

import importlib
import runpy
import sys

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import torch_sparse_ext as tse
from devices import ROOT
from peers import pytorch_geometric

pytestmark = pytest.mark.integration


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.syspath_prepend(ROOT / "examples")
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("command", "verdict"),
    [
        ("demo", "reshape and backward match dense"),
        ("pruned_experts --features 64 --steps 3", "and reloaded"),
        ("prune_and_regrow --features 48 --steps 300", "regrowing beats the fixed pattern"),
        ("attention --tokens 150", "decoding matches dense attention"),
        ("graph_network --graphs 20 --epochs 1", "GAT: "),
        ("finite_elements --side 10", "the fitted conductivity is 5.000"),
        ("mesh --around 24", "matches a finite difference"),
        ("gaussian_field --side 20", "at least as likely as the truth"),
        ("jacobian --side 6", "Jacobian matches"),
    ],
)
def test_example(run, command, verdict):
    assert verdict in run(*command.split())


def test_the_language_model(run, tmp_path):
    transformers, tokenizers = map(pytest.importorskip, ("transformers", "tokenizers"))
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(9)}, "w0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template="w3")
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=9, num_hidden_layers=1, **sizes)
    for each in (tokenizer, transformers.LlamaForCausalLM(config)):
        each.save_pretrained(tmp_path)
    assert run("language_model", "--model", tmp_path, "--tokens", 3).count("the same output") == 2
    assert "both back ends" in run(
        "attention", "--tokens", 40, "--model", tmp_path, "--model-tokens", 50
    )


@pytest.fixture
def graph_network(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return importlib.import_module("examples.graph_network")


LAYERS = ["GCN", "GraphSAGE", "GAT"]


@pytest.mark.parametrize("layer", LAYERS)
def test_a_graph_network_compiles_once_for_all_sizes(graph_network, layer):
    torch.compiler.reset()
    backend, network = (
        CompileCounterWithBackend("aot_eager"),
        graph_network.Network(getattr(graph_network, layer)),
    )
    compiled = torch.compile(network, backend=backend, fullgraph=True)
    for count in range(3, 8):
        batch, _ = graph_network.collate([graph_network.random_graph() for _ in range(count)])
        results = []
        for each in (network, compiled):
            with torch.random.fork_rng():
                out = each(*batch)
            results.append((out, torch.autograd.grad(out.square().sum(), [*network.parameters()])))
        torch.testing.assert_close(*results)
    assert backend.frame_count <= 2


@pytest.mark.parametrize("layer", LAYERS)
def test_a_graph_layer_matches_pytorch_geometric(graph_network, layer):
    pytorch_geometric()
    from benchmarks.rows.arrays import geometric_twin

    edges = torch.rand(30, 30) < 0.1
    edges[0, 0] = True
    adjacency, ours = (
        tse.to_ragged(edges.float(), torch.sparse_csr),
        getattr(graph_network, layer)(64, 64),
    )
    x = torch.randn(30, 64, requires_grad=True)
    outputs = ours(ours.prepare(adjacency), x), geometric_twin(ours)(x, edges.nonzero().T.flip(0))
    torch.testing.assert_close(*((out, torch.autograd.grad(out.sin().sum(), x)) for out in outputs))


@pytest.mark.parametrize("layer", LAYERS)
def test_a_graph_layer_keeps_a_half_type(graph_network, layer):
    adjacency, x, _ = graph_network.random_graph()
    full = getattr(graph_network, layer)(x.shape[1], 8)
    expected = full(full.prepare(adjacency), x)
    half = full.half()
    actual = half(half.prepare(adjacency.half()), x.half())
    torch.testing.assert_close(actual, expected.half(), rtol=0.01, atol=0.01)


def test_demo_takes_pattern_files(run, tmp_path):
    (tmp_path / "a.smtx").write_text("2, 4, 1\n0 1 1\n3\n")
    (tmp_path / "b.smtx").write_text("2, 4, 2\n0 1 2\n0 2\n")
    assert "NSE per matrix: [1, 2]" in run("demo", tmp_path / "a.smtx", tmp_path / "b.smtx")


@pytest.mark.parametrize(
    "text",
    [
        "",
        "2, 4, 1\n0 1 1\n4\n",
        "2, 4, 1\n0 1 1\n-1\n",
        "2, 4, 2\n0 1 2\n3\n",
        "2, 4, 1\n0 1\n3\n",
        "2, 4, 1\n1 2 2\n3\n",
    ],
)
def test_demo_refuses_a_damaged_file(run, tmp_path, text):
    (tmp_path / "a.smtx").write_text(text)
    with pytest.raises(SystemExit, match=r"cannot read .*a\.smtx"):
        run("demo", tmp_path / "a.smtx")
