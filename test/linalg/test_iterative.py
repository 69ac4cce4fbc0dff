"""CG, GMRES, their preconditioners and triangular solves, on every device."""

import gc
import math
import weakref
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import devices
import systems
import torch_sparse_ext as tse
from systems import FIELDS, LinAlgError, check_against_torch, convection, grid, problems, sparse
from torch_sparse_ext import linalg

SMALL = (0, 1, 2, 5, 12)
few = settings(max_examples=settings.default.max_examples // 3)
each_method = pytest.mark.parametrize("method", [linalg.cg, linalg.gmres])


def relative_residual(A, x, b):
    return float(((b - A @ x).norm(dim=0) / b.norm(dim=0)).max())


def tolerance_of(dense):
    return 300 * torch.finfo(dense.dtype).eps ** 0.75


@given(problems([systems.definite], sizes=SMALL), st.sampled_from(["jacobi", None, "amg"]))
@few
def test_cg(device, problem, preconditioner):
    ours = partial(linalg.cg, preconditioner=preconditioner)
    check_against_torch(ours, torch.linalg.solve, *problem, tolerance=tolerance_of(problem[1]))


@given(problems(sizes=SMALL), st.sampled_from(["jacobi", None]))
@few
def test_gmres(device, problem, preconditioner):
    ours = partial(linalg.gmres, preconditioner=preconditioner)
    check_against_torch(ours, torch.linalg.solve, *problem, tolerance=tolerance_of(problem[1]))


@pytest.mark.parametrize("dtype", FIELDS, ids=str)
@pytest.mark.parametrize("make", [systems.definite, systems.saddle, systems.zero_diagonal])
def test_solve_on_each_device(device, make, dtype):
    dense, b = make(9, dtype), torch.randn(9, dtype=dtype)
    check_against_torch(
        linalg.solve, torch.linalg.solve, sparse(dense), dense, b, tolerance=tolerance_of(dense)
    )


@pytest.mark.parametrize("dtype", FIELDS, ids=str)
def test_multigrid_in_each_dtype(device, dtype):
    A, b = grid(6, 5, dtype=dtype), torch.randn(30, 2, dtype=dtype)
    assert (
        relative_residual(A, linalg.cg(A, b, rtol=1e-5, max_iter=14, preconditioner="amg"), b)
        <= 1.1e-5
    )


@given(
    problems([systems.unsymmetric, systems.dense_row], sizes=(0, 1, 5, 30)),
    st.booleans(),
    st.booleans(),
)
@few
def test_solve_triangular(device, problem, upper, unitriangular):
    A, dense, b = problem
    options = {"upper": upper, "unitriangular": unitriangular}
    if b.dim() > 1 and b.shape == dense.shape[:-1]:
        b = b[..., None]

    def theirs(x, b):
        result = torch.linalg.solve_triangular(x, b[:, None] if b.dim() == 1 else b, **options)
        return result[..., 0] if b.dim() == 1 else result

    check_against_torch(partial(linalg.solve_triangular, **options), theirs, A, dense, b)


@pytest.mark.parametrize("dtype", FIELDS, ids=str)
@pytest.mark.parametrize("upper", [False, True])
def test_a_triangle_of_several_thread_blocks(device, upper, dtype):
    A, b = convection(24, dtype), torch.randn(576, 2, dtype=dtype)
    b.view(torch.uint8)[500, : b.element_size()] = 255  # A NaN with every bit set.
    expected = torch.linalg.solve_triangular(A.to_dense(), b[:, 1:], upper=upper)
    x = linalg.solve_triangular(A, b, upper=upper)
    assert_close(x[:, 1:], expected)
    assert x[499 if upper else 501, 0].isnan()
    assert x[501 if upper else 499, 0].isfinite()


def test_solve_refuses_a_singular_matrix_that_has_solutions(device):
    A, b = sparse(torch.tensor([[1.0, -1], [-1, 1]]).double()), torch.tensor([1.0, -1]).double()
    with pytest.raises(LinAlgError, match="the matrix is singular"):
        linalg.solve(A, b)
    assert relative_residual(A, linalg.cg(A, b), b) <= 1e-10


def test_a_triangle_with_a_zero_on_its_diagonal(device):
    A = sparse(torch.tensor([[[1.0, 0], [1, 1]], [[1, 0], [1, 0]]]))
    with pytest.raises(LinAlgError, match=r"matrix \[1\] of the batch is singular.* column 1 is 0"):
        linalg.solve_triangular(A, torch.ones(2), upper=False)
    assert (
        linalg.solve_triangular(A, torch.ones(2), upper=False, unitriangular=True).tolist()
        == [[1, 0]] * 2
    )


@each_method
def test_vectors_of_several_chunks(device, method):
    A = tse.diag(torch.rand(4500).double() + 1) + 1e-3 * grid(4500)
    b = torch.randn(4500).double()
    assert relative_residual(A, method(A, b, rtol=1e-6), b) <= 1e-6


@pytest.mark.parametrize("sides", [(150, 150), (24, 24, 24), (5000,)])
def test_multigrid_needs_few_steps(sides):
    A = grid(*sides)
    b = torch.randn(A.shape[0]).double()
    assert (
        relative_residual(A, linalg.cg(A, b, rtol=1e-8, max_iter=40, preconditioner="amg"), b)
        <= 1e-8
    )


def test_multigrid_on_anisotropy_and_on_a_singular_laplacian():
    line, identity = grid(80), tse.eye(80).double()
    b = torch.randn(6400).double()
    b -= b.mean()
    for A in (
        torch.kron(line, identity) + 1e-3 * torch.kron(identity, line),
        grid(80, 80, fixed=False),
    ):
        x = linalg.cg(A, b, rtol=1e-8, max_iter=45, preconditioner=linalg.amg(A))
        assert relative_residual(A, x, b) <= 1e-8


@pytest.mark.parametrize("prepare", [linalg.ilu, linalg.amg, lambda A: linalg.lu(A).solve])
@pytest.mark.parametrize("dtype", systems.DOUBLES, ids=str)
def test_a_preconditioner_serves_backward_too(prepare, dtype):
    A = convection(24, dtype) * (1 + 1j if dtype.is_complex else 1)
    ours = partial(linalg.gmres, preconditioner=prepare(A), max_iter=32, rtol=1e-8)
    b = torch.randn(576, dtype=dtype)
    check_against_torch(ours, torch.linalg.solve, A, A.to_dense(), b, tolerance=1e-6)
    with pytest.raises(LinAlgError):
        linalg.gmres(A, b, max_iter=32, rtol=1e-8)


@pytest.mark.parametrize("dtype", FIELDS, ids=str)
def test_ilu_is_exact_where_nothing_fills_in(dtype):
    arrow = torch.zeros(40, 40, dtype=dtype)
    arrow[-1], arrow[:, -1] = torch.randn(2, 40, dtype=dtype)
    dense = torch.stack([systems.dominant(arrow), grid(40, dtype=dtype).to_dense() + torch.eye(40)])
    b = torch.randn(2, 40, 5, dtype=dtype)
    assert_close(linalg.ilu(sparse(dense))(b), torch.linalg.solve(dense, b))


def test_ilu_agrees_with_the_matrix_at_its_entries():
    dense = systems.dense_row(41, torch.float64)
    product = linalg.ilu(sparse(dense))(torch.eye(41).double()).inverse()
    assert_close(product * (dense != 0), dense)


@pytest.mark.parametrize("prepare", [linalg.ilu, linalg.amg])
def test_one_preconditioner_for_a_batch_and_its_refusals(prepare):
    A = grid(9, 9)
    batch, b = tse.stack([A, 2 * A + tse.eye(81).double()]), torch.randn(81, 2).double()
    x = linalg.cg(batch, b, preconditioner=prepare(A))
    assert_close(x, torch.linalg.solve(batch.to_dense(), b))
    with pytest.raises(
        RuntimeError, match=r"cg: expected a preconditioner for A of shape \[81, 81\]"
    ):
        linalg.cg(A, b, preconditioner=prepare(batch))
    with pytest.raises(RuntimeError, match="expected a preconditioner of A's dtype"):
        linalg.cg(A, b, preconditioner=prepare(A.float()))
    with pytest.raises(LinAlgError, match="no usable pivot in row 0"):
        prepare(sparse(torch.tensor([[0.0, 1], [1, 0]])))


@each_method
@pytest.mark.parametrize("shape", [(7,), (7, 2), (3, 7, 2)])
def test_a_function_sees_the_callers_shapes(device, method, shape):
    dense, seen = systems.definite(7, torch.float64), set()

    def function(r):
        seen.add(r.shape)
        return r.detach().div_(2)

    ours = partial(method, preconditioner=function)
    check_against_torch(
        ours, torch.linalg.solve, sparse(dense), dense, torch.randn(shape).double(), tolerance=1e-9
    )
    assert seen == {shape}


def test_a_function_lives_as_long_as_its_graph():
    function, b = torch.nn.Identity(), torch.ones(4, dtype=torch.float64, requires_grad=True)
    alive = weakref.ref(function)
    x = linalg.cg(grid(4), b, preconditioner=function)
    del function
    gc.collect()
    assert_close(torch.autograd.grad(x.sum(), b)[0], x.detach())
    del x
    assert alive() is None


@each_method
def test_no_convergence(device, method):
    A = tse.stack([tse.eye(12).double(), grid(12)])
    with pytest.raises(
        LinAlgError, match=r"matrix \[1\] of the batch and column 0 .* after 2 iterations"
    ):
        method(A, torch.ones(12).double(), max_iter=2)
    with pytest.raises(LinAlgError, match="no convergence"):
        method(grid(5, fixed=False), torch.arange(5.0).double())
    with pytest.raises(LinAlgError, match=r"residual is -?nan"):
        method(tse.diag(torch.tensor([1, math.nan])), torch.ones(2))


@each_method
def test_what_rounding_allows(method):
    A, b = grid(60, 60, dtype=torch.float32), torch.ones(3600)
    systems.assert_near(method(A, b), linalg.solve(A.double(), b.double()), 1e-3)
    with pytest.raises(LinAlgError, match="Rounding allows no less"):
        method(A, b, rtol=1e-7)


def test_cg_never_returns_a_wrong_vector_for_an_unsymmetric_matrix():
    with pytest.raises(LinAlgError, match="use gmres"):
        linalg.cg(convection(12), torch.ones(144).double())


def test_gmres_lengthens_a_cycle_that_stalls():
    shift = sparse(torch.eye(70).roll(1, 0).double())
    b = torch.eye(70).double()[0]
    assert_close(linalg.gmres(shift, b), shift.mT @ b)


@each_method
def test_each_column_stops_by_itself(device, method):
    A, b = grid(10), torch.randn(10, 5).double()
    b *= torch.tensor([1, 1e-200, 1e200, 0, math.nan], dtype=torch.float64)
    x = method(A, b, rtol=0.3)
    for column in range(3):
        assert_close(x[:, column], method(A, b[:, column], rtol=0.3), rtol=1e-12, atol=0)
    assert (x[:, 3] == 0).all()
    assert x[:, 4].isnan().all()


@each_method
def test_x0(device, method):
    A, x = grid(10), torch.randn(10).double()
    assert_close(method(A, A @ x, x0=x, max_iter=0), x)
    with pytest.raises(
        RuntimeError, match=r"expected x0 of the solution's shape, \[10\], got \[9\]"
    ):
        method(A, x, x0=x[1:])


@each_method
def test_the_bits_do_not_depend_on_threads(method):
    A, b = grid(30, 30, 30), torch.randn(27000).double()
    results = []
    for count in (1, 3):
        with devices.threads(count):
            results.append(method(A, b, rtol=1e-3, preconditioner="amg"))
    assert torch.equal(*results)


def test_a_step_of_cg_is_three_launches_and_seldom_waits(emulation):
    def counts(steps):
        before = emulation.emulation_launches(), emulation.emulation_host_waits()
        with pytest.raises(LinAlgError):
            linalg.cg(A, torch.ones(200).double(), max_iter=steps)
        return emulation.emulation_launches() - before[
            0
        ], emulation.emulation_host_waits() - before[1]

    A = grid(200)
    (launches, waits), (more_launches, more_waits) = counts(16), counts(32)
    assert (more_launches - launches, more_waits - waits) == (3 * 16, 2)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"rtol": -1.0}, RuntimeError, "rtol of at least 0"),
        ({"max_iter": -1}, RuntimeError, "max_iter of at least 0"),
        ({"max_iter": 1.5}, TypeError, "max_iter to be an int"),
        ({"preconditioner": "lu"}, RuntimeError, "the preconditioner 'jacobi'"),
        ({"preconditioner": 3}, TypeError, "preconditioner to be a name"),
        ({"preconditioner": lambda r: r[1:]}, ValueError, r"the preconditioner to return .* \[4\]"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=f"sparse_ext::cg: expected {message}"):
        linalg.cg(grid(4), torch.ones(4).double(), **options)
