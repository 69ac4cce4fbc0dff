// The numeric factor of one matrix, by the multifrontal method (Duff and Reid, 1983), and what
// makes and uses it. It is of diag(row_scales) @ A @ diag(column_scales), permuted.
#pragma once

#include "core/factors.h"
#include "cpu/linalg/analysis.h"
#include "cpu/linalg/dense.h"

namespace sparse_ext::cpu::linalg {

// The rows of a front, or its columns.
template <class T>
struct Side {
  T* panel = nullptr;  // (size, pivots): the columns of L, or of U^T. Its top is a lower triangle.
  const Index* pivots = nullptr;     // Their numbers in the matrix.
  const Index* in_parent = nullptr;  // The places of the others in the parent's front.
  const Index* moved = nullptr;  // The place of each of the node's own pivots. Null if in order.
};

// Pivoting may leave some of a node's pivots to its ancestors, whose fronts then grow. In any case
// the node's border comes last. A Cholesky front has one panel for both sides, and U is L^H.
template <class T>
struct Front {
  Index pivots = 0;
  Index size = 0;
  Index first = 0;  // The pivots of the fronts before it.
  Side<T> rows;
  Side<T> columns;

  Index rest() const { return size - pivots; }
  Block<T> panel(const Side<T>& side) const { return {side.panel, size, pivots}; }
};

struct Scales {
  std::vector<double> rows;
  std::vector<double> columns;
};

template <class T>
struct Factor {
  std::shared_ptr<const Analysis> analysis;
  bool is_cholesky = false;
  // They bring the entries to about 1 at most. A Cholesky factor is of A itself, and has them only
  // to measure errors.
  Scales scales;
  std::vector<Front<T>> fronts;
  std::vector<Scratch<char>> memory;
};

// These two take a factor with its analysis and scales. They return Regular, or why they stopped.
// Cholesky reads one of each two mirrored entries.
template <class T>
Outcome factor_by_cholesky(const T* values, Factor<T>&, Interruption&);
template <class T>
Outcome factor_by_lu(const Structure&, const T* values, double most_bytes, Factor<T>&,
                     Interruption&);

// x = A^-1 b or A^-H b, for row-major blocks of `columns` columns. `x` may be `b`.
template <class T>
void substitute(const Factor<T>&, const T* b, int64_t b_stride, T* x, int64_t x_stride,
                int64_t columns, bool adjoint, Interruption&);

// A^-H at the entries of A, in two or three times the operations of the factorization.
template <class T>
void invert_selected(const Factor<T>&, const Structure&, T* out, Interruption&);

}  // namespace sparse_ext::cpu::linalg
