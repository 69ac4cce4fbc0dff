"""A graph network on mini-batches of graphs with different edge counts, and edge saliency."""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader

import torch_sparse_ext as tse

NODES, FEATURES = 48, 16


def random_graph():
    """An adjacency matrix, node features, and a label: whether the graph has many edges."""
    edges = int(torch.randint(40, 400, ()))
    ends = torch.randint(NODES, (2, edges))
    adjacency = tse.RaggedSparse.from_triplets(torch.rand(edges) / 4, ends, (NODES, NODES))
    return adjacency, torch.rand(NODES, FEATURES), torch.tensor(int(edges > 220))


def collate(graphs):
    adjacencies, features, labels = zip(*graphs, strict=True)
    return tse.stack(adjacencies), torch.stack(features), torch.stack(labels)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(FEATURES, FEATURES) for _ in range(2))
        self.classify = nn.Linear(FEATURES, 2)

    def forward(self, adjacency, x):
        for layer in self.layers:
            x = x + torch.tanh(layer(adjacency @ x))
        return self.classify(x.mean(1))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graphs", type=int, default=256)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    torch.manual_seed(0)
    graphs = [random_graph() for _ in range(options.graphs)]
    loader = DataLoader(graphs, 8, shuffle=True, num_workers=options.workers, collate_fn=collate)
    network = Network()
    optimizer = torch.optim.Adam(network.parameters(), lr=1e-2)
    for epoch in range(options.epochs):
        total = 0
        for adjacency, x, labels in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(network(adjacency, x), labels)
            loss.backward()
            optimizer.step()
            total += loss.item()
        print(f"epoch {epoch}: loss {total / len(loader):.3f}")

    # How much each edge of the last batch matters to the loss.
    print(adjacency)
    adjacency.values.requires_grad_()
    dense = adjacency.detach().to_dense().requires_grad_()
    for each in (adjacency, dense):
        nn.functional.cross_entropy(network(each, x), labels).backward()
    saliency = adjacency.with_values(adjacency.values.grad).to_dense()
    torch.testing.assert_close(saliency, dense.grad * (dense != 0))
    print("the gradients of the edge weights match dense")
