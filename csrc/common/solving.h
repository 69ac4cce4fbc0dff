// The choices of `_solve`. Exported programs hold their numbers, so new ones go last.
#pragma once

#include <cstdint>

namespace sparse_ext {

enum class SolveMethod : int64_t {
  Direct,  // `state` is the result of `_factor`.
  Cg,
  Gmres,
  CgOrGmres,  // CG if the matrices are Hermitian and it converges.
  Lower,
  Upper,
  UnitLower,
  UnitUpper,
  Precondition,  // The preconditioner alone. The matrices are not read.
};

enum class Preconditioning : int64_t {
  None,
  Jacobi,
  Multigrid,  // These two have a `state` from `_prepare`,
  IncompleteLu,
  Function,  // and this one a tensor by which Python's `_call_preconditioner` finds it.
};

constexpr bool is_triangular(SolveMethod method) {
  return method >= SolveMethod::Lower && method <= SolveMethod::UnitUpper;
}

constexpr bool is_upper(SolveMethod method) {
  return method == SolveMethod::Upper || method == SolveMethod::UnitUpper;
}

constexpr bool has_unit_diagonal(SolveMethod method) {
  return method == SolveMethod::UnitLower || method == SolveMethod::UnitUpper;
}

}  // namespace sparse_ext
