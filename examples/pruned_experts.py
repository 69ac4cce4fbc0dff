"""Eight experts, each pruned to its own block sparsity, in one SparseLinear.

Trains them beside the masked dense layer, then saves and reloads them. With --pretrained, it
instead prunes the feed-forward weights of a small transformer, and compares memory and time.
"""

import argparse
import io
import statistics
import timeit

import torch
from torch import nn

import torch_sparse_ext as tse

BLOCK = 16
MODEL = "sentence-transformers/all-MiniLM-L6-v2"


class MaskedLinear(nn.Module):
    """What one does without sparse weights."""

    def __init__(self, weight, bias):
        super().__init__()
        self.weight, self.bias = nn.Parameter(weight.clone()), nn.Parameter(bias.clone())
        self.register_buffer("mask", (weight != 0).to(weight.dtype))

    def forward(self, x):
        return torch.baddbmm(self.bias.unsqueeze(1), x, (self.weight * self.mask).mT)


def block_norms(weight):
    return weight.unflatten(2, (-1, BLOCK)).unflatten(1, (-1, BLOCK)).norm(dim=(2, 4))


def keep_blocks(weight, keep):
    return weight * keep.repeat_interleave(BLOCK, 1).repeat_interleave(BLOCK, 2)


def pruned_weights(experts, outputs, inputs, least_sparse, most_sparse):
    shape = experts, outputs, inputs
    weight = (torch.rand(shape) + 0.1) * torch.randn(shape).sign() / inputs**0.5  # No zeros.
    norms = block_norms(weight)
    sparsities = torch.linspace(least_sparse, most_sparse, experts)
    thresholds = torch.stack([each.quantile(q) for each, q in zip(norms, sparsities, strict=True)])
    return keep_blocks(weight, norms > thresholds.view(-1, 1, 1))


def layers_of(weight):
    bias = weight.new_zeros(weight.shape[:2])
    sparse = tse.nn.SparseLinear.from_dense(weight, bias, layout=torch.sparse_bsr, blocksize=BLOCK)
    return sparse, MaskedLinear(weight, bias)


def step(layer, optimizer, x, target):
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(layer(x), target)
    loss.backward()
    optimizer.step()
    return loss.detach()


def train(features, steps):
    sparse, masked = layers_of(pruned_weights(8, features, features, 0.5, 0.95))
    print(sparse)
    x, target = torch.randn(2, 8, 64, features)
    losses = []
    for layer in (sparse, masked):
        optimizer = torch.optim.Adam(layer.parameters(), lr=1e-2)
        losses.append(torch.stack([step(layer, optimizer, x, target) for _ in range(steps)]))
    torch.testing.assert_close(*losses, rtol=1e-3, atol=0)
    print(f"loss {losses[0][0]:.3f} -> {losses[0][-1]:.3f}, as for the masked dense layer")

    file = io.BytesIO()
    torch.save(sparse.state_dict(), file)
    file.seek(0)
    reloaded, _ = layers_of(torch.zeros(8, features, features))  # Loading brings the pattern.
    reloaded.load_state_dict(torch.load(file, weights_only=True))
    assert torch.equal(reloaded(x), sparse(x))
    print(f"saved in {file.getbuffer().nbytes / 1e6:.2f} MB and reloaded")


def prune_pretrained(sparsity):
    from huggingface_hub import hf_hub_download  # pip install huggingface_hub safetensors
    from safetensors.torch import load_file

    tensors = load_file(hf_hub_download(MODEL, "model.safetensors"))
    weight = torch.stack(
        [tensors[f"encoder.layer.{i}.intermediate.dense.weight"] for i in range(6)]
    )
    norms = block_norms(weight)
    weight = keep_blocks(weight, norms > norms.quantile(sparsity))
    sparse = tse.nn.SparseLinear.from_dense(weight, layout=torch.sparse_bsr, blocksize=BLOCK)
    print(sparse)
    x = torch.randn(len(weight), 256, weight.shape[2])
    with torch.inference_mode():
        torch.testing.assert_close(sparse(x), x @ weight.mT, rtol=1e-4, atol=1e-4)
        for name, size, run in [
            ("dense", weight.nbytes, lambda: x @ weight.mT),
            ("sparse", sparse.weight().nbytes, lambda: sparse(x)),
        ]:
            seconds = statistics.median(timeit.repeat(run, number=1, repeat=15))
            print(f"{name}: {size / 1e6:.1f} MB, {seconds * 1e3:.2f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--features", type=int, default=512)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--pretrained", action="store_true", help=f"download and prune {MODEL}")
    parser.add_argument("--sparsity", type=float, default=0.9, help="for --pretrained")
    options = parser.parse_args()
    torch.manual_seed(0)
    if options.pretrained:
        prune_pretrained(options.sparsity)
    else:
        train(options.features, options.steps)
