// Well filled CSR @ dense in half types, on tensor cores. A thread block spreads some rows out by
// their bitmap, a word at a time, and multiplies them by some columns.
#include <algorithm>

#include "cuda/cuts.cuh"
#include "cuda/group.cuh"
#include "cuda/kernels.h"
#include "cuda/scratch.h"
#include "cuda/spmm/bitmap_sums.cuh"
#include "cuda/tile/main_loop.cuh"

namespace sparse_ext::cuda {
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
  static constexpr int kRuns = kRows / kRunRows * kColumns;
  static constexpr bool kIsNarrow = kColumns <= 8;

  static constexpr int kColumnBytes = kWordPlaces * sizeof(T);
  static constexpr int kTeamBytes = kColumns * kColumnBytes + kDown * Left::kStageBytes;
  static constexpr int kStageBytes = kDeep * kTeamBytes;
  // Of a column of sums, which this spreads over the banks.
  static constexpr int kPitch = kRows + 4;
  static constexpr int kSharedBytes =
      larger<int>(kStages * kStageBytes, kDeep* kColumns* kPitch * sizeof(float));

  using Sums = float[kFragments][kColumns / 8][4];

  static __device__ int team() { return static_cast<int>(threadIdx.x) / (kDown * kWarp); }
  static __device__ int warp_in_team() { return static_cast<int>(threadIdx.x) / kWarp % kDown; }
  static __device__ int own_row(int i) {
    return warp_in_team() * Left::kRows + lane_index() / kLanesPerRow + i * 8;
  }
};

// The words of each row that a team takes. Its part is cut into slices, one for each thread block.
struct TeamWords {
  int first_of_part;
  int in_part;
  int skipped;  // Those of the part that come before this block's slice.

  __device__ int first() const { return first_of_part + skipped; }
};

// Counts each team's bits of each row, which tells the next team where its values start. It checks
// the counts, so that the main loop stays within the values.
template <class Shape, class T>
__device__ typename Shape::Left start_rows(const MarkedLines& lines, const T* values,
                                           TeamWords team_words) {
  using Left = typename Shape::Left;
  const Group sharers(kLanesPerRow);
  const int words = smaller(team_words.in_part, lines.words() - team_words.first_of_part);
  int* counts = shared_memory<int>();
  Range entries[Left::kOwnRows] = {};
  int own[Left::kOwnRows] = {};
  int skipped[Left::kOwnRows] = {};
#pragma unroll 4
  for (int word = sharers.lane(); word < words; word += kLanesPerRow) {
    SPARSE_UNROLL
    for (int i = 0; i < Left::kOwnRows; ++i) {
      const int row = Shape::own_row(i);
      const int marks =
          __popcll(row < lines.count ? lines.bits(row)[team_words.first_of_part + word] : 0);
      own[i] += marks;
      skipped[i] += word < team_words.skipped ? marks : 0;
    }
  }
  SPARSE_UNROLL
  for (int i = 0; i < Left::kOwnRows; ++i) {
    const int row = Shape::own_row(i);
    entries[i] = row < lines.count ? lines.pattern.checked_line(lines.first + row) : Range{};
    own[i] = sharers.sum(own[i]);
    skipped[i] = Shape::kIsNarrow ? 0 : sharers.sum(skipped[i]);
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
    return {row * lines.words() + team_words.first(),
            lead + static_cast<int>(entries[i].begin - whole.begin) + before + skipped[i]};
  };
  const Left left(lines.bits(0), words - team_words.skipped, values + whole.begin - lead,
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
                         int slice, int slices, typename Shape::Sums& sums) {
  using Left = typename Shape::Left;
  constexpr int kChunks = Shape::kColumnBytes / kChunkBytes;
  constexpr int kApart = Shape::kDown * kWarp / kChunks;
  static_assert(kApart % 2 == 0 && Shape::kColumns % kApart == 0);
  // A lane reads two neighbouring chunks of a column. Odd columns swap them, to use other banks.
  const auto place_of = [](int column, int chunk) {
    return column * Shape::kColumnBytes + (chunk ^ column % 2) * kChunkBytes;
  };
  const int parts = Shape::kDeep * (Shape::kIsNarrow ? 1 : slices);
  const int steps = (lines.words() + parts - 1) / parts;
  const TeamWords words{Shape::team() * slices * steps, slices * steps, slice * steps};
  Left left = start_rows<Shape>(lines, item.values, words);

  const int of_team = Shape::team() * Shape::kTeamBytes;
  const unsigned of_left = kept_in_a_register(of_team + Shape::kColumns * Shape::kColumnBytes +
                                              Shape::warp_in_team() * Left::kStageBytes);
  const int column = static_cast<int>(threadIdx.x) % (Shape::kDown * kWarp) / kChunks;
  const int chunk = static_cast<int>(threadIdx.x) % kChunks;
  const int depth = words.first() * kWordPlaces + chunk * kPerVector<T>;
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

// Adds up the teams' sums, and stores them in the result, or else in `slice_sums`.
template <class Shape, class T>
__device__ void store_rows(const Product<T>& p, const LineTile<T>& tile,
                           const typename Shape::Sums& sums, float* slice_sums, bool has_vectors) {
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
#pragma unroll 1
  for (int n = static_cast<int>(threadIdx.x); n < Shape::kRuns; n += Shape::kBlockThreads) {
    RowRun run(p.out, Shape::kRows, Shape::kColumns, n);
    if (!run.is_in(tile)) {
      continue;
    }
    SPARSE_UNROLL
    for (int team = 0; team < Shape::kDeep; ++team) {
      run.add(staged + team * kTeamSums + run.column * Shape::kPitch + run.row);
    }
    if (Shape::kIsNarrow || slice_sums == nullptr) {
      run.store(p, tile, has_vectors);
    } else {
      run.put_aside(slice_sums + (int64_t{blockIdx.x} * Shape::kRuns + n) * kRunRows);
    }
  }
}

template <class Shape, class T = typename Shape::Element>
__global__ void __launch_bounds__(Shape::kBlockThreads, 1)
    multiply_bitmap_tiles(const __grid_constant__ Product<T> p,
                          const __grid_constant__ LineTiles tiles, DepthSlices slices,
                          bool out_has_vectors) {
  if constexpr (kHasTileInstructions) {
    const auto [slice, index] = slices.tiles.split(blockIdx.x);
    const LineTile<T> read(p, tiles, index);
    if (read.item.columns == 0) {
      return;
    }
    typename Shape::Sums sums = {};
    if (const MarkedLines lines = lines_of(p, read); lines.count > 0) {
      if constexpr (Shape::kColumns <= 32) {
        prefetch_values<Shape>(lines, read.item.values);
      }
      add_rows<Shape>(p, read.item, lines, static_cast<int>(slice), slices.count, sums);
    }
    const LineTile<T> tile(p, tiles,
                           slices.tiles.split(unknown_to_the_compiler(blockIdx.x)).remainder);
    store_rows<Shape>(p, tile, sums, slices.sums, out_has_vectors);
  }
}

// Too few tiles to fill the GPU split their depth, except narrow ones, whose whole product is about
// as short as a second launch. If that nearly fills it, they get fewer rows until it does.
template <class Shape>
void launch_bitmap_tiles(Stream stream, const SpmmTask& task) {
  using T = typename Shape::Element;
  constexpr int64_t kFewestSteps = 4;
  constexpr int64_t kMostSlices = Shape::kIsNarrow ? 1 : 8;  // Each counts all of its rows' bits.
  constexpr int64_t kDealtRows = Shape::kIsNarrow ? 1 : kRunRows;
  const Product<T> p(task, 1, Shape::kColumns);
  const LineTiles full(p, Shape::kRows);
  const int64_t steps = ceil_div(task.pattern.width, kWordPlaces * Shape::kDeep);
  const int64_t count =
      std::clamp<int64_t>(smaller(kBusyBlocks / full.count, steps / kFewestSteps), 1, kMostSlices);
  const int64_t fewest = full.down.value();
  const int64_t filling = kBusyBlocks * fewest / (full.count * count);
  const bool is_dealt = fewest < filling && filling <= fewest + fewest / 3;
  const LineTiles tiles = is_dealt ? LineTiles(p, kDealtRows, filling) : full;

  const int64_t runs = tiles.count * Shape::kRuns;
  const Scratch<float> sums(stream, count > 1 ? count * runs * kRunRows : 0);
  const DepthSlices slices{static_cast<int>(count), Divisor(tiles.count), sums.data()};
  const bool has_vectors =
      tiles.run % kRunRows == 0 && has_vector_rows<T>(transposed(task.out), task.pattern.lines);
  launch(one_block_each(stream, tiles.count * count, Shape::kBlockThreads, Shape::kSharedBytes),
         multiply_bitmap_tiles<Shape>, p, tiles, slices, has_vectors);
  if constexpr (!Shape::kIsNarrow) {
    launch(one_thread_each(stream, count > 1 ? runs : 0),
           join_bitmap_slices<T, Shape::kRows, Shape::kColumns>, p, tiles, slices, has_vectors);
  }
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
