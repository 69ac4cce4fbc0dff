// Dense @ dense at a pattern.
#include "cuda/sddmm/sddmm.cuh"

#include "cuda/group.cuh"
#include "cuda/kernels.h"
#include "cuda/tile/general.cuh"

namespace sparse_ext::cuda {
namespace {

// Offsets from the operands' starts, which keeps the loads in the global space.
using StagedRows = DepthOffsets;

// Adds each of four values over a group, and gives a lane the sum of number lane % 4.
template <class Sum>
__device__ Sum sum_four(const Group& group, const Sum (&sums)[4]) {
  const auto fold = [&](int bit, Sum low, Sum high) {
    const bool keeps_high = (group.lane() & bit) != 0;
    if (keeps_high) {
      const Sum given = low;
      low = high;
      high = given;
    }
    return low + group.from_lane(high, group.lane() ^ bit);
  };
  const Sum first = fold(1, sums[0], sums[1]);
  return group.sum(fold(2, first, fold(1, sums[2], sums[3])), /*apart=*/4);
}

// Each lane of a group finds and stores one element. In between they share the depth of each.
template <class T, int kCount>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<T>)
    sample_dots(const __grid_constant__ Sample<T> s, int group_size) {
  using Sum = Accumulator<T>;
  const Group group(group_size);
  StagedRows* staged = shared_memory<StagedRows>() + threadIdx.x - group.lane();
  const auto* x = static_cast<const T*>(s.x.data);
  const auto* y = static_cast<const T*>(s.y_transposed.data);
  const int64_t x_stride = kCount > 1 ? 1 : s.x.column_stride;
  const int64_t y_stride = kCount > 1 ? 1 : s.y_transposed.column_stride;
  for (int64_t i = thread_index(); i - group.lane() < s.patches; i += thread_count()) {
    const auto own = Patch<T>::at(s, smaller(i, s.patches - 1));
    staged[group.lane()] = {own.x - x, own.y - y};
    group.sync();
    Sum result{};
    for (int first = 0; first < group.size() && i - group.lane() + first < s.patches;
         first += kInFlight) {
      const T* x_rows[kInFlight];
      const T* y_rows[kInFlight];
      Sum sums[kInFlight] = {};
      int64_t depths[kInFlight];  // Experts and splits, where they differ, take no vectors.
      int64_t depth = kCount > 1 ? s.depth : 0;
      SPARSE_UNROLL
      for (int n = 0; n < kInFlight; ++n) {
        const StagedRows rows = staged[first + n];
        x_rows[n] = in_registers(x + rows.a);
        y_rows[n] = in_registers(y + rows.b);
        depths[n] = kCount > 1 ? depth : group.from_lane(own.depth, first + n);
        depth = larger(depth, depths[n]);
      }
#pragma unroll 1
      for (int64_t k = group.lane() * kCount; k < depth; k += group.size() * kCount) {
        Bundle<T, kCount> left[kInFlight];
        Bundle<T, kCount> right[kInFlight];
        SPARSE_UNROLL
        for (int n = 0; n < kInFlight; ++n) {
          const bool is_own = kCount > 1 || k < depths[n];
          left[n] = is_own ? load_bundle<kCount>(x_rows[n] + k * x_stride) : Bundle<T, kCount>{};
          right[n] = is_own ? load_bundle<kCount>(y_rows[n] + k * y_stride) : Bundle<T, kCount>{};
        }
        SPARSE_UNROLL
        for (int j = 0; j < kInFlight * kCount; ++j) {
          const int n = j / kCount;
          sums[n] +=
              static_cast<Sum>(left[n].at[j % kCount]) * static_cast<Sum>(right[n].at[j % kCount]);
        }
      }
      const Sum sum = sum_four(group, sums);
      result = group.lane() / kInFlight * kInFlight == first ? sum : result;
    }
    group.sync();
    if (i < s.patches) {
      s.store(i, result);
    }
  }
}

constexpr int kTileSide = 16;

template <class T>
__global__ void sample_general_tiles(const __grid_constant__ Sample<T> s) {
  for (int64_t i = blockIdx.x; i < s.patches; i += gridDim.x) {
    const auto patch = Patch<T>::at(s, i);
    GeneralTile<T, kTileSide, kTileSide>::multiply(
        {patch.x, s.x.row_stride,
         static_cast<int>(smaller<int64_t>(kTileSide, s.block_rows - patch.row))},
        {patch.y, s.y_transposed.row_stride,
         static_cast<int>(smaller<int64_t>(kTileSide, s.block_columns - patch.column))},
        patch.depth,
        [&](int64_t k) {
          return DepthOffsets{k * s.x.column_stride, k * s.y_transposed.column_stride};
        },
        /*rows_are_adjacent=*/false,
        [&](int row, int column, Accumulator<T> sum) {
          s.store(patch.place + row * s.block_columns + column, sum);
        });
  }
}

template <class T>
void sample(Stream stream, const SddmmTask& task) {
  if (uses_tiles(task.block_rows, task.block_columns)) {
    const Sample<T> tiled(task, kTileSide, kTileSide, warps_for_blocks(task));
    return sample_in_splits(stream, tiled, [&](const Sample<T>& s) {
      launch(GeneralTile<T, kTileSide, kTileSide>::one_each(stream, s.patches),
             sample_general_tiles<T>, s);
    });
  }
  constexpr int kVector = kIsTuned<T> ? kPerVector<T> : 1;
  const int64_t results = task.copies * task.pattern.nse * task.block_rows * task.block_columns;
  const Sample<T> dots(task, 1, 1, ceil_div(results, kWarp));
  const bool has_vectors = !task.experts && dots.splits.value() == 1 &&
                           has_vector_rows<T>(task.x, task.depth) &&
                           has_vector_rows<T>(task.y_transposed, task.depth);
  const int group_size =
      larger(group_size_for(ceil_div(task.depth, 2 * (has_vectors    ? kVector
                                                      : task.experts ? task.pattern.matrices
                                                                     : 1))),
             kInFlight);
  sample_in_splits(stream, dots, [&](const Sample<T>& s) {
    launch(one_group_each(stream, ceil_div(s.patches, group_size), group_size, sizeof(StagedRows)),
           has_vectors ? sample_dots<T, kVector> : sample_dots<T, 1>, s, group_size);
  });
}

}  // namespace

void sddmm(Stream stream, const SddmmTask& task) {
  const bool has_run =
      samples_whole_tiles(task)
          ? sample_whole_tiles(stream, task)
          : fits_pipelined_tiles(task.element, task.block_rows, task.block_columns) &&
                sample_in_pipelined_tiles(stream, task);
  if (!has_run) {
    with_number(task.element, [&](auto stored) { sample<decltype(stored)>(stream, task); });
  }
}

}  // namespace sparse_ext::cuda
