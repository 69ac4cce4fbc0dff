"""tse.linalg in float64. Peers that are not installed are named in each row's note."""

import time

import numpy as np
import scipy.io
import scipy.sparse.linalg
import torch

import torch_sparse_ext as tse
from examples.mesh import Surface, torus

from ..tools import measure
from ..workload import Contender, Unavailable, Workload, row
from . import direct_peers
from .direct_peers import PEERS, is_installed
from .structure import CSR

SMOOTHING_TIME = 1e-4


def timed(run, prepare=tuple):
    """Each peer has its own threads, which spin for a while after a call. So a contender waits for
    those to sleep, and wakes its own with a call that is not timed."""

    def warmed_up():
        time.sleep(0.21)
        run(*prepare())
        return prepare()

    return Contender(run, warmed_up)


def as_tensors(result):
    parts = result if isinstance(result, list | tuple) else [result]
    return [torch.as_tensor(each).detach() for each in parts]


def lacking(*modules):
    missing = [module for module in modules if not is_installed(module)]
    return f"not installed: {', '.join(missing)}" if missing else ""


def notes(*parts):
    return "; ".join(filter(None, parts))


def on_the_cpu(setting):
    if setting.device != "cpu":
        raise Unavailable("direct factorizations are for the CPU")


def grid(*sides):
    """The Laplacian with a fixed boundary."""
    matrix = None
    for side in sides:
        line = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
        matrix = line if matrix is None else scipy.sparse.kronsum(matrix, line, format="csr")
    matrix.eliminate_zeros()
    return tse.to_ragged(matrix, CSR)


def bunny(setting):
    """Its vertices that faces use, its Surface, and a note if it is not the real one."""
    path = setting.data and setting.data / "meshes/stanford-bunny.obj"
    if not (path and path.exists()):
        vertices, faces = torus(324, 108)
        return vertices / 16, Surface(faces, len(vertices)), "generated mesh: no data folder"
    lines = [line.split() for line in path.read_text().splitlines()]
    points, faces = (np.array([x[1:4] for x in lines if x[:1] == [kind]], float) for kind in "vf")
    used, faces = torch.from_numpy(faces).long().unique(return_inverse=True)
    return torch.from_numpy(points)[used - 1], Surface(faces, len(used)), ""


def definite(setting, name):
    if name != "the bunny":
        side = int(name[:2])
        return grid(side * setting.scale, side, side), ""
    vertices, surface, note = bunny(setting)
    halves, sums, mass = surface.weights(vertices)
    off_diagonal = -SMOOTHING_TIME * halves
    return surface.plan(torch.cat([off_diagonal, off_diagonal, mass + SMOOTHING_TIME * sums])), note


def factor_notes(A, matrix, factor):
    peak, _ = measure.peak_memory(Contender(lambda: tse.linalg.cholesky(A)), "cpu")
    entries = f"{factor.nse / 1e6:.2f}M entries"
    if is_installed("sksparse"):
        entries += f", {factor.nse / direct_peers.least_entries(matrix):.2f} of AMD's or METIS's"
    return f"{entries}; peak memory {peak / (8 * factor.nse):.2f} of their bytes"


def direct(setting, matrix_name, phase):
    on_the_cpu(setting)
    A, note = definite(setting, matrix_name)
    b, matrix = torch.randn(A.shape[0], dtype=torch.float64), tse.to_scipy(A)
    factor, peers = tse.linalg.cholesky(A), {}
    # SuperLU takes minutes on the largest grid, and cannot keep an analysis.
    kinds = {key: kind for key, kind in PEERS.items() if key != "splu" or factor.nse < 1e7}
    for key, kind in kinds.items():
        if not (setting.with_peers and is_installed(kind.module)):
            continue
        stored = kind.stored(matrix)
        solver = kind(stored)

        def run(kind=kind, stored=stored, solver=solver):
            if phase == "values":
                solver.refactor(stored)
            return (kind(stored) if phase == "all" else solver).solve(b.numpy())

        peers[key] = timed(run)
    ours = {
        "all": timed(lambda A: tse.linalg.solve(A, b), lambda: [A.clone()]),
        "values": timed(lambda: tse.linalg.solve(A, b)),
        "solve": timed(lambda: factor.solve(b)),
    }[phase]
    figures = factor_notes(A, matrix, factor) if phase == "values" else ""
    note = notes(figures, note, lacking("pypardiso", "sksparse"))
    return Workload(ours, peers, as_tensors, note=note, tolerance=1e-8)


for title, phase, targets in (
    ("order, factor and solve", "all", (1.1, 1, 0.9)),
    ("new values on a known pattern", "values", (1, 0.9, 0.9)),
    ("one more solve", "solve", (1.3, 1.3, 1.3)),
):
    for name, target in zip(("the bunny", "30^3", "50^3"), targets, strict=True):
        row(f"{title}: {name}", target, None, matrix_name=name, phase=phase)(direct)


@row("solve bayer10, by LU", 1, None)
def unsymmetric(setting):
    on_the_cpu(setting)
    path = setting.data and setting.data / "suitesparse/bayer10.mtx"
    if not (path and path.exists()):
        raise Unavailable("no data folder")
    matrix = scipy.io.mmread(path, spmatrix=False).tocsc()
    A = tse.to_ragged(matrix, CSR)
    b = A @ torch.ones(A.shape[0], dtype=torch.float64)
    return Workload(
        timed(lambda A: tse.linalg.solve(A, b), lambda: [A.clone()]),
        {"splu": timed(lambda: scipy.sparse.linalg.splu(matrix).solve(b.numpy()))},
        lambda x: [A @ torch.as_tensor(x)],  # The matrix is too ill-conditioned to compare x.
        {"on a known pattern": timed(lambda: tse.linalg.solve(A, b))},
        tolerance=1e-10,
    )


class SolveBySplu(torch.autograd.Function):
    """What users write by hand, for a symmetric matrix."""

    @staticmethod
    def forward(context, values, like, b):
        matrix = tse.to_scipy(like.with_values(values.detach()))
        context.solver = direct_peers.SuperLu(matrix.T)
        context.indices = [torch.from_numpy(each).long() for each in matrix.tocoo().coords]
        x = torch.from_numpy(context.solver.solve(b.detach().numpy()))
        context.save_for_backward(x)
        return x

    @staticmethod
    def backward(context, grad):
        adjoint = torch.from_numpy(context.solver.solve(grad.numpy()))
        (x,), (rows, columns) = context.saved_tensors, context.indices
        return -(adjoint[rows] * x[columns]).sum(1), None, adjoint


def by_torch_sla(A, b):
    import torch_sla

    rows, columns = (
        torch.from_numpy(each).long() for each in tse.to_scipy(A.detach()).tocoo().coords
    )
    return torch_sla.SparseTensor(A.values, rows, columns, tuple(A.shape)).solve(b)


@row("smoothing the bunny, with backward", 4, None)
def smoothing(setting):
    on_the_cpu(setting)
    vertices, surface, note = bunny(setting)

    def by(solve):
        def run():
            leaf = vertices.clone().requires_grad_()
            halves, sums, mass = surface.weights(leaf)
            weights = -SMOOTHING_TIME * halves
            A = surface.plan(torch.cat([weights, weights, mass + SMOOTHING_TIME * sums]))
            x = solve(A, mass[:, None] * leaf)
            return x, torch.autograd.grad(x.square().sum(), leaf)[0]

        return timed(run)

    peers = {"splu in a function": by(lambda A, b: SolveBySplu.apply(A.values, A.detach(), b))}
    if is_installed("torch_sla"):
        peers["torch-sla"] = by(by_torch_sla)
    unanalysed = {"with a new analysis": by(lambda A, b: tse.linalg.solve(A.clone(), b))}
    note = notes(note, lacking("torch_sla"))
    return Workload(by(tse.linalg.solve), peers, as_tensors, unanalysed, note=note)


@row("slogdet with its gradient, 200^2", 1, None)
def determinant(setting):
    on_the_cpu(setting)
    A = grid(200 * setting.scale, 200)
    leaf = A.values.clone().requires_grad_()

    def ours():
        logarithm = tse.linalg.slogdet(A.with_values(leaf)).logabsdet
        return logarithm, torch.autograd.grad(logarithm, leaf)

    def factor_four_times():
        return [tse.linalg.slogdet(A).logabsdet for _ in range(4)]

    peers = {"4 of our factorizations": Contender(factor_four_times)}
    return Workload(Contender(ours), peers, lambda result: as_tensors(result[0]))


def random_mesh(size):
    """The graph of some points' Delaunay triangles, as a definite matrix."""
    import scipy.spatial

    corners = torch.from_numpy(scipy.spatial.Delaunay(torch.rand(size, 2)).simplices).long()
    i, j = corners.flatten(), corners.roll(1, 1).flatten()
    weights = torch.rand(len(i), dtype=torch.float64)
    values = torch.cat([-weights, -weights, 1.01 * weights, 1.01 * weights])
    return tse.RaggedSparse.from_triplets(
        values, [torch.cat([i, j, i, j]), torch.cat([j, i, i, j])], (size, size)
    )


@row("256 systems with their own patterns, with backward", 5, None)
def many_systems(setting):
    on_the_cpu(setting)
    A = tse.stack([random_mesh(500) for _ in range(256 * setting.scale)])
    b = torch.randn(*A.shape[:-1], 1, dtype=torch.float64)
    singles = [each.clone() for each in A]

    def ours(A):
        leaf = A.values.requires_grad_()
        x = tse.linalg.solve(A, b)
        return x, torch.autograd.grad(x.sum(), leaf)[0]

    def by_splu():
        leaves = [each.values.detach().requires_grad_() for each in singles]
        x = torch.stack(list(map(SolveBySplu.apply, leaves, singles, b)))
        return x, torch.cat(torch.autograd.grad(x.sum(), leaves))

    def dense(matrices):
        x = torch.linalg.solve(matrices.requires_grad_(), b)
        return x, torch.autograd.grad(x.sum(), matrices)[0]

    peers = {"a loop over splu": timed(by_splu), "dense": timed(dense, lambda: [A.to_dense()])}
    known = {"on known patterns": timed(ours, lambda: [A.with_values(A.values.clone())])}
    fresh = timed(ours, lambda: [A.clone()])
    return Workload(fresh, peers, lambda result: as_tensors(result[0]), known, tolerance=1e-8)


@row("cg with amg, 50^3", 3, None, preconditioner="amg")
@row("cg with Jacobi, 50^3", 2.5, None, preconditioner="jacobi")
def conjugate_gradients(setting, preconditioner):
    with torch.device("cpu"):
        on_host = grid(50 * setting.scale, 50, 50)
    A, matrix = on_host.to(setting.device), tse.to_scipy(on_host)
    matrix = scipy.sparse.csr_array(
        (matrix.data, matrix.indices.astype("i4"), matrix.indptr.astype("i4"))
    )
    b = torch.randn(A.shape[0], dtype=torch.float64)
    given, peers = b.cpu().numpy(), {}

    def by_scipy():
        weights = 1 / matrix.diagonal()
        jacobi = scipy.sparse.linalg.LinearOperator(matrix.shape, lambda r: r * weights)
        return scipy.sparse.linalg.cg(matrix, given, rtol=1e-8, M=jacobi)[0]

    def by_pyamg():
        import pyamg

        return pyamg.smoothed_aggregation_solver(matrix).solve(given, tol=1e-8, accel="cg")

    if preconditioner == "jacobi":
        peers["SciPy"] = timed(by_scipy)
    elif is_installed("pyamg"):
        peers["pyamg"] = timed(by_pyamg)
    ours = timed(lambda: tse.linalg.cg(A, b, rtol=1e-8, preconditioner=preconditioner))
    return Workload(
        ours, peers, as_tensors, note=lacking("pyamg") if preconditioner == "amg" else ""
    )


@row("the bunny's 10 lowest eigenvectors", 3, None)
def eigenvectors(setting):
    on_the_cpu(setting)
    vertices, surface, note = bunny(setting)
    halves, sums, mass = surface.weights(vertices)
    L, M = surface.plan(torch.cat([-halves, -halves, sums])), tse.diag(mass)
    matrices = tse.to_scipy(L).tocsc(), 10, tse.to_scipy(M)
    return Workload(
        timed(lambda L: tse.linalg.eigsh(L, 10, M=M), lambda: [L.clone()]),
        {"SciPy's eigsh": timed(lambda: scipy.sparse.linalg.eigsh(*matrices, sigma=-1e-2))},
        # The stand-in for the mesh is symmetric, so its eigenvectors are not unique.
        lambda pairs: [torch.as_tensor(each).abs() for each in pairs[: 1 if note else 2]],
        note=note,
        tolerance=1e-6,
    )
