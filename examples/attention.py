"""Four kinds of sparse attention, each checked against torch's dense one."""

import argparse

import torch
from torch.nn.functional import scaled_dot_product_attention

import torch_sparse_ext as tse

HEADS, KV_HEADS, WIDTH, BLOCK = 4, 2, 64, 32


def window_and_global_tokens(tokens):
    first_four = tse.block_mask(
        lambda b, h, query, key: (query < 4) | (key < 4), None, None, tokens, tokens
    )
    return tse.window_mask(tokens, tokens, before=64, after=64) | first_four


def packed_documents(tokens):
    documents = torch.randint(5, (2, tokens)).sort().values

    def is_earlier_in_the_document(b, h, query, key):
        return (documents[b, query] == documents[b, key]) & (key <= query)

    return tse.block_mask(is_earlier_in_the_document, 2, None, tokens, tokens)


def blocks_for_each_head(tokens):
    side = -(-tokens // BLOCK)
    chosen = torch.rand(HEADS, side, side) < torch.linspace(0.05, 0.5, HEADS).view(-1, 1, 1)
    chosen |= torch.eye(side, dtype=torch.bool)
    return tse.block_mask(
        lambda b, h, query, key: chosen[h, query // BLOCK, key // BLOCK],
        None,
        HEADS,
        tokens,
        tokens,
    )


def dense_attention(q, k, v, mask):
    allowed = mask.to_dense()[..., : q.shape[-2], : k.shape[-2]]
    return scaled_dot_product_attention(q, k, v, allowed, enable_gqa=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=1000)
    tokens = parser.parse_args().tokens
    torch.manual_seed(0)
    q, k, v = (
        torch.randn(2, heads, tokens, WIDTH, requires_grad=True)
        for heads in (HEADS, KV_HEADS, KV_HEADS)
    )
    for make_mask in (window_and_global_tokens, packed_documents, blocks_for_each_head):
        mask = make_mask(tokens)
        outputs = tse.attention(q, k, v, mask), dense_attention(q, k, v, mask)
        results = ((out, torch.autograd.grad(out.square().sum(), (q, k, v))) for out in outputs)
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
        print(f"{make_mask.__name__}: the output and the gradients match dense attention")

    # Decoding: the newest query against the part of a cache that is filled.
    with torch.no_grad():
        for length in range(tokens - 3, tokens + 1):
            step = q[:, :, length - 1 : length], k[:, :, :length], v[:, :, :length]
            mask = tse.window_mask(1, length, before=100)
            torch.testing.assert_close(tse.attention(*step, mask), dense_attention(*step, mask))
    print("decoding matches dense attention")
