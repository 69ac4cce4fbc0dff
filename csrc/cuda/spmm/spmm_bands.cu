// BSR @ dense for low blocks in half types. A line of those would load a panel of the strided
// operand for very little arithmetic, so a band of neighbouring lines shares each panel.
//
// The band is a dense tile's left operand, in squares of 16x16, of which the missing ones are
// neither loaded nor multiplied. Every warp has all rows and a few columns, so all do equal work.
#include "cuda/kernels.h"
#include "cuda/spmm/spmm_tiles.cuh"

namespace sparse_ext::cuda {
namespace {

template <class T>
struct Band {
  using Element = T;
  static constexpr int kRows = 256;
  static constexpr int kColumns = 128;
  static constexpr int kSquares = kRows / kFragment;  // Of one slice.
  static constexpr int kBlockThreads = kColumns / kFragment * kWarp;
  static constexpr int kStages = 3;
  static constexpr int kStageBytes = (kRows + kColumns) * kPanelDepthBytes;
  static constexpr int kSharedBytes = kStages * kStageBytes;
  using Sums = TensorCoreSums<kRows, kFragment>;

  // For some slices of the depth, so that the main loop sees no index.
  struct Table {
    static constexpr int kLength = 256;

    int starts[kLength]
              [kSquares];      // In chunks of the values. Only those of stored squares are set.
    unsigned stored[kLength];  // A bit for each square.
  };

  static __device__ Table& table() {
    return *reinterpret_cast<Table*>(shared_memory<char>() + kSharedBytes);
  }
};

// For `count` slices from `first` on. Sixteen threads go along the line of each row of squares.
template <class T>
__device__ void fill_table(const Product<T>& p, int64_t first_line, int rows, int first,
                           int count) {
  using Table = typename Band<T>::Table;
  constexpr int kSharers = Band<T>::kBlockThreads / Band<T>::kSquares;
  static_assert(Table::kLength == Band<T>::kBlockThreads);
  Table& table = Band<T>::table();
  table.stored[threadIdx.x] = 0;
  __syncthreads();
  const auto square = static_cast<int>(threadIdx.x / kSharers);
  const auto height = static_cast<int>(p.block_rows);
  const auto slices = static_cast<int>(p.block_columns / kFragment);  // Of a block.
  const int row = square * kFragment;
  const Range line = row < rows ? p.pattern.checked_line(first_line + row / height) : Range{0, 0};
  const int64_t begin = first == 0
                            ? line.begin
                            : first_at_least(p.pattern.plain, line.begin, line.end, first / slices);
  for (int64_t entry = begin + threadIdx.x % kSharers; entry < line.end; entry += kSharers) {
    const int64_t source = p.order.data != nullptr ? p.order[entry] : entry;
    const int start = static_cast<int>(p.pattern.checked_plain(entry)) * slices - first;
    if (start >= count) {
      break;
    }
    for (int slice = larger(start, 0); slice < smaller(start + slices, count); ++slice) {
      const int64_t offset = source * height * p.block_columns +
                             row % height * p.values.row_stride +
                             (slice - start) * kFragment * p.values.column_stride;
      table.starts[slice][square] = static_cast<int>(offset / kPerVector<T>);
      atomicOr(&table.stored[slice], 1U << square);
    }
  }
  __syncthreads();
}

template <class A, class B, class T>
__device__ void add_slices(const Product<T>& p, const Item<T>& item, int first, int count,
                           typename Band<T>::Sums& sums) {
  using Shape = Band<T>;
  constexpr int kRight = Shape::kRows * kPanelDepthBytes;
  constexpr int kOwnSquares = 4;  // A warp copies these many of one slice, a chunk for each lane.
  const auto& table = Shape::table();
  const auto right = dense_loader<Shape, B>(p, item);
  const auto warp = static_cast<int>(threadIdx.x / kWarp);
  const int own_slice = warp % kSlices;
  const int own_square = warp / kSlices * kOwnSquares;
  const int row = lane_index() / 2;
  const int chunk = lane_index() % 2;
  const unsigned to = kept_in_a_register(
      A::kAlongDepth ? A::offset(own_square * kFragment + row, own_slice * 2 + chunk)
                     : A::offset(own_slice * kFragment + row, own_square * 2 + chunk));
  const auto* from = in_registers(
      reinterpret_cast<const Word16*>(
          item.values + row * (A::kAlongDepth ? p.values.row_stride : p.values.column_stride)) +
      chunk);
  const auto load = [&](int step, unsigned stage) {
    const int slice = step * kSlices + own_slice;
    const unsigned stored = table.stored[slice] >> own_square;
    const auto starts = load_bundle<kOwnSquares>(&table.starts[slice][own_square]);
    SPARSE_UNROLL
    for (int i = 0; i < kOwnSquares; ++i) {
      if ((stored >> i & 1) != 0) {
        copy_async(
            stage + (A::kAlongDepth ? A::moved(to, i * kFragment, 0) : A::moved(to, 0, 2 * i)),
            from + starts.at[i]);
      }
    }
    const int of_b = step * kSlices + right.slice();
    right.load(stage + kRight, (first + of_b) * (kFragment * p.dense.row_stride),
               table.stored[of_b] != 0 ? kFragment : 0);
  };
  run_stages<Shape::kStages, Shape::kStageBytes>(
      (count + 1) / kSlices, load, [&](int step, const char* stage) {
        sums.template add_stored<A, B>(stage, stage + kRight,
                                       load_bundle<kSlices>(&table.stored[step * kSlices]));
      });
}

template <class T>
__global__ void __launch_bounds__(Band<T>::kBlockThreads, 1)
    multiply_band_tiles(const __grid_constant__ Product<T> p,
                        const __grid_constant__ LineTiles tiles, Orders orders) {
  using Shape = Band<T>;
  if constexpr (kHasTileInstructions) {
    const LineTile<T> read(p, tiles, blockIdx.x);
    if (read.item.columns == 0) {
      return;
    }
    typename Shape::Sums sums(0, static_cast<int>(threadIdx.x / kWarp) * kFragment);
    const auto slices = static_cast<int>(
        p.has_matrix(read.line) ? p.pattern.width * p.block_columns / kFragment : 0);
    with_panels<Shape>(orders.values_along_depth, orders.dense_along_depth,
                       [&]<class A, class B>(A, B) {
                         for (int first = 0; first < slices; first += Shape::Table::kLength) {
                           const int count = smaller(slices - first, Shape::Table::kLength);
                           fill_table(p, p.stacked_line(read.line), read.rows, first, count);
                           add_slices<A, B>(p, read.item, first, count, sums);
                         }
                       });
    const LineTile<T> tile(p, tiles, unknown_to_the_compiler(blockIdx.x));
    // The table is free now. Loads of the bias from global memory would take too many registers.
    auto* biases = reinterpret_cast<float*>(&Shape::table());
    const auto own = static_cast<int>(threadIdx.x);
    biases[own] = own < tile.rows ? tile.item.bias(own) : 0;
    __syncthreads();
    store_rows<Shape>(p, tile.item, orders, tile.rows, sums, [&](float sum, int row) {
      return static_cast<T>(p.scaled(sum) + biases[row]);
    });
  }
}

// Each step loads a whole panel, so the pattern must be well filled. The tiles must be mostly full,
// and leave few processors idle.
template <class T>
bool launch_bands_if_they_pay(Stream stream, const SpmmTask& task) {
  using Shape = Band<T>;
  constexpr double kPlacesPerBlock = 8;
  const Compressed& pattern = task.pattern;
  const Product<T> p(task, static_cast<int>(task.block_rows), Shape::kColumns);
  const LineTiles tiles(p, Shape::kRows / task.block_rows);
  const double places = static_cast<double>(pattern.matrices * round_up(pattern.lines, tiles.run)) *
                        static_cast<double>(pattern.width);
  const int64_t columns = columns_each(task);
  const bool pays = places <= kPlacesPerBlock * static_cast<double>(pattern.nse) &&
                    round_up(columns, Shape::kColumns) * 2 <= columns * 3 &&
                    2 * tiles.count >= processors();
  if (pays) {
    if (task.check == Check::AllIfOrderMatters) {  // The kernel searches the lines.
      kernels().patterns.check_compressed(stream, pattern, /*sorted=*/true);
    }
    launch(one_block_each(stream, tiles.count, Shape::kBlockThreads,
                          Shape::kSharedBytes + sizeof(typename Shape::Table)),
           multiply_band_tiles<T>, p, tiles, Orders::of<T>(task));
  }
  return pays;
}

}  // namespace

bool multiply_in_bands(Stream stream, const SpmmTask& task) {
  constexpr int64_t kMostChunks = INT32_MAX;
  const bool fits = task.block_rows == kFragment && task.has_sorted_lines &&
                    task.pattern.nse * task.block_rows * task.block_columns / 8 <= kMostChunks &&
                    task.pattern.width * task.block_columns <= INT32_MAX;
  return fits &&
         (task.element == Element::Half ? launch_bands_if_they_pay<c10::Half>(stream, task)
                                        : launch_bands_if_they_pay<c10::BFloat16>(stream, task));
}

}  // namespace sparse_ext::cuda
