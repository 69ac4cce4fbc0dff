// Softmax and its relatives on rows that are too long for one thread block. One launch sums each
// piece of such a row. In the second, each piece's block joins all of the row's sums, and writes.
#pragma once

#include <cmath>

#include "cuda/block.cuh"
#include "cuda/cuts.cuh"
#include "cuda/scratch.h"

namespace sparse_ext::cuda {

inline Cuts cuts_for(const RowTask& task) {
  constexpr double kFewestValues = 1 << 14;
  const double share = static_cast<double>(task.pattern.nse) *
                       static_cast<double>(task.outer * task.inner) / (4 * kBusyBlocks);
  return {task.pattern.nse, task.pattern.nse,
          larger(share, kFewestValues / static_cast<double>(task.reduced))};
}

// sum * exp(most). Only a softmax has a `most` other than 0.
template <class Sum>
struct ShiftedSum {
  Sum most;
  Sum sum;

  // NaN is passed over by the maximum, and reaches the result through the sum.
  __device__ ShiftedSum operator+(ShiftedSum other) const {
    const Sum both = std::fmax(most, other.most);
    const Sum shift = both == -INFINITY ? 0 : both;
    return {both, sum * std::exp(most - shift) + other.sum * std::exp(other.most - shift)};
  }
};

template <class T>
__global__ void reduce_row_pieces(const __grid_constant__ RowTask task, Cuts cuts, Divisor reduced,
                                  ShiftedSum<Accumulator<T>>* partials, bool writes) {
  using Sum = Accumulator<T>;
  using Partial = ShiftedSum<Sum>;
  const Block block;
  const bool is_softmax = task.operation == RowOperation::Softmax;
  const int64_t rows = task.outer * task.inner;  // Of a line.
  for (int64_t i = blockIdx.x; i < cuts.slots() * rows; i += gridDim.x) {
    const Piece piece = cuts.piece(task.pattern, i / rows);
    if (!piece.exists()) {
      continue;
    }
    const int64_t row = i % rows;
    const int64_t first = row / task.inner * task.reduced * task.inner + row % task.inner;
    const auto for_each_value = [&](const auto& f) {
#pragma unroll 4
      for (int64_t n = block.lane(); n < piece.entries.size() * task.reduced; n += kThreads) {
        const Division at = reduced.split(n);
        const int64_t place = first + (piece.entries.begin + at.quotient) * rows * task.reduced +
                              at.remainder * task.inner;
        f(place, static_cast<Sum>(static_cast<const T*>(task.a)[place]),
          task.b != nullptr ? static_cast<Sum>(static_cast<const T*>(task.b)[place]) : 1);
      }
    };
    Partial own{-INFINITY, 0};
    if (writes) {
      for (int64_t n = block.lane(); n < piece.count; n += kThreads) {
        own = own + partials[piece.slot(n) * rows + row];
      }
    } else {
      for_each_value([&](int64_t, Sum a, Sum b) {
        own = is_softmax ? own + Partial{a, 1} : Partial{0, own.sum + a * b};
      });
    }
    const Partial all = block.reduce(own, [](Partial a, Partial b) { return a + b; });
    if (!writes) {
      if (block.lane() == 0) {
        partials[i] = all;
      }
      continue;
    }
    const Sum shift = all.most == -INFINITY ? 0 : all.most;
    const Sum factor = all.sum == 0 ? 0 : 1 / all.sum;
    for_each_value([&](int64_t place, Sum a, Sum b) {
      static_cast<T*>(task.out)[place] = static_cast<T>(is_softmax ? std::exp(a - shift) * factor
                                                        : task.b != nullptr ? b * (a - all.sum)
                                                                            : all.sum);
    });
  }
}

template <class T>
void reduce_huge_rows(Stream stream, const RowTask& task) {
  const Cuts cuts = cuts_for(task);
  const int64_t count = cuts.slots() * task.outer * task.inner;
  const Scratch<ShiftedSum<Accumulator<T>>> partials(stream, count);
  for (const bool writes : {false, true}) {
    launch(Block::each(stream, count), reduce_row_pieces<T>, task, cuts, Divisor(task.reduced),
           partials.data(), writes);
  }
}

}  // namespace sparse_ext::cuda
