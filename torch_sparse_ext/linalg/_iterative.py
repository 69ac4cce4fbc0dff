"""CG, GMRES and their preconditioners."""

from typing import Any

import torch
from torch import Tensor

from .._core.arguments import breaks_the_graph, integer
from .._core.library import ops
from .._functional.conversion import to_ragged
from .._functional.diagonals import eye
from .._functional.front import shape_of
from .._ragged.array import Sparse
from ._callbacks import Function, key_for
from ._systems import call


class Preconditioner:
    """An approximate inverse from `amg` or `ilu`, for `cg` and `gmres`. Calling it applies it.

    It keeps no tie to A, and serves any matrix of that shape and dtype that is like A.
    """

    def __init__(self, A: Sparse, method: str) -> None:
        self.method = method
        self._state: list[Tensor] = call(method, ops._ragged.prepare, A, method == "amg")
        self.shape = A.shape

    def __call__(self, b: Tensor) -> Tensor:
        like = self._state[2]
        any_matrix = eye(self.shape[-1], dtype=like.dtype, device=like.device).expand(self.shape)
        options = None, None, None, self.method, self._state
        return call(self.method, ops._ragged.precondition, any_matrix, b, *options)

    def __repr__(self) -> str:
        return f"Preconditioner({self.method}, shape={tuple(self.shape)})"


Preconditioning = str | Preconditioner | Function | None


@breaks_the_graph
def amg(A: Sparse) -> Preconditioner:
    """Smoothed-aggregation multigrid, for Laplacians and other scalar elliptic problems."""
    return Preconditioner(A, "amg")


@breaks_the_graph
def ilu(A: Sparse) -> Preconditioner:
    """Incomplete LU on A's own pattern, with no pivoting. For the CPU."""
    return Preconditioner(A, "ilu")


def cg(
    A: Sparse,
    b: Tensor,
    *,
    rtol: float | None = None,
    max_iter: int | None = None,
    x0: Tensor | None = None,
    preconditioner: Preconditioning = "jacobi",
) -> Tensor:
    """Solves by conjugate gradients, for Hermitian, definite matrices. Shapes are as in `solve`.

    Each matrix and column stops once `|b - A @ x| <= rtol * |b|`, and raises
    `torch.linalg.LinAlgError` if it cannot get there within `max_iter` steps, by default `10 * n`.
    The default `rtol` is 2e-12, or 6e-6 in single precision, or else what rounding allows.

    `preconditioner` is "jacobi", "amg", "ilu", None, the result of `amg` or `ilu`, or a function
    that takes a tensor shaped like x.
    """
    return _iterate("cg", ops._ragged.cg, A, b, rtol, max_iter, x0, preconditioner)


def gmres(
    A: Sparse,
    b: Tensor,
    *,
    rtol: float | None = None,
    max_iter: int | None = None,
    x0: Tensor | None = None,
    preconditioner: Preconditioning = "jacobi",
) -> Tensor:
    """Solves by restarted GMRES, for any regular matrices. The arguments are those of `cg`.

    It restarts after 32 steps, and after up to 512 if that stalls.
    """
    return _iterate("gmres", ops._ragged.gmres, A, b, rtol, max_iter, x0, preconditioner)


def _iterate(
    name: str,
    operator: Any,
    A: Sparse,
    b: Tensor,
    rtol: float | None,
    max_iter: int | None,
    x0: Tensor | None,
    preconditioner: Preconditioning,
) -> Tensor:
    shape = shape_of(name, "A", A)
    options = rtol, max_iter if max_iter is None else integer(name, "max_iter", max_iter), x0
    if preconditioner in ("amg", "ilu"):
        preconditioner = amg(A) if preconditioner == "amg" else ilu(A)
    if preconditioner is None or isinstance(preconditioner, str):
        return call(name, operator, A, b, *options, preconditioner or "none", None)
    if isinstance(preconditioner, Preconditioner):
        if shape[-len(preconditioner.shape) :] != preconditioner.shape:
            raise RuntimeError(
                f"sparse_ext::{name}: expected a preconditioner for A of shape {list(shape)}, got "
                f"one for {list(preconditioner.shape)}"
            )
        return call(name, operator, A, b, *options, preconditioner.method, preconditioner._state)
    if not callable(preconditioner):
        raise TypeError(
            f"sparse_ext::{name}: expected preconditioner to be a name, a function or None, got "
            f"{type(preconditioner).__name__}"
        )
    return _iterate_with_function(name, operator, A, b, options, preconditioner)


@breaks_the_graph
def _iterate_with_function(
    name: str, operator: Any, A: Sparse, b: Tensor, options: tuple[Any, ...], function: Function
) -> Tensor:
    """A gets the solution's whole batch, so that the function sees the caller's own shapes."""
    is_vector = len(shape_of(name, "b", b)) <= 1 or b.shape == A.shape[:-1]
    columns = 1 if is_vector else b.shape[-1]
    if not is_vector and b.dim() > 2:
        A = to_ragged(A).expand(*torch.broadcast_shapes(A.shape[:-2], b.shape[:-2]), -1, -1)

    def apply(residual: Tensor) -> Tensor:
        result = function(residual)
        if not isinstance(result, Tensor) or result.shape != residual.shape:
            raise ValueError(
                f"sparse_ext::{name}: expected the preconditioner to return a tensor of shape "
                f"{list(residual.shape)}, got {getattr(result, 'shape', type(result).__name__)}"
            )
        return result

    def on_matrices(residuals: Tensor) -> Tensor:
        if is_vector:  # There are more columns under vmap.
            return torch.stack([apply(each) for each in residuals.unbind(-1)], -1)
        return torch.cat([apply(each) for each in residuals.split(columns, -1)], -1)

    return call(name, operator, A, b, *options, "function", [key_for(on_matrices)])
