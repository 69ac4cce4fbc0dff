"""Causal attention with a different block mask for each head, checked against torch's."""

import argparse
import math

import torch
from torch.nn.functional import scaled_dot_product_attention

import torch_sparse_ext as tse

HEADS, WIDTH, BLOCK = 4, 64, 32


def allowed_pairs(tokens):
    """Each head sees its own block, and its own share of the earlier ones."""
    side = tokens // BLOCK
    density = torch.linspace(0.05, 0.5, HEADS).view(-1, 1, 1)
    blocks = (torch.rand(HEADS, side, side) < density) | torch.eye(side, dtype=torch.bool)
    return blocks.repeat_interleave(BLOCK, 1).repeat_interleave(BLOCK, 2).tril()


def attention(q, k, v, mask):
    # The diagonal blocks hold False above the diagonal, and those places get `fill`.
    scores = tse.masked_matmul(q, k.mT, mask, scale=q.shape[-1] ** -0.5, fill=-math.inf)
    return tse.softmax(scores) @ v


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=1024, help=f"a multiple of {BLOCK}")
    tokens = parser.parse_args().tokens
    torch.manual_seed(0)
    allowed = allowed_pairs(tokens)
    mask = tse.to_ragged(allowed, torch.sparse_bsr, BLOCK)
    print(mask)

    # The heads' masks broadcast over a batch of two sequences.
    q, k, v = (torch.randn(2, HEADS, tokens, WIDTH, requires_grad=True) for _ in range(3))
    results = [
        (out, *torch.autograd.grad(out.square().sum(), (q, k, v)))
        for out in (attention(q, k, v, mask), scaled_dot_product_attention(q, k, v, allowed))
    ]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    print("the output and the gradients match dense attention")
