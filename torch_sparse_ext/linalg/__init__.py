"""Differentiable solves, determinants and eigenvectors of sparse matrices and of uneven batches."""

from ._direct import Factorization, cholesky, lu, slogdet, solve, solve_triangular
from ._eigen import eigsh
from ._iterative import Preconditioner, amg, cg, gmres, ilu

__all__ = [
    "Factorization",
    "Preconditioner",
    "amg",
    "cg",
    "cholesky",
    "eigsh",
    "gmres",
    "ilu",
    "lu",
    "slogdet",
    "solve",
    "solve_triangular",
]
