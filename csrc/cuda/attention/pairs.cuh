// What attention in tiles knows of each pair of a held and a streamed row, beside its dot product:
// whether it is visible, its bias, and whether dropout keeps it.
#pragma once

#include "cuda/attention/plan.cuh"
#include "cuda/attention/shape.cuh"

namespace sparse_ext::cuda {

// The marks of a step that has so many `slices`.
template <int kHeld, int kStreamed>
struct Visible {
  __device__ Visible(const unsigned* marks, int slices, int marked_rows) {
    SPARSE_UNROLL
    for (int n = 0; n < kHeld * kStreamed; ++n) {
      const int slice = n / kHeld;
      bits[n % kHeld][slice] =
          slice < slices ? marks[slice * (marked_rows / 2) + n % kHeld * 8] : 0;
    }
  }

  __device__ void fill_hidden(Square (&squares)[kHeld][kStreamed], float filler) const {
    unsigned everywhere = ~0U;
    SPARSE_UNROLL
    for (int n = 0; n < kHeld * kStreamed; ++n) {
      everywhere &= bits[n % kHeld][n / kHeld];
    }
    if (everywhere != ~0U) {
      for_each(squares, [&](float& element, int n, int slice, int column) {
        const unsigned own = bits[n / 2][slice] >> lane_index() % 4 * 2;
        element = (own & 1U << (n % 2 * 16 + column / 2 * 8 + column % 2)) != 0 ? element : filler;
      });
    }
  }

  unsigned bits[kHeld][kStreamed];
};

// The pairs of one step, for a warp that holds 16 rows. `rows` is its table in shared memory, and
// `starts` has the first row of each slice. Rows that do not exist stand for ones that do.
template <class Shape>
struct Pairs {
  static constexpr bool kByKeys = Shape::kByKeys;
  static constexpr int kStreamed = Shape::kStreamed;

  struct Dropped {
    unsigned bits;  // In the order of for_each.
    float of_kept;

    __device__ float factor(int n, int slice, int column) const {
      return (bits >> ((n * kStreamed + slice) * 4 + column) & 1) != 0 ? 0 : of_kept;
    }
  };

  static __device__ PairsOfRow locate(const AttentionTask& task, const Matrices& bias_gradient,
                                      HeldRow row) {
    const int index = larger(row.index, 0);
    const auto in = [&](const Matrices& bias) {
      return bias.start(row.item) + index * (kByKeys ? bias.column_stride : bias.row_stride);
    };
    const int64_t first_query = task.number(row.item) * task.queries;
    return {in(task.bias), Shape::kResult == AttentionResult::QueryGradient ? in(bias_gradient) : 0,
            kByKeys ? first_query * task.keys + index : (first_query + index) * task.keys};
  }

  __device__ int streamed_row(int slice, int column) const {
    return smaller(starts[slice] + column_of(column / 2, column), streamed - 1);
  }

  // Calls f(element, its pair's number in a bias or in its gradient).
  template <class Number, class Squares, class F>
  __device__ void with_bias(Squares& squares, const Matrices& bias, int64_t PairsOfRow::*start,
                            const F& f) const {
    const auto stride =
        static_cast<int>((kByKeys ? bias.row_stride : bias.column_stride) * sizeof(Number));
    SPARSE_UNROLL
    for (int n = 0; n < 2; ++n) {
      char* row = static_cast<char*>(bias.data) + rows[row_of(2 * n)].*start * sizeof(Number);
      SPARSE_UNROLL
      for (int m = 0; m < 4 * kStreamed; ++m) {
        f(element_of(squares, n, m / 4, m % 4),
          *reinterpret_cast<Number*>(row + int64_t{streamed_row(m / 4, m % 4)} * stride));
      }
    }
  }

  __device__ Dropped dropped(const AttentionTask& task) const {
    Dropped result{0, static_cast<float>(task.dropout.factor)};
#pragma unroll 1
    for (int n = 0; n < 2 && task.dropout.seed != nullptr; ++n) {
      const int64_t held = rows[row_of(2 * n)].position;
#pragma unroll 1
      for (int slice = 0; slice < kStreamed; ++slice) {
        unsigned bits = 0;
        SPARSE_UNROLL
        for (int column = 0; column < 4; ++column) {
          const int64_t other = starts[slice] + column_of(column / 2, column);
          bits |= task.dropout.keeps(held + other * (kByKeys ? task.keys : 1)) ? 0 : 1U << column;
        }
        result.bits |= bits << (n * kStreamed + slice) * 4;
      }
    }
    return result;
  }

  const PairsOfRow* rows;
  const int* starts;
  int streamed;
};

}  // namespace sparse_ext::cuda
