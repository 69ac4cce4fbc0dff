"""A large matrix of counts, such as cells by genes: 50,000 x 20,000 at 3%."""

import torch

import torch_sparse_ext as tse

from ..workload import Contender, Workload, row
from . import inputs
from .arrays import against
from .products import stacked

ROWS, COLUMNS, DENSITY = 50_000, 20_000, 0.03


def count_matrix(setting):
    shape = ROWS * setting.scale, COLUMNS
    cells = torch.empty(int(shape[0] * COLUMNS * DENSITY)).geometric_(DENSITY).long().cumsum(0)
    cells = cells[cells < shape[0] * COLUMNS].to(setting.device)
    indices = (cells // COLUMNS).int(), (cells % COLUMNS).int()
    return tse.RaggedSparse.from_triplets(inputs.randn(setting, len(cells)).abs(), indices, shape)


@row("2,000 columns by a slice", 1.5, memory_bound=None, is_slice=True)
@row("2,000 columns by index", 1.5, memory_bound=None, is_slice=False)
def columns(setting, is_slice):
    index = slice(5000, 7000) if is_slice else torch.randperm(COLUMNS)[:2000]
    by_scipy = {"SciPy": lambda m: m[:, index if is_slice else index.numpy()]}
    workload = against(setting, lambda r: r[:, index], [count_matrix(setting)], {}, by_scipy)
    workload.input_bytes //= 10 if is_slice else 2
    return workload


@row("X.mT @ U, 50 columns", 1, memory_bound=None)
def transposed_product(setting):
    """It should take at most 1.5 times as long as `X @ Q`."""
    x = count_matrix(setting)
    u, q = (inputs.randn(setting, size, 50) for size in x.shape)
    peers = {}
    if setting.has_scipy:
        matrix = tse.to_scipy(x)
        peers["SciPy"] = Contender(lambda: matrix.T @ u.numpy())
    beside = {"X @ Q": Contender(lambda: x @ q)}
    return Workload(Contender(lambda: x.mT @ u), peers, stacked, beside, flops=100 * len(x.values))
