"""Layers at a GPU's sizes. Both sides run as CUDA graphs, as they do when a model is served."""

import torch
from torch.nn import functional

import torch_sparse_ext as tse

from ..tools import measure
from ..workload import Contender, Workload, gpu_row
from . import inputs
from .layers import in_turn, pruned, sparse_layer
from .structure import BSR

LAYERS = 8  # Together they exceed the L2 cache.


def compact_layers(setting, tokens, sparsity, block=(1, 1)):
    """4096 x 4096 at a GPU's usual scale."""
    side = 512 * setting.scale
    pairs = [
        pruned((side, side), sparsity, block, setting.dtype, setting.device) for _ in range(LAYERS)
    ]
    x = inputs.randn(setting, tokens, side)
    ours = in_turn([sparse_layer(*pair, block, compact=True) for pair in pairs], x)
    dense = in_turn([lambda x, pair=pair: functional.linear(x, *pair) for pair in pairs], x)
    stored = sum(int(weight.count_nonzero()) for weight, _ in pairs)
    return Workload(
        measure.replayed(ours, setting.device),
        {"F.linear": measure.replayed(dense, setting.device)},
        beside={"eager": ours, "F.linear, eager": dense},
        **(
            {"input_bytes": stored * x.itemsize} if tokens <= 16 else {"flops": 2 * stored * tokens}
        ),
    )


for count, percent, target in [
    (1, 50, 1.3),
    (512, 50, 0.7),
    (4, 50, 1),
    (16, 50, 1),
    (64, 50, 1),
    (4096, 50, 0.7),
    (1, 90, 1.3),
    (16, 90, 1),
    (512, 90, 0.7),
    (1, 97, 1.3),
    (512, 97, 0.7),
]:
    name = f"{LAYERS} compact layers, {count} token{'s' * (count > 1)}, {percent}% sparse"
    gpu_row(name, target, tokens=count, sparsity=percent / 100)(compact_layers)
for count in (1, 16, 512):
    name = f"{LAYERS} layers of 32x32 blocks, {count} token{'s' * (count > 1)}, 80% sparse"
    gpu_row(name, tokens=count, sparsity=0.8, block=(32, 32))(compact_layers)


@gpu_row("weight's gradient, single elements, 50% sparse", sparsity=0.5, block=(1, 1))
@gpu_row("weight's gradient, 32x32, 90% sparse", sparsity=0.9, block=(32, 32))
def weight_gradient(setting, sparsity, block):
    """1024 x 1024, with 16,384 tokens at a GPU's usual scale: few results and a long depth."""
    weight, bias = pruned((1024, 1024), sparsity, block, setting.dtype, setting.device)
    r, mask = sparse_layer(weight, bias, block).weight().detach(), weight != 0
    x, grad = (inputs.randn(setting, 2048 * setting.scale, 1024) for _ in range(2))
    return Workload(
        Contender(lambda: tse.masked_matmul(grad.mT, x, r)),
        {"dense, not masked": Contender(lambda: grad.mT @ x)},
        lambda result: [(result if torch.is_tensor(result) else result.to_dense()) * mask],
        flops=2 * r.values.numel() * len(x),
    )


@gpu_row("8 experts with offs, 32x32, 80% sparse")
def experts(setting):
    """Expert i gets a share of 1 / (i + 1) of the tokens."""
    side, shares = 256 * setting.scale, 1 / torch.arange(1, 9)
    counts = (shares / shares.sum() * 1024 * setting.scale).round().long()
    weight = torch.stack(
        [pruned((side, side), 0.8, (32, 32), setting.dtype, setting.device)[0] for _ in counts]
    )
    layer = tse.nn.SparseLinear.from_dense(weight, layout=BSR, blocksize=32).requires_grad_(False)
    offs, counts = counts.cumsum(0), counts.tolist()
    x = inputs.randn(setting, sum(counts), side)

    def loop():
        return torch.cat([part @ w.mT for w, part in zip(weight, x.split(counts), strict=True)])

    return Workload(Contender(lambda: layer(x, offs)), {"a dense loop": Contender(loop)})
