"""Fused attention, with 8 heads of width 64."""

import copy
import importlib.util

import torch
from torch.nn.attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention

import torch_sparse_ext as tse

from ..workload import Contender, Unavailable, Workload, row
from . import inputs
from .structure import BSR

HEADS, WIDTH = 8, 64


def operands(setting, tokens, heads=HEADS):
    return [inputs.randn(setting, 1, heads, tokens, WIDTH) for _ in range(3)]


def flops_of(mask, heads, with_backward=False):
    """Backward has four products, beside the scores that it computes again."""
    return (12 if with_backward else 4) * int(mask.values.sum()) * heads * WIDTH


def with_gradients(attend, qkv):
    leaves, grad = [each.detach().requires_grad_() for each in qkv], torch.randn_like(qkv[0])

    def run(*arguments):
        out = attend(*leaves, *arguments)
        return [out.detach(), *torch.autograd.grad(out, leaves, grad)]

    return run


def seeded(function, *arguments):
    torch.manual_seed(1)
    return function(*arguments)


@row("causal attention, with backward", 1, memory_bound=None, with_backward=True)
@row("causal attention", 1, with_backward=False)
def causal(setting, with_backward):
    tokens = 4096
    qkv = operands(setting, tokens, HEADS * setting.scale)
    mask = tse.window_mask(tokens, tokens, tokens, device=setting.device)
    functions = (
        lambda *qkv: tse.attention(*qkv, mask),
        lambda *qkv: scaled_dot_product_attention(*qkv, is_causal=True),
    )
    ours, theirs = (
        Contender(seeded(with_gradients, f, qkv) if with_backward else lambda f=f: [f(*qkv)])
        for f in functions
    )
    flops = flops_of(mask, qkv[0].shape[1], with_backward)
    return Workload(ours, {"scaled_dot_product_attention": theirs}, list, flops=flops)


def by_flex(qkv, window):
    tokens = qkv[0].shape[2]
    # From the blocks that the window touches, since asking about every pair takes gigabytes.
    side, device = 128, qkv[0].device
    lines = torch.arange(tokens // side, device=device)
    distance = (lines[:, None] - lines) * side
    is_full = (distance >= side) & (distance + side - 1 <= window)
    is_partial = (distance >= 0) & (distance - side < window) & ~is_full
    arrays = [
        array.int()[None, None]
        for flags in (is_partial, is_full)
        for array in (flags.sum(1), flags.int().argsort(dim=1, descending=True, stable=True))
    ]
    blocks = flex_attention.BlockMask.from_kv_blocks(
        *arrays, side, lambda b, h, i, j: (j <= i) & (i - j <= window)
    )
    flex = torch.compile(flex_attention.flex_attention, dynamic=False)
    return Contender(lambda: flex(*qkv, block_mask=blocks))


def by_chunks(qkv, window, chunk):
    """A loop over chunks of queries, each with the keys that it can see."""
    q, k, v = qkv
    distance = torch.arange(window, window + chunk)[:, None] - torch.arange(window + chunk)
    allowed = ((distance >= 0) & (distance <= window)).to(q.device)

    def run():
        out = torch.empty_like(q)
        for first in range(0, q.shape[2], chunk):
            rows, keys = slice(first, first + chunk), slice(max(first - window, 0), first + chunk)
            own = allowed[:, max(window - first, 0) :]
            out[:, :, rows] = scaled_dot_product_attention(
                q[:, :, rows], k[:, :, keys], v[:, :, keys], own
            )
        return out

    return Contender(run)


@row("window of 512 in 64k tokens", 1.5, tokens=65536, window=512)
@row("window of 512 in 16k tokens", 1.5, tokens=16384, window=512)
@row("window of 256 in 4k tokens", 3, tokens=4096, window=256)
def sliding_window(setting, tokens, window):
    tokens *= setting.scale
    qkv, mask = (
        operands(setting, tokens),
        tse.window_mask(tokens, tokens, window, device=setting.device),
    )
    peers = {}
    if setting.with_peers and window == 256:
        peers["FlexAttention"] = by_flex(qkv, window)
    elif setting.with_peers:
        peers = {f"chunks of {chunk}": by_chunks(qkv, window, chunk) for chunk in (128, 512)}
    return Workload(
        Contender(lambda: tse.attention(*qkv, mask)), peers, flops=flops_of(mask, HEADS)
    )


@row("attention by head, with backward", 12, memory_bound=None)
def random_blocks(setting):
    allowed = inputs.mask_by_head(setting)
    mask, qkv = tse.to_ragged(allowed, BSR, 32), operands(setting, 2048, len(allowed))
    ours = Contender(seeded(with_gradients, tse.attention, qkv), lambda: (mask.clone(),))
    theirs = Contender(
        seeded(with_gradients, scaled_dot_product_attention, qkv), lambda: (allowed[None],)
    )
    return Workload(
        ours, {"scaled_dot_product_attention": theirs}, list, flops=flops_of(mask, 1, True)
    )


@row("decoding, 4k of 32k keys", 1)
def decoding(setting):
    """One query for each of 32 heads, which share 8 heads of keys."""
    keys, window = 32768 * setting.scale, 4096 * setting.scale
    q, (_, k, v) = inputs.randn(setting, 1, 32, 1, WIDTH), operands(setting, keys)
    mask = tse.window_mask(1, keys, window - 1, device=setting.device)
    recent = k[:, :, -window:], v[:, :, -window:]
    sliced = Contender(
        lambda: scaled_dot_product_attention(q.view(1, 8, 4, -1), *recent).view_as(q)
    )
    ours = Contender(lambda: tse.attention(q, k, v, mask))
    return Workload(ours, {"a slice of the cache": sliced}, input_bytes=2 * recent[0].nbytes)


def document_ids(setting, tokens):
    """Documents of 64 to 1,024 tokens."""
    lengths = torch.randint(64, 1025, (tokens // 64,))
    return torch.repeat_interleave(lengths)[None, :tokens].to(setting.device)


@row("the mask of packed documents, 32k tokens", 5, memory_bound=None)
def building_a_mask(setting):
    ids = document_ids(setting, 32768 * setting.scale)
    qkv, mask = operands(setting, ids.shape[1]), tse.document_mask(ids)
    forward = {"one forward call with it": Contender(lambda: tse.attention(*qkv, mask))}
    return Workload(Contender(lambda: tse.document_mask(ids)), forward, lambda result: [])


@row("softcap and sinks, with backward", 0.8, memory_bound=None, with_backward=True)
@row("softcap and sinks", 0.8, memory_bound=None, with_backward=False)
def with_options(setting, with_backward):
    tokens = 4096 * setting.scale
    qkv, sinks = (
        operands(setting, tokens),
        inputs.randn(setting, HEADS).requires_grad_(with_backward),
    )
    mask = tse.window_mask(tokens, tokens, 1024, device=setting.device)
    functions = (
        lambda *qkv: tse.attention(*qkv, mask, softcap=50.0, sinks=sinks),
        lambda *qkv: tse.attention(*qkv, mask),
    )
    ours, plain = (
        Contender(with_gradients(f, qkv) if with_backward else lambda f=f: f(*qkv))
        for f in functions
    )
    return Workload(ours, {"without them": plain}, lambda result: [])


@row("Mistral, decoding after 8k tokens", 1, memory_bound=None, decodes=True)
@row("Mistral, a prompt of 8k tokens", 6, memory_bound=None, decodes=False)
def mistral(setting, decodes):
    """Two layers, a window of 512, and a batch of two with left padding."""
    if importlib.util.find_spec("transformers") is None:
        raise Unavailable("it needs transformers")
    import transformers

    import torch_sparse_ext.huggingface  # noqa: F401

    sizes = {"hidden_size": HEADS * WIDTH, "intermediate_size": 1024, "num_hidden_layers": 2}
    heads = {"num_attention_heads": HEADS, "num_key_value_heads": 2}
    config = transformers.MistralConfig(vocab_size=1000, sliding_window=512, **sizes, **heads)
    model, tokens, steps = transformers.MistralModel(config).to(setting.dtype).eval(), 8192, 16
    ids = torch.randint(1000, (2, tokens + steps))
    is_real = torch.arange(tokens + steps) >= torch.tensor([[0], [1000]])

    @torch.no_grad()
    def run(own, begin, end, cache=None):
        return own(ids[:, begin:end], attention_mask=is_real[:, :end], cache=cache)

    def decode(own, cache):
        return [run(own, end - 1, end, cache) for end in range(tokens + 1, tokens + steps + 1)][-1]

    def by(name):
        own = copy.deepcopy(model)
        own.set_attn_implementation(name)
        if not decodes:
            return Contender(lambda: run(own, 0, tokens))
        cache = inputs.cache_of(run(own, 0, tokens))
        return Contender(decode, lambda: (own, copy.deepcopy(cache)))

    return Workload(by("sparse"), {"sdpa": by("sdpa")}, lambda out: [out.last_hidden_state[:, -1]])
