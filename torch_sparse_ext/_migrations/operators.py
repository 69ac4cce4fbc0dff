"""The internal operators of release 0.1 that are gone. Its exported programs still name them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.formats import LAYOUTS, Format
from .._core.library import ops
from .._internals import tensors

Tensors = list[Tensor]

_LIBRARY = torch.library.Library("sparse_ext", "FRAGMENT")
_RAGGED = "Tensor compressed, Tensor plain, Tensor values, SymInt[] shape, Layout layout"
_FORMAT = "Layout new_layout, int[2]? blocksize, int? dense_dim"
_MASKED = f"{_FORMAT}, Tensor? mask, ScalarType? index_dtype"
_PATTERN = "Tensor[] indices, SymInt[] format"
_ARRAYS = "(Tensor, Tensor, Tensor)"


def _define(name: str, arguments: str, results: str, function: Callable[..., Any]) -> None:
    _LIBRARY.define(f"{name}({arguments}) -> {results}", tags=torch.Tag.pt2_compliant_tag)
    for key in tensors.COMPOSITE_KEYS:
        _LIBRARY.impl(name, function, key)


def _renamed(old: str, new: str, arguments: str, results: str) -> None:
    """The new operator takes the same arguments. If it gives a RaggedSparse, it adds the shape."""

    def kept(out: Any) -> Any:
        if results == "Tensor":
            return out if isinstance(out, Tensor) else out[2]
        return out[:3] if results == _ARRAYS else None

    _define(
        f"_ragged_{old}", arguments, results, lambda *given: kept(getattr(ops._ragged, new)(*given))
    )


_renamed("check", "check", f"{_RAGGED}, bool contents", "()")
_renamed("from_tensor", "from_tensor", f"Tensor x, {_MASKED}", _ARRAYS)
_renamed("convert", "to_ragged", f"{_RAGGED}, {_MASKED}", _ARRAYS)
_renamed("to_dense", "to_dense", _RAGGED, "Tensor")
_renamed("reshape", "reshape", f"{_RAGGED}, SymInt[] new_shape, {_FORMAT}", _ARRAYS)
_renamed("permute", "permute", f"{_RAGGED}, int[] dims", _ARRAYS)
_renamed("matmul", "matmul", f"{_RAGGED}, Tensor dense, bool sparse_is_left", "Tensor")
_renamed("softmax", "softmax", f"{_RAGGED}, int dim", "Tensor")
_renamed(
    "masked_matmul",
    "masked_matmul",
    f"{_RAGGED}, Tensor x, Tensor y, Scalar scale, Scalar fill",
    _ARRAYS,
)
_renamed(
    "from_triplets",
    "from_triplets",
    "Tensor values, Tensor[] indices, SymInt[] size, Layout layout, int[2]? blocksize",
    _ARRAYS,
)


def _stack(
    compressed: Tensors, plain: Tensors, values: Tensors, shape: list[int], layout: torch.layout
) -> Any:
    arrays = [array for item in zip(compressed, plain, values, strict=True) for array in item]
    return ops._ragged.stack(arrays, [LAYOUTS.index(layout)] * len(values), shape)[:3]


def _with_batch(code: Sequence[int], leading: tuple[int, ...]) -> tuple[list[int], int]:
    """The format with its matrices in one dimension, after `leading`; and their number."""
    format = Format.decode(code)
    matrices = math.prod(format.batch_shape)
    return format._replace(shape=(*leading, matrices, *format.shape[-2:])).encode(), matrices


def _spmm(
    values: Tensor, indices: Tensors, code: list[int], dense: Tensor, column_major: bool
) -> Tensor:
    """out[b] = A[b % matrices] @ dense[b]"""
    format, matrices = _with_batch(code, (1,))
    batch = dense.shape[0] // max(matrices, 1), matrices
    operand = dense.unflatten(0, batch)
    return ops._multiply(values, indices, format, operand, batch, 1, column_major).flatten(0, 1)


def _sddmm(x: Tensor, y: Tensor, indices: Tensors, code: list[int], *rest: Any) -> Tensor:
    return ops._sample(x, y, indices, _with_batch(code, ())[0], [], *rest)


_define(
    "_ragged_stack",
    "Tensor[] compressed, Tensor[] plain, Tensor[] values, SymInt[] shape, Layout layout",
    _ARRAYS,
    _stack,
)
_define("_spmm", f"Tensor values, {_PATTERN}, Tensor dense, bool column_major_out", "Tensor", _spmm)
_define(
    "_sddmm",
    f"Tensor x, Tensor y, {_PATTERN}, Tensor? keep, Scalar scale, Scalar fill",
    "Tensor",
    _sddmm,
)
