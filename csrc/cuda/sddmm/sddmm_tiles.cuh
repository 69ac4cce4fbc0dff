// What the two tiled kernels of the masked product share: a dense tile of x @ y.
#pragma once

#include "cuda/sddmm/sddmm.cuh"
#include "cuda/tile/epilogue.cuh"

namespace sparse_ext::cuda {

// An expert may start anywhere in a vector.
template <class T>
bool is_read_along_depth(const SddmmTask& task, const Matrices& operand) {
  return !task.experts && has_vector_rows<T>(operand, task.depth);
}

// For operands whose rows are a multiple of a vector in number.
template <class T>
bool can_load_operands(const SddmmTask& task) {
  const auto can_load = [&](const Matrices& operand) {
    return is_read_along_depth<T>(task, operand) || has_vector_rows<T>(transposed(operand), 0);
  };
  return can_load(task.x) && can_load(task.y_transposed) && task.depth <= INT32_MAX / 2;
}

struct DepthOrders {
  bool x_along_depth;
  bool y_along_depth;

  template <class T>
  static DepthOrders of(const SddmmTask& task) {
    return {is_read_along_depth<T>(task, task.x), is_read_along_depth<T>(task, task.y_transposed)};
  }
};

// The tile has `rows` rows from `x` on. column_of(column, stride) points to a row of y_transposed,
// where `stride` is that from one row to the next.
template <class Shape, class T, class ColumnOf>
__device__ void add_depth(const Sample<T>& s, DepthOrders orders, const T* x, int rows,
                          const ColumnOf& column_of, int columns, int depth,
                          typename Shape::Sums& sums) {
  with_panels<Shape>(orders.x_along_depth, orders.y_along_depth, [&]<class A, class B>(A, B) {
    const int64_t x_step = A::kAlongDepth ? 1 : s.x.column_stride;
    const int64_t y_step = B::kAlongDepth ? 1 : s.y_transposed.column_stride;
    const Loader<A, Shape::kBlockThreads> left(
        rows, x_step, [&](int row) { return x + row * (A::kAlongDepth ? s.x.row_stride : 1); });
    const Loader<B, Shape::kBlockThreads> right(columns, y_step, [&](int column) {
      return column_of(column, B::kAlongDepth ? s.y_transposed.row_stride : 1);
    });
    constexpr int kDepth = kSliceDepth<T>;
    const int steps = (depth + kSlices * kDepth - 1) / (kSlices * kDepth);
    Shape::template accumulate<A, B>(sums, steps, [&](int step, unsigned a, unsigned b) {
      const int of_a = (step * kSlices + left.slice()) * kDepth;
      const int of_b = (step * kSlices + right.slice()) * kDepth;
      left.load(a, of_a * x_step, depth - of_a);
      right.load(b, of_b * y_step, depth - of_b);
    });
  });
}

}  // namespace sparse_ext::cuda
