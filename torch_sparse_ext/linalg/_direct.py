"""Factorizations, and what is computed from them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.errors import refuse
from .._core.library import ops
from .._ragged.array import Sparse
from .._ragged.methods import implements
from ._systems import call, snapshot


class Slogdet(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


class Factorization:
    """The factors of a matrix or a batch, from `cholesky` or `lu`.

    It is of A as A was when it was made, and gradients reach that A. Threads may share it.
    """

    def __init__(self, A: Sparse, method: str) -> None:
        self.method = method
        self._factors: Tensor = call(method, ops._ragged.factor, A, method == "cholesky")
        self._matrix = snapshot(method, A)

    @property
    def shape(self) -> torch.Size:
        return self._matrix.shape

    @property
    def nse(self) -> int:
        """The entries of L, or of L and U with one diagonal, over the whole batch."""
        return int(self._factors.sum())

    def solve(self, b: Tensor) -> Tensor:
        """As `tse.linalg.solve(A, b)`."""
        return call("solve", ops._ragged.solve, self._matrix, b, self._factors)

    def slogdet(self) -> Slogdet:
        """As `tse.linalg.slogdet(A)`."""
        return Slogdet(*call("slogdet", ops._ragged.slogdet, self._matrix, self._factors))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a file holds the matrix, which is factored again."""
        return Factorization, (self._matrix.detach(), self.method)

    def __repr__(self) -> str:
        return f"Factorization({self.method}, shape={tuple(self.shape)}, nse={self.nse})"


def solve(A: Sparse, b: Tensor) -> Tensor:
    """The x with `A @ x == b`. Shapes and broadcasting are those of `torch.linalg.solve`.

    On the CPU each matrix gets Cholesky if it is Hermitian and positive definite, and else LU with
    pivoting. The backward error is checked, and x is refined if need be. On CUDA it iterates. A
    matrix that cannot be solved with raises `torch.linalg.LinAlgError`.
    """
    return call("solve", ops._ragged.solve, A, b, None)


def cholesky(A: Sparse) -> Factorization:
    """Factors Hermitian, positive definite matrices on the CPU. Both triangles must be stored."""
    return Factorization(A, "cholesky")


def lu(A: Sparse) -> Factorization:
    """Factors any regular matrices on the CPU, with scaling and pivoting."""
    return Factorization(A, "lu")


@implements(torch.linalg.slogdet, torch.slogdet)
def slogdet(A: Sparse) -> Slogdet:
    """The determinant's sign and the logarithm of its size: `(0, -inf)` for a singular matrix.

    The gradient is exact, and there is no second derivative. For the CPU.
    """
    return Slogdet(*call("slogdet", ops._ragged.slogdet, A, None))


def solve_triangular(A: Sparse, b: Tensor, *, upper: bool, unitriangular: bool = False) -> Tensor:
    """Solves with one triangle of A, and reads no other entry. `b` is `(n,)` or `(..., n, k)`."""
    return call("solve_triangular", ops._ragged.solve_triangular, A, b, upper, unitriangular)


@implements(torch.linalg.solve)
def _solve(A: Sparse, B: Tensor, *, left: bool = True) -> Tensor:
    if not left:
        refuse("solve with left=False", "solve(A.mT, B.mT).mT")
    return solve(A, B)


@implements(torch.linalg.solve_triangular)
def _solve_triangular(A: Sparse, B: Tensor, *, left: bool = True, **triangle: bool) -> Tensor:
    if not left:
        refuse("solve_triangular with left=False", "solve_triangular(A.mT, B.mT, ...).mT")
    return solve_triangular(A, B, **triangle)


@implements(torch.logdet)
def _logdet(input: Sparse) -> Tensor:
    sign, logarithm = call("logdet", ops._ragged.slogdet, input, None)
    return sign.log() + logarithm
