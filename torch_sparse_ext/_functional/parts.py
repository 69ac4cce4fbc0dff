"""Parts of an array along a dimension, margins around it, and an empty one like it."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from .._core.arguments import integer, integers, is_sequence, takes_numpys_names, wrapped_dim
from .._core.errors import refuse
from .._core.library import ops
from .._ragged.array import RaggedSparse, method
from .._ragged.methods import implements


@method("narrow", also=[torch.narrow])
def _narrow(r: RaggedSparse, dim: int, start: int, length: int) -> Any:
    dim, start = wrapped_dim("narrow", dim, r.ndim), integer("narrow", "start", start)
    first = start + r.shape[dim] if start < 0 else start
    if not 0 <= first <= first + length <= r.shape[dim]:
        raise RuntimeError(
            f"sparse_ext::narrow: expected a start and length within size {r.shape[dim]}, got "
            f"{start} and {length}"
        )
    return r[(*[slice(None)] * dim, slice(first, first + length))]


@method("split", also=[torch.split, torch.split_with_sizes])
@takes_numpys_names
def _split(
    r: RaggedSparse, split_size: int | Sequence[int], dim: int = 0
) -> tuple[RaggedSparse, ...]:
    whole = r.shape[wrapped_dim("split", dim, r.ndim)]
    sizes = integers("split", "split_size", split_size)
    if not is_sequence(split_size) and (sizes[0] > 0 or whole == 0):
        sizes = [min(sizes[0], whole - start) for start in range(0, whole, sizes[0] or 1)] or [0]
    if sum(sizes) != whole or min(sizes, default=0) < 0:
        raise RuntimeError(
            f"sparse_ext::split: expected sizes that add up to {whole}, got {split_size}"
        )
    starts = itertools.accumulate(sizes, initial=0)
    return tuple(_narrow(r, dim, start, size) for start, size in zip(starts, sizes, strict=False))


@method("chunk", also=[torch.chunk])
@takes_numpys_names
def _chunk(r: RaggedSparse, chunks: int, dim: int = 0) -> tuple[RaggedSparse, ...]:
    if chunks <= 0:
        raise RuntimeError(f"sparse_ext::chunk: expected at least one chunk, got {chunks}")
    whole = r.shape[wrapped_dim("chunk", dim, r.ndim)]
    return _split(r, -(-whole // chunks) if whole > 0 else [0] * chunks, dim)


@implements(functional.pad, torch.constant_pad_nd)
def _pad(r: RaggedSparse, pad: Sequence[int], mode: Any = "constant", value: Any = None) -> Any:
    if mode not in ("constant", 0) or value not in (None, 0):
        refuse("padding with anything but zeros", "to_dense() first")
    return r._call("pad", ops._ragged.pad, integers("pad", "pad", pad))


@implements(torch.zeros_like)
def _zeros_like(r: RaggedSparse, **options: Any) -> RaggedSparse:
    """With no entries."""
    values = torch.zeros_like(r.values[:0], **options)
    offsets = torch.zeros_like(r.compressed_indices, device=values.device)
    shape = r.shape if values.dtype == torch.bool else r._format().shape
    empty = RaggedSparse._of((offsets, offsets.new_zeros(0), values), shape, r.layout)
    return empty if empty.shape == r.shape else r._cropped(empty)


@method("contiguous")
def _contiguous(r: RaggedSparse, memory_format: Any = None) -> RaggedSparse:
    return r if r.values.is_contiguous() else r._with(r.values.contiguous())
