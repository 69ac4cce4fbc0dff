"""A layer finds a sparse teacher's pattern, by pruning and regrowing while it trains.

Every few steps its smallest weights go. As many come back, where a random sample of missing weights
has the largest gradients. The NSE stays the same, and nothing is ever dense.
"""

import argparse
import copy

import torch
from torch.nn.functional import mse_loss

import torch_sparse_ext as tse


def random_matrix(side, count):
    places = torch.randint(side, (2, count))
    return tse.RaggedSparse.from_triplets(torch.randn(count), places, (side, side))


def with_largest(r, count):
    """A mask of the entries with the largest magnitudes."""
    keep = torch.zeros(len(r.values), dtype=torch.bool)
    return r.with_values(keep.index_fill_(0, r.values.abs().topk(count).indices, True))


@torch.no_grad()
def regrow(layer, optimizer, x, error, share):
    weight = layer.weight()
    nse, moving = len(weight.values), int(share * len(weight.values))
    sample = random_matrix(layer.in_features, 4 * nse)
    is_missing = tse.to_ragged(weight, sample.layout, mask=sample != 0).values == 0
    gradients = tse.masked_matmul(error.mT, x, sample.filter(is_missing))
    mask = with_largest(weight, nse - moving) | with_largest(gradients, moving)
    layer.set_pattern(mask, optimizer=optimizer)


def train(layer, teacher, steps, regrows):
    optimizer = torch.optim.Adam(layer.parameters(), lr=0.1)
    for step in range(steps):
        x = torch.randn(512, layer.in_features)
        out, target = layer(x), x @ teacher.mT
        loss = mse_loss(out, target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if regrows and step % 20 == 19 and step < 0.8 * steps:
            regrow(layer, optimizer, x, out - target, share=0.3)
    found = len((layer.weight() * teacher).values) / len(teacher.values)
    name = "regrown" if regrows else "fixed"
    print(f"{name}: loss {loss:.3f}, NSE {len(layer.weight.values)}, {found:.0%} of the pattern")
    return loss.item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--features", type=int, default=256)
    parser.add_argument("--steps", type=int, default=600)
    options = parser.parse_args()
    torch.manual_seed(0)
    side = options.features
    teacher = random_matrix(side, side**2 // 40)
    student = tse.nn.SparseLinear(random_matrix(side, side**2 // 20) * 0.1)
    fixed, regrown = (
        train(copy.deepcopy(student), teacher, options.steps, each) for each in (False, True)
    )
    assert regrown < fixed / 2
    print("regrowing beats the fixed pattern")
