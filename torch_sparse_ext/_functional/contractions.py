"""einsum, tensordot, kron and addmm. A result of sparse operands alone is sparse."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.arguments import as_alpha, integers
from .._core.errors import refuse
from .._core.library import ops
from .._ragged.array import Sparse, method
from .._ragged.methods import implements
from .front import call_for_mixed
from .products import matmul


@implements(torch.einsum)
def _einsum(equation: str, *operands: Any) -> Sparse:
    listed = operands[0] if isinstance(operands[0], (list, tuple)) else operands
    if len(listed) > 2:
        refuse("einsum of more than two operands", "one einsum for each pair")
    return call_for_mixed("einsum", ops._ragged.einsum, listed, equation)


@implements(torch.tensordot)
def _tensordot(a: Sparse, b: Sparse, dims: int | Sequence[Any] | Tensor = 2) -> Sparse:
    given: Any = dims.tolist() if isinstance(dims, Tensor) else dims
    if not isinstance(given, (list, tuple)) or len(given) == 1:
        (count,) = integers("tensordot", "dims", given)
        given = range(-count, 0), range(count)
    pair = [integers("tensordot", "dims", each) for each in given]
    return call_for_mixed("tensordot", ops._ragged.tensordot, (a, b), *pair)


@method("kron", also=[torch.kron, Tensor.kron])
def _kron(a: Sparse, b: Sparse) -> Sparse:
    return call_for_mixed("kron", ops._ragged.kron, (a, b))


@implements(torch.addmm, Tensor.addmm, torch.sparse.addmm)
def _addmm(input: Any, mat1: Any, mat2: Any, *, beta: Any = 1, alpha: Any = 1) -> Sparse:
    product = torch.mm(mat1, mat2)
    if torch.broadcast_shapes(input.shape, product.shape) != product.shape:
        raise RuntimeError(
            f"sparse_ext::addmm: expected an input that broadcasts to {list(product.shape)}, got "
            f"shape {list(input.shape)}"
        )
    beta, alpha = as_alpha(beta), as_alpha(alpha)
    product = product if alpha == 1 else product * alpha
    return product if beta == 0 else torch.add(product, input, alpha=beta)


@implements(torch.sparse.mm)
def _sparse_mm(a: Sparse, b: Sparse, reduce: str = "sum") -> Sparse:
    return matmul(a, b, reduce={"max": "amax", "min": "amin"}.get(reduce, reduce))
