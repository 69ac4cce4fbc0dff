"""The shapes of the component operators' results, for tracing and for meta tensors."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from . import _library  # noqa: F401
from ._formats import Format

Code = Sequence[int]
Indices = Sequence[Tensor]
Size = Any  # An int or a SymInt.
F = TypeVar("F", bound=Callable[..., Any])


def _fake(function: F) -> F:
    torch.library.register_fake(f"sparse_ext::{function.__name__}", function)
    return function


def _unknown_size() -> Size:
    return torch.library.get_ctx().new_dynamic_size()


def _map(like: Tensor, size: Size) -> Tensor:
    return like.new_empty(size, dtype=torch.int64)


def _pattern(like: Tensor, to: Format, nse: Size, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    if to.layout == torch.sparse_coo:
        return _map(like, 0), _map(like, (to.sparse_dim, nse))
    return like.new_empty(to.offset_count, dtype=dtype), like.new_empty(nse, dtype=dtype)


def _padded_nse(to: Format, nse: int | None) -> Size:
    return _unknown_size() if nse is None else nse * math.prod(to.batch_shape)


@_fake
def _check_pattern(indices: Indices, format: Code) -> None:
    return None


@_fake
def _compress(
    dense: Tensor, format: Code, padded: bool, nse: int | None, index_dtype: torch.dtype
) -> tuple[Tensor, ...]:
    to = Format.decode(format)
    total = _padded_nse(to, nse)
    is_stored = dense.new_empty(total if padded else 0, dtype=torch.bool)
    values = dense.new_empty((total, *to.entry_shape))
    return values, *_pattern(dense, to, total, index_dtype), is_stored


@_fake
def _scatter_dense(values: Tensor, indices: Indices, format: Code) -> Tensor:
    return values.new_empty(Format.decode(format).shape)


@_fake
def _gather_dense(dense: Tensor, indices: Indices, format: Code) -> Tensor:
    return dense.new_empty((indices[-1].shape[-1], *Format.decode(format).entry_shape))


@_fake
def _reindex(
    indices: Indices, format: Code, new_format: Code, dims: Code, index_dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    to = Format.decode(new_format)
    pieces = math.prod(Format.decode(format).entry_shape) // math.prod(to.entry_shape)
    return _pattern(indices[0], to, indices[-1].shape[-1] * pieces, index_dtype)


@_fake
def _rearrange(
    values: Tensor,
    indices: Indices,
    format: Code,
    new_format: Code,
    dims: Code,
    unit: Size,
    merge: bool,
    with_maps: bool,
    index_dtype: torch.dtype,
) -> tuple[Tensor, ...]:
    to = Format.decode(new_format)
    units = values.shape[0] * (math.prod(Format.decode(format).entry_shape) // unit)
    nse = _unknown_size() if merge else units
    return (
        values.new_empty((nse, *to.entry_shape)),
        *_pattern(values, to, nse, index_dtype),
        _map(values, units if with_maps else 0),
        _map(values, units if with_maps and merge else 0),
        values.new_empty(1, dtype=torch.int64, device="cpu") if merge else _map(values, 0),
    )


@_fake
def _merge_values(
    values: Tensor, source: Tensor | None, target: Tensor | None, size: Size
) -> Tensor:
    return values.new_empty((size, *values.shape[1:]))


torch.library.register_fake("sparse_ext::_spread_values", _merge_values)


@_fake
def _pad(
    indices: Indices, format: Code, nse: int | None, index_dtype: torch.dtype
) -> tuple[Tensor, ...]:
    to = Format.decode(format)
    plain = indices[1]
    return *_pattern(plain, to, _padded_nse(to, nse), index_dtype), _map(plain, plain.shape[0])


@_fake
def _stack_offsets(batched: Tensor, format: Code, nse: int) -> Tensor:
    return batched.new_empty(Format.decode(format).offset_count)


@_fake
def _split_offsets(stacked: Tensor, format: Code, nse: int) -> Tensor:
    to = Format.decode(format)
    return stacked.new_empty((*to.batch_shape, to.lines + 1))


@_fake
def _read_offsets(compressed: Tensor, first: Size, last: Size, step: Size = None) -> Tensor:
    return compressed.new_empty(2 if step is None else (last - first) // step + 1, device="cpu")


@_fake
def _multiply(
    values: Tensor,
    indices: Indices,
    format: Code,
    dense: Tensor,
    batch: Code,
    scale: Any,
    column_major_out: bool,
    bias: Tensor | None = None,
) -> Tensor:
    rows, columns = Format.decode(format).shape[-2], dense.shape[-1]
    if column_major_out:
        return dense.new_empty((*batch, columns, rows)).mT
    return dense.new_empty((*batch, rows, columns))


@_fake
def _sample(
    x: Tensor, y: Tensor, indices: Indices, format: Code, copies: Code, *rest: Any
) -> Tensor:
    to = Format.decode(format)
    if to.layout == torch.sparse_bsc:
        return x.new_empty((*copies, indices[1].shape[0], *to.blocksize[::-1])).mT
    return x.new_empty((*copies, indices[1].shape[0], *to.entry_shape))


def _like_first(values: Tensor, *others: Tensor) -> Tensor:
    return values.new_empty(values.shape)


for _name in ("_row_softmax", "_row_softmax_backward", "_row_sum"):
    torch.library.register_fake(f"sparse_ext::{_name}", _like_first)
