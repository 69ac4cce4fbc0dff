"""A pruned layer, in its steady state, against the fastest dense one."""

from pathlib import Path

import torch
from torch.nn import functional

import torch_sparse_ext as tse

from ..workload import Contender, Workload, row
from .structure import BSR, CSR

SHAPE = (3072, 768)


def last_level_cache():
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return max((int(size.read_text().strip().rstrip("K")) * 1024 for size in sizes), default=2**25)


def pruned(shape, sparsity, block, dtype, device):
    mask = torch.rand(shape[0] // block[0], shape[1] // block[1]) >= sparsity
    mask = mask.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    weight = torch.randn(shape).mul_(shape[1] ** -0.5).mul_(mask)
    return weight.to(device, dtype), torch.randn(shape[0]).to(device, dtype)


def sparse_layer(weight, bias, block, compact=False):
    layout, blocksize = (CSR, None) if block == (1, 1) else (BSR, block)
    return tse.nn.SparseLinear.from_dense(
        weight, bias, layout=layout, blocksize=blocksize, compact=compact
    )


def dense_forms(weight, bias, tokens):
    """The ways to run the layer densely that this CPU has, as functions of the input."""
    forms = {"F.linear": lambda x: functional.linear(x, weight, bias)}
    mkldnn = torch.ops.mkldnn
    is_supported = {
        torch.float32: torch.backends.mkldnn.is_available,
        torch.bfloat16: mkldnn._is_mkldnn_bf16_supported,
    }.get(weight.dtype, bool)
    if weight.is_cpu and is_supported():
        packed = mkldnn._reorder_linear_weight(weight, tokens)
        forms["oneDNN"] = lambda x: mkldnn._linear_pointwise(x, packed, bias, "none", [], "")
    return forms


def in_turn(layers, x):
    def run():
        with torch.no_grad():
            for layer in layers:
                out = layer(x)
        return out

    return Contender(run)


def layer_workload(setting, shape, tokens, sparsity, block=(1, 1), dtype=None):
    """With one token, a call runs enough layers for our weights to exceed the last-level cache."""
    dtype = dtype or setting.dtype
    weight, bias = pruned(shape, sparsity, block, dtype, setting.device)
    stored = int(weight.count_nonzero())
    count = (
        min(2 * last_level_cache() // (stored * dtype.itemsize + 1) + 1, 256) if tokens == 1 else 1
    )
    x = torch.randn(tokens, shape[1]).to(setting.device, dtype)

    ours = [sparse_layer(weight, bias, block) for _ in range(count)]
    compact = [sparse_layer(weight, bias, block, compact=True) for _ in ours]
    dense = [dense_forms(weight.clone(), bias, tokens) for _ in range(count * setting.with_peers)]
    peers = {name: in_turn([each[name] for each in dense], x) for name in next(iter(dense), {})}
    first_call = Contender(
        lambda layers: in_turn(layers, x).run(),
        lambda: ([sparse_layer(weight, bias, block) for _ in ours],),
    )
    size = (
        {"input_bytes": count * stored * dtype.itemsize}
        if tokens == 1
        else {"flops": 2 * stored * tokens}
    )
    return Workload(
        in_turn(ours, x),
        peers,
        beside={"first call": first_call, "compact": in_turn(compact, x)},
        note=f"{count} layers" * (count > 1),
        **size,
    )


def add_layer_row(tokens, percent, target, block=(1, 1), dtype=None):
    name = f"layer, {tokens} token{'s' * (tokens > 1)}, {percent}% sparse"
    name += f", {block[0]}x{block[1]}" * (block != (1, 1)) + ", bfloat16" * (dtype is not None)

    @row(name, target, memory_bound=None)
    def layer(setting):
        return layer_workload(
            setting, (SHAPE[0] * setting.scale, SHAPE[1]), tokens, percent / 100, block, dtype
        )


for percent, target in {50: 1.3, 70: 1.8, 90: 3.5}.items():
    add_layer_row(1, percent, target)
for percent, target in {50: 1.3, 70: 2}.items():
    add_layer_row(1, percent, target, dtype=torch.bfloat16)
add_layer_row(1, 50, 1.6, (16, 16))
for tokens, target in {4: 1, 16: 1.1}.items():
    add_layer_row(tokens, 50, target)
for tokens in (64, 130, 200, 384, 512):
    for percent, target in zip(
        (50, 70, 90), (1.2, 1.7, 3) if tokens < 384 else (1.35, 1.8, 3.3), strict=True
    ):
        add_layer_row(tokens, percent, target)


@row("layer of 16 x 16, 100 calls", 0.8, memory_bound=None)
def overhead(setting):
    weight, bias = pruned((16, 16), 0.5, (1, 1), setting.dtype, setting.device)
    dense, x = torch.nn.Linear(16, 16).to(weight), torch.randn(1, 16).to(weight)
    dense.load_state_dict({"weight": weight, "bias": bias})
    ours, peer = (
        in_turn([layer] * 100, x) for layer in (sparse_layer(weight, bias, (1, 1)), dense)
    )
    return Workload(ours, {"nn.Linear": peer})


@row("layer's training step, 70% sparse", 1, memory_bound=None)
def training_step(setting):
    """256 tokens: forward, and the gradients of the input, the weight and the bias."""
    weight, bias = pruned(
        (SHAPE[0] * setting.scale, SHAPE[1]), 0.7, (1, 1), setting.dtype, setting.device
    )
    layer, mask = sparse_layer(weight, bias, (1, 1)), weight != 0
    x, grad = (torch.randn(256, size).to(weight) for size in weight.shape[::-1])
    leaves = [each.requires_grad_() for each in (x, weight, bias)]
    ours = Contender(lambda: torch.autograd.grad(layer(x), (x, *layer.parameters()), grad))
    masked = Contender(
        lambda: torch.autograd.grad(functional.linear(x, weight * mask, bias), leaves, grad)
    )
    return Workload(
        ours,
        {"masked dense": masked},
        lambda result: result[:1],
        flops=6 * int(mask.sum()) * len(x),
    )
