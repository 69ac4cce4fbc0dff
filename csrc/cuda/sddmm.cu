// Dense @ dense at a pattern. Work is handed out by entry, so uneven lines cost nothing.
#include "cuda/group.cuh"
#include "cuda/kernels.h"
#include "cuda/tile.cuh"

namespace sparse_ext::cuda {
namespace {

// The task with its divisors. An item is a square piece of a block.
template <class T>
struct Sample : SddmmTask {
  using Sum = Accumulator<T>;

  Divisor entries;
  Divisor lines;
  Divisor down;
  Divisor across;
  int64_t side;
  int64_t items;
  Scale<Sum> scaled;
  Sum filler;

  Sample(const SddmmTask& task, int64_t item_side)
      : SddmmTask(task),
        entries(pattern.nse),
        lines(pattern.lines),
        down(ceil_div(block_rows, item_side)),
        across(ceil_div(block_columns, item_side)),
        side(item_side),
        items(copies * pattern.nse * down.value() * across.value()),
        scaled(scale),
        filler(fill.as<Sum>()) {}

  __device__ void store(int64_t place, Sum sum) const {
    static_cast<T*>(out)[place] =
        static_cast<T>(keep != nullptr && !keep[place] ? filler : scaled(sum));
  }
};

template <class T>
struct Item {
  // `line_hint` is the line of the item before, or negative if nothing is known.
  __device__ Item(const Sample<T>& s, int64_t item, int64_t line_hint) {
    const Division columns = s.across.split(item);
    const Division rows = s.down.split(columns.quotient);
    const Division copy = s.entries.split(rows.quotient);
    const int64_t entry = copy.remainder;
    line = line_hint < 0 || entry == 0 ? s.pattern.line_of(entry)
                                       : s.pattern.line_of(entry, line_hint);
    const Division at = s.lines.split(line);
    const int64_t matrix = copy.quotient * s.pattern.matrices + at.quotient;
    row = rows.remainder * s.side;
    column = columns.remainder * s.side;
    x = static_cast<const T*>(s.x.data) + s.x.start(matrix) +
        (at.remainder * s.block_rows + row) * s.x.row_stride;
    y = static_cast<const T*>(s.y_transposed.data) + s.y_transposed.start(matrix) +
        (s.pattern.checked_plain(entry) * s.block_columns + column) * s.y_transposed.row_stride;
    place = (rows.quotient * s.block_rows + row) * s.block_columns + column;
  }

  int64_t line;
  int64_t row;
  int64_t column;
  const T* x;
  const T* y;
  int64_t place;
};

constexpr int kRun = 8;

// A group takes a run of elements, one after another, and its lanes share each one's depth.
template <class T, int kCount>
__global__ void sample_dots(const __grid_constant__ Sample<T> s, int group_size) {
  using Sum = Accumulator<T>;
  const Group group(group_size);
  for (int64_t first = group.index() * kRun; first < s.items; first += group.count() * kRun) {
    int64_t line = -1;
    for (int64_t i = first; i < smaller(first + kRun, s.items); ++i) {
      const Item<T> item(s, i, line);
      line = item.line;
      Sum sum{};
      for (int64_t k = group.lane() * kCount; k < s.depth; k += group.size() * kCount) {
        const auto x = *reinterpret_cast<const Pack<T, kCount>*>(item.x + k * s.x.column_stride);
        const auto y =
            *reinterpret_cast<const Pack<T, kCount>*>(item.y + k * s.y_transposed.column_stride);
        SPARSE_UNROLL
        for (int j = 0; j < kCount; ++j) {
          sum += static_cast<Sum>(x.at[j]) * static_cast<Sum>(y.at[j]);
        }
      }
      sum = group.sum(sum);
      if (group.lane() == 0) {
        s.store(item.place, sum);
      }
    }
  }
}

template <class T, int kSide, bool kTensorCores>
__global__ void sample_tiles(const __grid_constant__ Sample<T> s) {
  for (int64_t i = blockIdx.x; i < s.items; i += gridDim.x) {
    const Item<T> item(s, i, -1);
    Tile<T, kSide, kSide, kTensorCores && kHasTensorCores>::multiply(
        {item.x, s.x.row_stride,
         static_cast<int>(smaller<int64_t>(kSide, s.block_rows - item.row))},
        {item.y, s.y_transposed.row_stride,
         static_cast<int>(smaller<int64_t>(kSide, s.block_columns - item.column))},
        s.depth,
        [&](int64_t k) {
          return DepthOffsets{k * s.x.column_stride, k * s.y_transposed.column_stride};
        },
        /*rows_are_adjacent=*/false,
        [&](int row, int column, Accumulator<T> sum) {
          s.store(item.place + row * s.block_columns + column, sum);
        });
  }
}

template <class T, int kSide, bool kTensorCores>
void launch_tiles(Stream stream, const SddmmTask& task) {
  const Sample<T> s(task, kSide);
  launch(one_tile_each<T, kSide, kSide, kTensorCores>(stream, s.items),
         sample_tiles<T, kSide, kTensorCores>, s);
}

template <class T, bool kTensorCores>
void choose_tiles(Stream stream, const SddmmTask& task) {
  const bool is_large = task.block_rows % 32 == 0 && task.block_columns % 32 == 0;
  (is_large ? launch_tiles<T, 32, kTensorCores> : launch_tiles<T, 16, kTensorCores>)(stream, task);
}

template <class T, int kCount>
void launch_dots(Stream stream, const SddmmTask& task) {
  const Sample<T> s(task, 1);
  const int group_size = group_size_for(ceil_div(task.depth, 2 * kCount));
  launch(one_group_each(stream, ceil_div(s.items, kRun), group_size), sample_dots<T, kCount>, s,
         group_size);
}

template <class T>
void sample(Stream stream, const SddmmTask& task) {
  if (fits_tensor_cores<T>(task.block_rows, task.block_columns)) {
    choose_tiles<T, kIsHalf<T>>(stream, task);
  } else if (uses_tiles(task.block_rows, task.block_columns)) {
    choose_tiles<T, false>(stream, task);
  } else if (has_vector_rows<T>(task.x, task.depth) &&
             has_vector_rows<T>(task.y_transposed, task.depth)) {
    launch_dots<T, kPerVector<T>>(stream, task);
  } else {
    launch_dots<T, 1>(stream, task);
  }
}

}  // namespace

void sddmm(Stream stream, const SddmmTask& task) {
  with_number(task.element, [&](auto stored) { sample<decltype(stored)>(stream, task); });
}

}  // namespace sparse_ext::cuda
