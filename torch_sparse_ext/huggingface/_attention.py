"""The attention back end that `model.set_attn_implementation("sparse")` names."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from .._functional.attention import attention
from .._functional.conversion import to_ragged
from .._ragged.array import RaggedSparse, is_sparse
from ._masks import ModelMask, blocksize_for, range_mask, sparse_mask

# Models hand these on to every back end, though none changes what attention computes.
_NOT_FOR_ATTENTION = frozenset(
    {
        "cache_position",
        "deterministic",
        "labels",
        "logits_to_keep",
        "max_length_k",
        "max_length_q",
        "mm_token_type_ids",
        "num_items_in_batch",
        "output_hidden_states",
        "output_router_logits",
        "position_ids",
        "return_dict",
        "seq_idx",
        "shift_labels",
        "token_type_ids",
        "use_cache",
    }
)


def _refuse_others(options: dict[str, Any]) -> None:
    for name, value in options.items():
        if value is not None and value is not False and name not in _NOT_FOR_ATTENTION:
            raise ValueError(
                f'sparse_ext::attention: the "sparse" back end cannot honour the argument {name}; '
                'use model.set_attn_implementation("eager")'
            )


def _given_mask(mask: Any, queries: int, keys: int) -> tuple[Any, Tensor | None]:
    """A sparse mask, and what a strided one adds to the scores that it shows."""
    if isinstance(mask, ModelMask):
        if mask.dense is None:
            return mask.sparse, None
        mask = mask.dense
    if is_sparse(mask):
        return mask, None
    if not isinstance(mask, Tensor) or not (mask.dtype == torch.bool or mask.is_floating_point()):
        raise TypeError(
            "sparse_ext::attention: expected attention_mask to be a bool or additive tensor, got "
            f"{getattr(mask, 'dtype', type(mask).__name__)}"
        )
    visible = mask if mask.dtype == torch.bool else ~(mask <= torch.finfo(mask.dtype).min)
    adds = mask.is_floating_point() and (mask.requires_grad or bool(mask.where(visible, 0).any()))
    visible = visible.expand(*visible.shape[:-2], queries, keys)
    return to_ragged(visible, torch.sparse_bsr, blocksize_for(queries)), mask if adds else None


def _implied_mask(
    like: Tensor,
    lengths: tuple[int, int],
    is_causal: bool,
    window: int | None,
    bounds: tuple[Tensor, Tensor] | None,
) -> RaggedSparse:
    """From the arguments that FlashAttention reads. As in "sdpa", one query sees a whole cache."""
    queries, keys = lengths
    places = torch.arange(queries, device=like.device)
    firsts, ends = torch.zeros_like(places), torch.full_like(places, keys)
    if bounds is not None:
        of_queries, of_keys = (each.to(places) for each in bounds)
        sequence = torch.searchsorted(of_queries[1:-1].contiguous(), places, right=True)
        firsts, ends = of_keys[sequence], of_keys[sequence + 1]
        places = places + ends - of_queries[sequence + 1]
    elif queries == 1:
        places = places + (keys - 1)
    if is_causal:
        ends = ends.minimum(places + 1)
    if window is not None:
        firsts, ends = firsts.maximum(places + (1 - window)), ends.minimum(places + window)
    return range_mask(firsts[None], ends[None], None, keys)


@torch.compiler.disable
def sparse_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """An `AttentionInterface` function. A mask has its own causality and window.

    `s_aux` is a sink for each head, and `sinks` one for each query.
    """
    _refuse_others(others)
    lengths, bounds, bias = (query.shape[-2], key.shape[-2]), None, None
    if cu_seq_lens_q is not None:
        if len(query) > 1:
            raise ValueError(
                f"sparse_ext::attention: expected a batch of 1 with cu_seq_lens_q, got {len(query)}"
            )
        bounds = cu_seq_lens_q, cu_seq_lens_q if cu_seq_lens_k is None else cu_seq_lens_k
    if attention_mask is None:
        causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        mask = _implied_mask(query, lengths, causal, sliding_window, bounds)
    else:
        mask, bias = _given_mask(attention_mask, *lengths)
        if bounds is not None:
            mask = mask & _implied_mask(query, lengths, False, None, bounds)
    if position_bias is not None:
        bias = position_bias if bias is None else bias + position_bias
    options: dict[str, Any] = {
        "scale": scaling,
        "dropout_p": dropout,
        "softcap": softcap,
        "sinks": s_aux,
    }
    if bias is not None:
        options["bias"] = bias.to(torch.promote_types(query.dtype, torch.float32))
    if sinks is None:
        out = attention(query, key, value, mask, **options)
    else:
        out, lse = attention(query, key, value, mask, **options, return_lse=True)
        out = out * torch.sigmoid(lse.unsqueeze(-1) - sinks).to(out.dtype)
    return out.transpose(1, 2).contiguous(), None


AttentionInterface.register("sparse", sparse_attention)
AttentionMaskInterface.register("sparse", sparse_mask)
