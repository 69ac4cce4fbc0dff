"""Products, attention and training."""

import functools
import importlib
import math

import torch
from torch.nn.functional import scaled_dot_product_attention

import torch_sparse_ext as tse

from ..workload import Contender, Workload, row
from . import experts, inputs
from .structure import BSR, CSR, as_scipy, entries


def stacked(result):
    if isinstance(result, list):
        return [torch.stack(result)]
    return [torch.as_tensor(result)]


def fresh(r):
    """A `prepare` that gives new indices, so that no transposed pattern is kept from before."""
    return lambda: (r.clone(),)


def each(function, *batches):
    return Contender(lambda: [function(*items) for items in zip(*batches, strict=True)])


def by_triton(setting, name, *batches, **options):
    """One of torch's Triton kernels for BSR as a peer, where it has them."""
    if setting.device != "cuda":
        return {}
    function = getattr(importlib.import_module("torch.sparse._triton_ops"), name)
    return (
        {"torch BSR, Triton": each(functools.partial(function, **options), *batches)}
        if function
        else {}
    )


def sum_product(a, b):
    return torch.sparse.mm(a, b, "sum")


def weights(setting, block):
    if block == 1:
        dense, note = inputs.pruned_layers(setting)
        return dense, tse.to_ragged(dense, CSR), note
    dense = inputs.filled(
        setting, inputs.rising_mask(8, 1024, 1024, 0.02, 0.3, block, setting.scale)
    )
    return dense, tse.to_ragged(dense, BSR, block), ""


def torch_forms(setting, dense, block):
    """The matrices in each layout that torch multiplies."""
    if not setting.with_peers:
        return {}
    forms = {"CSR": [matrix.to_sparse_csr() for matrix in dense]}
    if block > 1:
        forms["BSR"] = [matrix.to_sparse_bsr(block) for matrix in dense]
    return forms


@row("CSR product", 2.2, block=1)
@row("BSR product, 32x32", 3.5, block=32)
@row("BSR product, 16x16", 3.5, block=16)
def product(setting, block):
    dense, r, note = weights(setting, block)
    other = inputs.randn(setting, len(dense), dense.shape[2], 256)
    forms = torch_forms(setting, dense, block)
    peers = {f"torch {name}": each(torch.matmul, form, other) for name, form in forms.items()}
    if setting.has_scipy:
        peers["torch CSR, sum"] = each(sum_product, forms["CSR"], other)
    if "BSR" in forms:
        peers |= by_triton(setting, "bsr_dense_mm", forms["BSR"], other)
    peers["dense"] = Contender(lambda: dense @ other)
    return Workload(
        Contender(lambda: r @ other), peers, stacked, flops=2 * r.values.numel() * 256, note=note
    )


@row("CSR masked product", 2)
def masked_product(setting):
    dense, r, note = weights(setting, 1)
    x, y = inputs.randn(setting, len(dense), 2048, 256), inputs.randn(setting, len(dense), 256, 512)
    mask = dense != 0
    peers = {"dense": Contender(lambda: (x @ y) * mask)}
    for form in torch_forms(setting, dense, 1).values():
        peers["sampled_addmm"] = each(
            lambda m, a, b: torch.sparse.sampled_addmm(m, a, b, beta=0), form, x, y
        )

    def comparable(result):
        return [result[mask]] if isinstance(result, torch.Tensor) else entries(result)[1:]

    ours = Contender(lambda: tse.masked_matmul(x, y, r))
    return Workload(ours, peers, comparable, flops=2 * r.values.numel() * 256, note=note)


@row("composed attention, with backward", 5, memory_bound=None)
def attention(setting):
    heads = 8 * setting.scale
    allowed = inputs.mask_by_head(setting)
    mask = tse.to_ragged(allowed, BSR, 32)
    q, k, v = (inputs.randn(setting, heads, 2048, 64).requires_grad_() for _ in range(3))
    grad = inputs.randn(setting, heads, 2048, 64)

    def with_gradients(out):
        return [out.detach(), *torch.autograd.grad(out, (q, k, v), grad)]

    def ours(mask):
        scores = tse.masked_matmul(q, k.mT, mask, scale=0.125, fill=-math.inf)
        return with_gradients(tse.softmax(scores) @ v)

    def by_torch():  # With four dimensions, which its fused kernel needs.
        return with_gradients(
            scaled_dot_product_attention(q[None], k[None], v[None], allowed[None])[0]
        )

    peers = {"scaled_dot_product_attention": Contender(by_torch)}
    return Workload(Contender(ours, fresh(mask)), peers, list, flops=12 * mask.values.numel() * 64)


@row("dense @ CSR", 1, memory_bound=3, block=1)
@row("dense @ BSR", 1, memory_bound=3, block=16)
def product_on_the_right(setting, block):
    dense, r, note = weights(setting, block)
    other = inputs.randn(setting, len(dense), 256, dense.shape[1])
    peers = {"dense": Contender(lambda: other @ dense)}
    for form in torch_forms(setting, dense, 1).values():
        peers["torch CSR"] = each(torch.matmul, other, form)
        peers["torch CSC"] = each(torch.matmul, other, [matrix.to_sparse_csc() for matrix in form])
    ours = Contender(lambda r: other @ r, fresh(r))
    return Workload(ours, peers, stacked, flops=2 * r.values.numel() * 256, note=note)


@row("CSR product, backward", 1, memory_bound=3, block=1)
@row("BSR product, backward", 1, memory_bound=3, block=16)
def backward(setting, block):
    """Both gradients. The forward pass is not timed."""
    dense, r, note = weights(setting, block)
    other = inputs.randn(setting, len(dense), dense.shape[2], 256).requires_grad_()
    grad = inputs.randn(setting, len(dense), dense.shape[1], 256)

    def gradients(forward):
        return Contender(lambda *graph: torch.autograd.grad(*graph), forward)

    def ours():
        a = r.clone()
        a.values.requires_grad_()
        return a @ other, (other, a.values), grad

    peers = {"dense": gradients(lambda: (dense.requires_grad_() @ other, (other, dense), grad))}
    for form in torch_forms(setting, dense, 1).values():
        multiply = sum_product if setting.device == "cpu" else torch.sparse.mm
        leaves = [matrix.requires_grad_() for matrix in form]
        peers["torch CSR"] = gradients(
            lambda m=multiply, s=leaves: (list(map(m, s, other)), (other, *s), list(grad))
        )
    return Workload(
        gradients(ours),
        peers,
        lambda result: result[:1],
        flops=4 * r.values.numel() * 256,
        note=note,
    )


@row("power-law graph product", 1, width=64)
@row("matrix-vector product, int32", 1.1, width=None, index_dtype=torch.int32)
@row("matrix-vector product", 1, width=None)
def graph_product(setting, width, index_dtype=torch.int64):
    r = (
        inputs.power_law_graph(setting)
        if width
        else tse.to_ragged(
            inputs.sorted_coo(setting, (200_000 * setting.scale, 200_000), 4_000_000), CSR
        )
    )
    other = inputs.randn(setting, r.shape[1], *([width] if width else []))
    r = tse.to_ragged(r, CSR, index_dtype=index_dtype)
    padded = r.to_padded()
    peers = {"torch": Contender(lambda: padded @ other)}
    if setting.has_scipy:
        matrix = as_scipy(r)
        peers["SciPy"] = Contender(lambda: matrix @ other.numpy())
        if width:
            peers["torch, sum"] = Contender(lambda: sum_product(padded, other))
    return Workload(
        Contender(lambda: r @ other), peers, stacked, input_bytes=r.nbytes + other.nbytes
    )


@row("training step, 90% block sparsity", 4, memory_bound=None)
def training_step(setting):
    """Forward, loss, backward and Adam."""
    count, tokens, features = 8 * setting.scale, 256, 1024
    weight = experts.pruned_weights(count, features, features, 0.85, 0.95)
    weight = weight.to(setting.device, setting.dtype)
    x = inputs.randn(setting, count, tokens, features).requires_grad_()
    target = inputs.randn(setting, count, tokens, features)
    sparse, masked = experts.layers_of(weight)

    def contender(layer):
        optimizer = torch.optim.Adam(layer.parameters(), lr=1e-4)
        return Contender(
            lambda: experts.step(layer, optimizer, x.detach().requires_grad_(), target)
        )

    flops = 6 * sparse.weight.values.numel() * tokens
    return Workload(contender(sparse), {"masked dense": contender(masked)}, flops=flops)
