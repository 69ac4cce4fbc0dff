"""Square matrices of the kinds that trouble solvers, and the checks of a solution."""

import math

import torch
from hypothesis import strategies as st

import torch_sparse_ext as tse
from calls import as_leaf, convert, gradient_as_dense
from oracle import BLOCKED, CSR, stored_in, wide
from strategies import KINDS

FIELDS = (torch.float64, torch.float32, torch.complex128, torch.complex64)
DOUBLES = (torch.float64, torch.complex128)
LinAlgError = torch.linalg.LinAlgError


def scattered(n, dtype, per_row=3):
    return torch.randn(n, n, dtype=dtype) * (torch.rand(n, n) < per_row / max(n, 1))


def dominant(x, signs=1):
    """With a diagonal that makes it regular."""
    x = x - x.diag().diag()
    return x + (signs * (x.abs().sum(1) + 0.5)).diag()


def definite(n, dtype):
    x = scattered(n, dtype)
    return dominant(x + x.mH)


def indefinite(n, dtype):
    x = scattered(n, dtype)
    return dominant(x + x.mH, torch.randn(n).sign())


def unsymmetric(n, dtype):
    return dominant(scattered(n, dtype), torch.randn(n).sign())


def zero_diagonal(n, dtype):
    return unsymmetric(n, dtype)[torch.randperm(n)]


def saddle(n, dtype):
    """Hermitian, with a block of zeros on its diagonal."""
    constraints = n // 3
    ties = torch.cat(
        [unsymmetric(constraints, dtype), torch.zeros(constraints, n - 2 * constraints)], 1
    )
    top = torch.cat([definite(n - constraints, dtype), ties.mH], 1)
    return torch.cat([top, torch.nn.functional.pad(ties, (0, constraints))])


def cancelling(n, dtype):
    """Every entry is large, so only elimination shows which pivots are not."""
    while True:
        x = (scattered(n, torch.float64, 5).sign() + torch.eye(n)).sign().to(dtype)
        if n == 0 or torch.linalg.cond(wide(x)) < 40 * n:
            return x


def disconnected(n, dtype):
    order = torch.randperm(n)
    parts = (
        definite(n // 2, dtype),
        torch.eye(n // 4).to(dtype),
        unsymmetric(n - n // 2 - n // 4, dtype),
    )
    return torch.block_diag(*parts)[order][:, order]


def dense_row(n, dtype):
    x = scattered(n, dtype)
    x[n // 2 : n // 2 + 1] = torch.randn(n, dtype=dtype)
    return dominant(x + x.mH if n % 2 else x)


REGULAR = (
    definite,
    indefinite,
    unsymmetric,
    zero_diagonal,
    saddle,
    cancelling,
    disconnected,
    dense_row,
)


def stacked(makers, batch, n, dtype):
    matrices = [makers[i % len(makers)](n, dtype) for i in range(math.prod(batch))]
    return (
        torch.stack(matrices).view(*batch, n, n)
        if matrices
        else torch.zeros(*batch, n, n, dtype=dtype)
    )


def sparse(dense, kind=(CSR, True)):
    layout, ragged = kind
    blocksize = (2 - dense.shape[-1] % 2,) * 2 if layout in BLOCKED else None
    return convert(dense, layout, blocksize, ragged)


@st.composite
def problems(draw, makers=REGULAR, dtypes=FIELDS, sizes=(0, 1, 2, 3, 6, 11, 30, 64)):
    """A sparse A, the dense one, and a b that broadcasts with them."""
    torch.manual_seed(draw(st.integers(0, 2**16)))
    n, dtype = draw(st.sampled_from(sizes)), draw(st.sampled_from(dtypes))
    batch = draw(st.sampled_from([(), (), (), (3,), (2, 1)]))
    dense = stacked(draw(st.permutations(makers)), batch, n, dtype)
    shapes = [(n,), (n, 1), (n, 2), (n, 5), (*batch, n), (*batch, n, 3), (2, 3, n, 2)]
    b = torch.randn(draw(st.sampled_from(shapes)), dtype=dtype)
    return sparse(dense, draw(st.sampled_from(KINDS))), dense, b


def assert_near(actual, exact, tolerance):
    """Relative to the largest element."""
    largest = float(exact.abs().max()) if exact.numel() else 0
    torch.testing.assert_close(wide(actual), exact, rtol=0, atol=tolerance * largest + 1e-30)


def check_against_torch(ours, theirs, A, dense, *others, tolerance=None):
    """The result, and the gradients at the stored entries and of the other operands."""
    tolerance = tolerance or 2e4 * torch.finfo(dense.dtype).eps
    stored = stored_in(tse.to_ragged(A))  # Without padding.
    (A, leaf), exact = as_leaf(A), wide(dense).clone().requires_grad_()
    leaves = [x.clone().requires_grad_() for x in others]
    exact_leaves = [wide(x).clone().requires_grad_() for x in others]
    result, expected = ours(A, *leaves), theirs(exact, *exact_leaves)
    assert result.dtype in (dense.dtype, dense.real.dtype)
    assert_near(result.detach(), expected.detach(), tolerance)
    weights = torch.randn_like(result)
    grads = torch.autograd.grad(result, [leaf, *leaves], weights)
    wanted = torch.autograd.grad(expected, [exact, *exact_leaves], wide(weights))
    scale = max(float(wanted[0].abs().max()) if dense.numel() else 0, 1e-30)
    torch.testing.assert_close(
        gradient_as_dense(A, grads[0]), wanted[0] * stored, rtol=0, atol=tolerance * scale
    )
    for grad, exact_grad in zip(grads[1:], wanted[1:], strict=True):
        assert_near(grad, exact_grad, tolerance)


def backward_error(A, x, b):
    """Entry by entry, in units of the dtype's rounding."""
    A, x, b, eps = A.to(wide(x).dtype), wide(x), wide(b), torch.finfo(x.dtype).eps
    return float(((b - A @ x).abs() / (A.abs() @ x.abs() + b.abs())).max()) / eps


def grid(*sides, dtype=torch.float64, fixed=True):
    """A grid's Laplacian, with a fixed boundary or a free one."""
    total = None
    for side in sides:
        steps = tse.diag(torch.ones(side - 1), 1)
        degrees = torch.full((side,), 2.0) if fixed else (steps + steps.mT).sum(1)
        line = tse.diag(degrees) - steps - steps.mT
        total = (
            line
            if total is None
            else (torch.kron(total, tse.eye(side)) + torch.kron(tse.eye(total.shape[0]), line))
        )
    return total.to(dtype)


def convection(side, dtype=torch.float64):
    """Diffusion with a strong wind, by upwind differences."""
    wind = tse.eye(side) - tse.diag(torch.ones(side - 1), -1)
    return (grid(side, side) + 3 * torch.kron(tse.eye(side), wind)).to(dtype)
