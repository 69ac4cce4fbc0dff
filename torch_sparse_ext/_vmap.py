"""vmap over matmul's strided operand: the mapped dimension becomes one more batch dimension."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ._library import ops


def _mapped(
    multiply: Callable[[Tensor], Tensor], sparse_rank: int, dense: Tensor, dim: int, is_right: bool
) -> tuple[Tensor, int]:
    """`is_right` tells the side of `dense`."""
    if dense.dim() == 2:  # A batch of vectors is a matrix.
        out = multiply(dense.movedim(dim, 1 if is_right else 0))
        return out, out.dim() - (1 if is_right or sparse_rank == 1 else 2)
    dense = dense.movedim(dim, 0)
    ones = (1,) * max(sparse_rank - (dense.dim() - 1), 0)
    return multiply(dense.view(dense.shape[0], *ones, *dense.shape[1:])), 0


def _matmul(info: Any, in_dims: Sequence[Any], a: Tensor, b: Tensor) -> tuple[Tensor, int]:
    if in_dims[0] is None:
        return _mapped(lambda dense: ops.matmul(a, dense), a.dim(), b, in_dims[1], True)
    return _mapped(lambda dense: ops.matmul(dense, b), b.dim(), a, in_dims[0], False)


def _ragged_matmul(info: Any, in_dims: Sequence[Any], *arguments: Any) -> tuple[Tensor, int]:
    *ragged, dense, sparse_is_left = arguments
    if any(dim is not None for dim in in_dims[:3]):
        raise RuntimeError("sparse_ext::matmul: vmap can map only over the strided operand")
    return _mapped(
        lambda operand: ops._ragged_matmul(*ragged, operand, sparse_is_left),
        len(ragged[3]),
        dense,
        in_dims[5],
        sparse_is_left,
    )


torch.library.register_vmap("sparse_ext::matmul", _matmul)
torch.library.register_vmap("sparse_ext::_ragged_matmul", _ragged_matmul)
