"""Subscripts and index_select."""

import math
from typing import Any

import torch
from torch import Tensor

from .._core.arguments import integer, run, takes_numpys_names, tensor_of, wrapped_dim
from .._core.errors import refuse
from .._core.formats import BLOCKED, COLUMN_MAJOR, TRANSPOSED
from .._core.library import ops
from .._ragged.array import RaggedSparse, Sparse, is_sparse, method
from . import batches, masks
from .batches import NAME, bad_subscript
from .conversion import ragged_from
from .front import S, call


@method("index_select", also=[torch.index_select])
@takes_numpys_names
def index_select(s: S, dim: int, index: Tensor) -> S:
    """Like `torch.index_select`. The layout is kept."""
    if masks.overhangs(s) and wrapped_dim("index_select", dim, s.ndim) < s.ndim - 2:
        return masks.on_whole_blocks(s, lambda mask: mask.index_select(dim, index))
    return call("index_select", s, dim, index)


def _is_numpy_array(item: Any) -> bool:
    return hasattr(item, "__array_interface__") and getattr(item, "ndim", 0) > 0


def _as_item(item: Any) -> Any:
    """An int, a slice, None, `...`, or a tensor with a dimension."""
    if item is None or item is Ellipsis or isinstance(item, slice):
        return item
    if isinstance(item, (list, tuple, range)):
        try:
            item = torch.tensor(item, dtype=None if len(item) else torch.long, device="cpu")
        except (RuntimeError, TypeError, ValueError) as error:
            raise bad_subscript("a list of ints or bools", f"{item!r:.80}") from error
    elif not isinstance(item, (Tensor, int, RaggedSparse)) and _is_numpy_array(item):
        item = tensor_of(item.astype("int64") if item.dtype.kind in "iu" else item)
    if isinstance(item, RaggedSparse) or getattr(item, "layout", torch.strided) != torch.strided:
        refuse("a sparse tensor as an index", "`r * mask`, or r.filter(keep)")
    if isinstance(item, Tensor) and item.dim() > 0:
        return item
    if isinstance(item, bool) or "bool" in str(getattr(item, "dtype", "")):
        refuse("a single bool as an index", "None, or a slice")
    if not isinstance(item, int) and not hasattr(item, "__index__"):
        raise bad_subscript("an int, a slice, None, ... or a tensor", type(item).__name__)
    return integer(NAME, "an index", item)


def _is_mask(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dtype == torch.bool


def _one_for_each_dim(items: list[Any], r: RaggedSparse) -> list[Any]:
    """With no `...`. A mask still stands for all its dimensions, and None for none."""
    taken = [item for item in items if item is not None and item is not Ellipsis]
    left = r.ndim - sum(item.dim() if _is_mask(item) else 1 for item in taken)
    gaps = [place for place, item in enumerate(items) if item is Ellipsis]
    if left < 0 or len(gaps) > 1:
        raise bad_subscript(f"indices for up to {r.ndim} dimensions, and one ... at most", "more")
    gap = gaps[0] if gaps else len(items)
    return [*items[:gap], *[slice(None)] * left, *items[gap + 1 :]]


def _with_flat_mask(r: RaggedSparse, items: list[Any]) -> tuple[Any, list[Any]]:
    """Merges the dimensions under a mask into one of them. The others get size 1, and index 0."""
    places = [place for place, item in enumerate(items) if _is_mask(item) and item.dim() > 1]
    if not places:
        return r, items
    mask = items[places[0]]
    first = sum(item is not None for item in items[: places[0]])
    end, sparse_dim = first + mask.dim(), r.ndim - r.dense_dim
    if r.shape[first:end] != mask.shape:
        raise bad_subscript(f"a mask of shape {list(r.shape[first:end])}", list(mask.shape))
    merged = (min(end, sparse_dim) if first < sparse_dim else end) - 1
    sizes = [mask.numel() if dim == merged else 1 for dim in range(first, end)]
    flat = [mask.flatten() if dim == merged else 0 for dim in range(first, end)]
    cuts_blocks = r.layout in BLOCKED and first < sparse_dim and end > sparse_dim - 2
    shape = [*r.shape[:first], *sizes, *r.shape[end:]]
    flattened = r.reshape(shape, blocksize=1 if cuts_blocks else None, dense_dim=r.dense_dim)
    return flattened, [*items[: places[0]], *flat, *items[places[0] + 1 :]]


def _picks_elements(r: RaggedSparse, items: list[Any]) -> bool:
    """Whether there are several index tensors, or ints for all the sparse dimensions."""
    are_ints = all(isinstance(i, (int, torch.SymInt)) for i in items[: r.ndim - r.dense_dim])
    tensors = sum(isinstance(item, Tensor) for item in items)
    return tensors > 1 or (are_ints and tensors == 0)


def _elements(r: RaggedSparse, items: list[Any]) -> Tensor:
    """Strided: slices of the first dimensions, then ints and tensors that broadcast."""
    picks = [isinstance(item, (int, torch.SymInt, Tensor)) for item in items]
    first = picks.index(True)
    end = next((place for place in range(first, len(items)) if not picks[place]), len(items))
    leading, picked, rest = items[:first], items[first:end], items[end:]
    has_tensors = any(isinstance(item, Tensor) for item in picked)
    if (
        end < r.ndim - r.dense_dim
        or any(item is None or _is_mask(item) for item in (*leading, *picked))
        or (has_tensors and any(picks[end:]))
    ):
        refuse(
            "several index tensors that do not reach the columns together",
            "one at a time, as in r[rows][:, columns]",
        )
    part: Any = r[tuple(leading)] if any(item != slice(None) for item in leading) else r
    indices = [
        item
        if isinstance(item, Tensor)
        else torch.full((), batches.cut(item, size)[0], device="cpu")
        for item, size in zip(picked, r.shape[first:], strict=False)
    ]
    found = part._call(NAME, ops._ragged.look_up, first, indices)
    return found[(*[slice(None)] * (found.dim() - (r.ndim - end)), *rest)]


@method("__getitem__")
def _subscript(r: RaggedSparse, index: object) -> Sparse:
    """As on a tensor. Without a matrix dimension the result is COO. Elements are strided.

    An int or a plain slice of the first batch dimension shares the values. Otherwise one operator
    cuts every dimension, and a reshape then drops and adds some.
    """
    items = [_as_item(item) for item in (index if isinstance(index, tuple) else (index,))]
    if r.ndim - r.dense_dim > 2 and len(items) == 1 and batches.is_part(items[0]):
        format = r._format()
        arrays, batch = batches.part(r._arguments()[:3], format, items[0])
        return RaggedSparse._of(arrays, (*batch, *r.shape[1:]), r.layout)
    items = _one_for_each_dim(items, r)
    if r._overhangs() and all(type(i) is slice and i == slice(None) for i in items[-2:]):
        return masks.on_whole_blocks(r, lambda mask: mask[tuple(items)])
    if _picks_elements(r, items):
        return _elements(r, items)
    r, items = _with_flat_mask(r, items)
    own = [item for item in items if item is not None]
    slices: list[int] = []
    listed: tuple[int, Tensor | None] = (0, None)
    for dim, (item, size) in enumerate(zip(own, r.shape, strict=True)):
        if isinstance(item, Tensor):
            listed = (dim, item.flatten())
        slices.extend((0, 1, size) if isinstance(item, Tensor) else batches.cut(item, size))
    cut = r._call(NAME, ops._ragged.subscript, slices, *listed)

    # The new sizes that each dimension stands for, with those that None adds after it.
    shape: list[int] = []
    ranks, dim = [], 0
    for item in items:
        if item is None:
            shape.append(1)
            continue
        is_listed = isinstance(item, Tensor) and not _is_mask(item)
        kept = [cut.shape[dim]] if isinstance(item, (slice, Tensor)) else []
        shape.extend(item.shape if is_listed else kept)
        ranks.append((len(shape), item.dim() if is_listed else len(kept)))
        dim += 1
    row = r.ndim - r.dense_dim - 2
    (row_end, row_rank), (column_end, column_rank) = ranks[row : row + 2]
    dense_dim = len(shape) - column_end
    if row_rank == 0 or column_rank == 0:
        return cut.reshape(shape, layout=torch.sparse_coo, dense_dim=dense_dim)
    if tuple(shape) == cut.shape and dense_dim == r.dense_dim:
        return cut
    # Old rows that join the batch would each need an offset for every column.
    has_new_rows = column_end - row_end > 1
    return cut.reshape(
        shape,
        layout=TRANSPOSED[r.layout] if has_new_rows and r.layout in COLUMN_MAJOR else None,
        blocksize=(1, cut.blocksize[1]) if has_new_rows and r.layout in BLOCKED else None,
        dense_dim=dense_dim,
    )


def _slices_along(r: RaggedSparse, dim: int) -> tuple[Sparse, ...]:
    """Each `r[..., i]` along `dim`, in linear time. The backward pass is linear too."""
    row = r.ndim - r.dense_dim - 2
    shape = (*r.shape[:dim], *r.shape[dim + 1 :])
    if dim > row + 1:
        arrays = r.compressed_indices, r.plain_indices
        slices = r.values.unbind(dim - r.ndim)
        return tuple(RaggedSparse._of((*arrays, each), shape, r.layout) for each in slices)
    if dim >= row:
        by_rows = run(NAME, ops._ragged.to_ragged, *r._arguments(), torch.sparse_csr, *[None] * 4)
        r = RaggedSparse._from_operator(by_rows, torch.sparse_csr, r)
    front: Any = r.movedim(dim, 0) if dim > 0 else r
    if dim >= row:
        cells = math.prod(shape[: row + 1])
        front = front.reshape(front.shape[0], 1, cells, *shape[row + 1 :], dense_dim=r.dense_dim)
    items = batches.items(front._arguments()[:3], front._format())
    parts = tuple(RaggedSparse._of(arrays, front.shape[1:], r.layout) for arrays in items)
    if dim < row:
        return parts
    return tuple(p.reshape(shape, layout=torch.sparse_coo, dense_dim=r.dense_dim) for p in parts)


@method("unbind", also=[torch.unbind])
@takes_numpys_names
def _unbind(self: RaggedSparse, dim: int = 0) -> tuple[Sparse, ...]:
    return _slices_along(self, wrapped_dim("unbind", dim, self.ndim))


@method("select", also=[torch.select])
@takes_numpys_names
def _select(self: RaggedSparse, dim: int, index: int) -> Sparse:
    before = [slice(None)] * wrapped_dim("select", dim, self.ndim)
    return self[(*before, integer("select", "index", index))]


@method("filter")
def _filter(self: RaggedSparse, keep: Sparse) -> RaggedSparse:
    """Only the entries where `keep` is true: a bool for each, or a sparse one like `r > 0.5`."""
    if is_sparse(keep):
        keep = _at_entries(self, keep)
    result = self._call("filter", ops._ragged.filter, keep)
    result.shape = self.shape  # A mask comes back in whole blocks.
    return result


def _at_entries(r: RaggedSparse, keep: Sparse) -> Tensor:
    """A sparse condition at the entries of `r`. Where it has none, it is false."""
    if keep.shape != r.shape or keep.dtype != torch.bool or r.values.dim() > 1:
        raise RuntimeError(
            f"sparse_ext::filter: expected a bool condition of shape {list(r.shape)} for single "
            f"elements, got {keep.dtype} of shape {list(keep.shape)} for entries of shape "
            f"{list(r.values.shape[1:])}; for blocks, pass one bool for each"
        )
    if isinstance(keep, RaggedSparse) and keep.layout == r.layout and keep.dense_dim == 0:
        own, given = (each._arguments()[:2] for each in (r, keep))
        if own[0] is given[0] and own[1] is given[1]:
            return keep.values
    pattern = r._with(r.values.new_ones(r.values.shape, dtype=torch.bool))
    return ragged_from("filter", keep, r.layout, dense_dim=0, mask=pattern).values


@method("coordinates")
def _coordinates(self: RaggedSparse) -> Tensor:
    """(batch dimensions + 2, total_nse) int64, in the order of `values`. It counts blocks."""
    dims = list(range(self.ndim - self.dense_dim))
    return self._call("coordinates", ops._ragged.coordinates, dims)
