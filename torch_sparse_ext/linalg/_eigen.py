"""A few eigenpairs at one end of the spectrum."""

from typing import NamedTuple

from torch import Tensor

from .._core.arguments import integer, run
from .._core.library import ops
from .._functional.front import flattened, shape_of
from .._ragged.array import Sparse


class Eigenpairs(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


def eigsh(A: Sparse, k: int, *, M: Sparse | None = None, largest: bool = False) -> Eigenpairs:
    """The `k` lowest or highest solutions of `A @ v == value * (M @ v)`, with values ascending.

    A is Hermitian, and M is also positive definite. The vectors are `(..., n, k)`, and orthonormal
    under M. Where values repeat, only a loss that does not depend on their vectors' choice has a
    gradient.
    """
    matrices = {"A": A} if M is None else {"A": A, "M": M}
    for argument, matrix in matrices.items():
        shape_of("eigsh", argument, matrix)
    operands = flattened(list(matrices.values()))
    return Eigenpairs(
        *run("eigsh", ops._ragged.eigsh, *operands, integer("eigsh", "k", k), largest)
    )
