"""The manual's recipes for graphs, as it prints them, against PyTorch Geometric."""

import re

import pytest
import torch
from torch.testing import assert_close

import torch_sparse_ext as tse
from devices import ROOT
from peers import pytorch_geometric

geometric = pytorch_geometric()
utils = geometric.utils

NODES, EDGES = 6, 24  # Enough for repeated edges and self-loops.
SECTION = (ROOT / "docs/coming-from.md").read_text().split("## PyTorch Geo")[1].split("\n## ")[0]
DROPOUT = "dropout_edge(edge_index, p)"


def recipes():
    """For each row of the table, its first code in each column."""
    return dict(re.findall(r"^\| `([^`]+)`[^|]*\| `([^`]+)`", SECTION, re.MULTILINE))


def adjacency(edge_index, weights=None, size=NODES):
    weights = torch.ones(edge_index.shape[1]) if weights is None else weights
    return torch.sparse_coo_tensor(edge_index.flip(0), weights, (size, size)).to_dense()


def example():
    edge_index = torch.randint(NODES - 1, (2, EDGES))
    names = {"torch": torch, "tse": tse, "n": NODES, "edge_index": edge_index, "p": 0.5}
    names |= {"weights": torch.rand(EDGES) + 1, "scores": torch.randn(EDGES)}
    names |= {"x": torch.randn(NODES, 3), "nodes": torch.tensor([3, 0, 2]), "d": torch.rand(NODES)}
    names |= {"batch": torch.tensor([0, 0, 1, 1, 1, 2]), "graphs": 3}
    names["a"] = eval(recipes()["edge_index"], names)
    names["into"] = eval(re.search(r"`into = ([^`]+)`", SECTION)[1], names)
    return names | {"adjacencies": [names["a"]] * 2}


def batched(edge_index, weights, **_):
    graph = geometric.data.Data(edge_index=edge_index, weights=weights, num_nodes=NODES)
    both = geometric.data.Batch.from_data_list([graph, graph])
    return adjacency(both.edge_index, both.weights, 2 * NODES)


def aggregated(reduce):
    return lambda edge_index, x, **_: geometric.nn.SimpleConv(reduce)(x, edge_index)


def remaining_loops(edge_index, weights, **_):
    merged = utils.coalesce(edge_index, weights)  # It would keep one of a repeated loop.
    return adjacency(*utils.add_remaining_self_loops(*merged, num_nodes=NODES))


THEIRS = {
    "edge_index": lambda edge_index, weights, **_: (
        utils.to_dense_adj(edge_index, edge_attr=weights, max_num_nodes=NODES)[0].T
    ),
    "adj_t.coo()": lambda edge_index, **_: utils.coalesce(edge_index.flip(0)),
    "Batch.from_data_list(graphs)": batched,
    "add_self_loops(edge_index, weights)": lambda edge_index, weights, **_: adjacency(
        *utils.add_self_loops(edge_index, weights, num_nodes=NODES)
    ),
    "add_remaining_self_loops(edge_index, weights)": remaining_loops,
    "degree(edge_index[1])": lambda edge_index, **_: utils.degree(edge_index[1], NODES),
    "sum(adj_t, dim=1)": lambda edge_index, weights, **_: utils.scatter(
        weights, edge_index[1], dim_size=NODES
    ),
    "d[row] * weights * d[col]": lambda edge_index, weights, d, **_: adjacency(
        edge_index, d[edge_index[0]] * weights * d[edge_index[1]]
    ),
    'aggr="add"': lambda edge_index, weights, x, **_: geometric.nn.SimpleConv()(
        x, edge_index, weights
    ),
    'aggr="max"': aggregated("max"),
    'aggr="mean"': aggregated("mean"),
    "softmax(scores, edge_index[1])": lambda edge_index, scores, **_: utils.softmax(
        scores, edge_index[1]
    ),
    "subgraph(nodes, edge_index, relabel_nodes=True)": lambda edge_index, weights, nodes, **_: (
        adjacency(*utils.subgraph(nodes, edge_index, weights, True, NODES), size=len(nodes))
    ),
    "adj_t @ adj_t": lambda edge_index, weights, **_: adjacency(edge_index, weights).matrix_power(
        2
    ),
    "global_mean_pool(x, batch)": lambda x, batch, **_: geometric.nn.global_mean_pool(x, batch),
}


@pytest.mark.parametrize("theirs", THEIRS)
def test_a_recipe(theirs):
    names = example()
    assert_close(eval(recipes()[theirs], names).to_dense(), THEIRS[theirs](**names))


def test_dropping_edges():
    names = example()
    kept, whole = (each.to_dense() for each in (eval(recipes()[DROPOUT], names), names["a"]))
    assert ((kept == whole) | (kept == 0)).all()
    assert 0 < kept.count_nonzero() < whole.count_nonzero()


def test_every_recipe_is_tested():
    assert set(recipes()) == {*THEIRS, DROPOUT}
