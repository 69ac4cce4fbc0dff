"""Calls in which the host must not wait for a GPU. Each maker returns one, ready to run."""

import functools
import math

import torch

import oracle
import torch_sparse_ext as tse
from calls import as_leaf, convert
from layers import sparse_layer
from oracle import BLOCKED, BSR, COMPRESSED, COO, CSR
from strategies import Case, every_kind, name_of

SHAPE = (3, 32, 32)


def forward_and_backward(function, *leaves):
    def call():
        out = function()
        out = out.values if isinstance(out, tse.RaggedSparse) else out
        return out.detach(), *torch.autograd.grad(out, leaves, out.detach())

    def change_inputs():
        """In place, for the replay of a graph."""
        with torch.no_grad():
            for leaf in leaves:
                (leaf if leaf.layout == torch.strided else oracle.values_of(leaf)).mul_(1.5)

    call.change_inputs = change_inputs
    return call


def triplets():
    values, indices = torch.randn(50, requires_grad=True), torch.randint(3, (3, 50))
    return forward_and_backward(lambda: tse.from_triplets(values, indices, SHAPE), values)


def reshape(case):
    s, leaf = as_leaf(case.build())
    return forward_and_backward(lambda: tse.reshape(s, (16, 4, 48)), leaf)


def conversion(layout):
    x = (torch.eye(32) * torch.rand(SHAPE)).requires_grad_()
    blocksize = 2 if layout in BLOCKED else None
    return forward_and_backward(lambda: convert(x, layout, blocksize, nse=40), x)


def products(case):
    s, leaf = as_leaf(case.build(exact=False))
    x = torch.randn(SHAPE, dtype=case.dtype, requires_grad=True)
    return forward_and_backward(lambda: tse.matmul(x, s) + tse.matmul(tse.softmax(s), x), leaf, x)


def padded(layout, is_copied):
    """The host does not know how much padding a copy has."""
    r = Case(
        layout, SHAPE, blocksize=(4, 4) if layout in BLOCKED else None, ragged=True, density=0.1
    )
    s = r.build(exact=False).to_padded()
    s, x = (s.clone() if is_copied else s).requires_grad_(), torch.randn(SHAPE).double()

    def function():
        scores = tse.softmax(tse.masked_matmul(x, x, s))
        sums = tse.mean(s, 2, True, stored_only=True) + tse.amax(tse.mul(s, x), 2, True)
        return (
            tse.matmul(s, x, reduce="mean")
            + tse.matmul(x, tse.softmax(s))
            + tse.matmul(scores, x)
            + sums
        )

    return forward_and_backward(function, s, x.requires_grad_())


def attention(case):
    mask = case.but(dtype=torch.bool).build()
    x = torch.randn(SHAPE, requires_grad=True)
    return forward_and_backward(
        lambda: tse.matmul(tse.softmax(tse.masked_matmul(x, x.mT, mask, fill=-math.inf)), x), x
    )


def fused_attention(case):
    mask, x = case.but(dtype=torch.bool).build(), torch.randn(SHAPE, requires_grad=True)
    return forward_and_backward(lambda: tse.attention(x, x[0], x[1], mask, bias=x[2]), x)


def hybrid_mask(case):
    mask = case.but(dtype=torch.bool).build()
    x = torch.randn(*case.shape[:-1], 3, requires_grad=True)
    y = torch.randn(3, case.shape[-1])
    return forward_and_backward(lambda: tse.masked_matmul(x, y, mask), x)


def arrays(case):
    r, leaf = as_leaf(case.build(exact=False))
    x = torch.randn(SHAPE, dtype=case.dtype, requires_grad=True)
    plan = tse.TripletPlan(torch.randint(3, (3, 32)), SHAPE)

    def function():
        mixed = (r * x[0, 0] - r.tanh()).clamp(max=x.detach().abs()) * r
        joined = torch.cat([mixed, r], 2).sum(1)[:, :32] + tse.block_diag(r, r).diagonal()[:, 32:]
        sums = mixed.amax(2) + r.expand(2, *SHAPE).mean((0, 2)) + plan(x[0, 0]).sum(2) + joined
        return (
            tse.matmul(mixed, x, reduce="amax") + tse.matmul(r, x, reduce="mean") + sums[..., None]
        )

    return forward_and_backward(function, leaf, x)


def experts(layout, compact):
    layer, offs = sparse_layer(SHAPE, layout, compact=compact), torch.tensor([2, 2, 9])
    x = torch.randn(9, 32, requires_grad=True)
    return forward_and_backward(lambda: layer(x, offs), x, *layer.parameters())


without_waits = {
    "triplets": triplets,
    "experts": functools.partial(experts, BSR, compact=False),
    "compact-experts": functools.partial(experts, CSR, compact=True),
}
for each in (Case(COO, SHAPE), Case(COO, SHAPE, coalesced=False), Case(CSR, SHAPE, ragged=True)):
    without_waits[f"reshape-{name_of(each)}"] = functools.partial(reshape, each)
for each in COMPRESSED:
    without_waits[f"to-{each}"] = functools.partial(conversion, each)
for each in every_kind(SHAPE, (4, 4), density=0.1)[1:]:
    for maker in (products, attention):
        without_waits[f"{maker.__name__}-{name_of(each)}"] = functools.partial(maker, each)
for each in every_kind(SHAPE, (4, 4), density=0.1)[5:]:
    for maker in (arrays, fused_attention):
        without_waits[f"{maker.__name__}-{name_of(each)}"] = functools.partial(maker, each)
for each in (CSR, BSR):
    for copied in (False, True):
        without_waits[f"padded-{each}-{copied}"] = functools.partial(padded, each, copied)
for dense_shape in [(5,), (2, 5)]:
    for each in every_kind((2, 4, 4), dense_shape=dense_shape)[1:]:
        without_waits[f"hybrid-mask-{name_of(each)}"] = functools.partial(hybrid_mask, each)
