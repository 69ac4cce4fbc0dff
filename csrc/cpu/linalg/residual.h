// Residuals of a system, in double precision or more, and the backward errors that they show.
#pragma once

#include <mutex>

#include "cpu/linalg/factor.h"

namespace sparse_ext::cpu::linalg {

// How much the entries of A and b would have to change for x to be exact (Oettli and Prager, 1964).
struct BackwardError {
  // Relative to each entry, but where x is negligible. Refinement aims at this one.
  double by_entries = 0;
  double by_norms = 0;  // Relative to the largest, after scaling. A solution is judged by this one.
};

// Writes r = b - A x, or b - A^H x, for one column of b and x, which have this stride. The errors
// are infinite if x is not finite, and zero if b is not.
template <class T, class Precision = double>
BackwardError write_residual(const Structure& matrix, const T* values, const Scales& scales,
                             bool adjoint, const T* b, const T* x, int64_t stride, T* r) {
  constexpr double kNegligible = sizeof(Real<T>) == 4 ? 1e-3 : 1e-7;
  const double tiny = std::numeric_limits<Real<T>>::min();  // Smaller numbers lose digits.
  const Index size = matrix.size();
  const std::vector<double>& of_b = adjoint ? scales.columns : scales.rows;
  const std::vector<double>& of_x = adjoint ? scales.rows : scales.columns;
  const Scratch<T> gathered(stride == 1 ? 0 : size);
  double largest = 0;
  bool is_b_finite = true;
  bool is_x_finite = true;
  for (Index i = 0; i < size; ++i) {
    if (stride != 1) {
      gathered.data()[i] = x[i * stride];
    }
    largest = larger(largest, (magnitude(x[i * stride]) + tiny) / of_x[i]);
    is_x_finite &= is_finite(magnitude(x[i * stride]));
    is_b_finite &= is_finite(magnitude(b[i * stride]));
  }
  if (!is_b_finite || !is_x_finite) {
    return is_b_finite ? BackwardError{HUGE_VAL, HUGE_VAL} : BackwardError{};
  }
  x = stride == 1 ? x : gathered.data();

  using Wide = WithParts<T, Precision>;
  struct Sum {
    Wide terms{};
    double sizes = 0;

    void add(T a, T factor) {
      const Wide term = number_cast<Wide>(a) * number_cast<Wide>(factor);
      terms += term;
      sizes += magnitude(term);
    }
  };
  std::vector<Sum> by_columns(adjoint ? size : 0);
  for (Index row = 0; row < size && adjoint; ++row) {
    for (Index entry = matrix.starts[row]; entry < matrix.starts[row + 1]; ++entry) {
      by_columns[matrix.columns[entry]].add(conjugate(values[entry]), x[row]);
    }
  }
  BackwardError worst;
  std::mutex mutex;
  parallel_ranges(size, 2 + count_of(matrix.columns) / size, [&](int64_t begin, int64_t end) {
    BackwardError error;
    for (int64_t row = begin; row < end; ++row) {
      Sum sum = adjoint ? by_columns[row] : Sum{};
      for (Index entry = matrix.starts[row]; entry < matrix.starts[row + 1] && !adjoint; ++entry) {
        sum.add(values[entry], x[matrix.columns[entry]]);
      }
      const Wide rest = number_cast<Wide>(b[row * stride]) - sum.terms;
      r[row] = number_cast<T>(rest);
      const double own = sum.sizes + magnitude(b[row * stride]) + tiny;
      const double norm = largest / of_b[row];
      if (magnitude(rest) > error.by_entries * (own + kNegligible * norm)) {
        error.by_entries = magnitude(rest) / (own + kNegligible * norm);
      }
      if (magnitude(rest) > error.by_norms * (own + norm)) {
        error.by_norms = magnitude(rest) / (own + norm);
      }
    }
    const std::lock_guard lock(mutex);
    worst = {larger(worst.by_entries, error.by_entries), larger(worst.by_norms, error.by_norms)};
  });
  return worst;
}

}  // namespace sparse_ext::cpu::linalg
