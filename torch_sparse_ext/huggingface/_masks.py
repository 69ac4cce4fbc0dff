"""The masks of the "sparse" attention back end."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from .._core.arguments import run
from .._core.library import ops
from .._functional.attention import block_mask
from .._functional.conversion import to_ragged
from .._functional.masks import with_matrices_of
from .._internals.tensors import map_tensors
from .._ragged.array import RaggedSparse
from ._mask_functions import Ranges

# Methods that read no element, and properties that do.
_ABOUT_THE_TENSOR = {
    "__len__",
    "dim",
    "element_size",
    "numel",
    "size",
    "storage_offset",
    "stride",
    "untyped_storage",
}
_VIEWS = {"data", "H", "imag", "mH", "mT", "real", "T"}


def _reads_elements(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    if name == "__get__":
        return getattr(function.__self__, "__name__", "") in _VIEWS
    is_question = name.lstrip("_").startswith("is_") and name != "is_nonzero"
    return not (is_question or name in _ABOUT_THE_TENSOR)


class ModelMask(Tensor):
    """Carries a sparse mask through a model, which passes on only tensors of four dimensions.

    Code that looks at its elements finds the additive mask that "eager" attention gets. That is
    then made, once, and counts from there on, since the code may have written to it.
    """

    sparse: RaggedSparse
    dense: Tensor | None

    @staticmethod
    def of(sparse: RaggedSparse, batch_size: int, dtype: torch.dtype) -> "ModelMask":
        nothing = torch.full((), math.nan, dtype=dtype, device=sparse.device)
        mask = nothing.expand(batch_size, *sparse.shape[1:]).as_subclass(ModelMask)
        mask.sparse, mask.dense = sparse, None
        return mask

    def as_dense(self) -> Tensor:
        if self.dense is None:
            hidden = ~self.sparse.to_dense().expand(self.shape)
            zeros = torch.zeros(self.shape, dtype=self.dtype, device=self.device)
            self.dense = zeros.masked_fill_(hidden, torch.finfo(self.dtype).min)
        return self.dense

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Sequence[Any] = (), options: Any = None
    ) -> Any:
        options = options or {}
        if not _reads_elements(function):
            return super().__torch_function__(function, types, arguments, options)
        if function in (Tensor.contiguous, Tensor.detach, Tensor.to) and isinstance(
            arguments[0], cls
        ):
            mask = arguments[0]
            sample = torch.empty(0, dtype=mask.dtype, device=mask.device)
            like = function(sample, *arguments[1:], **options)
            if mask.dense is None and like.is_floating_point():
                sparse = mask.sparse if like.device == mask.device else mask.sparse.to(like.device)
                return mask if like is sample else ModelMask.of(sparse, len(mask), like.dtype)
        arguments, options = map_tensors(cls, cls.as_dense, (arguments, options))
        return function(*arguments, **options)


def blocksize_for(queries: int) -> tuple[int, int]:
    return 16 if queries <= 16 else 32, 32


def range_mask(firsts: Tensor, ends: Tensor, present: Tensor | None, keys: int) -> RaggedSparse:
    """`firsts` and `ends` are `(batch, queries)`, and `present` `(batch, keys)`. All broadcast."""
    batch = max(len(each) for each in (firsts, ends, present) if each is not None)
    queries = firsts.shape[1]
    if queries == 1:  # One row of flags takes a quarter of the calls.
        places = torch.arange(keys, device=firsts.device)
        flags = (places >= firsts) & (places < ends)
        flags = (flags if present is None else flags & present).view(batch, 1, 1, keys)
        return to_ragged(flags, torch.sparse_bsr, blocksize_for(queries))
    rows = [
        None if x is None else x.expand(batch, -1).unsqueeze(1) for x in (firsts, ends, present)
    ]
    arrays = run("attention", ops._ragged.range_mask, *rows, keys, blocksize_for(queries))
    return with_matrices_of(RaggedSparse._from_operator(arrays, torch.sparse_bsr), (queries, keys))


@torch.compiler.disable
def sparse_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **hints: Any,
) -> ModelMask:
    """An `AttentionMaskInterface` function. The hints say what another back end may skip."""
    padding = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if padding is not None:
        mask_function = masking_utils.and_masks(
            masking_utils.padding_mask_function(padding), mask_function
        )
    ranges = Ranges(torch.arange(q_length, device=device)[None] + q_offset)
    if ranges.restrict(mask_function) and ranges.are_exact():
        firsts = functools.reduce(
            torch.maximum, ranges.firsts or [torch.zeros_like(ranges.queries)]
        )
        ends = functools.reduce(
            torch.minimum, ranges.ends or [torch.full_like(ranges.queries, kv_offset + kv_length)]
        )
        present = [each[:, kv_offset : kv_offset + kv_length] for each in ranges.present]
        flags = functools.reduce(torch.logical_and, present) if present else None
        sparse = range_mask(firsts - kv_offset, ends - kv_offset, flags, kv_length)
    else:
        shifted = masking_utils.add_offsets_to_mask_function(mask_function, q_offset, kv_offset)
        with masking_utils.TransformGetItemToIndex():
            sparse = block_mask(
                shifted,
                batch_size,
                None,
                q_length,
                kv_length,
                blocksize_for(q_length),
                device=device,
            )
    return ModelMask.of(sparse, batch_size, dtype if dtype.is_floating_point else torch.float32)
