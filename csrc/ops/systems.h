// What the operators of linear algebra share: their checked input, and their errors.
#pragma once

#include "core/solver_kernels.h"
#include "ops/pattern.h"

namespace sparse_ext {

// A batch of square CSR matrices, validated.
class SquareBatch {
 public:
  // The values have the shape (nse, *entry).
  SquareBatch(const Device& device, const Tensor& values, at::TensorList indices,
              SymIntArrayRef code, IntArrayRef entry = {});

  int64_t size() const { return format.rows(); }
  int64_t count() const { return format.matrices(); }
  CsrMatrices view() const;
  // Checks that it is (*batch, rows, columns), in the values' dtype.
  void check_operand(const char* argument, const Tensor& operand, int64_t rows) const;
  // "the matrix", or "matrix [1, 0] of the batch".
  std::string name_of(int64_t matrix) const;

  const Device& device;
  const Format format;
  Pattern pattern;
  Tensor values;
};

inline const SolverKernels& solvers_of(const Device& device) {
  return *device.kernels().solvers;
}

// Of the dtype's numbers, or of their parts.
inline double epsilon_of(ScalarType dtype) {
  return c10::toRealValueType(dtype) == at::kFloat ? 0x1p-23 : 0x1p-52;
}

// Of a float64 tensor. The host waits.
std::vector<double> doubles_on_host(const Tensor& numbers);

// It lets Python handle its signals, where there is a Python.
Interruption new_interruption();

// Ends the call with a LinAlgError, unless the outcome is Regular.
void require_regular(const Outcome& outcome, const std::string& matrix);

// With the analyses that `anchor` keeps, which may be undefined. A matrix that would take more than
// `most_operations` gets no factor.
std::shared_ptr<const Factors> factors_of(const Device& device, const CsrMatrices& matrices,
                                          const Tensor& anchor, Factoring method,
                                          double most_operations = HUGE_VAL);
// `handle` is as from ops::factor.
Tensor solve_directly(const SquareBatch& a, const Tensor& handle, const Tensor& b, bool adjoint);

}  // namespace sparse_ext
