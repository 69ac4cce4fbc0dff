"""The density at which dense bmm wins."""

import itertools

import torch

import torch_sparse_ext as tse

from . import inputs, measure, reports
from .workload import Contender

DENSITIES = (0.01, 0.03, 0.1, 0.2, 0.3, 0.45, 0.6, 0.8, 1.0)
BLOCKS = (1, 2, 4, 8, 16, 32)


def crossover(setting, rounds):
    """Dense time over ours, by block size and density: (8, 1024, 1024) @ (8, 1024, 256)."""
    other = inputs.randn(setting, 8, 1024, 256)

    def speedup(block, density):
        dense = inputs.filled(setting, inputs.rising_mask(8, 1024, 1024, density, density, block))
        r = tse.to_ragged(dense, *((torch.sparse_bsr, block) if block > 1 else (torch.sparse_csr,)))
        pair = {"ours": Contender(lambda: r @ other), "dense": Contender(lambda: dense @ other)}
        times = measure.medians(pair, setting.device, rounds)
        return times["dense"] / times["ours"]

    curves = {}
    reports.print_header("block", "dense bmm wins from", "speed-up at 10%", "at 100%")
    for block in BLOCKS:
        curve = curves[block] = [speedup(block, density) for density in DENSITIES]
        crossings = [
            low + (high - low) * (1 - 1 / before) / (1 / after - 1 / before)
            for (low, before), (high, after) in itertools.pairwise(
                zip(DENSITIES, curve, strict=True)
            )
            if before >= 1 > after
        ]
        point = f"{crossings[0]:.0%}" if crossings else "never" if curve[-1] >= 1 else "always"
        reports.print_line(
            f"{block}x{block}", point, f"{curve[DENSITIES.index(0.1)]:.1f}", f"{curve[-1]:.2f}"
        )
    return curves
