"""Attention that stores no score, and masks for it."""

from collections.abc import Callable
from typing import Literal, overload

import torch
from torch import Tensor
from torch.types import Device

from .._core.arguments import block_sides, breaks_the_graph, integer, integers, run
from .._core.formats import Blocksize
from .._core.library import ops
from .._ragged.array import RaggedSparse, Sparse
from .conversion import ragged_from
from .joining import cat
from .masks import with_matrices_of

_PAIRS_AT_ONCE = 2**21


def _check_lengths(mask: RaggedSparse, queries: int, keys: int) -> None:
    if len(mask.shape) < 2 or mask.shape[-2] != queries or mask.shape[-1] != keys:
        raise RuntimeError(
            f"sparse_ext::attention: expected a mask whose matrices are ({queries}, {keys}), got "
            f"shape {list(mask.shape)}"
        )


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Sparse,
    *,
    scale: float | None = None,
    bias: Tensor | None = None,
    is_causal: bool = False,
    dropout_p: float = 0.0,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: Literal[False] = False,
) -> Tensor: ...


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Sparse,
    *,
    scale: float | None = None,
    bias: Tensor | None = None,
    is_causal: bool = False,
    dropout_p: float = 0.0,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: Literal[True],
) -> tuple[Tensor, Tensor]: ...


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Sparse,
    *,
    scale: float | None = None,
    bias: Tensor | None = None,
    is_causal: bool = False,
    dropout_p: float = 0.0,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Like `scaled_dot_product_attention` with the dense form of a sparse, bool `mask`.

    `k` and `v` may have fewer heads than `q`. `softcap` turns a scaled score `s` into
    `softcap * tanh(s / softcap)`, and then `bias` is added. `sinks` has a logit for each head,
    which joins the softmax's sum and has no value. `return_lse` also gives each row's log-sum-exp.
    A hidden key takes no part, and a row with no key gives zeros.
    """
    options = {"scale": scale, "bias": bias, "is_causal": is_causal, "dropout_p": dropout_p}
    options |= {"softcap": softcap, "sinks": sinks}
    if isinstance(mask, RaggedSparse):
        if not mask._may_be_rounded and all(isinstance(x, Tensor) and x.dim() > 1 for x in (q, k)):
            _check_lengths(mask, q.shape[-2], k.shape[-2])
        operator = ops._ragged.attention_with_lse if return_lse else ops._ragged.attention
        return mask._call("attention", operator, q, k, v, *options.values())
    overloads = ops.attention_with_lse if return_lse else ops.attention
    return run("attention", overloads.default, q, k, v, mask, **options)


def window_mask(
    q_len: int,
    kv_len: int,
    before: int,
    after: int = 0,
    blocksize: Blocksize = 32,
    *,
    device: Device = None,
) -> RaggedSparse:
    """Query `i` sees key `i + kv_len - q_len`, the `before` keys before it and `after` after."""
    sizes = q_len, kv_len, before, after, block_sides(blocksize)
    arrays = run(
        "window_mask", ops._ragged.window_mask, *sizes, torch.empty(0, device=device).device
    )
    lengths = integers("window_mask", "a length", (q_len, kv_len))
    return with_matrices_of(RaggedSparse._from_operator(arrays, torch.sparse_bsr), lengths)


@breaks_the_graph
def document_mask(
    ids: Tensor,
    *,
    before: int | None = None,
    after: int | None = 0,
    q_len: int | None = None,
    blocksize: Blocksize = 32,
) -> RaggedSparse:
    """A `(..., 1, q_len, L)` BSR mask from `(..., L)` integers, in O(NSE + L).

    A run of equal ids is a document, and a negative id is padding. A query sees `before` earlier
    and `after` later keys of its document, and None is no limit. The queries are the last `q_len`
    positions. On CUDA the host waits once.
    """
    name = "document_mask"
    given = {"before": before, "after": after, "q_len": q_len}
    limits = [None if n is None else integer(name, argument, n) for argument, n in given.items()]
    arrays = run(name, ops._ragged.document_mask, ids, *limits, block_sides(blocksize))
    lengths = ids.shape[-1] if limits[2] is None else limits[2], ids.shape[-1]
    return with_matrices_of(RaggedSparse._from_operator(arrays, torch.sparse_bsr), lengths)


def block_mask(
    mask_mod: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor],
    B: int | None,
    H: int | None,
    q_len: int,
    kv_len: int,
    blocksize: Blocksize = 32,
    *,
    device: Device = None,
) -> RaggedSparse:
    """A `(B or 1, H or 1, ...)` BSR mask from FlexAttention's `mask_mod(b, h, q_index, kv_index)`.

    It asks about every pair, a few million at a time.
    """
    name = "block_mask"
    sizes = [integer(name, "a size", 1 if n is None else n) for n in (B, H, q_len, kv_len)]
    sides = integers(name, "blocksize", blocksize)
    if min(sizes) < 0 or len(sides) not in (1, 2) or min(sides) < 1:
        raise RuntimeError(
            f"sparse_ext::{name}: expected sizes that are not negative and a positive blocksize, "
            f"got {sizes} and {blocksize}"
        )
    height, width = sides[0], sides[-1]
    batch, heads, queries, keys = (torch.arange(size, device=device) for size in sizes)
    for axis in (3, 2, 1, 0):
        mask_mod = torch.vmap(mask_mod, tuple(0 if each == axis else None for each in range(4)))

    def piece(rows: Tensor, columns: Tensor) -> RaggedSparse:
        shape = len(batch), len(heads), len(rows), len(columns)
        flags = (
            mask_mod(batch, heads, rows, columns) if all(shape) else rows.new_zeros(shape).bool()
        )
        if flags.dtype != torch.bool or flags.shape != shape:
            raise RuntimeError(
                f"sparse_ext::{name}: expected mask_mod to give one bool, got {flags.dtype} of "
                f"shape {list(flags.shape[4:])}"
            )
        padding = 0, -len(columns) % width, 0, -len(rows) % height
        flags = torch.nn.functional.pad(flags, padding) if any(padding) else flags
        return ragged_from(name, flags, torch.sparse_bsr, (height, width))

    blocks = max(_PAIRS_AT_ONCE // max(len(batch) * len(heads) * height * width, 1), 1)
    across = max(min(blocks, -(-len(keys) // width)), 1)
    strips = (
        cat([piece(rows, columns) for columns in keys.split(across * width)], -1)
        for rows in queries.split(blocks // across * height)
    )
    return with_matrices_of(cat(strips, -2), sizes[2:])
