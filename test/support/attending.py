"""Attention's dense reference, and the comparison with it."""

import torch
from torch.testing import assert_close

import oracle
import torch_sparse_ext as tse
from oracle import BSR, dense_of
from strategies import Case


def reference(q, k, v, allowed, scale=None, bias=None, is_causal=False):
    q, k, v = (each.double() for each in (q, k, v))
    if q.dim() > 2 and k.dim() > 2 and 1 < k.shape[-3] < q.shape[-3]:
        k, v = (each.repeat_interleave(q.shape[-3] // k.shape[-3], -3) for each in (k, v))
    scores = q @ k.mT * (max(q.shape[-1], 1) ** -0.5 if scale is None else scale)
    scores = scores if bias is None else scores + bias.double()
    scores, allowed = torch.broadcast_tensors(scores, allowed.tril() if is_causal else allowed)
    return oracle.softmax_of(scores, allowed, -1) @ v


def check(q, k, v, mask, **options):
    leaves = [each.requires_grad_() for each in (q, k, v, options.get("bias")) if each is not None]
    ours = tse.attention(q, k, v, mask, **options)
    exact = reference(q, k, v, dense_of(mask) > 0, **options)
    weights = torch.randn_like(ours)
    actual = ours, *torch.autograd.grad(ours, leaves, weights)
    expected = exact, *torch.autograd.grad(exact, leaves, weights.double())
    assert ours.dtype == q.dtype
    bound = 1e-10 if q.dtype == torch.float64 else max(3 * torch.finfo(q.dtype).eps, 2e-5)
    for own, true in zip(actual, expected, strict=True):
        largest = float(true.detach().abs().max()) if true.numel() else 0
        assert_close(own.double(), true.double(), rtol=0, atol=bound * (1 + largest))


def mask_for(batch, queries, keys, blocksize=None, kind=(BSR, True), **options):
    sides = blocksize or (1, 1)
    matrix = [-(-size // side) * side for size, side in zip((queries, keys), sides, strict=True)]
    case = Case(kind[0], (*batch, *matrix), (), blocksize, kind[1], dtype=torch.bool, **options)
    if matrix == [queries, keys]:
        return case.build()
    # Only a ragged mask can overhang. It has True there too, which must not be read.
    arrays = oracle.arrays_of(case.but(ragged=True).build())
    mask = tse.RaggedSparse(*arrays, (*batch, queries, keys), kind[0])
    return mask if kind[1] else mask.to_padded()
