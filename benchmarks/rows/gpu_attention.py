"""Causal attention at a GPU's sizes, with 8 heads, and its options."""

import torch
from torch.nn.attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention

import torch_sparse_ext as tse

from ..workload import Contender, Workload, gpu_row
from . import inputs
from .attention import HEADS, seeded, with_gradients


def by_flex(tokens, block, device):
    blocks = flex_attention.create_block_mask(
        lambda b, h, query, key: query >= key, None, None, tokens, tokens, device, block
    )
    flex = torch.compile(flex_attention.flex_attention, dynamic=False)
    # Its tiles must divide the mask's blocks.
    tiles = {"BLOCK_M": block, "BLOCK_N": block} if block < 128 else None
    return lambda *qkv: flex(*qkv, block_mask=blocks, kernel_options=tiles)


@gpu_row("attention with dropout", dropout_p=0.1)
@gpu_row("attention with a bias", has_bias=True)
@gpu_row("attention in float32, with backward", dtype=torch.float32, has_backward=True)
@gpu_row("attention in float32", dtype=torch.float32)
@gpu_row("attention of width 256", width=256)
@gpu_row("attention of width 128", width=128)
@gpu_row("attention of width 80", width=80)
@gpu_row("attention with backward, 128x128", block=128, has_backward=True)
@gpu_row("attention with backward, 32x32", has_backward=True)
@gpu_row("attention against FlexAttention, 128x128", block=128, with_flex=True)
@gpu_row("attention against FlexAttention, 32x32", with_flex=True)
def attention(
    setting,
    block=32,
    width=64,
    dtype=None,
    with_flex=False,
    has_backward=False,
    has_bias=False,
    dropout_p=0.0,
):
    tokens, dtype = 1024 * setting.scale, dtype or setting.dtype
    qkv = [torch.randn(1, HEADS, tokens, width, dtype=dtype) for _ in range(3)]
    mask = tse.window_mask(tokens, tokens, tokens, blocksize=block, device=setting.device)
    bias, dense_mask = None, {"is_causal": True}
    if has_bias:
        bias = inputs.randn(setting, 1, 1, tokens, tokens)
        dense_mask = {"attn_mask": bias.masked_fill(~mask.to_dense(), -torch.inf)}

    def contender(attend):
        return Contender(
            seeded(with_gradients, attend, qkv) if has_backward else lambda: [attend(*qkv)]
        )

    def by_torch(*qkv):
        return scaled_dot_product_attention(*qkv, dropout_p=dropout_p, **dense_mask)

    peers = {"scaled_dot_product_attention": contender(by_torch)}
    if with_flex and setting.with_peers:
        peers["FlexAttention"] = contender(by_flex(tokens, block, setting.device))
    return Workload(
        contender(lambda *qkv: tse.attention(*qkv, mask, bias=bias, dropout_p=dropout_p)),
        peers,
        lambda result: [] if dropout_p else result,  # Each draws its own numbers.
        flops=(12 if has_backward else 4) * mask.values.numel() * HEADS * width,
    )
