"""Factorizations against dense torch, and their refusals."""

import copy
import io
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import devices
import systems
import torch_sparse_ext as tse
from oracle import CSR, wide
from strategies import KINDS, kind_name
from systems import FIELDS, LinAlgError, backward_error, check_against_torch, grid, problems, sparse
from torch_sparse_ext import linalg

each_field = pytest.mark.parametrize("dtype", FIELDS, ids=str)


@given(problems())
@settings(max_examples=3 * settings.default.max_examples)
def test_solve(problem):
    check_against_torch(linalg.solve, torch.linalg.solve, *problem)


@given(problems())
def test_lu(problem):
    check_against_torch(lambda A, b: linalg.lu(A).solve(b), torch.linalg.solve, *problem)


@given(problems([systems.definite]))
def test_cholesky(problem):
    check_against_torch(lambda A, b: linalg.cholesky(A).solve(b), torch.linalg.solve, *problem)


@given(problems(), st.sampled_from([linalg.slogdet, lambda A: linalg.lu(A).slogdet()]))
@settings(max_examples=2 * settings.default.max_examples)
def test_slogdet(problem, slogdet):
    check_against_torch(
        lambda A: sum(slogdet(A)) + 3, lambda x: sum(torch.linalg.slogdet(x)) + 3, *problem[:2]
    )


@each_field
@pytest.mark.parametrize("shift", [0, 2.1])
def test_large_fronts(dtype, shift):
    """They go through BLAS, in tiles. The shift makes the matrix indefinite."""
    coupling = systems.scattered(700, dtype, per_row=25) / 14
    dense = coupling + coupling.mH + (3 - shift) * torch.eye(700)
    A, b = sparse(dense), torch.randn(700, 50, dtype=dtype)
    tolerance = 2e5 * torch.finfo(dtype).eps
    check_against_torch(linalg.solve, torch.linalg.solve, A, dense, b, tolerance=tolerance)
    check_against_torch(linalg.solve, torch.linalg.solve, A, dense, b[:, 0], tolerance=tolerance)
    check_against_torch(
        lambda A: linalg.slogdet(A)[1], lambda x: x.slogdet()[1], A, dense, tolerance=tolerance
    )


@pytest.mark.parametrize("seed", range(4))
def test_pivots_that_are_left_to_ancestors(seed):
    torch.manual_seed(seed)
    pattern = grid(20, 20)
    A = pattern.with_values(
        torch.randn_like(pattern.values).sign() + 1e-3 * torch.randn_like(pattern.values)
    )
    assert linalg.lu(A).nse > linalg.lu(pattern).nse
    dense, b = A.to_dense(), torch.randn(400, 3).double()
    check_against_torch(linalg.solve, torch.linalg.solve, A, dense, b, tolerance=1e-9)
    check_against_torch(
        lambda A: sum(linalg.slogdet(A)), lambda x: sum(x.slogdet()), A, dense, tolerance=1e-9
    )


@each_field
@pytest.mark.parametrize("make", systems.REGULAR)
def test_a_badly_scaled_matrix(make, dtype):
    reach = 80 if dtype in systems.DOUBLES else 8
    rows, columns = (10 ** (reach * (2 * torch.rand(2, 40).double() - 1))).to(dtype)
    columns = rows if make is systems.definite else columns
    plain, solution = make(40, dtype), torch.randn(40, dtype=dtype)
    A = sparse(rows[:, None] * plain * columns)
    b = rows * (plain @ solution)
    x = linalg.solve(A, b)
    assert backward_error(A, x, b) < 256
    systems.assert_near(x * columns, wide(solution), 2e4 * torch.finfo(dtype).eps)
    expected = (
        wide(plain).slogdet()[1] + (rows.abs().double().log() + columns.abs().double().log()).sum()
    )
    assert_close(linalg.slogdet(A).logabsdet.double(), expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("dtype", FIELDS[:2], ids=str)
@pytest.mark.parametrize("shift", [0, 1.7])
def test_the_backward_error_on_a_grid(dtype, shift):
    A = grid(16, 15, 14, dtype=dtype) - shift * tse.eye(3360).to(dtype)
    b = torch.randn(3360, 4, dtype=dtype)
    assert backward_error(A, linalg.solve(A, b), b) < 64


def test_a_matrix_with_every_entry():
    dense, b = torch.randn(130, 130).double() + 30 * torch.eye(130), torch.randn(130).double()
    check_against_torch(linalg.solve, torch.linalg.solve, sparse(dense), dense, b)


def test_growth_in_the_factor_is_refined_away():
    dense = (
        (torch.eye(24) - 0.9 * torch.ones(24, 24).tril(-1))
        .index_fill(1, torch.tensor(23), 1)
        .double()
    )
    b = torch.randn(24).double()
    assert backward_error(sparse(dense), linalg.solve(sparse(dense), b), b) < 64


def test_orderings_keep_the_fill_low():
    """METIS has 0.61M entries on the first, and AMD 0.84M. AMD has 0.21M on the second."""
    assert linalg.cholesky(grid(20, 20, 20)).nse < 850_000
    assert linalg.cholesky(grid(100, 100)).nse < 230_000
    assert linalg.cholesky(grid(26, 26, 26)).nse < 2_500_000  # AMD has 2.9M.


def test_dissection_of_several_components_and_a_hub():
    A = tse.block_diag(grid(24, 24, 24), grid(5, 5), tse.eye(900).double(), grid(9, 9, 9))
    n = A.shape[0]
    spokes = tse.RaggedSparse.from_triplets(
        torch.full((n,), 1e-4).double(), [torch.zeros(n).long(), torch.arange(n)], (n, n)
    )
    A, b = A + spokes + spokes.mT, torch.randn(n).double()
    factor = linalg.cholesky(A)
    assert factor.nse < 2_000_000
    assert backward_error(A, factor.solve(b), b) < 64


@pytest.mark.parametrize("factor", [linalg.cholesky, linalg.lu])
def test_a_path_of_a_million_nodes(factor):
    n = 10**6
    A, b = grid(n), torch.ones(n).double()
    f = factor(A)
    assert f.nse < 3 * n
    places = torch.arange(1, n + 1).double()
    assert_close(f.solve(b), places * (n + 1 - places) / 2, rtol=1e-4, atol=0)
    assert_close(f.slogdet().logabsdet.item(), math.log(n + 1), rtol=1e-5, atol=0)


def test_the_bits_do_not_depend_on_threads_or_earlier_calls():
    A, b = systems.convection(60), torch.randn(3600, 5).double()
    results = []
    for count, matrix in ((1, A), (2, A), (5, A.clone())):
        with devices.threads(count):
            results.append([linalg.solve(matrix, b), linalg.solve(matrix + matrix.mT, b[:, 0])])
    assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


SINGULAR = {
    "zeros": lambda: torch.zeros(3, 3),
    "an empty row": lambda: torch.tensor([[1.0, 2, 0], [0, 0, 0], [0, 1, 1]]),
    "no matching": lambda: torch.tensor([[1.0, 2, 3], [1, 0, 0], [2, 0, 0]]),
    "equal rows": lambda: torch.tensor([[1.0, 2, 0], [1, 2, 0], [0, 1, 1]]),
    "a rounded zero": lambda: torch.arange(1.0, 10).view(3, 3),
    "a free grid": lambda: grid(17, 13, fixed=False).to_dense(),
    "a product of low rank": lambda: (lambda x: x @ x.T)(torch.randint(-9, 9, (12, 11)).float()),
}


@each_field
@pytest.mark.parametrize("name", SINGULAR)
def test_a_singular_matrix(name, dtype):
    dense = SINGULAR[name]().to(dtype)
    regular = torch.eye(len(dense), dtype=dtype)
    A = sparse(torch.stack([regular, regular, dense, regular]).unflatten(0, (2, 2)))
    for b in (torch.randn(len(dense), dtype=dtype), dense.sum(1)):
        with pytest.raises(
            LinAlgError, match=r"solve: matrix \[1, 0\] of the batch is singular.*pivot"
        ):
            linalg.solve(A, b)
    for factor in (linalg.lu, linalg.cholesky):
        with pytest.raises(LinAlgError, match=rf"{factor.__name__}: matrix \[1, 0\]"):
            factor(A)
    leaf = A.values.requires_grad_()
    sign, logarithm = linalg.slogdet(A)
    assert sign.tolist() == [[1, 1], [0, 1]]
    assert logarithm.tolist() == [[0, 0], [-math.inf, 0]]
    assert torch.autograd.grad(logarithm[0].sum(), leaf)[0].isfinite().all()


def test_an_ill_conditioned_matrix_is_solved_where_its_dtype_allows():
    hilbert = 1 / (torch.arange(9.0, dtype=torch.float64) + torch.arange(1, 10)[:, None])
    assert_close(
        linalg.solve(sparse(hilbert), hilbert.sum(1)), torch.ones(9).double(), rtol=1e-3, atol=0
    )
    with pytest.raises(LinAlgError, match="singular"):
        linalg.solve(sparse(hilbert.float()), hilbert.sum(1).float())
    assert linalg.slogdet(grid(10**5, dtype=torch.float32)).sign == 1


def test_cholesky_refuses_other_matrices():
    dense = systems.definite(9, torch.float64)
    with pytest.raises(LinAlgError, match="not Hermitian"):
        linalg.cholesky(sparse(dense.tril()))
    with pytest.raises(LinAlgError, match="not Hermitian"):
        linalg.cholesky(sparse(dense + 1j * torch.eye(9)))
    with pytest.raises(LinAlgError, match=r"not positive definite: the pivot for row [01] is -3;"):
        linalg.cholesky(sparse(torch.tensor([[1.0, 2], [2, 1]])))
    linalg.cholesky(sparse(dense * (1 + 1e-16 * torch.randn(9, 9).double())))


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_numbers_that_are_not_finite(bad):
    A, b = grid(5, 5), torch.ones(25, 2).double()
    damaged = A.with_values(A.values.index_fill(0, torch.tensor(7), bad))
    with pytest.raises(LinAlgError, match="infinity or a NaN"):
        linalg.solve(damaged, b)
    assert linalg.slogdet(damaged).logabsdet.isnan()
    b[3, 0] = bad
    x = linalg.solve(A, b)
    assert not x[:, 0].isfinite().any()
    assert_close(A @ x[:, 1], b[:, 1])


def test_a_solution_that_overflows():
    with pytest.raises(LinAlgError, match="overflows"):
        linalg.solve(tse.diag(torch.tensor([1e-30, 1])), torch.tensor([1e30, 1]))


def test_a_solution_that_underflows():
    A = grid(400, dtype=torch.float32) + 10 * tse.eye(400)
    b = torch.zeros(400).index_fill(0, torch.tensor(0), 1)
    assert_close(linalg.solve(A, b), torch.linalg.solve(A.to_dense(), b))


def events_of(function):
    with torch.profiler.profile() as profile:
        function()
    names = [event.name for event in profile.events()]
    return names.count("sparse_ext::new analysis"), names.count("sparse_ext::factorization")


@pytest.mark.parametrize("kind", KINDS, ids=kind_name)
def test_a_pattern_is_analysed_once_and_backward_reuses_the_factor(kind):
    A = sparse(systems.stacked([systems.definite], (2,), 8, torch.float64), kind)
    b = torch.ones(8, dtype=torch.float64, requires_grad=True)
    assert events_of(lambda: linalg.solve(A, b).sum().backward()) == (1, 1)
    assert events_of(lambda: linalg.solve(2 * A if kind[1] else A, b)) == (0, 1)
    factor = linalg.lu(A)
    assert events_of(lambda: (factor.solve(b).sum().backward(), factor.slogdet())) == (0, 0)


def test_a_pattern_that_changes_behind_its_version_counter():
    A, b = sparse(torch.tensor([[2.0, 0], [0, 4]])), torch.tensor([2.0, 8])
    assert linalg.solve(A, b).tolist() == [1, 2]
    A.plain_indices.numpy()[:] = [1, 0]
    assert linalg.solve(A, b).tolist() == [2, 1]


def test_a_factorization_is_of_the_matrix_as_it_was():
    A, b = grid(4, 4), torch.ones(16).double()
    factor, expected = linalg.cholesky(A), linalg.solve(A, b)
    A.values.mul_(3)
    file = io.BytesIO()
    torch.save(factor, file)
    file.seek(0)
    with ThreadPoolExecutor(2) as pool:
        copies = [factor, factor, copy.deepcopy(factor), torch.load(file, weights_only=False)]
        assert_close(list(pool.map(lambda each: each.solve(b), copies)), [expected] * 4)


def test_the_operator_ignores_factors_of_another_matrix():
    A, b = grid(4, 4).to_padded(), torch.ones(16).double()
    factors = torch.ops.sparse_ext.cholesky(A)
    assert events_of(lambda: torch.ops.sparse_ext.solve(A, b, factors=factors)) == (0, 0)
    for matrix, given_factors in ((tse.mul(A, 2), factors), (A, factors.clone())):
        assert_close(matrix @ torch.ops.sparse_ext.solve(matrix, b, factors=given_factors), b)


def test_torchs_own_names():
    dense, b = (
        systems.stacked([systems.definite], (2,), 6, torch.float64),
        torch.randn(6, 2).double(),
    )

    def results(A):
        lower = torch.linalg.solve_triangular(A, b, upper=False)
        return (
            torch.linalg.solve(A, b),
            lower,
            *torch.linalg.slogdet(A),
            *torch.slogdet(A),
            torch.logdet(A),
        )

    assert_close(results(sparse(dense)), results(dense))
    with tse.extend_torch():
        assert_close(results(sparse(dense, (CSR, False))), results(dense))


@pytest.mark.parametrize(
    ("A", "b", "message"),
    [
        (torch.ones(2, 3), torch.ones(2), r"A to be a square matrix.*\[2, 3\]"),
        (torch.eye(2).half(), torch.ones(2).half(), "A of float32, float64.*Half"),
        (torch.eye(2).long(), torch.ones(2).long(), "A of float32, float64.*Long"),
        (torch.eye(2), torch.ones(3), r"b of shape.*got \[3\]"),
        (torch.eye(2), torch.ones(()), r"b of shape.*got \[\]"),
        (torch.eye(2), torch.ones(2).double(), "b of A's dtype, Float, got Double"),
        (torch.eye(2).expand(2, 2, 2), torch.ones(3, 2, 1), "A and b whose batches broadcast"),
        (torch.eye(2), torch.eye(2).to_sparse(), "b to be an ordinary strided"),
    ],
)
def test_bad_arguments(A, b, message):
    with pytest.raises(RuntimeError, match=f"sparse_ext::solve: expected {message}"):
        linalg.solve(sparse(A), b)


@pytest.mark.parametrize("function", [linalg.cholesky, linalg.lu, linalg.slogdet, linalg.ilu])
def test_a_gpu_has_no_factorizations(device, function):
    if device == "cpu":
        pytest.skip("the CPU has them")
    with pytest.raises(RuntimeError, match=rf"{function.__name__}: .*for the CPU; on a GPU use"):
        function(tse.eye(3))
