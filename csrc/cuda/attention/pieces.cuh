// The long lines of attention in tiles: how they are cut, and how their pieces are joined.
#pragma once

#include "cuda/attention/attender.cuh"

namespace sparse_ext::cuda {

// A piece is what a warp would get if a GPU's worth of them shared the work evenly. A line can be
// cut only if all items of a run have the same mask.
inline BatchCuts cuts_for(const AttentionTask& task, const AttentionPlan& plan) {
  constexpr double kBusyWarps = 4 * kBusyBlocks;
  constexpr double kFewestRows = 256;
  if (task.group % plan.run != 0) {
    return {};
  }
  const Compressed& pattern = plan.pattern;
  const int64_t copies = task.matrix.count / plan.run / pattern.matrices;
  const double work = static_cast<double>(pattern.nse) * static_cast<double>(copies) *
                      static_cast<double>(ceil_div(plan.line_rows, 2 * kFragment));
  const Cuts cuts(pattern.nse, pattern.width,
                  larger(work / kBusyWarps, kFewestRows / plan.streamed_block));
  return {cuts, pattern, task.matrix, plan.run};
}

template <class Shape>
__device__ float* partials_of(const AttentionPlan& plan, int64_t slot, int64_t part) {
  return plan.partials.of(slot) + part * plan.line_rows * Shape::kPartialFloats;
}

// A thread block takes kColumns columns of one row of a line that was cut. Its threads share those,
// and then the pieces, in a fixed order.
template <class Shape>
__global__ void join_attention(const __grid_constant__ AttentionTask task,
                               const __grid_constant__ AttentionPlan plan, Divisor row_runs) {
  constexpr int kTeams = kThreads / Shape::kColumns;
  const int column = static_cast<int>(threadIdx.x) % Shape::kColumns;
  const int team = static_cast<int>(threadIdx.x) / Shape::kColumns;
  auto* shared = shared_memory<Bundle<float, 4>>();
  for (int64_t i = blockIdx.x; i < plan.cuts.slots() * plan.columns.value() * row_runs.value();
       i += gridDim.x) {
    const Division run = row_runs.split(i);
    const auto [slot, part] = plan.columns.split(run.quotient);
    const auto [head, count] = plan.partials.heads[slot];
    const Piece piece{.first_slot = slot};
    const auto [first, line] = plan.lines.split(head);
    for (int64_t place = run.remainder; count > 0 && place < plan.line_rows;
         place += row_runs.value()) {
      float most = -INFINITY;
      float total = 0;
      float sum = 0;
      const auto join = [&](float its_most, float its_total, float its_sum) {
        const float before = most;
        most = fmaxf(most, its_most);
        const float shift = most == -INFINITY ? 0 : most;
        const float fading = power_of_two((before - shift) * kLog2E);
        const float weight = power_of_two((its_most - shift) * kLog2E);
        total = total * fading + its_total * weight;
        sum = sum * fading + its_sum * weight;
      };
#pragma unroll 8
      for (int64_t n = team; n < count; n += kTeams) {
        const float* row =
            partials_of<Shape>(plan, piece.slot(n), part) + place * Shape::kPartialFloats;
        join(row[Shape::kColumns], row[Shape::kColumns + 1], row[column]);
      }
      shared[threadIdx.x] = {{most, total, sum, 0}};
      __syncthreads();
      const HeldRow row = plan.row(first, line, static_cast<int>(place));
      const int64_t own = part * Shape::kColumns + column;
      if (team == 0 && row.index >= 0 && own < task.value_depth) {
        for (int other = 1; other < kTeams; ++other) {
          const auto its = shared[other * Shape::kColumns + column];
          join(its.at[0], its.at[1], its.at[2]);
        }
        const int64_t query = task.number(row.item) * task.queries + row.index;
        const RowEnd<float> end = task.end_of_row(row.item, most, total);
        sum *= end.factor;
        static_cast<typename Shape::Element*>(task.out)[query * task.value_depth + own] = sum;
        if (own == 0) {
          static_cast<float*>(task.log_sums)[query] = end.log_sum;
        }
        if (std::isnan(sum)) {
          atomicOr(plan.has_nan, 1U);
        }
      }
      __syncthreads();
    }
  }
}

// Stores a sum of the pieces of a gradient. A row of those has one gradient's `columns`, or the
// keys' and then the values'.
template <class T>
struct StoreGradient {
  AttentionTask task;
  AttentionPlan plan;
  void* of_keys;
  void* of_values;
  bool by_keys;
  int columns;

  __device__ void operator()(int64_t head, int64_t index, float sum) const {
    const auto [first, line] = plan.lines.split(head);
    const int floats = by_keys ? 2 * columns : columns;
    const auto within = static_cast<int>(index % floats);
    const HeldRow row = plan.row(first, line, static_cast<int>(index / floats % plan.line_rows));
    const int64_t column = index / floats / plan.line_rows * columns + within % columns;
    const bool is_value = within >= columns;
    const int64_t width = is_value ? task.value_depth : task.depth;
    void* rows = !by_keys ? task.out : is_value ? of_values : of_keys;
    if (row.index < 0 || column >= width || rows == nullptr) {
      return;
    }
    sum *= is_value ? 1 : static_cast<float>(task.scale);
    if (by_keys) {
      static_cast<float*>(rows)[(first / plan.run * task.keys + row.index) * width + column] = sum;
    } else {
      static_cast<T*>(rows)[(task.number(row.item) * task.queries + row.index) * width + column] =
          sum;
    }
    if (std::isnan(sum)) {
      atomicOr(plan.has_nan, 1U);
    }
  }
};

}  // namespace sparse_ext::cuda
