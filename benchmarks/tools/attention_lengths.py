"""Time and memory of a sliding window against the number of tokens, beside the peers."""

import math

import torch
from torch.nn.functional import scaled_dot_product_attention

import torch_sparse_ext as tse

from ..rows.attention import by_chunks, by_flex, operands
from ..workload import Contender
from . import measure
from .reports import print_header, print_line

WINDOW = 512
LENGTHS = (1024, 4096, 16384, 65536)
LONGEST_DENSE = 4096


def contenders(setting, tokens):
    q, k, v = qkv = operands(setting, tokens)
    mask = tse.window_mask(tokens, tokens, WINDOW, device=setting.device)
    found = {
        "attention": Contender(lambda: tse.attention(*qkv, mask)),
        "composed": Contender(
            lambda: tse.softmax(tse.masked_matmul(q, k.mT, mask, scale=0.125, fill=-math.inf)) @ v
        ),
        "loop over chunks": by_chunks(qkv, WINDOW, 128),
        "FlexAttention": by_flex(qkv, WINDOW),
    }
    if tokens <= LONGEST_DENSE:
        allowed = mask.to_dense()
        found["dense mask"] = Contender(lambda: scaled_dot_product_attention(*qkv, allowed))
    return found


def lengths(setting, rounds):
    """For each contender and length, its milliseconds and the megabytes that a call adds."""
    print_header("tokens", "contender", "time (ms)", "memory (MB)", "over the output")
    curves = {}
    for tokens in LENGTHS:
        torch.manual_seed(0)
        found = contenders(setting, tokens)
        times = measure.medians(found, setting.device, max(rounds * LENGTHS[0] // tokens, 3))
        for name, contender in found.items():
            peak, out = measure.peak_memory(contender, setting.device)
            curves.setdefault(name, {})[tokens] = times[name], peak / 2**20
            print_line(
                str(tokens),
                name,
                f"{times[name]:.1f}",
                f"{peak / 2**20:.0f}",
                f"{peak / out.nbytes:.2f}",
            )
    return curves
