"""Runs a product or a softmax, and compares it with the dense oracle."""

import torch

import oracle
import torch_sparse_ext as tse
from oracle import assert_product, dense_of, stored_in, wide


def check_matmul(s, other, sparse_is_left):
    a, b = (s, other) if sparse_is_left else (other, s)
    x, y = (dense_of(s), wide(other)) if sparse_is_left else (wide(other), dense_of(s))
    result = tse.matmul(a, b)
    assert result.dtype == other.dtype
    assert result.is_contiguous()
    x, y = x.cpu(), y.cpu()  # CUDA has no integer product.
    assert_product(result.cpu(), x @ y, x.abs() @ y.abs(), x.shape[-1])


def check_masked_matmul(x, y, mask, scale=1, fill=0):
    result = tse.masked_matmul(x, y, mask, scale=scale, fill=fill)
    oracle.assert_valid(result)
    assert (type(result), result.layout, result.dtype) == (type(mask), mask.layout, x.dtype)
    assert oracle.blocksize_of(result) == oracle.blocksize_of(mask)
    stored = stored_in(mask).cpu()
    keep = dense_of(mask).cpu() != 0 if mask.dtype == torch.bool else stored
    x, y = wide(x).cpu(), wide(y).cpu()
    exact = torch.where(keep, scale * (x @ y), fill) * stored
    assert torch.equal(stored_in(result).cpu(), stored.expand(exact.shape))
    actual = dense_of(result).to(result.dtype).cpu()
    assert_product(actual, exact, abs(scale) * (x.abs() @ y.abs()) * keep, x.shape[-1])


def check_softmax(s, dim):
    result = tse.softmax(s, dim)
    oracle.assert_valid(result)
    assert (type(result), result.layout, result.dtype) == (type(s), s.layout, s.dtype)
    assert torch.equal(stored_in(result), stored_in(s))
    exact = oracle.softmax_of(dense_of(s), stored_in(s), dim)
    oracle.assert_product(dense_of(result).to(s.dtype), exact, exact, s.shape[dim] + 8)
