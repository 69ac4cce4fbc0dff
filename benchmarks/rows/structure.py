"""Conversion, reshape, triplets and permutation. CPU peers are imported only where they run."""

import torch

import torch_sparse_ext as tse

from ..workload import Contender, Workload, row
from . import inputs

COO, CSR, CSC = torch.sparse_coo, torch.sparse_csr, torch.sparse_csc
BSR, BSC = torch.sparse_bsr, torch.sparse_bsc


def entries(result):
    """The sorted positions and the values of the nonzeros, found without our operators."""
    if isinstance(result, list):
        return [torch.cat(part, -1) for part in zip(*map(entries, result), strict=True)]
    if isinstance(result, tse.RaggedSparse):
        if result.ndim > 2:
            return entries([result[i] for i in range(len(result))])
        arrays = result.compressed_indices, result.plain_indices, result.values
        result = torch.sparse_compressed_tensor(*arrays, result.shape, layout=result.layout)
    if isinstance(result, torch.Tensor):
        result = result.to_sparse_coo().coalesce()
        indices, values = result.indices(), result.values()
    else:
        result = result if hasattr(result, "coords") else result.tocoo()
        indices = torch.stack([torch.from_numpy(index).long() for index in result.coords])
        return entries(
            torch.sparse_coo_tensor(indices, torch.from_numpy(result.data), result.shape)
        )
    return [indices[:, values != 0], values[values != 0]]


def as_scipy(s):
    """With the same arrays, so with int64 indices."""
    matrix = tse.to_scipy(s)
    matrix.has_canonical_format = True
    return matrix


def workload(ours, peers, input_bytes, beside=(), shared_bytes=0):
    peers = {name: Contender(run) for name, run in peers.items()}
    beside = {name: Contender(run) for name, run in dict(beside).items()}
    return Workload(Contender(ours), peers, entries, beside, input_bytes, shared_bytes=shared_bytes)


@row("to CSC", 6, layout=CSC)
@row("to CSR", 7, layout=CSR)
@row("to BSC", 8, layout=BSC)
@row("to BSR", 8, layout=BSR)
def conversion(setting, layout):
    blocksize = (16, 16) if layout in (BSR, BSC) else None
    density = (0.02, 0.3, 16) if blocksize else (0.01, 0.1)
    x = inputs.filled(setting, inputs.rising_mask(16, 1024, 1024, *density, scale=setting.scale))
    name = str(layout).removeprefix("torch.sparse_")
    peers = {"torch": lambda: [m.to_sparse(layout=layout, blocksize=blocksize) for m in x]}
    if setting.has_scipy and layout != BSC:
        import scipy.sparse

        make = getattr(scipy.sparse, f"{name}_array")
        options = {"blocksize": blocksize} if blocksize else {}
        peers["SciPy"] = lambda: [make(m, **options) for m in x.numpy()]
    pad, arguments = getattr(tse, f"to_sparse_{name}"), [blocksize] if blocksize else []
    beside = {"padded": lambda: pad(x, *arguments)}
    return workload(lambda: tse.to_ragged(x, layout, blocksize), peers, x.nbytes, beside)


@row("COO reshape", 4)
def coo_reshape(setting):
    shape = (25_000 * setting.scale, 40_000)
    s = inputs.sorted_coo(setting, (1000 * setting.scale, 1000, 1000), 4_000_000)
    indices, values = s.indices(), s.values()

    def by_arithmetic():
        flat = (indices[0] * 1000 + indices[1]) * 1000 + indices[2]
        rows = flat // shape[1]
        return torch.sparse_coo_tensor(
            torch.stack([rows, flat - rows * shape[1]]), values, shape, is_coalesced=True
        )

    peers = {"torch": by_arithmetic}
    if setting.has_scipy:
        import sparse as pydata

        matrix = as_scipy(s)
        array = pydata.COO(
            indices.numpy(), values.numpy(), tuple(s.shape), has_duplicates=False, sorted=True
        )
        peers |= {
            "SciPy": lambda: matrix.reshape(shape),
            "pydata/sparse": lambda: array.reshape(shape),
        }
    return workload(
        lambda: tse.reshape(s, shape), peers, indices.nbytes, shared_bytes=values.nbytes
    )


def large_csr(setting):
    return tse.to_ragged(
        inputs.sorted_coo(setting, (25_000 * setting.scale, 40_000), 4_000_000), CSR
    )


@row("CSR reshape", 4)
def csr_reshape(setting):
    r, shape = large_csr(setting), (40_000 * setting.scale, 25_000)
    padded = r.to_padded()

    def by_arithmetic():
        coo = padded.to_sparse_coo()
        flat = coo.indices()[0] * r.shape[1] + coo.indices()[1]
        indices = torch.stack([flat // shape[1], flat % shape[1]])
        return torch.sparse_coo_tensor(
            indices, coo.values(), shape, is_coalesced=True
        ).to_sparse_csr()

    peers = {"torch": by_arithmetic}
    if setting.has_scipy:
        matrix = as_scipy(r)
        peers["SciPy"] = lambda: matrix.reshape(shape).tocsr()
    beside = {"padded": lambda: tse.reshape(padded, shape)}
    shared = r.values.nbytes
    return workload(lambda: tse.reshape(r, shape), peers, r.nbytes - shared, beside, shared)


@row("triplets, 90% in one row", 1, memory_bound=3, skewed=True)
@row("triplets to CSR", 3.5, memory_bound=3, skewed=False)
def triplets(setting, skewed):
    count = 4_000_000 * setting.scale
    size = (200_000 * setting.scale, 20_000_000 * setting.scale if skewed else 200_000)
    rows, columns = (torch.randint(n, (count,)).to(setting.device) for n in size)
    if skewed:
        rows[torch.rand(count) < 0.9] = 12_345
    values = inputs.randn(setting, count).abs()
    peers = {
        "torch": lambda: torch.sparse_coo_tensor(
            torch.stack([rows, columns]), values, size
        ).to_sparse_csr()
    }
    if setting.has_scipy:
        import scipy.sparse

        peers["SciPy"] = lambda: scipy.sparse.csr_array(
            (values.numpy(), (rows.numpy(), columns.numpy())), size
        )
    input_bytes = 2 * rows.nbytes + values.nbytes
    return workload(
        lambda: tse.RaggedSparse.from_triplets(values, (rows, columns), size), peers, input_bytes
    )


@row("CSR to CSC", 2, memory_bound=3)
def csr_to_csc(setting):
    r = large_csr(setting)
    peers = {"torch": r.to_padded().to_sparse_csc}
    if setting.has_scipy:
        peers["SciPy"] = as_scipy(r).tocsc
    return workload(lambda: tse.to_ragged(r, CSC), peers, r.nbytes)


@row("CSR to BSR", 2, memory_bound=3)
def csr_to_bsr(setting):
    mask = inputs.rising_mask(16, 1024, 1024, 0.02, 0.3, 16, setting.scale)
    r = tse.to_ragged(inputs.filled(setting, mask).flatten(0, 1), CSR)
    padded = r.to_padded()
    peers = {"torch": lambda: padded.to_sparse_bsr((16, 16))}
    if setting.has_scipy:
        matrix = as_scipy(r)
        peers["SciPy"] = lambda: matrix.tobsr((16, 16))
    return workload(lambda: tse.to_ragged(r, BSR, 16), peers, r.nbytes)


@row("COO permute", 2, memory_bound=3)
def coo_permute(setting):
    """Coalesced in and coalesced out."""
    s, dims = inputs.sorted_coo(setting, (1000 * setting.scale, 1000, 1000), 4_000_000), (2, 0, 1)
    peers = {"torch": lambda: s.permute(dims).coalesce()}
    if setting.has_scipy:
        matrix = as_scipy(s)

        def by_scipy():
            result = matrix.transpose(dims)
            result.sum_duplicates()
            return result

        peers["SciPy"] = by_scipy
    return workload(lambda: tse.permute(s, dims), peers, s.indices().nbytes + s.values().nbytes)
