"""The shapes of the component operators' results, for tracing and for meta tensors."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._internals import tracing
from . import library  # noqa: F401
from .formats import Format

Code = Sequence[int]
Indices = Sequence[Tensor]
Size = Any  # An int or a SymInt.
F = TypeVar("F", bound=Callable[..., Any])


def _fake(function: F) -> F:
    torch.library.register_fake(f"sparse_ext::{function.__name__}", function)
    return function


def _unknown_size() -> Size:
    size = torch.library.get_ctx().new_dynamic_size()
    tracing.allow_unused(size)
    return size


def _map(like: Tensor, size: Size) -> Tensor:
    return like.new_empty(size, dtype=torch.int64)


def _pattern(like: Tensor, to: Format, nse: Size, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    if to.layout == torch.sparse_coo:
        return _map(like, 0), _map(like, (to.sparse_dim, nse))
    return like.new_empty(to.offset_count, dtype=dtype), like.new_empty(nse, dtype=dtype)


def _largest(like: Tensor) -> Tensor:
    return like.new_empty(1, dtype=torch.int64, device="cpu")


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
        _largest(values) if merge else _map(values, 0),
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
def _pack(indices: Indices, format: Code, as_bitmap: bool) -> Tensor:
    shape = Format.decode(format).packed_shape(indices[1].shape[0], as_bitmap)
    return indices[1].new_empty(shape, dtype=torch.uint8)


@_fake
def _unpack(indices: Indices, format: Code, nse: Size) -> Tensor:
    return indices[0].new_empty(nse)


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


@_fake
def _positions(indices: Indices, format: Code, strides: Code) -> Tensor:
    return _map(indices[0], indices[-1].shape[-1] * math.prod(Format.decode(format).blocksize))


@_fake
def _checked_index(index: Tensor, size: Size, wraps: bool) -> Tensor:
    return _map(index, index.shape)


@_fake
def _find(indices: Indices, format: Code, positions: Tensor) -> Tensor:
    return _map(positions, positions.shape)


@_fake
def _take(values: Tensor, index: Tensor) -> Tensor:
    return _add_at(values, index, index.shape[0])


@_fake
def _add_at(values: Tensor, index: Tensor, size: Size) -> Tensor:
    return values.new_empty((size, *values.shape[1:]))


@_fake
def _sum_lines(values: Tensor, compressed: Tensor, order: Tensor | None) -> Tensor:
    return _add_at(values, compressed, compressed.shape[0] - 1)


@_fake
def _filter(indices: Indices, format: Code, keep: Tensor, nse: Size) -> tuple[Tensor, ...]:
    total = _unknown_size() if nse is None else nse
    pattern = _pattern(keep, Format.decode(format), total, indices[0].dtype)
    return *pattern, _map(keep, total), _largest(keep)


@_fake
def _select_lines(
    indices: Indices,
    format: Code,
    lines: Tensor,
    new_format: Code,
    values: Tensor | None,
    nse: Size,
    index_dtype: torch.dtype,
) -> tuple[Tensor, ...]:
    total = _unknown_size() if nse is None else nse
    moved = _map(lines, total) if values is None else _add_at(values, lines, total)
    return *_pattern(lines, Format.decode(new_format), total, index_dtype), moved, _largest(lines)


@_fake
def _top(values: Tensor, compressed: Tensor, k: int, largest: bool, as_entries: bool) -> Tensor:
    if as_entries:
        return _map(compressed, compressed.shape[0] - 1)
    return values.new_empty(values.shape, dtype=torch.bool)


@_fake
def _select_places(
    indices: Indices,
    format: Code,
    places: Tensor | None,
    first: int,
    new_format: Code,
    values: Tensor | None,
    index_dtype: torch.dtype,
) -> tuple[Tensor, ...]:
    return _select_lines(indices, format, indices[0], new_format, values, None, index_dtype)


@_fake
def _combine(
    a: Indices,
    b: Indices,
    format: Code,
    intersects: bool,
    values: Indices,
    index_dtype: torch.dtype,
) -> tuple[Tensor, ...]:
    like, nse = a[0], _unknown_size()
    first = _add_at(values[0], like, nse) if values else _map(like, nse)
    pattern = _pattern(like, Format.decode(format), nse, index_dtype)
    return *pattern, first, _map(like, 0 if values else nse), _largest(like)


@_fake
def _join(
    indices: Indices, widths: Code, is_diagonal: bool, index_dtype: torch.dtype
) -> tuple[Tensor, ...]:
    lines, nse = (sum(array.shape[0] for array in indices[first::2]) for first in (0, 1))
    return tuple(indices[0].new_empty(n, dtype=index_dtype) for n in (lines - len(widths) + 1, nse))


@_fake
def _product_pattern(
    x: Indices, y: Indices, format: Code, value_bytes: int, index_dtype: torch.dtype
) -> tuple[Tensor, ...]:
    return *_pattern(x[0], Format.decode(format), _unknown_size(), index_dtype), _largest(x[0])


@_fake
def _product_at(x: Tensor, y: Tensor, indices: Indices, width: Size, transposes: bool) -> Tensor:
    return x.new_empty((indices[5].shape[0], x.shape[1], y.shape[2]))


@_fake
def _extremes(
    values: Tensor, dense: Tensor, indices: Indices, smallest: bool, with_winners: bool
) -> tuple[Tensor, ...]:
    lines, columns = indices[0].shape[0] - 1, dense.shape[1]
    winners = (values.shape[0] if with_winners else 0, (columns + 31) // 32)
    return (
        dense.new_empty((lines, columns)),
        dense.new_empty(winners, dtype=torch.int32),
        dense.new_empty((lines if with_winners else 0, columns)),
    )


@_fake
def _at_winners(
    values: Any, dense: Any, rows: Any, winners: Tensor, indices: Indices, width: Size
) -> Tensor:
    if values is None:
        return dense.new_empty(winners.shape[0])
    if dense is None:
        return rows.new_empty((width, rows.shape[1]))
    return dense.new_empty((indices[0].shape[0] - 1, dense.shape[1]))


def _batch_of(*shapes: Code) -> tuple[Size, ...]:
    return tuple(torch.broadcast_shapes(*(shape[:-2] for shape in shapes)))


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


@_fake
def _attention(
    operands: Indices, keep: Tensor, indices: Indices, format: Code, *options: Any
) -> tuple[Tensor, ...]:
    q, _, v = operands[:3]
    rows = (*_batch_of(Format.decode(format).shape, *(x.shape for x in operands)), q.shape[-2])
    return q.new_empty((*rows, v.shape[-1])), q.new_empty(rows, dtype=_wide(q))


@_fake
def _attention_backward(
    grad: Tensor, out: Tensor, log_sums: Tensor, operands: Indices, *rest: Any
) -> tuple[Tensor, ...]:
    q, k, v = operands[:3]
    _keep, _indices, _format, _scale, _is_causal, _dropout_p, _seed, wanted, *_ = rest
    owners, wanted = _batch_of(k.shape, v.shape), wanted & (2 ** len(operands) - 1)
    shapes = (*log_sums.shape, q.shape[-1]), owners + k.shape[-2:], owners + v.shape[-2:]
    return tuple(
        q.new_empty(shape if wanted >> i & 1 else 0, dtype=_wide(q) if i else q.dtype)
        for i, shape in enumerate((*shapes, operands[-1].shape))
    )


@_fake
def _dropout_keep(positions: Tensor, dropout_p: float, seed: Tensor) -> Tensor:
    return positions.new_empty(positions.shape, dtype=torch.bool)


def _like_first(values: Tensor, *others: Any) -> Tensor:
    return values.new_empty(values.shape)


for _name in ("_row_softmax", "_row_softmax_backward", "_row_sum", "_inverse_at_entries"):
    torch.library.register_fake(f"sparse_ext::{_name}", _like_first)


@_fake
def _factor(values: Tensor, indices: Indices, format: Code, *options: Any) -> Tensor:
    return _map(values, Format.decode(format).batch_shape)


@_fake
def _slogdet(values: Tensor, indices: Indices, format: Code, factors: Tensor) -> Tensor:
    return values.new_empty((*Format.decode(format).batch_shape, 2))


@_fake
def _solve(values: Tensor, indices: Indices, format: Code, b: Tensor, *options: Any) -> Tensor:
    return b.new_empty(b.shape)


@_fake
def _eigenpairs(
    pencil: Tensor, indices: Indices, format: Code, anchor: Tensor | None, k: int, largest: bool
) -> Tensor:
    *batch, size, _ = Format.decode(format).shape
    return pencil.new_empty((*batch, 1 + size, k))


@_fake
def _solve_deflated(
    pencil: Tensor,
    indices: Indices,
    format: Code,
    anchor: Tensor | None,
    pairs: Tensor,
    b: Tensor,
    largest: bool,
) -> Tensor:
    return b.new_empty(b.shape)
