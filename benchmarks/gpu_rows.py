"""Rows for tensor cores and a GPU's memory. They are meant for half types."""

import math

import torch
from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import torch_sparse_ext as tse

from . import inputs
from .compute_rows import by_triton, stacked
from .structure_rows import BSR, CSR
from .workload import GPU_ROWS, Contender, Workload, row

DEPTH = 128


def rows_by_block(name, blocks):
    def register(build):
        for block in blocks:
            row(f"{name}, {block}x{block}", 1, None, GPU_ROWS, block=block)(build)
        return build

    return register


def pruned_square(setting, block):
    """One matrix that is 70% sparse, with 8,192 on a side at a GPU's usual scale."""
    side = 1024 * setting.scale
    dense = inputs.filled(setting, inputs.rising_mask(1, side, side, 0.3, 0.3, block))[0]
    return dense, tse.to_ragged(dense, BSR if block > 1 else CSR, block if block > 1 else None)


def as_dense(result):
    result = result[0] if isinstance(result, list) else result
    return [result if result.layout == torch.strided else tse.to_dense(result)]


@rows_by_block("70% sparse product", (16, 32, 64, 128))
def product(setting, block):
    dense, r = pruned_square(setting, block)
    other, padded = inputs.randn(setting, 1, len(dense), len(dense) // 4), r.to_padded()
    peers = {
        "dense": Contender(lambda: dense @ other),
        **by_triton(setting, "bsr_dense_mm", [padded], other),
    }
    flops = 2 * r.values.numel() * other.shape[-1]
    return Workload(Contender(lambda: r @ other), peers, stacked, flops=flops)


@rows_by_block("70% sparse masked product", (16, 32, 64, 128))
def masked_product(setting, block):
    dense, r = pruned_square(setting, block)
    x, y = (inputs.randn(setting, len(dense), DEPTH) for _ in range(2))
    mask = dense != 0
    peers = {
        "dense, not masked": Contender(lambda: x @ y.mT),
        **by_triton(setting, "sampled_addmm", [r.to_padded()], [x], [y.mT], beta=0.0),
    }
    return Workload(
        Contender(lambda: tse.masked_matmul(x, y.mT, r)),
        peers,
        lambda result: [as_dense(result)[0] * mask],
        flops=2 * r.values.numel() * DEPTH,
    )


@rows_by_block("softmax", (1, 32))
def softmax(setting, block):
    dense, r = pruned_square(setting, block)
    scores = dense.masked_fill(dense == 0, -math.inf)
    peers = {"dense": Contender(lambda: scores.softmax(-1))}
    if block > 1:
        peers |= by_triton(setting, "bsr_softmax", [r.to_padded()])
    indices = r.nbytes - r.values.nbytes
    ours = Contender(lambda: tse.softmax(r))
    return Workload(ours, peers, as_dense, input_bytes=r.values.nbytes, shared_bytes=indices)


@rows_by_block("causal attention", (32, 128))
def attention(setting, block):
    """Forward only, with 8 heads of width 64."""
    tokens = 512 * setting.scale
    q, k, v = (inputs.randn(setting, 1, 8, tokens, 64) for _ in range(3))
    allowed = torch.ones(tokens, tokens, dtype=torch.bool, device=setting.device).tril()
    mask = tse.to_ragged(allowed.expand(1, 8, -1, -1), BSR, block)
    blocks = flex_attention.create_block_mask(
        lambda b, h, query, key: query >= key, None, None, tokens, tokens, setting.device, block
    )
    flex = torch.compile(flex_attention.flex_attention, dynamic=False)
    # Its tiles must divide the mask's blocks.
    tiles = {"BLOCK_M": block, "BLOCK_N": block} if block < 128 else None

    def flash():
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return scaled_dot_product_attention(q, k, v, is_causal=True)

    def ours():
        return tse.attention(q, k, v, mask)

    peers = {
        "FlexAttention": Contender(lambda: flex(q, k, v, block_mask=blocks, kernel_options=tiles)),
        "flash attention": Contender(flash),
    }
    return Workload(Contender(ours), peers, flops=4 * mask.values.numel() * 64)
