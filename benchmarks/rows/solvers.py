"""Solvers: real matrices times a vector, in their steady state, and the assembly of a mesh."""

from dataclasses import replace

import torch

import torch_sparse_ext as tse

from ..workload import Contender, Workload, row
from . import inputs
from .products import fresh, stacked
from .structure import CSR, entries

# Rows and entries of the real matrices, for generated stand-ins.
REAL = {"bcsstk13": (2003, 83_883), "cryg2500": (2500, 12_349), "zenios": (2873, 27_191)}
REPEATS = 32


def in_double(setting):
    """Solvers work in float64, unless the run asks for a 16-bit type."""
    return replace(setting, dtype=torch.float64) if setting.dtype == torch.float32 else setting


def along_a_diagonal(setting, name):
    """The matrix repeated, and a note if it is not the real one."""
    path = setting.data and setting.data / f"suitesparse/{name}.mtx"
    size, nse = REAL[name]
    if path and path.exists():
        import scipy.io

        matrix, note = scipy.io.mmread(path, spmatrix=False), ""
        indices = torch.stack([torch.as_tensor(each).long() for each in matrix.coords])
    else:
        rows, note = torch.randint(size, (nse,)), "generated pattern: no data folder"
        indices = torch.stack([rows, (rows + torch.randint(-200, 200, (nse,))) % size])
    repeats = REPEATS * setting.scale
    indices = (
        (indices[:, None] + size * torch.arange(repeats)[:, None]).flatten(1).to(setting.device)
    )
    values = inputs.randn(setting, indices.shape[1])
    return tse.RaggedSparse.from_triplets(values, indices, (size * repeats,) * 2), note


@row("A.mT @ x, random", 1, matrix_name=None, transposes=True)
def vector_product(setting, matrix_name, transposes):
    setting = in_double(setting)
    if matrix_name:
        r, note = along_a_diagonal(setting, matrix_name)
    else:
        r, note = inputs.sorted_coo(setting, (200_000 * setting.scale, 200_000), 4_000_000), ""
    r = tse.to_ragged(r, CSR, index_dtype=torch.int32)
    r = r.mT if transposes else r
    x, padded = inputs.randn(setting, r.shape[1]), r.to_padded()
    peers = {"torch": Contender(lambda: padded @ x)}
    if setting.has_scipy:
        matrix = tse.to_scipy(r)
        peers["SciPy"] = Contender(lambda: matrix @ x.numpy())
    first_call = {"first call": Contender(lambda r: r @ x, fresh(r))}
    return Workload(
        Contender(lambda: r @ x), peers, stacked, first_call, r.nbytes + x.nbytes, note=note
    )


for each in REAL:
    row(f"A @ x, {each}", 1.1, matrix_name=each, transposes=False)(vector_product)
for each in REAL:
    row(f"A.mT @ x, {each}", 1, matrix_name=each, transposes=True)(vector_product)


@row("triplets of a mesh, planned", 8, is_planned=True)
@row("triplets of a mesh", 1.5, memory_bound=None, is_planned=False)
def assembly(setting, is_planned):
    """300 x 300 elements of four nodes, each with its 16 terms."""
    across, down = 300, 300 * setting.scale
    corners = (torch.arange(down)[:, None] * (across + 1) + torch.arange(across)).view(-1, 1)
    nodes = corners + torch.tensor([0, 1, across + 2, across + 1])
    indices = (
        torch.stack([nodes.repeat_interleave(4, 1), nodes.repeat(1, 4)])
        .flatten(1)
        .to(setting.device)
    )
    setting = in_double(setting)
    values, size = inputs.randn(setting, indices.shape[1]), ((across + 1) * (down + 1),) * 2
    peers = {
        "torch": Contender(
            lambda: torch.sparse_coo_tensor(indices, values, size).coalesce().to_sparse_csr()
        )
    }
    if setting.has_scipy:
        import scipy.sparse

        arrays = values.numpy(), tuple(indices.int().numpy())
        peers["SciPy"] = Contender(lambda: scipy.sparse.coo_array(arrays, shape=size).tocsr())
    narrow = indices.int()
    if is_planned:
        plan = tse.TripletPlan(narrow, size)
        planning = {"planning": Contender(lambda: tse.TripletPlan(narrow, size)(values))}
        ours, read = Contender(lambda: plan(values)), values.nbytes + narrow[0].nbytes
        shared = plan(values).nbytes - plan(values).values.nbytes
        return Workload(ours, peers, entries, planning, read, shared_bytes=shared)
    ours = Contender(lambda: tse.RaggedSparse.from_triplets(values, narrow, size))
    return Workload(ours, peers, entries, input_bytes=values.nbytes + narrow.nbytes)
