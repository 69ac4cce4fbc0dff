"""A mixture of eight experts, each pruned to its own block sparsity, behind a top-2 router.

One call serves all experts, whatever their numbers of tokens. It is trained beside a loop over
masked dense experts, then saved and reloaded.
"""

import argparse
import copy
import io

import torch
from torch import nn

import torch_sparse_ext as tse

EXPERTS, CHOSEN, BLOCK = 8, 2, 16


class Mixture(nn.Module):
    def __init__(self, router, up, down):
        super().__init__()
        self.router, self.up, self.down = router, up, down

    def forward(self, x):
        gates, choices = self.router(x).softmax(-1).topk(CHOSEN)
        experts, order = choices.flatten().sort(stable=True)
        self.offs = torch.searchsorted(experts, torch.arange(EXPERTS, device=x.device), right=True)
        tokens = order // CHOSEN
        out = self.down(nn.functional.gelu(self.up(x[tokens], self.offs)), self.offs)
        return torch.zeros_like(x).index_add(0, tokens, out * gates.flatten()[order, None])


class MaskedExperts(nn.Module):
    """What one does without sparse weights."""

    def __init__(self, weight, mask):
        super().__init__()
        self.weight = nn.Parameter(weight * mask)
        self.register_buffer("mask", mask)

    def forward(self, x, offs):
        parts = x.tensor_split(offs[:-1].tolist())
        return torch.cat(
            [part @ w.mT for part, w in zip(parts, self.weight * self.mask, strict=True)]
        )


def pruned(outputs, inputs):
    """A weight, and a mask of its largest blocks: from 50% of an expert's down to 10%."""
    weight = torch.randn(EXPERTS, outputs, inputs) / inputs**0.5
    norms = weight.unflatten(2, (-1, BLOCK)).unflatten(1, (-1, BLOCK)).norm(dim=(2, 4))
    pairs = zip(norms, torch.linspace(0.5, 0.9, EXPERTS), strict=True)
    keep = torch.stack([each > each.quantile(sparsity) for each, sparsity in pairs])
    return weight, keep.repeat_interleave(BLOCK, 1).repeat_interleave(BLOCK, 2)


def sparse_experts(weight, mask):
    return tse.nn.SparseLinear.from_dense(
        weight, layout=torch.sparse_bsr, blocksize=BLOCK, mask=mask
    )


def mixtures(features):
    router = nn.Linear(features, EXPERTS)
    weights = pruned(2 * features, features), pruned(features, 2 * features)
    return [
        Mixture(copy.deepcopy(router), *(kind(*each) for each in weights))
        for kind in (sparse_experts, MaskedExperts)
    ]


def train(model, x, target, steps):
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=3e-3), []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x), target)
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--features", type=int, default=256)
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    torch.manual_seed(0)
    sparse, masked = mixtures(options.features)
    x, target = torch.randn(2, 512, options.features)
    ours, theirs = (train(model, x, target, options.steps) for model in (sparse, masked))
    torch.testing.assert_close(ours, theirs, rtol=5e-3, atol=0)
    print(f"blocks by expert: {sparse.up.weight().nse.tolist()}")
    print(f"tokens by expert: {sparse.offs.diff(prepend=sparse.offs.new_zeros(1)).tolist()}")
    print(f"loss {ours[0]:.3f} -> {ours[-1]:.3f}, as for the masked dense experts")

    file = io.BytesIO()
    torch.save(sparse.state_dict(), file)
    file.seek(0)
    reloaded, _ = mixtures(options.features)  # Loading brings the pattern.
    reloaded.load_state_dict(torch.load(file, weights_only=True))
    assert torch.equal(reloaded(x), sparse(x))
    print(f"saved in {file.getbuffer().nbytes / 1e6:.2f} MB and reloaded")
