#include "ops/preconditioners.h"

#include <ATen/TensorOperators.h>
#include <ATen/core/dispatch/Dispatcher.h>

namespace sparse_ext {
namespace {

Preconditioner by_weights(const Tensor& weights) {
  return {[weights](const Tensor& vectors) { return vectors * weights; }, weights};
}

// (L U)^H is U^H L^H, so in the adjoint's arrays it is the upper triangle that has the unit
// diagonal.
Preconditioner incomplete_lu(const SquareBatch& batch, at::TensorList state, bool adjoint) {
  SPARSE_CHECK(state.size() == 3, "expected the arrays of an incomplete LU, got ", state.size());
  const Device& device = batch.device;
  const Csr given = Csr::checked(device, state, state[0].numel() - 1, batch.values.scalar_type());
  const Csr both = adjoint ? given.adjoint(device) : given;
  return {[&device, both, adjoint, block = batch.size()](const Tensor& vectors) {
    const SolveMethod first = adjoint ? SolveMethod::Lower : SolveMethod::UnitLower;
    const SolveMethod second = adjoint ? SolveMethod::UnitUpper : SolveMethod::Upper;
    return solve_triangle(device, both, block, second,
                          solve_triangle(device, both, block, first, vectors));
  }};
}

Preconditioner by_function(const SquareBatch& batch, at::TensorList state, bool adjoint) {
  const auto handle =
      c10::Dispatcher::singleton().findSchema({"sparse_ext::_call_preconditioner", ""});
  SPARSE_CHECK(handle && state.size() == 1, "expected a preconditioner from Python");
  const auto apply = [&batch, handle, key = state[0], adjoint](const Tensor& vectors) {
    // The function is the user's own code, which may use autograd, and may write to its argument.
    torch::jit::Stack stack{key, operand_of(vectors, batch).clone(), adjoint};
    {
      const internals::AboveAutograd above;
      handle->callBoxed(stack);
    }
    const Tensor result = stack[0].toTensor();
    batch.check_operand("the preconditioner's result", result, batch.size());
    SPARSE_CHECK(result.numel() == vectors.numel(),
                 "expected the preconditioner to keep the shape");
    return vectors_of(result.resolve_conj().resolve_neg()).clone();
  };
  return {.apply = apply, .is_linear = false};
}

}  // namespace

Tensor vectors_of(const Tensor& operand) {
  return contiguous(operand.flatten(0, -2).t());
}

Tensor operand_of(const Tensor& vectors, const SquareBatch& batch) {
  return vectors.t().reshape(joined(batch.format.batch_shape(), {batch.size(), vectors.size(0)}));
}

Tensor solve_triangle(const Device& device, const Csr& matrix, int64_t block, SolveMethod method,
                      const Tensor& vectors) {
  Tensor x = device.empty(vectors.sizes(), vectors.scalar_type());
  device.run(solvers_of(device).solve_triangular,
             TriangularTask{matrix.view(), block, is_upper(method), has_unit_diagonal(method),
                            vectors.size(0), vectors.const_data_ptr(), x.mutable_data_ptr()});
  return x;
}

int64_t first_zero(const Tensor& diagonal) {
  const auto [is_zero, place] = diagonal.eq(0).to(at::kByte).max(0);
  return number_on_host<int64_t>(place.where(is_zero > 0, -1));
}

Preconditioner jacobi(const Csr& matrix) {
  Tensor divisors = matrix.diagonal();
  if (first_zero(divisors) >= 0) {
    const Tensor sizes = ops::sum_lines(matrix.values.abs(), matrix.offsets, std::nullopt);
    divisors = divisors.where(divisors != 0, sizes.where(sizes > 0, 1));
  }
  return by_weights(divisors.reciprocal());
}

Preconditioner preconditioner_for(const SquareBatch& batch, const Csr& matrix, Preconditioning kind,
                                  at::TensorList state, bool adjoint) {
  const Device& device = batch.device;
  const ScalarType dtype = batch.values.scalar_type();
  if (kind == Preconditioning::None) {
    return by_weights(device.empty({matrix.rows()}, dtype).fill_(1));
  }
  if (kind == Preconditioning::Jacobi) {
    return jacobi(matrix);
  }
  if (kind == Preconditioning::Function) {
    return by_function(batch, state, adjoint);
  }
  const int64_t rows = state.empty() ? 0 : state[0].numel() - 1;
  SPARSE_CHECK(rows > 0 && rows % batch.size() == 0 && matrix.rows() % rows == 0,
               "expected a preconditioner for A of shape ", batch.format.sizes(), ", got one for ",
               rows, " rows in all");
  const Preconditioner own = kind == Preconditioning::Multigrid
                                 ? multigrid_cycle(device, state, dtype, adjoint)
                                 : incomplete_lu(batch, state, adjoint);
  return {[own, rows](const Tensor& vectors) {
    return own.apply(vectors.view({-1, rows})).view(vectors.sizes());
  }};
}

std::vector<Tensor> ops::prepare(const Tensor& values, at::TensorList indices, SymIntArrayRef code,
                                 int64_t preconditioning) {
  const auto kind = Preconditioning(preconditioning);
  const bool is_multigrid = kind == Preconditioning::Multigrid;
  const Device device(is_multigrid ? "amg" : "ilu", values);
  SPARSE_CHECK(is_multigrid || kind == Preconditioning::IncompleteLu,
               "expected a preconditioner that has a state, got ", preconditioning);
  const SquareBatch batch(device, values, indices, code);
  const auto factor_incompletely = solvers_of(device).factor_incompletely;
  SPARSE_CHECK(is_multigrid || factor_incompletely != nullptr,
               "factorizations are for the CPU; on a GPU use amg or \"jacobi\"");
  const Csr matrix = Csr::block_diagonal(batch);
  const Csr own = matrix.with_values(matrix.values.clone());
  const int64_t size = batch.size();
  if (matrix.rows() == 0) {
    return {own.offsets, own.plain, own.values};
  }
  const int64_t failed =
      is_multigrid ? first_zero(matrix.diagonal())
                   : factor_incompletely(matrix.view(), size, own.values.mutable_data_ptr());
  SPARSE_CHECK_LINALG(failed < 0, batch.name_of(failed / size), " has no usable pivot in row ",
                      failed % size, ", and this preconditioner swaps no rows; use solve");
  return is_multigrid ? multigrid_levels(device, own)
                      : std::vector{own.offsets, own.plain, own.values};
}

}  // namespace sparse_ext
