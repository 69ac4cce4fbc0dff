"""Seeded inputs for the rows."""

import torch

import torch_sparse_ext as tse
from examples.smtx import read_mask

from ..workload import Unavailable

# The entries of the six pruned layers, for generated stand-ins.
PRUNED_NSE = (58_872, 19_051, 19_537, 21_054, 20_900, 16_100)


def rising_mask(batch, rows, columns, low, high, block=1, scale=1):
    """Density rises evenly from `low` to `high` across the batch, which `scale` repeats."""
    density = torch.linspace(low, high, batch).repeat(scale).view(-1, 1, 1)
    mask = torch.rand(batch * scale, rows // block, columns // block) < density
    return mask.repeat_interleave(block, 1).repeat_interleave(block, 2) if block > 1 else mask


def mask_by_head(setting):
    """For 8 heads of 2,048 tokens: the diagonal, and 2% to 20% of the 32x32 blocks."""
    blocks = rising_mask(8, 64, 64, 0.02, 0.2, scale=setting.scale) | torch.eye(
        64, dtype=torch.bool
    )
    return blocks.repeat_interleave(32, 1).repeat_interleave(32, 2).to(setting.device)


def cache_of(output):
    """What a model has read, to decode from."""
    if getattr(output, "cache", None) is None:
        raise Unavailable("it needs a newer transformers, whose models return a `cache`")
    return output.cache


def randn(setting, *shape):
    return torch.randn(shape).to(setting.device, setting.dtype)


def filled(setting, mask):
    return (torch.rand(mask.shape).add_(0.5).mul_(mask)).to(setting.device, setting.dtype)


def pruned_layers(setting):
    """The dense (6, 2048, 512) batch, and a note if it is not the real one."""
    files = sorted(setting.data.glob("dlmc/*ffn_conv1*")) if setting.data else []
    if files:
        mask, note = torch.stack([read_mask(file) for file in files]), ""
    else:
        mask = torch.stack([torch.rand(2048, 512) < nse / (2048 * 512) for nse in PRUNED_NSE])
        note = "generated pattern: no data folder"
    return filled(setting, mask.repeat(setting.scale, 1, 1)), note


def sorted_coo(setting, shape, count):
    cells = torch.randint(torch.Size(shape).numel(), (count * setting.scale,)).unique()
    indices = torch.stack(torch.unravel_index(cells, shape)).to(setting.device)
    return torch.sparse_coo_tensor(indices, randn(setting, len(cells)), shape, is_coalesced=True)


def power_law_graph(setting, nodes=100_000, edges=2_000_000):
    """Degrees fall as rank^-0.8 on both ends of the edges, in shuffled node order."""
    nodes, edges = nodes * setting.scale, edges * setting.scale
    ends = [
        torch.randperm(nodes)[(torch.rand(edges).double() ** 5 * nodes).long()] for _ in range(2)
    ]
    ends = [end.to(setting.device) for end in ends]
    return tse.RaggedSparse.from_triplets(randn(setting, edges), ends, (nodes, nodes))
