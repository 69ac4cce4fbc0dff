"""Arithmetic, reductions, indexing and joining, and graph networks made of them."""

import importlib.util

import torch
from torch.nn import functional

import torch_sparse_ext as tse
from examples import graph_network

from ..workload import Contender, Unavailable, Workload, row
from . import inputs
from .products import stacked
from .structure import CSR, entries

SIDE = 100_000


def square(setting, count):
    side = SIDE * setting.scale
    coo = inputs.sorted_coo(setting, (side, side), count)
    return tse.to_ragged(coo, CSR, index_dtype=torch.int32)


def against(setting, ours, operands, by_torch, by_scipy, comparable=entries):
    """Each function takes the operands as its library has them. torch has some in COO alone."""
    peers = {}
    for name, (layout, function) in by_torch.items() if setting.with_peers else ():
        own = [
            tse.to_sparse_coo(r) if layout == torch.sparse_coo else r.to_padded() for r in operands
        ]
        peers[name] = Contender(lambda function=function, own=own: function(*own))
    if setting.has_scipy:
        arrays = [tse.to_scipy(r) for r in operands]
        for name, function in by_scipy.items():
            peers[name] = Contender(lambda function=function: function(*arrays))
    input_bytes = sum(r.nbytes for r in operands)
    return Workload(Contender(lambda: ours(*operands)), peers, comparable, input_bytes=input_bytes)


@row("A + B", 2)
def sum_of_two(setting):
    operands = square(setting, 4_000_000), square(setting, 4_000_000)
    by_torch = {"torch": (CSR, torch.add)}
    return against(setting, torch.add, operands, by_torch, {"SciPy": lambda a, b: a + b})


@row("A @ B", 1.2)
def product_of_two(setting):
    def in_order(result):
        """The peers leave each row unsorted."""
        result = result if hasattr(result, "layout") else tse.from_scipy(result)
        return entries(tse.to_ragged(result, CSR))

    operands = square(setting, 1_000_000), square(setting, 1_000_000)
    by_torch = {"torch": (CSR, torch.matmul)}
    return against(
        setting, torch.matmul, operands, by_torch, {"SciPy": lambda a, b: a @ b}, in_order
    )


@row("column sums", 1.5, dim=0)
@row("row sums", 1.5, dim=1)
def sums(setting, dim):
    by_torch = {"torch": (CSR, lambda a: a.sum(dim, keepdim=True).to_dense().flatten())}
    by_scipy = {"SciPy": lambda a: a.sum(dim)}
    operands = [square(setting, 4_000_000)]
    return against(setting, lambda a: a.sum(dim), operands, by_torch, by_scipy, stacked)


@row("D A D", 1.5, memory_bound=None)
def scaling(setting):
    a = square(setting, 4_000_000)
    d = inputs.randn(setting, len(a))
    by_torch = {"torch COO": (torch.sparse_coo, lambda a, _: a * d[:, None] * d)}
    by_scipy = {
        "SciPy": lambda a, _: a * d.numpy()[:, None] * d.numpy(),
        "SciPy, products": lambda a, diagonal: diagonal @ a @ diagonal,
    }
    operands = a, tse.to_ragged(tse.diag(d), CSR, index_dtype=torch.int32)
    return against(setting, lambda a, _: d[:, None] * a * d, operands, by_torch, by_scipy)


@row("index_select, a tenth of the rows", 1.5)
def selection(setting):
    a = square(setting, 4_000_000)
    index = torch.randperm(len(a))[: len(a) // 10].to(setting.device)
    by_torch = {"torch COO": (torch.sparse_coo, lambda a: a.index_select(0, index).coalesce())}
    by_scipy = {"SciPy": lambda a: a[index.numpy()]}
    workload = against(setting, lambda a: a.index_select(0, index), [a], by_torch, by_scipy)
    workload.input_bytes //= 10
    return workload


def small_graphs(setting):
    """128 of them have about 5,000 nodes and 70,000 edges, with no loops."""
    graphs = []
    for nodes in torch.randint(20, 60, (128 * setting.scale,)).tolist():
        edges = (torch.rand(nodes, nodes) < 14 / (nodes - 1)).fill_diagonal_(False)
        graphs.append(tse.to_ragged(edges.to(setting.device, setting.dtype), CSR))
    return graphs


@row("block_diag of 128 graphs", 1.5)
def batching(setting):
    def by_scipy(*arrays):
        import scipy.sparse

        return scipy.sparse.block_diag(arrays, format="csr")

    return against(setting, tse.block_diag, small_graphs(setting), {}, {"SciPy": by_scipy})


@row("amax on the power-law graph, forward and backward", 1.3, memory_bound=None)
def largest_neighbour(setting):
    r = inputs.power_law_graph(setting)
    x, grad = inputs.randn(setting, len(r), 64).requires_grad_(), inputs.randn(setting, len(r), 64)

    def step(multiply):
        def run():
            out = multiply()
            return out.detach(), *torch.autograd.grad(out, x, grad)

        return Contender(run)

    padded, peers = r.to_padded(), {}
    if setting.device == "cpu":
        peers["torch"] = step(lambda: torch.sparse.mm(padded, x, "amax"))
    ours = step(lambda: tse.matmul(r, x, reduce="amax"))
    return Workload(ours, peers, lambda result: [result[0], result[1].sum(0) / 1000])


def geometric_twin(layer):
    """PyTorch Geometric's layer with the same parameters."""
    from torch_geometric import nn

    if isinstance(layer, graph_network.GraphSAGE):
        twin = nn.SAGEConv(64, 64, aggr="max")
        twin.lin_l.load_state_dict(layer.neighbours.state_dict())
        twin.lin_r.load_state_dict(layer.own.state_dict())
        return twin
    if isinstance(layer, graph_network.GCN):
        twin = nn.GCNConv(64, 64)
    else:
        twin = nn.GATConv(64, 64 // layer.HEADS, layer.HEADS)
        twin.att_dst.data, twin.att_src.data = (
            layer.attention.detach().transpose(0, 1)[:, None].clone()
        )
    twin.lin.load_state_dict(layer.linear.state_dict())
    return twin


@row("GAT training step", 4, memory_bound=None, layer=graph_network.GAT)
@row("GraphSAGE training step", 1.3, memory_bound=None, layer=graph_network.GraphSAGE)
@row("GCN training step", 3, memory_bound=None, layer=graph_network.GCN)
def network_step(setting, layer):
    """Forward and backward on a batch that is new at each call: nothing derived from it is kept."""
    graphs = [
        (graph, inputs.randn(setting, len(graph), 64), torch.tensor(0))
        for graph in small_graphs(setting)
    ]
    (adjacency, x, members), labels = graph_network.collate(graphs)
    members, labels = members.to(x), labels.to(setting.device)
    network = graph_network.Network(layer, 64, 64, edge_dropout=0).to(x)

    def step(forward, module):
        def run(*batch):
            out = forward(*batch)
            torch.autograd.grad(functional.cross_entropy(out, labels), list(module.parameters()))
            return out.detach()

        return run

    ours = Contender(step(network, network), lambda: (adjacency.clone(), x, members.clone()))
    if not setting.with_peers:
        return Workload(ours)
    from torch_geometric.nn import global_mean_pool

    twins = torch.nn.ModuleList([*map(geometric_twin, network.layers), network.classify]).to(x)
    edge_index, owners = adjacency.coordinates().flip(0), members.coordinates()[0]

    def geometric(edges, x):
        for twin in twins[:-1]:
            x = twin(x, edges).relu()
        return twins[-1](global_mean_pool(x, owners, len(labels)))

    run, padded = step(geometric, twins), adjacency.to_padded()
    peers = {"PyTorch Geometric": Contender(run, lambda: (edge_index, x))}
    if layer is not graph_network.GAT and setting.device == "cpu":
        peers["PyTorch Geometric, CSR"] = Contender(run, lambda: (padded, x))
    return Workload(ours, peers)


@row("unchanged SAGEConv, with extend_torch", 1.5, memory_bound=None, layer="SAGEConv")
@row("unchanged GCNConv, with extend_torch", 1.5, memory_bound=None, layer="GCNConv")
def unchanged_layers(setting, layer):
    """A training step of two of PyTorch Geometric's layers on a torch CSR adjacency."""
    if importlib.util.find_spec("torch_geometric") is None:
        raise Unavailable("it needs torch_geometric")
    from torch_geometric import nn

    graph = inputs.power_law_graph(setting).abs().to_padded()
    x = inputs.randn(setting, len(graph), 64)
    layers = torch.nn.ModuleList(getattr(nn, layer)(64, 64) for _ in range(2)).to(x)

    def step():
        out = layers[1](layers[0](x, graph).relu(), graph)
        torch.autograd.grad(out.square().mean(), list(layers.parameters()))
        return out.detach()

    def extended_step(handle):
        with handle:
            return step()

    ours = Contender(extended_step, lambda: (tse.extend_torch(),))
    return Workload(ours, {"without": Contender(step)})
