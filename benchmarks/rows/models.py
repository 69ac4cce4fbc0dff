"""Whole models, and experts with a router."""

import copy
import functools
import importlib.util
import itertools
import warnings

import torch

import torch_sparse_ext as tse

from ..workload import Contender, Unavailable, Workload, row
from .inputs import cache_of
from .layers import pruned, sparse_layer
from .structure import BSR

# SmolLM2-135M. Random weights take the same time as the trained ones, and need no download.
SMOL_LM = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}
PROMPT, DECODED = 128, 8


@torch.no_grad()
def language_models(setting):
    """The masked dense model, and its compact twin."""
    if importlib.util.find_spec("transformers") is None:
        raise Unavailable("it needs transformers")
    from transformers import LlamaConfig, LlamaForCausalLM

    dense = LlamaForCausalLM(LlamaConfig(**SMOL_LM)).eval().to(setting.device, setting.dtype)
    for layer in dense.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.mul_(layer.weight.abs() > layer.weight.abs().float().median())
    return dense, tse.nn.sparsify(copy.deepcopy(dense), progress=False)


def state_bytes(module):
    return sum(each.nbytes for each in itertools.chain(module.parameters(), module.buffers()))


@row("SmolLM2-135M, 50% sparse, a prompt of 128 tokens", 1.1, memory_bound=None, decodes=False)
@row("SmolLM2-135M, 50% sparse, decoding 8 tokens", 1.15, memory_bound=None, decodes=True)
def language_model(setting, decodes):
    dense, ours = language_models(setting)
    tokens = torch.randint(
        SMOL_LM["vocab_size"], (1, PROMPT * setting.scale), device=setting.device
    )

    @torch.no_grad()
    def read(model):
        return model(tokens, logits_to_keep=1)

    @torch.no_grad()
    def decode(model, cache):
        for token in tokens[0, :DECODED]:
            out = model(token.view(1, 1), cache=cache)
        return out.logits

    def contender(model):
        if not decodes:
            return Contender(lambda: read(model).logits)
        cache = cache_of(read(model))
        return Contender(functools.partial(decode, model), lambda: (copy.deepcopy(cache),))

    weights = sum(each.numel() for each in ours.model.layers.parameters())
    size = (
        {"input_bytes": DECODED * state_bytes(ours)}
        if decodes
        else {"flops": 2 * weights * tokens.numel()}
    )
    note = f"{state_bytes(ours) / 1e6:.0f} MB against {state_bytes(dense) / 1e6:.0f} MB"
    return Workload(contender(ours), {"masked dense": contender(dense)}, note=note, **size)


@row("BERT-base, 128 tokens, 90% sparse, against int8", 1.1, memory_bound=None, sparsity=0.9)
@row("BERT-base, 128 tokens, 80% sparse, against int8", 0.9, memory_bound=None, sparsity=0.8)
@torch.no_grad()
def encoder(setting, sparsity):
    """The peer's linear layers have int8 weights, and quantize their input at each call."""
    if importlib.util.find_spec("transformers") is None or setting.device != "cpu":
        raise Unavailable("it needs transformers, and dynamic quantization is for the CPU")
    from transformers import BertConfig, BertModel

    dense = BertModel(BertConfig(), add_pooling_layer=False).eval()
    for layer in dense.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.mul_(torch.rand(layer.weight.shape) >= sparsity)
    models = {"ours": tse.nn.sparsify(copy.deepcopy(dense), progress=False), "float32": dense}
    if setting.with_peers:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            models["dense int8"] = torch.ao.quantization.quantize_dynamic(dense, {torch.nn.Linear})
    tokens = torch.randint(dense.config.vocab_size, (setting.scale, PROMPT))
    runs = {
        name: Contender(torch.no_grad()(lambda model=model: model(tokens).last_hidden_state))
        for name, model in models.items()
    }
    ours, beside = runs.pop("ours"), {"dense float32": runs.pop("float32")}
    return Workload(ours, runs, beside=beside, tolerance=0.1)


@row("16 uneven experts, 80% sparse, 16x16, with backward", 1.2, memory_bound=None)
def experts(setting):
    """Expert i gets a share of 1 / (i + 1) of 1,024 tokens."""
    shape, block = (1024, 512), (16, 16)
    shares = 1 / torch.arange(1, 17)
    counts = (shares / shares.sum() * 1024 * setting.scale).round().long().tolist()
    pairs = [pruned(shape, 0.8, block, setting.dtype, setting.device) for _ in counts]
    weight, bias = map(torch.stack, zip(*pairs, strict=True))
    ours = tse.nn.SparseLinear.from_dense(weight, bias, layout=BSR, blocksize=block)
    layers = torch.nn.ModuleList(sparse_layer(*pair, block) for pair in pairs)
    x, grad = (torch.randn(sum(counts), size).to(weight) for size in shape[::-1])
    offs = torch.tensor(counts, device=x.device).cumsum(0)
    x.requires_grad_()

    def with_backward(module, forward):
        def run():
            out = forward()
            return out.detach(), *torch.autograd.grad(out, (x, *module.parameters()), grad)

        return Contender(run)

    def loop():
        return torch.cat([layer(part) for layer, part in zip(layers, x.split(counts), strict=True)])

    return Workload(
        with_backward(ours, lambda: ours(x, offs)),
        {"a loop over 16 SparseLinears": with_backward(layers, loop)},
        lambda result: result[:2],
        flops=6 * sum(n * int(w.count_nonzero()) for n, w in zip(counts, weight, strict=True)),
    )
