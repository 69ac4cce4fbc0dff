"""Experts of different block sparsity, their masked dense twin, and a training step."""

import torch
from torch import nn

import torch_sparse_ext as tse

BLOCK = 16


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
