"""Small layers, and their masked dense twins."""

import io

import torch

import oracle
import torch_sparse_ext as tse
from oracle import BLOCKED, BSR, CSR


def pruned(shape, density=0.5, blocksize=(2, 2)):
    keep = torch.rand(*shape[:-2], shape[-2] // blocksize[0], shape[-1] // blocksize[1]) < density
    return torch.randn(shape) * keep.repeat_interleave(blocksize[0], -2).repeat_interleave(
        blocksize[1], -1
    )


def sparse_layer(shape=(3, 8, 6), layout=BSR, density=0.5, compact=False):
    blocksize = 2 if layout in BLOCKED else None
    bias = torch.randn(shape[:-1])
    return tse.nn.SparseLinear.from_dense(
        pruned(shape, density), bias, layout=layout, blocksize=blocksize, compact=compact
    )


def reloaded(thing, **options):
    file = io.BytesIO()
    torch.save(thing, file)
    file.seek(0)
    return torch.load(file, weights_only=True, **options)


def assert_same_state(module, expected):
    torch.testing.assert_close(module.state_dict(), expected, rtol=0, atol=0)


@torch.no_grad()
def prune_weights(model, density=0.5):
    """Keeps that share of the 2 x 2 blocks of every matrix but the embeddings and what is tied to
    them, and at least one.
    """
    embeddings = [each.weight for each in model.modules() if isinstance(each, torch.nn.Embedding)]
    for each in model.parameters():
        if each.dim() == 2 and not any(each is other for other in embeddings):
            rows, columns = ((size + 1) // 2 for size in each.shape)
            keep = torch.randperm(rows * columns) < max(int(density * rows * columns), 1)
            keep = keep.view(rows, columns).repeat_interleave(2, 0).repeat_interleave(2, 1)
            each.mul_(keep[: len(each), : each.shape[1]])
    return model


def layer_of(rows, **options):
    return tse.nn.SparseLinear.from_dense(torch.tensor(rows).float(), layout=CSR, **options)


def sparse_names(model):
    return [name for name, each in model.named_modules() if isinstance(each, tse.nn.SparseLinear)]


class DenseTwin(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        weight = layer.weight().detach()
        self.weight = torch.nn.Parameter(oracle.dense_of(weight).to(weight.dtype))
        self.bias = torch.nn.Parameter(layer.bias.detach().clone())
        self.mask = oracle.stored_in(weight)

    def forward(self, x):
        return x @ (self.weight * self.mask).mT + self.bias.unsqueeze(-2)
