// The masked product at a well filled pattern of single elements. A thread block computes a whole
// tile of x @ y, and picks the pattern's entries from it.
#include "cuda/kernels.h"
#include "cuda/sddmm/sddmm_tiles.cuh"

namespace sparse_ext::cuda {
namespace {

constexpr int kHalfSide = 128;
constexpr int kFloatSide = 64;

template <class Shape>
struct Picked {
  static constexpr int kPitch = Shape::kColumns + 8;  // Spreads a warp's sums over the banks.

  float sums[Shape::kRows][kPitch];
  int64_t firsts[Shape::kRows];  // Of each row's entries in the tile.
  int counts[Shape::kRows];
};

struct Tiles {
  DepthOrders orders;
  Divisor across;
  Divisor down;
  Divisor matrices;
  int64_t count;
};

template <class Shape, class T>
__device__ void pick_entries(const Sample<T>& s, int64_t copy, int64_t first_line, int rows,
                             int64_t first_column, const typename Shape::Sums& sums) {
  static_assert(Shape::kRows == Shape::kBlockThreads);
  constexpr int kAcross = Shape::kColumns / kWarp;
  constexpr int kDown = 4;
  auto& picked = *shared_memory<Picked<Shape>>();
  store_floats(sums, [&](int row, int column) { return &picked.sums[row][column]; });
  const auto own = static_cast<int>(threadIdx.x);
  const Range line = own < rows ? s.pattern.checked_line(first_line + own) : Range{0, 0};
  const int64_t first = first_at_least(s.pattern.plain, line.begin, line.end, first_column);
  const int64_t end =
      first_at_least(s.pattern.plain, first, smaller(first + Shape::kColumns, line.end),
                     first_column + Shape::kColumns);
  picked.firsts[own] = first;
  picked.counts[own] = static_cast<int>(end - first);
  __syncthreads();
#pragma unroll 1
  for (int top = own / kWarp * kWarp; top < (own / kWarp + 1) * kWarp; top += kDown) {
    int64_t columns[kDown * kAcross];
    const auto for_each_entry = [&](const auto& f) {
      SPARSE_UNROLL
      for (int n = 0; n < kDown * kAcross; ++n) {
        const int row = top + n / kAcross;
        if (const int place = n % kAcross * kWarp + lane_index(); place < picked.counts[row]) {
          f(columns[n], row, picked.firsts[row] + place);
        }
      }
    };
    for_each_entry([&](int64_t& column, int, int64_t entry) { column = s.pattern.plain[entry]; });
    for_each_entry([&](int64_t column, int row, int64_t entry) {
      const auto within = static_cast<uint64_t>(column) - first_column;
      SPARSE_REQUIRE(within < Shape::kColumns, "plain_indices must rise within a line", "");
      s.store(copy * s.pattern.nse + entry, picked.sums[row][within]);
    });
  }
  __syncthreads();
}

template <class Shape, class T = typename Shape::Element>
__global__ void __launch_bounds__(Shape::kBlockThreads, 1)
    sample_filled_tiles(const __grid_constant__ Sample<T> s, const __grid_constant__ Tiles tiles) {
  if constexpr (kHasTileInstructions) {
    for (int64_t i = blockIdx.x; i < tiles.count; i += gridDim.x) {
      const Division across = tiles.across.split(i);
      const Division down = tiles.down.split(across.quotient);
      const auto [copy, matrix] = tiles.matrices.split(down.quotient);
      const int64_t row = down.remainder * Shape::kRows;
      const int64_t column = across.remainder * Shape::kColumns;
      const auto rows = static_cast<int>(smaller<int64_t>(Shape::kRows, s.pattern.lines - row));
      const int64_t line = matrix * s.pattern.lines + row;
      const Range depth = s.depth_of(copy, line);
      const auto corner = [&, item = s.splits.divide(copy) * s.pattern.matrices + matrix](
                              const Matrices& operand, int64_t first) {
        return static_cast<const T*>(operand.data) + operand.start(item) +
               first * operand.row_stride + depth.begin * operand.column_stride;
      };
      const T* y = corner(s.y_transposed, column);
      auto sums = Shape::zeros();
      add_depth<Shape>(
          s, tiles.orders, corner(s.x, row), rows,
          [&](int place, int64_t stride) { return y + place * stride; },
          static_cast<int>(smaller<int64_t>(Shape::kColumns, s.pattern.width - column)),
          static_cast<int>(depth.size()), sums);
      pick_entries<Shape>(s, copy, line, rows, column, sums);
    }
  }
}

template <class Shape>
bool launch_whole_tiles(Stream stream, const SddmmTask& task) {
  using T = typename Shape::Element;
  if (!can_load_operands<T>(task)) {
    return false;
  }
  const Compressed& pattern = task.pattern;
  const int64_t across = ceil_div(pattern.width, Shape::kColumns);
  const int64_t down = ceil_div(pattern.lines, Shape::kRows);
  const int64_t count = task.copies * pattern.matrices * down * across;
  const Sample<T> whole(task, 1, 1, count * Shape::kRows * Shape::kColumns / (32 * 64));
  const Tiles tiles{DepthOrders::of<T>(task), Divisor(across), Divisor(down),
                    Divisor(pattern.matrices), count * whole.splits.value()};
  sample_in_splits(stream, whole, [&](const Sample<T>& s) {
    launch({stream, tiles.count, Shape::kBlockThreads,
            larger<size_t>(Shape::kSharedBytes, sizeof(Picked<Shape>))},
           sample_filled_tiles<Shape>, s, tiles);
  });
  return true;
}

}  // namespace

bool samples_whole_tiles(const SddmmTask& task) {
  const bool is_float = task.element == Element::Float;
  const int side = is_float ? kFloatSide : kHalfSide;
  const double places_per_entry = is_float ? 8 : 24;  // Up to here tiles take less time than dots.
  const Compressed& pattern = task.pattern;
  const double places = static_cast<double>(pattern.matrices) *
                        static_cast<double>(ceil_div(pattern.lines, side)) *
                        static_cast<double>(ceil_div(pattern.width, side)) * side * side;
  return task.block_rows * task.block_columns == 1 &&
         (pattern.lines | pattern.width) % kPerVector<c10::Half> == 0 &&
         places <= places_per_entry * static_cast<double>(pattern.nse) &&
         fits_pipelined_tiles(task.element, kFragment, kFragment);
}

bool sample_whole_tiles(Stream stream, const SddmmTask& task) {
  return task.element == Element::Float
             ? launch_whole_tiles<Tile<float, false, kFloatSide, kFloatSide>>(stream, task)
         : task.element == Element::Half
             ? launch_whole_tiles<Tile<c10::Half, true, kHalfSide, kHalfSide>>(stream, task)
             : launch_whole_tiles<Tile<c10::BFloat16, true, kHalfSide, kHalfSide>>(stream, task);
}

}  // namespace sparse_ext::cuda
