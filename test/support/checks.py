"""Runs an operation, and compares it with the dense oracle."""

import torch

import oracle
import torch_sparse_ext as tse
from calls import as_leaf, gradient_as_dense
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


def is_sparse(x):
    return x.layout != torch.strided


def check_against_dense(ours, twin, *operands):
    """The values and gradients of `ours`, and those of `twin` on the dense operands.

    Returns the result. Values should be small integers, so that every dtype holds the results.
    """
    has_gradient = all(x.dtype in (torch.float64, torch.complex128) for x in operands)
    dense = [(dense_of(x) if is_sparse(x) else wide(x)).to(x.dtype, copy=True) for x in operands]
    if has_gradient:
        operands, leaves = zip(*map(as_leaf, operands), strict=True)
        dense = [x.requires_grad_() for x in dense]
    result, expected = ours(*operands), twin(*dense)
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    if is_sparse(result):
        oracle.assert_valid(result)
    actual = tse.to_dense(result) if is_sparse(result) else result
    torch.testing.assert_close(actual, expected, equal_nan=True)
    if has_gradient and expected.requires_grad:
        weights = torch.randn_like(expected)
        grads = torch.autograd.grad(actual, leaves, weights, allow_unused=True)
        wanted = torch.autograd.grad(expected, dense, weights, allow_unused=True)
        for x, grad, exact in zip(operands, grads, wanted, strict=True):
            assert (grad is None) == (exact is None)
            if grad is not None and is_sparse(x):
                grad, exact = gradient_as_dense(x, grad), torch.where(stored_in(x), exact, 0)
            torch.testing.assert_close(grad, exact)
    return result


def assert_stores(result, stored, like):
    """Those positions, grown to blocks and padded, in the type and layout of `like`."""
    assert (type(result), result.layout) == (type(like), like.layout)
    oracle.assert_means(result, dense_of(result), stored)
