// The masked product of blocks, in pipelined tiles. Blocks are cut into strips of 16 columns, and
// neighbouring strips of a line share a tile, and so their rows of x.
#include "cuda/kernels.h"
#include "cuda/sddmm/sddmm_tiles.cuh"

namespace sparse_ext::cuda {
namespace {

// Offsets from the starts of x, y and the result.
struct Strip {
  int64_t x;
  int64_t y;
  int64_t place;
};

// An item is a tile's worth of strips, for one copy of the pattern and some rows of the blocks.
struct Plan {
  DepthOrders orders;
  int64_t strips;
  Divisor runs;
  int64_t items;
};

template <class Shape>
constexpr int kStrips = Shape::kColumns / kFragment;

template <class Shape, class T>
__device__ void store_strips(const Sample<T>& s, const Strip* strips, int count,
                             const typename Shape::Sums& sums) {
  constexpr int kVector = kPerVector<T>;
  const auto place_of = [&](int row, int column) {
    return strips[column / kFragment].place + row * s.block_columns + column % kFragment;
  };
  if (s.partials != nullptr) {
    store_floats(sums, [&](int row, int column) {
      return column < count * kFragment ? s.partials + place_of(row, column) : nullptr;
    });
    return __syncthreads();
  }
  const auto filler = static_cast<T>(s.filler);
  const auto finish = [&](float sum, int) { return static_cast<T>(sum * s.scaled.factor); };
  store_tile<Shape, false>(sums, finish, [&](int row, int column, Bundle<T, kVector> bundle) {
    if (column >= count * kFragment) {
      return;
    }
    const int64_t place = place_of(row, column);
    if (s.keep != nullptr) {
      const auto kept = load_bundle<kVector>(reinterpret_cast<const uint8_t*>(s.keep) + place);
      SPARSE_UNROLL
      for (int i = 0; i < kVector; ++i) {
        bundle.at[i] = kept.at[i] != 0 ? bundle.at[i] : filler;
      }
    }
    store_bundle(static_cast<T*>(s.out) + place, bundle);
  });
}

template <class Shape, class T = typename Shape::Element>
__global__ void __launch_bounds__(Shape::kBlockThreads, 1)
    sample_tiles(const __grid_constant__ Sample<T> s, const __grid_constant__ Plan plan) {
  if constexpr (kHasTileInstructions) {
    auto* strips = reinterpret_cast<Strip*>(shared_memory<char>() + Shape::kSharedBytes);
    for (int64_t i = blockIdx.x; i < plan.items; i += gridDim.x) {
      const Division rows = s.down.split(i);
      const Division run = plan.runs.split(rows.quotient);
      const int64_t end = smaller((run.remainder + 1) * kStrips<Shape>, plan.strips);
      int64_t first = run.remainder * kStrips<Shape>;
      while (first < end) {
        const int64_t line = s.pattern.line_of(s.across.divide(first));
        const int64_t line_end = s.pattern.checked_entries(line, line + 1).end * s.across.value();
        // At least one, even if the offsets have changed since they were checked.
        const auto count = static_cast<int>(larger<int64_t>(smaller(end, line_end) - first, 1));
        if (threadIdx.x < kStrips<Shape>) {
          const Division strip =
              s.across.split(first + smaller(static_cast<int>(threadIdx.x), count - 1));
          const Patch<T> patch(s, run.quotient, line, strip.quotient, rows.remainder,
                               strip.remainder);
          strips[threadIdx.x] = {patch.x - static_cast<const T*>(s.x.data),
                                 patch.y - static_cast<const T*>(s.y_transposed.data), patch.place};
        }
        __syncthreads();
        auto sums = Shape::zeros();
        add_depth<Shape>(
            s, plan.orders, static_cast<const T*>(s.x.data) + strips[0].x, Shape::kRows,
            [&](int column, int64_t stride) {
              return static_cast<const T*>(s.y_transposed.data) + strips[column / kFragment].y +
                     column % kFragment * stride;
            },
            count * kFragment, static_cast<int>(s.depth_of(run.quotient, line).size()), sums);
        store_strips<Shape>(s, strips, count, sums);
        first += count;
      }
    }
  }
}

template <class Shape>
void launch_tiles(Stream stream, const SddmmTask& task) {
  using T = typename Shape::Element;
  const Sample<T> whole(task, Shape::kRows, kFragment, warps_for_blocks(task));
  const int64_t strips = task.pattern.nse * whole.across.value();
  const int64_t runs = ceil_div(strips, kStrips<Shape>);
  const Plan plan{DepthOrders::of<T>(task), strips, Divisor(runs),
                  task.copies * whole.splits.value() * runs * whole.down.value()};
  sample_in_splits(stream, whole, [&](const Sample<T>& s) {
    launch({stream, plan.items, Shape::kBlockThreads,
            Shape::kSharedBytes + kStrips<Shape> * sizeof(Strip)},
           sample_tiles<Shape>, s, plan);
  });
}

template <class T, bool kUsesTensorCores>
bool choose_tile(Stream stream, const SddmmTask& task) {
  if (!can_load_operands<T>(task) || address_of(task.keep) % kPerVector<T> != 0) {
    return false;
  }
  if constexpr (kIsHalf<T>) {
    if (task.block_rows % 128 == 0) {
      launch_tiles<Tile<T, true, 128, 128>>(stream, task);
      return true;
    }
  }
  with_narrow_tile<T, kUsesTensorCores>(
      task.block_rows, [&](auto shape) { launch_tiles<decltype(shape)>(stream, task); });
  return true;
}

}  // namespace

bool sample_in_pipelined_tiles(Stream stream, const SddmmTask& task) {
  bool has_run = false;
  with_tile_arithmetic(task.element, task.allows_tf32, [&](auto stored, auto uses_tensor_cores) {
    has_run = choose_tile<decltype(stored), uses_tensor_cores>(stream, task);
  });
  return has_run;
}

}  // namespace sparse_ext::cuda
