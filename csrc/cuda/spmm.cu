// Sparse @ dense. Each output element belongs to one thread or group, so nothing is atomic.
#include "cuda/group.cuh"
#include "cuda/kernels.h"
#include "cuda/tile.cuh"

namespace sparse_ext::cuda {
namespace {

// The task with its divisors. A row's "terms" are its stored elements: entries times block columns.
template <class T>
struct Product : SpmmTask {
  Scale<Accumulator<T>> scaled;
  Divisor lines;
  Divisor per_term;
  Divisor per_line;  // Items of work down a line,
  Divisor per_row;   // and along a row.
  int64_t items;

  Product(const SpmmTask& task, int64_t rows_per_item, int64_t columns_per_item)
      : SpmmTask(task),
        scaled(scale),
        lines(pattern.lines),
        per_term(block_columns),
        per_line(ceil_div(block_rows, rows_per_item)),
        per_row(ceil_div(columns, columns_per_item)),
        items(matrix.count * pattern.lines * per_line.value() * per_row.value()) {}
};

template <class T>
class Item {
 public:
  __device__ Item(const Product<T>& p, int64_t item, int rows_per_item, int columns_per_item)
      : p_(p) {
    const Division across = p.per_row.split(item);
    const Division down = p.per_line.split(across.quotient);
    const Division place = p.lines.split(down.quotient);
    const int64_t line = p.matrix(place.quotient) * p.pattern.lines + place.remainder;
    const Range entries = p.pattern.checked_entries(line, line + 1);
    first_entry_ = entries.begin;
    terms = entries.size() * p.block_columns;
    row = down.remainder * rows_per_item;
    column = across.remainder * columns_per_item;
    values = static_cast<const T*>(p.values.data) + p.values.start(place.quotient) +
             row * p.values.row_stride;
    dense = static_cast<const T*>(p.dense.data) + p.dense.start(place.quotient) +
            column * p.dense.column_stride;
    out = static_cast<T*>(p.out.data) + p.out.start(place.quotient) +
          (place.remainder * p.block_rows + row) * p.out.row_stride + column * p.out.column_stride;
  }

  // A term's offsets from `values` and from `dense`.
  __device__ DepthOffsets operator()(int64_t term) const {
    const Division at = p_.per_term.split(term);
    const int64_t entry = first_entry_ + at.quotient;
    const int64_t source = p_.order != nullptr ? p_.order[entry] : entry;
    return {
        source * p_.block_rows * p_.block_columns + at.remainder * p_.values.column_stride,
        (p_.pattern.checked_plain(entry) * p_.block_columns + at.remainder) * p_.dense.row_stride};
  }

  int64_t terms;
  int64_t row;  // Within the block.
  int64_t column;
  const T* values;
  const T* dense;
  T* out;

 private:
  const Product<T>& p_;
  int64_t first_entry_;
};

// A group takes a stretch of an output row, kCount columns for each lane. Its lanes fetch
// neighbouring terms, and pass them round.
template <class T, int kCount>
__global__ void multiply_rows(const __grid_constant__ Product<T> p, int group_size) {
  using Sum = Accumulator<T>;
  const Group group(group_size);
  for (int64_t i = group.index(); i < p.items; i += group.count()) {
    const Item<T> item(p, i, 1, group.size() * kCount);
    const int column = group.lane() * kCount;
    const bool is_inside = item.column + column < p.columns;
    Sum sums[kCount] = {};
    for (int64_t first = 0; first < item.terms; first += group.size()) {
      const auto count = static_cast<int>(smaller<int64_t>(group.size(), item.terms - first));
      const DepthOffsets own = item(first + smaller(group.lane(), count - 1));
      const auto own_value = static_cast<Sum>(item.values[own.a]);
#pragma unroll 4
      for (int term = 0; term < count; ++term) {
        const Sum value = group.from_lane(own_value, term);
        const int64_t offset = group.from_lane(own.b, term);
        if (is_inside) {
          const auto pack = *reinterpret_cast<const Pack<T, kCount>*>(
              item.dense + offset + column * p.dense.column_stride);
          SPARSE_UNROLL
          for (int k = 0; k < kCount; ++k) {
            sums[k] += value * static_cast<Sum>(pack.at[k]);
          }
        }
      }
    }
    if (is_inside) {
      Pack<T, kCount> pack;
      SPARSE_UNROLL
      for (int k = 0; k < kCount; ++k) {
        pack.at[k] = static_cast<T>(p.scaled(sums[k]));
      }
      *reinterpret_cast<Pack<T, kCount>*>(item.out + column * p.out.column_stride) = pack;
    }
  }
}

// For very few columns: a group takes one output element, and its lanes share the terms.
template <class T>
__global__ void multiply_vectors(const __grid_constant__ Product<T> p, int group_size) {
  using Sum = Accumulator<T>;
  const Group group(group_size);
  for (int64_t i = group.index(); i < p.items; i += group.count()) {
    const Item<T> item(p, i, 1, 1);
    Sum sum{};
    for (int64_t term = group.lane(); term < item.terms; term += group.size()) {
      const DepthOffsets at = item(term);
      sum += static_cast<Sum>(item.values[at.a]) * static_cast<Sum>(item.dense[at.b]);
    }
    sum = group.sum(sum);
    if (group.lane() == 0) {
      *item.out = static_cast<T>(p.scaled(sum));
    }
  }
}

constexpr int kTileColumns = 64;

template <class T, int kRows, bool kTensorCores>
__global__ void multiply_tiles(const __grid_constant__ Product<T> p) {
  for (int64_t i = blockIdx.x; i < p.items; i += gridDim.x) {
    const Item<T> item(p, i, kRows, kTileColumns);
    Tile<T, kRows, kTileColumns, kTensorCores && kHasTensorCores>::multiply(
        {item.values, p.values.row_stride,
         static_cast<int>(smaller<int64_t>(kRows, p.block_rows - item.row))},
        {item.dense, p.dense.column_stride,
         static_cast<int>(smaller<int64_t>(kTileColumns, p.columns - item.column))},
        item.terms, item, p.out.row_stride == 1, [&](int row, int column, Accumulator<T> sum) {
          item.out[row * p.out.row_stride + column * p.out.column_stride] =
              static_cast<T>(p.scaled(sum));
        });
  }
}

template <class T, int kRows, bool kTensorCores>
void launch_tiles(Stream stream, const SpmmTask& task) {
  const Product<T> p(task, kRows, kTileColumns);
  launch(one_tile_each<T, kRows, kTileColumns, kTensorCores>(stream, p.items),
         multiply_tiles<T, kRows, kTensorCores>, p);
}

template <class T, bool kTensorCores>
void choose_tiles(Stream stream, const SpmmTask& task) {
  if constexpr (sizeof(T) <= 4) {
    if (task.block_rows % 32 == 0) {
      return launch_tiles<T, 32, kTensorCores>(stream, task);
    }
  }
  launch_tiles<T, 16, kTensorCores>(stream, task);
}

template <class T, int kCount>
void launch_rows(Stream stream, const SpmmTask& task) {
  const int group_size = group_size_for(task.columns / kCount);
  const Product<T> p(task, 1, group_size * kCount);
  launch(one_group_each(stream, p.items, group_size), multiply_rows<T, kCount>, p, group_size);
}

template <class T>
void multiply(Stream stream, const SpmmTask& task) {
  if (task.columns < 4) {
    const Product<T> p(task, 1, 1);
    const int group_size =
        group_size_for(task.pattern.nse * task.block_columns / task.pattern.all_lines());
    launch(one_group_each(stream, p.items, group_size), multiply_vectors<T>, p, group_size);
  } else if (fits_tensor_cores<T>(task.block_rows, task.block_columns)) {
    choose_tiles<T, kIsHalf<T>>(stream, task);
  } else if (uses_tiles(task.block_rows, task.block_columns)) {
    choose_tiles<T, false>(stream, task);
  } else if (has_vector_rows<T>(task.dense, task.columns) &&
             has_vector_rows<T>(task.out, task.columns)) {
    launch_rows<T, kPerVector<T>>(stream, task);
  } else {
    launch_rows<T, 1>(stream, task);
  }
}

}  // namespace

void spmm(Stream stream, const SpmmTask& task) {
  if (task.check == Check::All) {  // The kernels check only bounds.
    kernels().patterns.check_compressed(stream, task.pattern, /*sorted=*/true);
  }
  with_number(task.element, [&](auto stored) { multiply<decltype(stored)>(stream, task); });
}

}  // namespace sparse_ext::cuda
