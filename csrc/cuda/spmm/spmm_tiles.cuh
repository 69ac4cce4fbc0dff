// What the tiled kernels of BSR @ dense share: the orders of their operands, and their stores.
#pragma once

#include "cuda/spmm/spmm.cuh"
#include "cuda/tile/epilogue.cuh"

namespace sparse_ext::cuda {

struct Orders {
  bool values_along_depth;
  bool dense_along_depth;
  bool out_has_vectors;

  template <class T>
  static Orders of(const SpmmTask& task) {
    return {has_vector_rows<T>(task.values, 0), !has_vector_rows<T>(task.dense, task.columns),
            is_loadable<T>(task.out, task.columns)};
  }
};

template <class Shape, class Layout, class T>
__device__ Loader<Layout, Shape::kBlockThreads> dense_loader(const Product<T>& p,
                                                             const Item<T>& item) {
  return {item.columns, p.dense.row_stride, [&](int column) {
            return item.dense + column * (Layout::kAlongDepth ? p.dense.column_stride : 1);
          }};
}

// The tile's first `rows` rows, which are a multiple of 16. finish(sum, row) gives an element.
template <class Shape, class T, class Finish>
__device__ void store_rows(const Product<T>& p, const Item<T>& item, Orders orders, int rows,
                           const typename Shape::Sums& sums, const Finish& finish) {
  const auto store = [&](auto is_down_columns) {
    store_tile<Shape, decltype(is_down_columns)::value>(
        sums, finish, [&](int row, int column, const Bundle<T, kPerVector<T>>& bundle) {
          T* first = item.out + row * p.out.row_stride + column * p.out.column_stride;
          if (row < rows && !is_down_columns) {
            item.store(first, column, bundle, orders.out_has_vectors);
          } else if (row < rows && item.owns(column)) {
            store_bundle(first, bundle);
          }
        });
  };
  orders.out_has_vectors&& p.out.row_stride == 1 ? store(std::true_type{})
                                                 : store(std::false_type{});
}

}  // namespace sparse_ext::cuda
