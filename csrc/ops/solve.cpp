// One operator for every way to solve, so that they share their derivatives.
#include <ATen/ops/cat.h>

#include "ops/preconditioners.h"

namespace sparse_ext {
namespace {

Tensor solve_by_substitution(const SquareBatch& batch, const Csr& matrix, SolveMethod method,
                             bool adjoint, const Tensor& vectors) {
  const int64_t size = batch.size();
  const bool is_unit = has_unit_diagonal(method);
  const int64_t zero = is_unit ? -1 : first_zero(matrix.diagonal());
  if (zero >= 0) {
    require_regular({Outcome::Singular, zero % size, 0}, batch.name_of(zero / size));
  }
  const SolveMethod own = is_upper(method) != adjoint
                              ? (is_unit ? SolveMethod::UnitUpper : SolveMethod::Upper)
                              : (is_unit ? SolveMethod::UnitLower : SolveMethod::Lower);
  return solve_triangle(batch.device, matrix, size, own, vectors);
}

Tensor solve_by_iterating(const SquareBatch& batch, const Csr& matrix, SolveMethod method,
                          const Iteration& iteration, const Tensor& given, const Tensor& x0) {
  // `solve` refuses a singular matrix. That can have solutions for b, but has none for a random
  // one.
  const int64_t columns = given.size(0);
  const bool probes = method == SolveMethod::CgOrGmres && !x0.defined();
  const Tensor vectors =
      probes ? at::cat({given, scrambled(1, given.size(1), 0, given.options())}) : given;
  const bool tries_cg = method == SolveMethod::CgOrGmres
                            ? is_rounding(asymmetry_of(matrix.values, matrix.mirrored_values()),
                                          vectors.scalar_type())
                            : method == SolveMethod::Cg;
  Iterated result = iterate(batch.device, iteration, tries_cg, vectors, x0);
  if (result.failed >= 0 && tries_cg && method == SolveMethod::CgOrGmres) {
    result = iterate(batch.device, iteration, /*by_cg=*/false, vectors, x0);
  }
  SPARSE_CHECK_LINALG(result.failed < columns * batch.count(),
                      batch.name_of(result.failed % batch.count()),
                      " is singular, or too ill-conditioned to iterate on: for a random b, ",
                      result.report, ". Use cg or gmres if any solution will do");
  SPARSE_CHECK_LINALG(
      result.failed < 0, "no convergence for ", batch.name_of(result.failed % batch.count()),
      " and column ", result.failed / batch.count(), " of b: ", result.report, ". ",
      method == SolveMethod::Cg
          ? "A must be Hermitian and definite, or else use gmres. If it is, raise rtol or max_iter"
          : "Unless A is singular, raise rtol or max_iter in gmres",
      ", or use a stronger preconditioner such as amg");
  return result.x.slice(0, 0, columns);
}

}  // namespace

Tensor ops::solve(const Tensor& values, at::TensorList indices, SymIntArrayRef code,
                  const Tensor& b, bool adjoint, int64_t method_number, int64_t preconditioning,
                  at::TensorList state, const OptionalTensor& x0, std::optional<double> rtol,
                  std::optional<int64_t> max_iter) {
  const Device device("solve", values);
  const SquareBatch batch(device, values, indices, code);
  const auto method = SolveMethod(method_number);
  const auto kind = Preconditioning(preconditioning);
  SPARSE_CHECK(method >= SolveMethod::Direct && method <= SolveMethod::Precondition &&
                   kind >= Preconditioning::None && kind <= Preconditioning::Function,
               "expected a method and a preconditioner, got ", method_number, " and ",
               preconditioning);
  SPARSE_CHECK(rtol.value_or(0) >= 0, "expected rtol of at least 0, got ", *rtol);
  SPARSE_CHECK(max_iter.value_or(0) >= 0, "expected max_iter of at least 0, got ", *max_iter);
  batch.check_operand("b", b, batch.size());
  const bool has_x0 = x0 && x0->defined();
  if (has_x0) {
    batch.check_operand("x0", *x0, batch.size());
    SPARSE_CHECK(x0->sizes() == b.sizes(), "expected x0 of b's shape, ", b.sizes(), ", got ",
                 x0->sizes());
  }
  if (method == SolveMethod::Direct) {
    return solve_directly(batch, state.empty() ? Tensor() : state[0], b, adjoint);
  }
  if (b.numel() == 0) {
    return device.empty(b.sizes(), b.scalar_type());
  }
  const Csr given = Csr::block_diagonal(batch);
  const Csr matrix = adjoint ? given.adjoint(device) : given;
  const Tensor vectors = vectors_of(b);
  Tensor x;
  if (is_triangular(method)) {
    x = solve_by_substitution(batch, matrix, method, adjoint, vectors);
  } else {
    const Iteration iteration{
        .product = [&](const Tensor& v) { return matrix.times_vectors(v); },
        .product_of_sizes =
            [&](const Tensor& v) {
              return matrix.with_values(matrix.values.abs()).times_vectors(v.abs());
            },
        .preconditioner =
            preconditioner_for(batch, matrix, kind, state, adjoint && method != SolveMethod::Cg),
        .size = batch.size(),
        .rtol = rtol,
        .max_iter = max_iter};
    x = method == SolveMethod::Precondition
            ? iteration.preconditioner.apply(vectors)
            : solve_by_iterating(batch, matrix, method, iteration, vectors,
                                 has_x0 ? vectors_of(*x0) : Tensor());
  }
  return device.empty(b.sizes(), b.scalar_type()).copy_(operand_of(x, batch));
}

}  // namespace sparse_ext
