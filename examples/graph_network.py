"""GCN, GraphSAGE and GAT on mini-batches of graphs that differ in nodes and in edges."""

import argparse

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

import torch_sparse_ext as tse

FEATURES = 16


def random_graph():
    """Row i of the adjacency has the nodes that send to i. The label: do they number over four?"""
    nodes, degree = int(torch.randint(20, 60, ())), int(torch.randint(1, 9, ()))
    ends = torch.randint(nodes, (2, nodes * degree))
    adjacency = tse.RaggedSparse.from_triplets(torch.ones(nodes * degree), ends, (nodes, nodes))
    return adjacency.sign(), torch.randn(nodes, FEATURES), torch.tensor(int(degree > 4))


def collate(graphs):
    """One large graph, and a (graphs, nodes) matrix that says which node is whose."""
    adjacencies, features, labels = zip(*graphs, strict=True)
    members = [tse.to_ragged(torch.ones(1, len(x)), torch.sparse_csr) for x in features]
    batch = tse.block_diag(*adjacencies), torch.cat(features), tse.block_diag(*members)
    return batch, torch.stack(labels)


def with_self_loops(adjacency):
    """For the nodes that have none."""
    return adjacency + tse.diag((adjacency.diagonal() == 0).to(adjacency.dtype))


class GCN(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.linear = nn.Linear(inputs, outputs, bias=False)
        self.bias = nn.Parameter(torch.zeros(outputs))

    @staticmethod
    def prepare(adjacency):
        looped = with_self_loops(adjacency)
        scale = looped.sum(1).rsqrt()
        return scale[:, None] * looped * scale

    def forward(self, adjacency, x):
        return adjacency @ self.linear(x) + self.bias


class GraphSAGE(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.neighbours = nn.Linear(inputs, outputs)
        self.own = nn.Linear(inputs, outputs, bias=False)

    @staticmethod
    def prepare(adjacency):
        return adjacency

    def forward(self, adjacency, x):
        return self.neighbours(tse.matmul(adjacency, x, reduce="amax")) + self.own(x)


class GAT(nn.Module):
    HEADS = 4

    def __init__(self, inputs, outputs):
        super().__init__()
        self.linear = nn.Linear(inputs, outputs, bias=False)
        self.attention = nn.Parameter(torch.randn(self.HEADS, 2, outputs // self.HEADS) / 4)
        self.bias = nn.Parameter(torch.zeros(outputs))

    @classmethod
    def prepare(cls, adjacency):
        return with_self_loops(adjacency).expand(cls.HEADS, -1, -1)

    def forward(self, adjacency, x):
        x = self.linear(x).unflatten(1, (self.HEADS, -1)).transpose(0, 1)
        receivers, senders = (self.attention @ x.mT).unbind(1)
        # An edge's score is the sum of its ends' terms: a product of depth 2, taken at the edges.
        ones = torch.ones_like(senders)
        pairs = torch.stack([receivers, ones], 2), torch.stack([ones, senders], 1)
        scores = functional.leaky_relu(tse.masked_matmul(*pairs, adjacency), 0.2)
        return (scores.softmax(-1) @ x).transpose(0, 1).flatten(1) + self.bias


class Network(nn.Module):
    def __init__(self, layer, inputs=FEATURES, width=32, edge_dropout=0.1):
        super().__init__()
        self.layers = nn.ModuleList([layer(inputs, width), layer(width, width)])
        self.classify = nn.Linear(width, 2)
        self.edge_dropout = edge_dropout

    def forward(self, adjacency, x, members):
        if self.training and self.edge_dropout > 0:
            adjacency = adjacency.filter(torch.rand_like(adjacency.values) > self.edge_dropout)
        adjacency = self.layers[0].prepare(adjacency)
        for layer in self.layers:
            x = layer(adjacency, x).relu()
        return self.classify(tse.matmul(members, x, reduce="mean"))


def train(network, loader, epochs):
    optimizer = torch.optim.Adam(network.parameters(), lr=1e-2)
    for _ in range(epochs):
        for batch, labels in loader:
            optimizer.zero_grad()
            functional.cross_entropy(network(*batch), labels).backward()
            optimizer.step()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graphs", type=int, default=256)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--compile", action="store_true")
    options = parser.parse_args()
    torch.manual_seed(0)
    graphs = [random_graph() for _ in range(options.graphs)]
    loader = DataLoader(graphs, 8, shuffle=True, num_workers=options.workers, collate_fn=collate)
    held_out, labels = collate([random_graph() for _ in range(128)])
    for layer in (GCN, GraphSAGE, GAT):
        network = Network(layer)
        trained = (
            torch.compile(network, fullgraph=True, dynamic=True) if options.compile else network
        )
        train(trained, loader, options.epochs)
        accuracy = (network.eval()(*held_out).argmax(1) == labels).float().mean()
        print(f"{layer.__name__}: {accuracy:.0%} of new graphs are classified correctly")
