"""Sends a call to the operator for torch's sparse tensors, or to the one for RaggedSparse."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._core.arguments import run
from .._core.formats import LAYOUTS, compressed_like
from .._core.library import ops
from .._ragged.array import RaggedSparse, Sparse, is_sparse

S = TypeVar("S", Tensor, RaggedSparse)


def call(operator: str, s: Sparse, *arguments: Any, name: str = "", **options: Any) -> Any:
    """`options` are in the order of the schema. Errors give `name`, or else `operator`."""
    if isinstance(s, RaggedSparse):
        return s._call(
            name or operator, getattr(ops._ragged, operator), *arguments, *options.values()
        )
    return run(name or operator, getattr(ops, operator).default, s, *arguments, **options)


def flattened(operands: Sequence[Sparse]) -> tuple[list[Tensor], list[int], list[int]]:
    """The arrays, layouts and shapes, as `operands` in csrc/native/front.h takes them."""
    arrays: list[Tensor] = []
    layouts: list[int] = []
    shapes: list[int] = []
    for s in operands:
        if isinstance(s, RaggedSparse):
            arrays += s.compressed_indices, s.plain_indices, s.values
            shapes += len(s.shape), *s.shape
            layouts.append(LAYOUTS.index(s.layout))
        else:
            arrays.append(s)
            layouts.append(0)
    return arrays, layouts, shapes


def call_for_several(
    name: str, operator: Any, operands: Sequence[Sparse], *arguments: Any, layout: Any = None
) -> Any:
    """An overload of `_ragged` for operands of either kind. The first gives the default layout."""
    result = run(name, operator, *flattened(operands), *arguments)
    if isinstance(result, Tensor):
        return result
    if len(result) == 1:
        return result[0]
    return RaggedSparse._from_operator(result, layout or compressed_like(operands[0].layout))


def call_for_mixed(name: str, operator: Any, operands: Sequence[Any], *arguments: Any) -> Any:
    """The same for one or two operands, of which one may be strided."""
    strided = next((each for each in operands if not is_sparse(each)), None)
    sparse = [each for each in operands if is_sparse(each)]
    return call_for_several(name, operator, sparse, strided, is_sparse(operands[0]), *arguments)


def shape_of(name: str, argument: str, tensor: Sparse) -> torch.Size:
    if not isinstance(tensor, (Tensor, RaggedSparse)):
        raise TypeError(
            f"sparse_ext::{name}: expected {argument} to be a tensor, got {type(tensor).__name__}"
        )
    return tensor.shape
