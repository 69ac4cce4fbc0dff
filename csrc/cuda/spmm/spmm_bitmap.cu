// Well filled CSR @ dense in half types, on tensor cores. A thread block spreads some rows out by
// their bitmap, a word at a time, and multiplies them by some columns.
#include <cmath>

#include "cuda/cuts.cuh"
#include "cuda/group.cuh"
#include "cuda/kernels.h"
#include "cuda/spmm/spmm.cuh"
#include "cuda/tile/main_loop.cuh"
#include "cuda/tile/marked_rows.cuh"

namespace sparse_ext::cuda {

// The lines of one tile.
struct MarkedLines {
  const Compressed& pattern;
  const uint64_t* bitmap;
  int64_t first;
  int count;  // None for the tokens of no expert.

  __device__ int words() const { return static_cast<int>((pattern.width + 63) / kWordPlaces); }
  __device__ const uint64_t* bits(int row) const { return bitmap + (first + row) * words(); }
};

namespace {

// A warp has kFragments * 16 rows and all columns. kDown warps have different rows, and kDeep such
// teams each take a part of the depth.
template <class T, int kFragments, int kTileColumns, int kWarpsDown, int kWarpsDeep, int kInTurn>
struct BitmapTile {
  using Element = T;
  using Left = MarkedRows<T, kFragments>;
  static constexpr int kDown = kWarpsDown;
  static constexpr int kDeep = kWarpsDeep;
  static constexpr int kStages = kInTurn;
  static constexpr int kRows = kDown * Left::kRows;
  static constexpr int kColumns = kTileColumns;
  static constexpr int kBlockThreads = kDown * kDeep * kWarp;

  static constexpr int kColumnBytes = kWordPlaces * sizeof(T);
  static constexpr int kTeamBytes = kColumns * kColumnBytes + kDown * Left::kStageBytes;
  static constexpr int kStageBytes = kDeep * kTeamBytes;
  static constexpr int kPitch =
      kRows + 4;  // Of a column of sums, which this spreads over the banks.
  static constexpr int kSharedBytes =
      larger<int>(kStages * kStageBytes, kDeep* kColumns* kPitch * sizeof(float));

  using Sums = float[kFragments][kColumns / 8][4];

  static __device__ int team() { return static_cast<int>(threadIdx.x) / (kDown * kWarp); }
  static __device__ int warp_in_team() { return static_cast<int>(threadIdx.x) / kWarp % kDown; }
  static __device__ int own_row(int i) {
    return warp_in_team() * Left::kRows + lane_index() / kLanesPerRow + i * 8;
  }
};

// Counts each team's bits of each row, which tells the next team where its values start. It checks
// the counts, so that the main loop stays within the values.
template <class Shape, class T>
__device__ typename Shape::Left start_rows(const MarkedLines& lines, const T* values, int steps) {
  using Left = typename Shape::Left;
  const Group sharers(kLanesPerRow);
  const int first_word = Shape::team() * steps;
  const int words = smaller(steps, lines.words() - first_word);
  int* counts = shared_memory<int>();
  Range entries[Left::kOwnRows] = {};
  int own[Left::kOwnRows] = {};
#pragma unroll 4
  for (int word = sharers.lane(); word < words; word += kLanesPerRow) {
    SPARSE_UNROLL
    for (int i = 0; i < Left::kOwnRows; ++i) {
      const int row = Shape::own_row(i);
      own[i] += __popcll(row < lines.count ? lines.bits(row)[first_word + word] : 0);
    }
  }
  SPARSE_UNROLL
  for (int i = 0; i < Left::kOwnRows; ++i) {
    const int row = Shape::own_row(i);
    entries[i] = row < lines.count ? lines.pattern.checked_line(lines.first + row) : Range{};
    own[i] = sharers.sum(own[i]);
    if (sharers.lane() == 0) {
      counts[Shape::team() * Shape::kRows + row] = own[i];
    }
  }
  __syncthreads();
  const Range whole = lines.pattern.checked_entries(lines.first, lines.first + lines.count);
  const auto lead =
      static_cast<int>(reinterpret_cast<uintptr_t>(values + whole.begin) % kChunkBytes / sizeof(T));
  const auto start_of = [&](int i) -> typename Left::Start {
    const int row = Shape::own_row(i);
    if (row >= lines.count) {
      return {-1, 0};
    }
    int before = 0;
    int all = 0;
    SPARSE_UNROLL
    for (int team = 0; team < Shape::kDeep; ++team) {
      before = team == Shape::team() ? all : before;
      all += counts[team * Shape::kRows + row];
    }
    check_marks(lines.pattern, all, entries[i].size(), lines.bits(row)[lines.words() - 1]);
    return {row * lines.words() + first_word,
            lead + static_cast<int>(entries[i].begin - whole.begin) + before};
  };
  const Left left(lines.bits(0), words, values + whole.begin - lead,
                  lead + static_cast<int>(whole.size()),
                  whole.end + kPerVector<T> > lines.pattern.nse, start_of);
  __syncthreads();
  return left;
}

// With few columns the values are all of the work. Asking for them at once keeps the memory busy
// while the bits are counted.
template <class Shape, class T>
__device__ void prefetch_values(const MarkedLines& lines, const T* values) {
  constexpr int kLine = 128 / sizeof(T);
  constexpr int64_t kMost = 96 * 1024;  // All resident blocks together must fit the L2 cache.
  const Range entries = lines.pattern.checked_entries(lines.first, lines.first + lines.count);
  for (int64_t i = threadIdx.x * kLine; i < entries.size() && entries.size() <= kMost;
       i += Shape::kBlockThreads * kLine) {
    prefetch_to_l2(values + entries.begin + i);
  }
}

template <class Shape, class T>
__device__ void add_rows(const Product<T>& p, const Item<T>& item, const MarkedLines& lines,
                         typename Shape::Sums& sums) {
  using Left = typename Shape::Left;
  constexpr int kChunks = Shape::kColumnBytes / kChunkBytes;
  constexpr int kApart = Shape::kDown * kWarp / kChunks;
  static_assert(kApart % 2 == 0 && Shape::kColumns % kApart == 0);
  // A lane reads two neighbouring chunks of a column. Odd columns swap them, to use other banks.
  const auto place_of = [](int column, int chunk) {
    return column * Shape::kColumnBytes + (chunk ^ column % 2) * kChunkBytes;
  };
  const int steps = (lines.words() + Shape::kDeep - 1) / Shape::kDeep;
  Left left = start_rows<Shape>(lines, item.values, steps);

  const int of_team = Shape::team() * Shape::kTeamBytes;
  const unsigned of_left = kept_in_a_register(of_team + Shape::kColumns * Shape::kColumnBytes +
                                              Shape::warp_in_team() * Left::kStageBytes);
  const int column = static_cast<int>(threadIdx.x) % (Shape::kDown * kWarp) / kChunks;
  const int chunk = static_cast<int>(threadIdx.x) % kChunks;
  const int depth = Shape::team() * steps * kWordPlaces + chunk * kPerVector<T>;
  const T* dense = in_registers(item.dense + column * p.dense.column_stride + depth);
  const int room = item.columns - column;
  const int whole_steps = (static_cast<int>(p.pattern.width) - depth + 63) >> 6;
  const unsigned of_copies = kept_in_a_register(of_team + place_of(column, chunk));
  const unsigned of_reads = kept_in_a_register(
      of_team + place_of(lane_index() / kLanesPerRow, lane_index() % kLanesPerRow * 2));
  const auto load = [&](int step, unsigned stage) {
    left.load(step, stage + of_left);
    const int columns = step < whole_steps ? room : 0;
    const T* from = in_registers(dense + step * kWordPlaces);
    SPARSE_UNROLL
    for (int n = 0; n < Shape::kColumns; n += kApart) {
      copy_async(stage + of_copies + n * Shape::kColumnBytes, from, n < columns);
      from = in_registers(from + kApart * p.dense.column_stride);
    }
  };
  const auto use = [&](int, const char* stage) {
    typename Left::Reader reader(stage + of_left);
    // Unrolled, the widest tile would need more registers than there are.
#pragma unroll(Shape::kColumns > 64 ? 1 : 2)
    for (int half = 0; half < 2; ++half) {
      unsigned a[2][Left::kRows / kFragment][4];
      reader.read(a);
      const auto* right =
          reinterpret_cast<const unsigned*>(stage + (of_reads ^ half * kChunkBytes));
      SPARSE_UNROLL
      for (int j = 0; j < Shape::kColumns / 8; ++j) {
        const auto b = load_bundle<4>(right + j * 8 * Shape::kColumnBytes / sizeof(unsigned));
        SPARSE_UNROLL
        for (int n = 0; n < Left::kOwnRows; ++n) {
          const int quarter = n / (Left::kOwnRows / 2);
          const int i = n % (Left::kOwnRows / 2);
          multiply_fragments<T>(sums[i][j], a[quarter][i], &b.at[2 * quarter]);
        }
      }
    }
  };
  run_stages<Shape::kStages, Shape::kStageBytes>(steps, load, use);
}

// A sum of the stored terms alone. Tensor cores also multiply the missing ones, and zero times
// infinity is NaN, so a NaN from them may be wrong. Any other sum is right.
template <class T>
__device__ float exact_sum(const MarkedLines& lines, int row, const T* values, const T* column) {
  const T* value = values + lines.pattern.offsets[lines.first + row];
  float sum = 0;
#pragma unroll 1
  for (int word = 0; word < lines.words() && !std::isnan(sum); ++word) {
    for (uint64_t bits = lines.bits(row)[word]; bits != 0; bits &= bits - 1) {
      const int place = word * kWordPlaces + __ffsll(static_cast<long long>(bits)) - 1;
      sum += static_cast<float>(*value++) * static_cast<float>(column[place]);
    }
  }
  return sum;
}

// Adds up the teams' sums, and stores them in runs of 8 rows.
template <class Shape, class T>
__device__ void store_rows(const Product<T>& p, const Item<T>& item, const MarkedLines& lines,
                           int rows, const typename Shape::Sums& sums, bool has_vectors) {
  constexpr int kRun = kPerVector<T>;
  constexpr int kTeamSums = Shape::kColumns * Shape::kPitch;
  float* staged = shared_memory<float>();
  SPARSE_UNROLL
  for (int n = 0; n < Shape::Left::kOwnRows * Shape::kColumns / 4; ++n) {
    const int i = n / (Shape::kColumns / 4);
    const int j = n % (Shape::kColumns / 4) / 2;
    const int column = j * 8 + lane_index() % kLanesPerRow * 2 + n % 2;
    staged[Shape::team() * kTeamSums + column * Shape::kPitch + Shape::own_row(i)] =
        sums[i / 2][j][i % 2 * 2 + n % 2];
  }
  __syncthreads();
  const bool is_down_columns = p.out.row_stride == 1;
#pragma unroll 1
  for (int n = static_cast<int>(threadIdx.x); n < Shape::kRows / kRun * Shape::kColumns;
       n += Shape::kBlockThreads) {
    const int row = (is_down_columns ? n % (Shape::kRows / kRun) : n / Shape::kColumns) * kRun;
    const int column = is_down_columns ? n / (Shape::kRows / kRun) : n % Shape::kColumns;
    if (row >= rows || !item.owns(column)) {
      continue;
    }
    float totals[kRun] = {};
    SPARSE_UNROLL
    for (int m = 0; m < Shape::kDeep * 2; ++m) {
      const auto four =
          load_bundle<4>(staged + m / 2 * kTeamSums + column * Shape::kPitch + row + m % 2 * 4);
      SPARSE_UNROLL
      for (int k = 0; k < 4; ++k) {
        totals[m % 2 * 4 + k] += four.at[k];
      }
    }
    T* out = item.out + row * p.out.row_stride + column * p.out.column_stride;
    Bundle<T, kRun> bundle;
    unsigned doubtful = 0;
    SPARSE_UNROLL
    for (int k = 0; k < kRun; ++k) {
      const bool is_there = row + k < rows;
      bundle.at[k] = item.finished(totals[k], is_there ? row + k : 0);
      doubtful |= is_there && std::isnan(totals[k]) ? 1U << k : 0;
      if (is_there && !has_vectors) {
        out[k * p.out.row_stride] = bundle.at[k];
      }
    }
    if (has_vectors) {
      store_bundle(out, bundle);
    }
    for (; doubtful != 0; doubtful &= doubtful - 1) {
      const int k = __ffs(static_cast<int>(doubtful)) - 1;
      out[k * p.out.row_stride] = item.finished(
          exact_sum(lines, row + k, item.values, item.dense + column * p.dense.column_stride),
          row + k);
    }
  }
}

template <class T>
__device__ MarkedLines lines_of(const Product<T>& p, const LineTile<T>& tile) {
  return {p.pattern, p.bitmap, p.stacked_line(tile.line), p.has_matrix(tile.line) ? tile.rows : 0};
}

template <class Shape, class T = typename Shape::Element>
__global__ void __launch_bounds__(Shape::kBlockThreads, 1)
    multiply_bitmap_tiles(const __grid_constant__ Product<T> p,
                          const __grid_constant__ LineTiles tiles, bool out_has_vectors) {
  if constexpr (kHasTileInstructions) {
    const LineTile<T> read(p, tiles, blockIdx.x);
    if (read.item.columns == 0) {
      return;
    }
    typename Shape::Sums sums = {};
    if (const MarkedLines lines = lines_of(p, read); lines.count > 0) {
      if constexpr (Shape::kColumns <= 32) {
        prefetch_values<Shape>(lines, read.item.values);
      }
      add_rows<Shape>(p, read.item, lines, sums);
    }
    const LineTile<T> tile(p, tiles, unknown_to_the_compiler(blockIdx.x));
    store_rows<Shape>(p, tile.item, lines_of(p, tile), tile.rows, sums, out_has_vectors);
  }
}

template <class Shape>
void launch_bitmap_tiles(Stream stream, const SpmmTask& task) {
  using T = typename Shape::Element;
  const Product<T> p(task, 1, Shape::kColumns);
  const LineTiles tiles(p, Shape::kRows);
  launch(one_block_each(stream, tiles.count, Shape::kBlockThreads, Shape::kSharedBytes),
         multiply_bitmap_tiles<Shape>, p, tiles,
         has_vector_rows<T>(transposed(task.out), task.pattern.lines));
}

// The wide tile spreads each value for four times as many columns, and pays if it is mostly full
// and fills half a GPU. The choice shows in the bits, so it does not ask for this GPU's size.
template <class T>
void choose_bitmap_tile(Stream stream, const SpmmTask& task) {
  using Wide = BitmapTile<T, 2, 128, 4, 1, 2>;
  const int64_t columns = columns_each(task);
  const int64_t wide_tiles = task.matrix.count * ceil_div(task.pattern.lines, Wide::kRows) *
                             ceil_div(columns, Wide::kColumns);
  if (columns <= 8) {
    launch_bitmap_tiles<BitmapTile<T, 1, 8, 1, 8, 3>>(stream, task);
  } else if (columns <= Wide::kColumns * 3 / 4 || wide_tiles < kBusyBlocks / 4) {
    launch_bitmap_tiles<BitmapTile<T, 1, 32, 2, 4, 2>>(stream, task);
  } else {
    launch_bitmap_tiles<Wide>(stream, task);
  }
}

}  // namespace

bool prefers_bitmap(const SpmmTask& task) {
  constexpr int64_t kPlacesPerEntry = 16;   // Up to here a bitmap is no larger than short indices.
  constexpr int64_t kFewestColumns = 8;     // That repay making the bitmap.
  constexpr int64_t kLongestRow = 1 << 22;  // A tile counts its bytes in 32 bits.
  const Compressed& pattern = task.pattern;
  const bool is_filled = pattern.width / kPlacesPerEntry <= pattern.nse / pattern.all_lines();
  return (task.element == Element::Half || task.element == Element::BFloat16) &&
         task.block_rows * task.block_columns == 1 && pattern.width % kPerVector<c10::Half> == 0 &&
         pattern.width <= kLongestRow && !has_few_long_lines(pattern) &&
         (task.bitmap != nullptr || (is_filled && columns_each(task) >= kFewestColumns)) &&
         fits_pipelined_tiles(task.element, kFragment, kFragment);
}

void spmm_by_bitmap(Stream stream, const SpmmTask& task) {
  task.element == Element::Half ? choose_bitmap_tile<c10::Half>(stream, task)
                                : choose_bitmap_tile<c10::BFloat16>(stream, task);
}

}  // namespace sparse_ext::cuda
