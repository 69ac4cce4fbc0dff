"""Small layers, and their masked dense twins."""

import torch

import oracle
import torch_sparse_ext as tse
from oracle import BLOCKED, BSR


def pruned(shape, density=0.5, blocksize=(2, 2)):
    keep = torch.rand(*shape[:-2], shape[-2] // blocksize[0], shape[-1] // blocksize[1]) < density
    return torch.randn(shape) * keep.repeat_interleave(blocksize[0], -2).repeat_interleave(
        blocksize[1], -1
    )


def sparse_layer(shape=(3, 8, 6), layout=BSR, density=0.5):
    blocksize = 2 if layout in BLOCKED else None
    bias = torch.randn(shape[:-1])
    return tse.nn.SparseLinear.from_dense(
        pruned(shape, density), bias, layout=layout, blocksize=blocksize
    )


class DenseTwin(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        weight = layer.weight().detach()
        self.weight = torch.nn.Parameter(oracle.dense_of(weight).to(weight.dtype))
        self.bias = torch.nn.Parameter(layer.bias.detach().clone())
        self.mask = oracle.stored_in(weight)

    def forward(self, x):
        return x @ (self.weight * self.mask).mT + self.bias.unsqueeze(-2)
