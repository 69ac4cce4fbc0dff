// CG and GMRES on any operator. Vectors are contiguous (columns, matrices * size) tensors, so each
// matrix and column is a system, which stops by itself. The host looks at a GPU every few steps.
#pragma once

#include <functional>

#include "ops/systems.h"

namespace sparse_ext {

// Its result is contiguous, and no alias of anything.
using LinearMap = std::function<Tensor(const Tensor& vectors)>;

struct Preconditioner {
  LinearMap apply;
  Tensor weights = {};    // Defined if `apply` only multiplies by these.
  bool is_linear = true;  // Otherwise GMRES keeps its results.
};

struct Iteration {
  LinearMap product;
  LinearMap product_of_sizes;  // About |A| |x|, by which rounding limits a residual.
  Preconditioner preconditioner;
  int64_t size = 0;
  // Of |b - A x| / |b|. Without it, a default or else what rounding allows.
  std::optional<double> rtol = std::nullopt;
  std::optional<int64_t> max_iter = std::nullopt;
};

struct Iterated {
  Tensor x;
  int64_t failed = -1;  // The first system that has not converged,
  std::string report;   // and how far it came.
};

// The residual that counts is computed from x. Where b is not finite, x is NaN. `x0` may be
// undefined.
Iterated iterate(const Device& device, const Iteration& iteration, bool by_cg, const Tensor& b,
                 const Tensor& x0);

}  // namespace sparse_ext
