// One CSR matrix with its arrays, for solvers that compose component operators. A batch is one
// block-diagonal matrix, and its vectors are contiguous (columns, rows) tensors.
#pragma once

#include "ops/systems.h"

namespace sparse_ext {

struct Csr {
  // These two copy the indices, into the narrowest dtype that holds them.
  static Csr in_new_arrays(const Tensor& offsets, const Tensor& plain, const Tensor& values,
                           int64_t width);
  static Csr block_diagonal(const SquareBatch& batch);
  // Of arrays from outside, which it checks.
  static Csr checked(const Device& device, at::TensorList arrays, int64_t width, ScalarType dtype);

  int64_t rows() const { return offsets.size(0) - 1; }
  Format format() const { return {Layout::SparseCsr, {rows(), width}}; }
  CsrMatrices view() const;
  Csr with_values(Tensor other) const { return {offsets, plain, std::move(other), width}; }

  Tensor times_vectors(const Tensor& vectors) const;
  Tensor times_matrix(const Tensor& matrix) const;  // (width, columns), with a row-major result.
  Csr times(const Device& device, const Csr& other) const;
  Csr adjoint(const Device& device) const;
  Csr filtered(const Tensor& keep) const;
  Tensor diagonal() const;
  Tensor mirrored_values() const;  // Those of A^H at the entries of A.

  Tensor offsets;
  Tensor plain;
  Tensor values;
  int64_t width = 0;
};

// The largest entry of A - A^H, over the largest of A. The host waits.
double asymmetry_of(const Tensor& values, const Tensor& mirrored_values);
// Whether a matrix with this asymmetry counts as Hermitian.
bool is_rounding(double asymmetry, ScalarType dtype);

// A fixed (rows, columns) block that looks random. Blocks with other seeds are unrelated.
Tensor scrambled(int64_t rows, int64_t columns, int64_t seed, const at::TensorOptions& options);

// The tensors of RowSizes, for a square matrix.
struct MeasuredRows {
  MeasuredRows(const Device& device, const Csr& matrix);

  RowSizes view() const;

  Tensor diagonal;
  Tensor others;
  Tensor strongest;
};

}  // namespace sparse_ext
