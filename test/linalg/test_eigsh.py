"""Eigenpairs against dense torch."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import systems
import torch_sparse_ext as tse
from oracle import wide
from systems import LinAlgError, check_against_torch, grid, problems, sparse
from torch_sparse_ext import linalg


def dense_pairs(A, k, M=None, largest=False):
    A = (A + A.mH) / 2
    root = (
        torch.eye(A.shape[-1]).to(A.dtype)
        if M is None
        else torch.linalg.cholesky((M + M.mH) / 2).inverse()
    )
    values, vectors = torch.linalg.eigh(root @ A @ root.mH)
    wanted = slice(A.shape[-1] - k, None) if largest else slice(k)
    return values[..., wanted], (root.mH @ vectors)[..., wanted]


def projector(values, vectors):
    """It depends on no vector's phase, nor on the choice among those of one value."""
    return (vectors * values.cos().unsqueeze(-2)) @ vectors.mH


def check_pairs(A, k, M=None, largest=False, expected=None):
    values, vectors = linalg.eigsh(A, k, M=M, largest=largest)
    if expected is None:
        expected, _ = dense_pairs(A.to_dense(), k, None if M is None else M.to_dense(), largest)
    assert_close(values, expected, rtol=1e-9, atol=1e-10)
    images = vectors if M is None else M @ vectors
    assert_close(A @ vectors, images * values, rtol=0, atol=1e-9 * float(A.values.abs().max()))
    assert_close(vectors.mH @ images, torch.eye(k, dtype=A.dtype))


def distinct(n, dtype):
    return systems.indefinite(n, dtype) + torch.linspace(0, 1, n).diag()


@given(
    problems([distinct], sizes=(1, 2, 7, 30, 90)), st.integers(1, 7), st.booleans(), st.booleans()
)
def test_values_vectors_and_gradients(problem, k, largest, has_mass):
    A, dense, _ = problem
    n = dense.shape[-1]
    k, mass = min(k, n), systems.definite(n, dense.dtype)
    M = sparse(mass)

    def ours(A, values):
        return (
            projector(
                *linalg.eigsh(A, k, M=M.with_values(values) if has_mass else None, largest=largest)
            )
            + 0 * values.sum()
        )

    def theirs(x, values):
        full = torch.zeros_like(wide(mass)).masked_scatter(mass != 0, values)
        return projector(*dense_pairs(x, k, full if has_mass else None, largest)) + 0 * values.sum()

    tolerance = 1e-7 if dense.dtype in systems.DOUBLES else 3e-3
    check_against_torch(ours, theirs, A, dense, M.values, tolerance=tolerance)


@pytest.mark.parametrize("largest", [False, True])
@pytest.mark.parametrize("shift", [0, 1000, -3])
def test_a_cube_whose_values_repeat(largest, shift):
    line = 2 - 2 * torch.cos(math.pi * torch.arange(12).double() / 12)
    every = (line[:, None, None] + line[:, None] + line).flatten().sort().values + shift
    A = grid(12, 12, 12, fixed=False) + shift * tse.eye(1728).double()
    check_pairs(A, 17, largest=largest, expected=every[-17:] if largest else every[:17])


def test_a_laplacian_of_many_components():
    A = tse.block_diag(*[grid(4 + i, 5, fixed=False) for i in range(9)])
    for k in (4, 9, 12):
        check_pairs(A, k)


def test_a_long_path():
    values = 4 * torch.sin(math.pi * torch.arange(4).double() / 100_000) ** 2
    assert_close(
        linalg.eigsh(grid(50_000, fixed=False), 4).eigenvalues, values, rtol=1e-5, atol=1e-15
    )


def test_a_graph_whose_factor_would_be_nearly_dense():
    n = 1500
    ends = [torch.arange(n).repeat(12), torch.randint(n, (12 * n,))]
    edges = tse.RaggedSparse.from_triplets(torch.ones(12 * n).double(), ends, (n, n))
    for largest in (False, True):
        check_pairs(edges + edges.mT, 3, largest=largest)


@pytest.mark.parametrize("A", [0 * tse.eye(60), tse.eye(60), tse.diag(torch.arange(60.0) % 2)])
def test_few_different_values(A):
    check_pairs(A.double(), 5)


@pytest.mark.parametrize("largest", [False, True])
def test_on_each_device(device, largest):
    A = grid(6, 5) + tse.diag(torch.rand(30).double())
    M = tse.diag(torch.rand(30).double() + 1)
    check_against_torch(
        lambda A: projector(*linalg.eigsh(A, 2, M=M, largest=largest)),
        lambda x: projector(*dense_pairs(x, 2, M.to_dense(), largest)),
        A,
        A.to_dense(),
        tolerance=1e-7,
    )


def test_the_gradient_where_values_repeat():
    A = grid(7, 7, fixed=False)
    leaf, weights = A.values.requires_grad_(), torch.randn(49, 49).double()

    def loss(vectors):
        return (vectors @ vectors.T * weights).sum()

    (gradient,) = torch.autograd.grad(loss(linalg.eigsh(A, 3).eigenvectors), leaf)
    step = A.detach().with_values(1e-6 * torch.randn_like(leaf))
    ends = [loss(dense_pairs((A.detach() + sign * step).to_dense(), 3)[1]) for sign in (1, -1)]
    assert_close(gradient @ step.values, (ends[0] - ends[1]) / 2, rtol=1e-5, atol=0)
    # With k = 2 the pair is cut: the values have a gradient, and the second vector has none.
    values, vectors = linalg.eigsh(A, 2)
    assert torch.autograd.grad(values.sum(), leaf, retain_graph=True)[0].isfinite().all()
    with pytest.raises(LinAlgError, match="eigenvector 1 of the matrix has no derivative"):
        torch.autograd.grad(loss(vectors), leaf)


def test_no_pairs():
    values, vectors = linalg.eigsh(grid(5), 0)
    assert (values.shape, vectors.shape) == ((0,), (5, 0))


def test_refusals():
    A = grid(40)
    with pytest.raises(RuntimeError, match="eigsh: expected k from 0 to the size, 40, got 41"):
        linalg.eigsh(A, 41)
    with pytest.raises(RuntimeError, match="eigsh: expected M whose shape"):
        linalg.eigsh(A, 2, M=grid(4))
    for matrix, M, message in [
        (A.tril(), None, "A is not Hermitian"),
        (A, A.tril(), "M is not Hermitian"),
        (A, -A, "M is not positive definite"),
        (A, A - 0.5 * tse.eye(40).double(), "M is not positive definite"),
        (A.with_values(A.values * math.nan), None, "NaN"),
    ]:
        with pytest.raises(LinAlgError, match=message):
            linalg.eigsh(matrix, 2, M=M)
