// The CPU's own members of SolverKernels.
#pragma once

#include "core/solver_kernels.h"

namespace sparse_ext::cpu {

void solve_triangular(Stream, const TriangularTask&);
std::shared_ptr<const Factors> factor(FactorTask&, Interruption&);
int64_t factor_incompletely(const SquareMatrix&, int64_t block, void* out);

}  // namespace sparse_ext::cpu
