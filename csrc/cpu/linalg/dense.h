// Dense algebra on the parts of a front. Large products go to torch's BLAS, in tiles whose sizes do
// not depend on the number of threads.
#pragma once

#include "core/numbers.h"
#include "cpu/runtime/parallel.h"

namespace sparse_ext::cpu::linalg {

// An operand on the right, with any strides of which one is 1.
template <class T>
struct Right {
  const T* data;
  int64_t row_stride;
  int64_t column_stride;
  bool conjugates = false;  // Only where rows are contiguous.

  Right from(int64_t row, int64_t column) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride,
            conjugates};
  }
  T operator()(int64_t row, int64_t column) const {
    const T value = *from(row, column).data;
    return conjugates ? conjugate(value) : value;
  }
};

// Column-major.
template <class T>
struct Block {
  T* data = nullptr;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t stride = rows;

  T* column(int64_t j) const { return data + j * stride; }
  T& operator()(int64_t i, int64_t j) const { return column(j)[i]; }
  Block row_range(int64_t begin, int64_t end) const {
    return {data + begin, end - begin, columns, stride};
  }
  Block column_range(int64_t begin, int64_t end) const {
    return {column(begin), rows, end - begin, stride};
  }
  Block below(int64_t row) const { return row_range(row, rows); }
  Right<T> as_right() const { return {data, 1, stride}; }
  Right<T> transposed(bool conjugates = false) const { return {data, stride, 1, conjugates}; }
};

enum class Triangle { Lower, Upper };

struct Update {
  bool overwrites = false;  // `out` is taken as zero, and is not read.
  bool is_lower = false;    // Only the part on and below its diagonal is wanted.
};

template <class T>
struct Dense {
  // out -= a @ b
  static void subtract_product(Block<T> out, Block<T> a, Right<T> b, Update = {});
  // x = x @ triangle^-1
  static void divide(Block<T> x, Right<T> triangle, Triangle);
  // to = from^T, or from^H.
  static void transpose(Block<T> from, Block<T> to, bool conjugates = false);
  static void zero(Block<T> block);
};

// Calls f(begin, end) for pieces of `piece` of [0, count), on several threads if `cost` is enough.
template <class F>
void in_pieces(int64_t count, int64_t piece, double cost, const F& f) {
  if (count <= piece) {
    return f(0, count);
  }
  parallel_tasks(ceil_div(count, piece), cost,
                 [&](int64_t i) { f(i * piece, smaller(count, (i + 1) * piece)); });
}

inline double cost_of(int64_t rows, int64_t columns, double each = 1) {
  return static_cast<double>(rows) * static_cast<double>(columns) * each;
}

}  // namespace sparse_ext::cpu::linalg

// X(T) for each of with_field's types.
#define SPARSE_FIELDS(X) X(float) X(double) X(Complex<float>) X(Complex<double>)
