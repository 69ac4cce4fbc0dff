// Approximate inverses of a matrix, and the triangular solves that one of them is made of.
#pragma once

#include "common/solving.h"
#include "ops/csr.h"
#include "ops/krylov.h"

namespace sparse_ext {

// For a matrix whose diagonal blocks have `block` rows, and a method that is_triangular.
Tensor solve_triangle(const Device& device, const Csr& matrix, int64_t block, SolveMethod method,
                      const Tensor& vectors);

// The first row whose diagonal is zero or missing, or -1. The host waits.
int64_t first_zero(const Tensor& diagonal);

// A row with a zero there is divided by the sum of its sizes.
Preconditioner jacobi(const Csr& matrix);

// multigrid.cpp. Levels are plain arrays, so that they can be saved. The host waits several times
// for each.
std::vector<Tensor> multigrid_levels(const Device& device, const Csr& matrix);
Preconditioner multigrid_cycle(const Device& device, at::TensorList levels, ScalarType dtype,
                               bool adjoint);

// For `matrix`, which is `batch` or its adjoint as one matrix. The state may be of fewer matrices,
// which then repeat.
Preconditioner preconditioner_for(const SquareBatch& batch, const Csr& matrix, Preconditioning kind,
                                  at::TensorList state, bool adjoint);

// Between a (*batch, n, columns) operand and the vectors of its systems.
Tensor vectors_of(const Tensor& operand);
Tensor operand_of(const Tensor& vectors, const SquareBatch& batch);

}  // namespace sparse_ext
