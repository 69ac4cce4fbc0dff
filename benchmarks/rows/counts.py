"""A large matrix of counts, such as cells by genes: 50,000 x 20,000 at 3%."""

import torch
from torch.utils.data import DataLoader, TensorDataset

import torch_sparse_ext as tse

from ..workload import Contender, Workload, row
from . import inputs
from .arrays import against
from .products import stacked

ROWS, COLUMNS, DENSITY = 50_000, 20_000, 0.03


def count_matrix(setting):
    shape = ROWS * setting.scale, COLUMNS
    cells = (
        torch.empty(int(shape[0] * COLUMNS * DENSITY * 1.01)).geometric_(DENSITY).long().cumsum(0)
    )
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


def row_variances(m):
    return m.power(2).mean(1) - m.mean(1) ** 2


def row_norms(m):
    import scipy.sparse.linalg

    return scipy.sparse.linalg.norm(m, axis=1)


@row("row norms", 2, memory_bound=None, ours=lambda r: r.norm(dim=1), theirs=row_norms)
@row(
    "row variances",
    2,
    memory_bound=None,
    ours=lambda r: r.var(1, correction=0),
    theirs=row_variances,
)
def statistic(setting, ours, theirs):
    return against(setting, ours, [count_matrix(setting)], {}, {"SciPy": theirs}, stacked)


@row("the top 10 of each row", 2, memory_bound=None)
def top(setting):
    def by_numpy(m):
        import numpy as np
        import scipy.sparse

        starts = m.indptr[:-1]
        rows = (m.data[start:end] for start, end in zip(starts, m.indptr[1:], strict=True))
        kept = (np.sort([each.argpartition(-10)[-10:] for each in rows]) + starts[:, None]).ravel()
        arrays = m.data[kept], m.indices[kept], np.arange(0, len(kept) + 1, 10)
        return scipy.sparse.csr_array(arrays, shape=m.shape)

    def sums(result):
        """Ties may go either way."""
        return stacked(result.sum(1))

    return against(
        setting, lambda r: tse.topk(r, 10), [count_matrix(setting)], {}, {"NumPy": by_numpy}, sums
    )


@row("shuffled batches of 256 rows", 1, memory_bound=None)
def batches(setting):
    """One epoch, by the manual's recipe."""
    x, labels = count_matrix(setting), torch.arange(ROWS * setting.scale)
    sampler = torch.randperm(len(x)).split(256)
    loader = DataLoader(TensorDataset(x, labels), sampler=sampler, batch_size=None)
    peers = {}
    if setting.has_scipy:
        m, y, listed = tse.to_scipy(x), labels.numpy(), [rows.numpy() for rows in sampler]
        peers["SciPy"] = Contender(lambda: [(m[rows].nnz, y[rows]) for rows in listed])
    ours = Contender(lambda: [(len(rows.values), y) for rows, y in loader])
    return Workload(ours, peers, lambda result: [torch.tensor([nse for nse, _ in result])])
