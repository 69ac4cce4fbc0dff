"""Higher derivatives, forward mode, torch.func and torch.compile."""

from functools import partial

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import systems
from calls import ComponentCalls
from systems import DOUBLES, sparse
from torch_sparse_ext import linalg

N = 5


def hermitian(A):
    return (A + A.mH) / 2


def eigsh(A, b):
    values, vectors = linalg.eigsh(hermitian(A), 2, M=hermitian(A @ A.mH))
    return (vectors * values.unsqueeze(-2)) @ vectors.mH @ b


SOLVES = {
    "solve": linalg.solve,
    "lu": lambda A, b: linalg.lu(A).solve(b),
    "cholesky": lambda A, b: linalg.cholesky(hermitian(A)).solve(b),
    "cg": lambda A, b: linalg.cg(hermitian(A), b),
    "gmres": linalg.gmres,
    "solve_triangular": partial(linalg.solve_triangular, upper=True, unitriangular=True),
}
SLOGDET = {"slogdet": lambda A, b: sum(linalg.slogdet(A))[:, None, None] * b}
EVERY = SOLVES | SLOGDET | {"eigsh": eigsh}


def problem(name, dtype=torch.float64):
    """A function of a batch's values and b, and those two."""
    dense = systems.stacked(
        [lambda n, t: systems.dominant(systems.scattered(n, t, 2)) + 3 * torch.eye(n)],
        (2,),
        N,
        dtype,
    )
    A = sparse(dense + torch.arange(N).diag())
    return (
        lambda values, b: EVERY[name](A.with_values(values), b),
        A.values,
        torch.randn(N, 2, dtype=dtype),
    )


@pytest.mark.parametrize("dtype", DOUBLES, ids=str)
@pytest.mark.parametrize("name", EVERY)
def test_derivatives(name, dtype):
    function, *inputs = problem(name, dtype)
    inputs = [each.clone().requires_grad_() for each in inputs]
    assert gradcheck(
        function, inputs, fast_mode=True, check_forward_ad=True, check_batched_grad=name != "eigsh"
    )
    if name != "slogdet":
        assert gradgradcheck(function, inputs, fast_mode=True, check_fwd_over_rev=True)


def test_slogdet_refuses_a_second_derivative():
    function, values, b = problem("slogdet")
    with pytest.raises(RuntimeError, match="slogdet: second derivatives"):
        torch.func.hessian(lambda v: function(v, b).sum())(values)
    (gradient,) = torch.autograd.grad(
        function(values.requires_grad_(), b).sum(), values, create_graph=True
    )
    with pytest.raises(RuntimeError, match="slogdet: second derivatives"):
        gradient.sum().backward()


@pytest.mark.parametrize("name", EVERY)
def test_torch_func(name):
    function, values, b = problem(name)
    many_values, many_b = (
        values * (1 + torch.rand(3, len(values)) / 9),
        torch.randn(3, *b.shape).double(),
    )

    def loss(values, b):
        return function(values, b).square().sum()

    for f in (function, torch.func.grad(loss)):
        assert_close(
            torch.vmap(f)(many_values, many_b), torch.stack(list(map(f, many_values, many_b)))
        )
        assert_close(
            torch.vmap(f, (None, 0))(values, many_b), torch.stack([f(values, x) for x in many_b])
        )
    assert_close(torch.func.jacrev(function)(values, b), torch.func.jacfwd(function)(values, b))
    if name in SOLVES:
        assert_close(
            torch.func.hessian(loss)(values, b),
            torch.autograd.functional.hessian(lambda v: loss(v, b), values),
        )


def test_preconditioners_under_torch_func():
    A, b = systems.grid(6, 6), torch.randn(3, 36).double()
    expected = linalg.solve(A, b.T).T
    for preconditioner in (linalg.amg(A), "ilu", lambda r: r / 4):
        solve = partial(linalg.cg, A, preconditioner=preconditioner)
        assert_close(torch.vmap(solve)(b), expected)
        assert_close(torch.func.vjp(solve, b[0])[1](b[1])[0], expected[1])


@pytest.mark.parametrize("name", EVERY)
def test_the_operators_keep_torchs_rules(name):
    function, values, b = problem(name)
    with ComponentCalls() as record:
        function(values.requires_grad_(), b).sum().backward()
    ours = (
        "_solve",
        "_factor",
        "_slogdet",
        "_inverse_at_entries",
        "_eigenpairs",
        "_solve_deflated",
    )
    calls = [call for call in record.calls if call[0].name().split("::")[1] in ours]
    assert calls
    for operator, arguments in calls:
        plain = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, arguments)
        torch.library.opcheck(operator, plain, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.integration
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compile(backend):
    torch.compiler.reset()

    def loss(A, b):
        x = linalg.solve(A, b) + linalg.cg(A, b) + linalg.cg(A, b, preconditioner=multigrid)
        factor = linalg.cholesky(A)
        return (
            (x + factor.solve(b)).square().sum() + linalg.slogdet(A).logabsdet + factor.slogdet()[1]
        )

    compiled = torch.compile(loss, backend=backend, fullgraph=True)
    for side in (4, 5) if backend == "aot_eager" else (4,):
        A, b = (
            systems.grid(side, side),
            torch.randn(side**2, dtype=torch.float64, requires_grad=True),
        )
        multigrid, leaves = linalg.amg(A), [A.values.requires_grad_(), b]
        results = [(out := f(A, b), torch.autograd.grad(out, leaves)) for f in (compiled, loss)]
        assert_close(*results)
    with torch.profiler.profile() as profile:
        compiled(A, b).backward()
    assert 0 < [event.name for event in profile.events()].count("sparse_ext::factorization") <= 3
    assert "sparse_ext::new analysis" not in [event.name for event in profile.events()]


@pytest.mark.integration
def test_what_breaks_a_graph_still_runs():
    def function(A, b):
        by_name, by_function = (linalg.cg(A, 2 * b, preconditioner=p) for p in ("amg", torch.neg))
        return by_name + by_function + linalg.eigsh(A, 1).eigenvalues

    torch.compiler.reset()
    A, b = systems.grid(4, 4), torch.randn(16).double()
    assert_close(torch.compile(function, backend="aot_eager")(A, b), function(A, b))


def test_autocast_and_inference_mode():
    A, b = systems.grid(5, 5, dtype=torch.float32), torch.randn(25)
    expected = torch.linalg.solve(A.to_dense(), b)
    for mode in (torch.autocast("cpu"), torch.inference_mode()):
        with mode:
            results = (
                linalg.solve(A.clone(), b),
                linalg.cg(A, b, preconditioner="amg"),
                linalg.gmres(A, b),
            )
            results += (linalg.gmres(A, b, preconditioner=lambda r: r / 4),)
            values = linalg.eigsh(A, 1).eigenvalues
        assert_close(results, [expected] * 4, rtol=1e-4, atol=1e-4)
        assert_close(values, torch.linalg.eigvalsh(A.to_dense())[:1])
