"""Products. Positions that are not stored take no part."""

import torch
from torch import Tensor
from torch.nn import functional

from .._core.arguments import run
from .._core.formats import compressed_like
from .._core.library import ops
from .._internals import tensors
from .._ragged.array import RaggedSparse, Sparse, is_sparse, method
from .._ragged.methods import implements, implements_operator
from .conversion import ragged_from
from .front import S, call, call_for_several

_MATMUL = ops._ragged.matmul


def matmul(a: Sparse, b: Sparse, *, reduce: str = "sum") -> Sparse:
    """Like `torch.matmul`. Two sparse operands give a sparse result, in the layout of the first.

    With a strided one, `reduce` may also be "mean", "amax" or "amin", over the terms of the stored
    entries. No terms give 0.
    """
    if not isinstance(a, RaggedSparse) and not isinstance(b, RaggedSparse):
        return call("matmul", a, b, reduce=reduce)
    if is_sparse(a) and is_sparse(b):
        if reduce != "sum":
            raise RuntimeError(
                f"sparse_ext::matmul: expected reduce='sum' for two sparse operands, got {reduce!r}"
            )
        return call_for_several("matmul", ops._ragged.sparse_matmul, (a, b))
    r, other = (a, b) if isinstance(a, RaggedSparse) else (b, a)
    if reduce == "sum":
        return call("matmul", r, other, r is a)
    return call("reduced_matmul", r, other, r is a, reduce, name="matmul")


def masked_matmul(x: Tensor, y: Tensor, mask: S, *, scale: complex = 1.0, fill: complex = 0.0) -> S:
    """`scale * (x @ y)` at the positions that `mask` stores, in its layout and type.

    The mask's values are ignored unless they are bool: a stored False then gives `fill`. The three
    batches broadcast. torch's sparse tensors cannot carry what torch.func or forward mode attach to
    `x` or `y`, so there the result is a RaggedSparse.
    """
    pattern: Sparse = mask
    is_torchs = isinstance(mask, Tensor) and mask.layout != torch.strided
    if is_torchs and (tensors.is_transformed(x) or tensors.is_transformed(y)):
        layout, is_bool = compressed_like(mask.layout), mask.dtype == torch.bool
        pattern = ragged_from("masked_matmul", mask, layout, keeps_zeros=is_bool)
    if isinstance(pattern, RaggedSparse):
        return call("masked_matmul", pattern, x, y, scale, fill)
    return run("masked_matmul", ops.masked_matmul.default, x, y, mask, scale=scale, fill=fill)


@method("__matmul__")
def _times(self: RaggedSparse, other: Sparse) -> Sparse:
    if is_sparse(other):
        return matmul(self, other)
    return run("matmul", _MATMUL, *self._arguments(), other, True)


@method("__rmatmul__")
def _reflected_times(self: RaggedSparse, other: Sparse) -> Sparse:
    if is_sparse(other):
        return matmul(other, self)
    return run("matmul", _MATMUL, *self._arguments(), other, False)


def _add_product_of_ranks(name: str, *ranks: int) -> None:
    @method(name, also=[getattr(torch, name), getattr(Tensor, name)])
    def product(a: Sparse, b: Sparse) -> Sparse:
        if (a.dim(), b.dim()) != ranks or (ranks[0] == 3 and a.shape[0] != b.shape[0]):
            raise RuntimeError(
                f"sparse_ext::{name}: expected operands with {ranks[0]} and {ranks[1]} dimensions "
                f"and no broadcasting, got shapes {list(a.shape)} and {list(b.shape)}"
            )
        return matmul(a, b)


@implements(functional.linear)
def _linear(input: Sparse, weight: Sparse, bias: Tensor | None = None) -> Sparse:
    if isinstance(weight, RaggedSparse) and isinstance(input, Tensor) and not is_sparse(input):
        return run("linear", ops._ragged.linear, *weight._arguments(), input, bias)
    out = matmul(input, weight.mT if weight.dim() > 1 else weight)
    return out if bias is None else out + bias


method("matmul")(implements_operator(matmul, "matmul", torch.matmul, Tensor.matmul))
_add_product_of_ranks("mm", 2, 2)
_add_product_of_ranks("mv", 2, 1)
_add_product_of_ranks("bmm", 3, 3)
