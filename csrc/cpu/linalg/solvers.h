// The CPU's own members of SolverKernels.
#pragma once

#include "core/solver_kernels.h"

namespace sparse_ext::cpu {

void solve_triangular(Stream, const TriangularTask&);
std::shared_ptr<const Factors> factor(FactorTask&, Interruption&);
int64_t factor_incompletely(const CsrMatrices&, int64_t block, void* out);
void multiply_whole(Stream, const WholeProduct&);
void multiply_tall(Stream, TallMatrix x, TallMatrix y, TallMatrix out, bool adds);
void correlate_tall(Stream, TallMatrix x, TallMatrix y, TallMatrix out);

}  // namespace sparse_ext::cpu
