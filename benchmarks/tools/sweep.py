"""SparseLinear's speed over the fastest dense layer's, by size, tokens, sparsity and block."""

import itertools

import torch

from ..rows.layers import dense_forms, in_turn, pruned, sparse_layer
from . import measure
from .reports import print_header, print_line

SHAPES = ((256, 256), (3072, 768), (8192, 512), (1024, 8192))
BLOCKS = ((1, 1), (1, 16), (4, 4), (16, 16))
PERCENTS = (30, 50, 70, 90, 98)
TOKENS = (1, 4, 16, 64, 512)


def sweep(setting, rounds):
    """For each shape and block, a row of ratios for each sparsity."""
    torch.manual_seed(0)
    maps = {}
    print_header("weight", "block", "sparse", *(f"{tokens} tokens" for tokens in TOKENS))
    for shape, block, percent in itertools.product(SHAPES, BLOCKS, PERCENTS):
        weight, bias = pruned(shape, percent / 100, block, setting.dtype, setting.device)
        layer, ratios = sparse_layer(weight, bias, block), []
        for tokens in TOKENS:
            x = torch.randn(tokens, shape[1]).to(weight)
            forms = {"ours": layer, **dense_forms(weight, bias, tokens)}
            contenders = {name: in_turn([form], x) for name, form in forms.items()}
            contenders["ours"].run()  # The second call makes what is kept.
            times = measure.medians(contenders, setting.device, rounds)
            ours = times.pop("ours")
            ratios.append(min(times.values()) / ours)
        maps.setdefault((shape, block), []).append(ratios)
        sides = (f"{each[0]}x{each[1]}" for each in (shape, block))
        print_line(*sides, f"{percent}%", *(f"{ratio:.2f}" for ratio in ratios))
    return maps
