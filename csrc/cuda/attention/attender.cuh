// One warp's part of attention in tiles: it holds 16 or 32 rows, and adds up their results while
// the slices of their line stream through shared memory.
#pragma once

#include <cmath>

#include "cuda/attention/pairs.cuh"
#include "cuda/tile/main_loop.cuh"

namespace sparse_ext::cuda {

template <class Shape>
class Attender {
  using T = typename Shape::Element;
  using Rows = typename Shape::Rows;
  static constexpr bool kByKeys = Shape::kByKeys;
  static constexpr int kHeld = Shape::kHeld;
  static constexpr int kStreamed = Shape::kStreamed;
  static constexpr int kSecond = kStreamed * Rows::kBytes;  // Where a stage has v, or the gradient.
  using Squares = Square[kHeld][kStreamed];
  using Sums = float[kHeld][Shape::kColumns / 8][4];

 public:
  // `tile` counts within the line, and `part` through the columns.
  __device__ Attender(const AttentionTask& task, const AttentionGradients& gradients,
                      const AttentionPlan& plan, int line, int tile, int part)
      : task_(task),
        gradients_(gradients),
        plan_(plan),
        line_(line),
        first_place_((tile * warps() + warp()) * kHeld * kFragment),
        first_column_(part * Shape::kColumns) {
    SPARSE_UNROLL
    for (float& shift : shifts_) {
      shift = -INFINITY;
    }
  }

  // Starts to copy the held rows of the items from `item` on.
  __device__ void hold(int64_t item) {
    __syncwarp();
    load_held(held_rows(), kByKeys ? task_.k : task_.q, item, task_.depth);
    if constexpr (!Shape::kIsForward) {
      load_held(held_rows() + kHeld * Rows::kBytes, kByKeys ? task_.v : gradients_.grad, item,
                task_.value_depth);
    }
    commit_copies();
    if constexpr (!Shape::kIsForward && !kByKeys) {
      SPARSE_UNROLL
      for (int n = 0; n < 2 * kHeld; ++n) {
        const HeldRow row = own_row(item, n);
        shifts_[n] = static_cast<const float*>(task_.log_sums)[result_row(row)];
        totals_[n] = static_cast<const float*>(gradients_.deltas)[result_row(row)];
      }
    }
  }

  // Adds these entries of the line. All threads of the block call it together.
  __device__ void add(int64_t item, Range entries) {
    if (Shape::kTakesOptions && lane_index() < kFragment &&
        (task_.bias.data != nullptr || task_.dropout.seed != nullptr)) {
      pairs_of_rows()[lane_index()] = Pairs<Shape>::locate(
          task_, gradients_.bias, plan_.row(item, line_, first_place_ + lane_index()));
    }
    const Matrices& first = kByKeys ? task_.q : task_.k;
    const Matrices& second = kByKeys ? gradients_.grad : task_.v;
    const T* first_rows = in_registers(static_cast<const T*>(first.data) + first.start(item));
    const T* second_rows = in_registers(static_cast<const T*>(second.data) + second.start(item));
    if constexpr (kByKeys) {
      const int64_t first_query = task_.number(item) * task_.queries;
      log_sums_ = in_registers(static_cast<const float*>(task_.log_sums) + first_query);
      deltas_ = in_registers(static_cast<const float*>(gradients_.deltas) + first_query);
    }
    int* starts = shared_memory<int>() + Shape::kStages * Shape::kStageBytes / sizeof(int);
    const auto load = [&](int step, unsigned stage) {
#pragma unroll 1
      for (int n = warp(); n < 2 * kStreamed; n += warps()) {
        const bool is_first = n < kStreamed;
        const int start = starts[step * kStreamed + n % kStreamed];
        const int64_t stride = is_first ? first.row_stride : second.row_stride;
        Rows::load(stage + n * Rows::kBytes, (is_first ? first_rows : second_rows) + start * stride,
                   stride, plan_.streamed - start,
                   static_cast<int>(is_first ? task_.depth : task_.value_depth));
      }
    };
    const int64_t end = entries.end * plan_.slices_per_block.value();
    for (int64_t slice = entries.begin * plan_.slices_per_block.value(); slice < end;
         slice += Shape::kStagedSlices) {
      const auto count = static_cast<int>(smaller<int64_t>(Shape::kStagedSlices, end - slice));
      const int steps = (count + kStreamed - 1) / kStreamed;
#pragma unroll 1
      for (auto i = static_cast<int>(threadIdx.x); i < steps * kStreamed; i += warps() * kWarp) {
        starts[i] = i < count ? start_of(slice + i) : plan_.streamed;
      }
      __syncthreads();
      const unsigned* marks =
          in_registers(reinterpret_cast<const unsigned*>(plan_.marks + slice * plan_.marked_rows +
                                                         first_place_ % plan_.marked_rows) +
                       lane_index() / 4);
      run_stages<Shape::kStages, Shape::kStageBytes>(steps, load, [&](int step, const char* stage) {
        const int done = step * kStreamed;
        if (first_place_ < plan_.line_rows) {
          add_step(shared_address(stage), {pairs_of_rows(), starts + done, plan_.streamed},
                   marks + done * (plan_.marked_rows / 2), count - done);
        }
      });
    }
    wait_for_copies<0>();  // For the held rows of an empty line.
  }

  // The rows of the items from `item` on, or those of an owner's keys.
  __device__ void store(int64_t item, int64_t owner) {
    SPARSE_UNROLL
    for (int n = 0; n < 2 * kHeld; ++n) {
      const HeldRow row = own_row(item, n);
      const auto scale = static_cast<float>(task_.scale);
      const float total = Shape::kIsForward ? total_of(n) : 0;
      if (row.index < 0) {
        continue;
      }
      if constexpr (Shape::kIsForward) {
        const RowEnd<float> end = task_.end_of_row(row.item, shifts_[n] * unit(), total);
        store_row<T>(task_.out, result_row(row), task_.value_depth, sums_, n, end.factor);
        if (first_column_ == 0 && lane_index() % 4 == 0) {
          static_cast<float*>(task_.log_sums)[result_row(row)] = end.log_sum;
        }
      } else if constexpr (kByKeys) {
        const int64_t key = owner * task_.keys + row.index;
        store_row<float>(gradients_.k, key, task_.depth, sums_, n, scale);
        store_row<float>(gradients_.v, key, task_.value_depth, value_sums_, n, 1);
      } else {
        store_row<T>(task_.out, result_row(row), task_.depth, sums_, n, scale);
      }
    }
  }

  // For a piece of a line. `partials` has a row for each of the line's.
  __device__ void store_piece(float* partials) {
    SPARSE_UNROLL
    for (int n = 0; n < 2 * kHeld; ++n) {
      const float total = Shape::kIsForward ? total_of(n) : 0;
      if (own_place(n) < plan_.line_rows) {
        auto* pairs =
            reinterpret_cast<Bundle<float, 2>*>(partials + own_place(n) * Shape::kPartialFloats);
        SPARSE_UNROLL
        for (int j = 0; j < (kByKeys ? 2 : 1) * Shape::kColumns / 8; ++j) {
          const Sums& sums = j < Shape::kColumns / 8 ? sums_ : value_sums_;
          const float* own = &sums[n / 2][j % (Shape::kColumns / 8)][n % 2 * 2];
          pairs[column_of(j, 0) / 2] = {{own[0], own[1]}};
        }
        if (Shape::kIsForward && lane_index() % 4 == 0) {
          pairs[Shape::kColumns / 2] = {{shifts_[n] * unit(), total}};
        }
      }
    }
  }

 private:
  static __device__ int warp() {
    return static_cast<int>(threadIdx.x / kWarp);
  }
  static __device__ int warps() {
    return static_cast<int>(blockDim.x / kWarp);
  }

  __device__ unsigned held_rows() const {
    return shared_address(shared_memory<char>()) + Shape::kBytesBeforeWarps +
           warp() * Shape::kWarpBytes;
  }

  __device__ PairsOfRow* pairs_of_rows() const {
    return reinterpret_cast<PairsOfRow*>(shared_pointer(held_rows() + Shape::kHeldBytes));
  }

  // A lane has 2 * kHeld rows.
  __device__ int own_place(int n) const {
    return first_place_ + n * 8 + lane_index() / 4;
  }
  __device__ HeldRow own_row(int64_t item, int n) const {
    return plan_.row(item, line_, own_place(n));
  }
  __device__ int64_t result_row(HeldRow row) const {
    return task_.number(row.item) * task_.queries + larger(row.index, 0);
  }
  __device__ float total_of(int n) const {
    return across_row(totals_[n], [](float a, float b) { return a + b; });
  }

  __device__ bool has_cap() const {
    return Shape::kTakesOptions && task_.softcap != 0;
  }

  // Where they can, scores stay unscaled until they are exponents.
  __device__ bool scales_first() const {
    return task_.bias.data != nullptr || has_cap() || !(static_cast<float>(task_.scale) > 0);
  }
  __device__ float unit() const {
    return scales_first() ? 1 : static_cast<float>(task_.scale);
  }

  __device__ void load_held(unsigned to, const Matrices& operand, int64_t item,
                            int64_t width) const {
#pragma unroll 1
    for (int place = lane_index() / 2; place < kHeld * kFragment; place += kWarp / 2) {
      const HeldRow row = plan_.row(item, line_, first_place_ + place);
      const T* from = static_cast<const T*>(operand.data) + operand.start(row.item) +
                      row.index * operand.row_stride;
#pragma unroll 4
      for (int chunk = lane_index() % 2; chunk < Rows::kChunks; chunk += 2) {
        copy_async(to + place * Rows::kPitch + chunk * kChunkBytes, from + chunk * kPerVector<T>,
                   row.index >= 0 && chunk * kPerVector<T> < width);
      }
    }
  }

  __device__ int start_of(int64_t slice) const {
    const Division place = plan_.slices_per_block.split(slice);
    return static_cast<int>(plan_.pattern.checked_plain(place.quotient) * plan_.streamed_block +
                            place.remainder * kFragment);
  }

  // In units of unit().
  __device__ void compute_scores(Squares& scores, unsigned stage, const Pairs<Shape>& pairs) const {
    Rows::add_dots(scores, held_rows(), stage);
    if (scales_first()) {
      for_each(scores,
               [&](float& score, int, int, int) { score *= static_cast<float>(task_.scale); });
    }
    if (has_cap()) {
      const auto cap = static_cast<float>(task_.softcap);
      const float rate = 2 * kLog2E / cap;
      for_each(scores, [&](float& score, int, int, int) {
        score = cap - __fdividef(2 * cap, 1 + power_of_two(score * rate));
      });
    }
    const auto add_bias = [&](auto number) {
      pairs.template with_bias<decltype(number)>(scores, task_.bias, &PairsOfRow::in_bias,
                                                 [](float& score, float bias) { score += bias; });
    };
    if (Shape::kTakesOptions && task_.bias.data != nullptr) {
      kIsHalf<T> && !task_.bias_is_wide ? add_bias(T{}) : add_bias(float{});
    }
  }

  __device__ void add_step(unsigned stage, const Pairs<Shape>& pairs, const unsigned* marks,
                           int slices) {
    const Visible<kHeld, kStreamed> visible(marks, slices, plan_.marked_rows);
    Squares weights = {};
    compute_scores(weights, stage, pairs);
    visible.fill_hidden(weights, -INFINITY);
    const unsigned own_columns = stage + first_column_ * sizeof(T);
    if constexpr (Shape::kIsForward) {
      weigh(weights);
      if (Shape::kTakesOptions && task_.dropout.seed != nullptr) {
        const auto dropped = pairs.dropped(task_);
        for_each(weights, [&](float& weight, int n, int slice, int column) {
          weight *= dropped.factor(n, slice, column);
        });
      }
      Rows::add_rows(sums_, weights, own_columns + kSecond);
    } else {
      add_gradients(weights, visible, stage, own_columns, pairs);
    }
  }

  // The online softmax: scores become powers, relative to their row's largest so far.
  __device__ void weigh(Squares& scores) {
    const float factor = unit() * kLog2E;
    float most[2 * kHeld];
    float shifts[2 * kHeld];
    bool has_risen = false;
    SPARSE_UNROLL
    for (int n = 0; n < 2 * kHeld; ++n) {
      most[n] = shifts_[n];
    }
    for_each(scores, [&](float score, int n, int, int) { most[n] = fmaxf(most[n], score); });
    SPARSE_UNROLL
    for (int n = 0; n < 2 * kHeld; ++n) {
      most[n] = across_row(most[n], [](float a, float b) { return fmaxf(a, b); });
      shifts[n] = most[n] == -INFINITY ? 0 : most[n];
      has_risen = has_risen || most[n] != shifts_[n];
    }
    if (has_risen) {
      SPARSE_UNROLL
      for (int n = 0; n < 2 * kHeld; ++n) {
        const float fading = power_of_two((shifts_[n] - shifts[n]) * factor);
        shifts_[n] = most[n];
        totals_[n] *= fading;
        SPARSE_UNROLL
        for (int m = 0; m < Shape::kColumns / 4; ++m) {
          sums_[n / 2][m / 2][n % 2 * 2 + m % 2] *= fading;
        }
      }
    }
    for_each(scores, [&](float& score, int n, int, int) {
      totals_[n] += score = power_of_two((score - shifts[n]) * factor);
    });
  }

  __device__ void add_gradients(Squares& weights, const Visible<kHeld, kStreamed>& visible,
                                unsigned stage, unsigned own_columns, const Pairs<Shape>& pairs) {
    // A query's log sum, or its delta.
    const auto of_query = [&](const float* array, const float* held, int n, int slice, int column) {
      return kByKeys ? array[pairs.streamed_row(slice, column)] : held[n];
    };
    const float scale = unit();
    Squares grads = {};
    Rows::add_dots(grads, held_rows() + kHeld * Rows::kBytes, stage + kSecond);
    const auto dropped = pairs.dropped(task_);
    const auto differentiate = [&](const auto& slope_at) {
      for_each(grads, [&](float& grad, int n, int slice, int column) {
        float& weight = element_of(weights, n, slice, column);
        const float probability = power_of_two(
            (weight * scale - of_query(log_sums_, shifts_, n, slice, column)) * kLog2E);
        const float factor = dropped.factor(n, slice, column);
        grad = probability * slope_at(weight) *
               (grad * factor - of_query(deltas_, totals_, n, slice, column));
        weight = probability * factor;
      });
    };
    if (has_cap()) {  // There is no bias then. A hidden pair's slope comes out as 0.
      const float reciprocal = 1 / static_cast<float>(task_.softcap);
      differentiate(
          [=](float score) { return fmaxf(1 - score * reciprocal * score * reciprocal, 0); });
    } else {
      differentiate([](float) { return 1.0F; });
    }
    if (const Matrices& bias = gradients_.bias; !kByKeys && bias.data != nullptr) {
      visible.fill_hidden(grads, 0);  // No other thread has the pairs that are left.
      return pairs.template with_bias<float>(grads, bias, &PairsOfRow::in_bias_gradient,
                                             [](float grad, float& sum) {
                                               if (grad != 0) {
                                                 sum += grad;
                                               }
                                             });
    }
    Rows::add_rows(sums_, grads, own_columns);
    if constexpr (kByKeys) {
      Rows::add_rows(value_sums_, weights, own_columns + kSecond);
    }
  }

  template <class Out>
  __device__ void store_row(void* rows, int64_t row, int64_t width, const Sums& sums, int n,
                            float factor) const {
    const int room = rows == nullptr ? 0 : static_cast<int>(width) - first_column_;
    auto* pairs =
        reinterpret_cast<Bundle<Out, 2>*>(static_cast<Out*>(rows) + row * width + first_column_);
    bool has_nan = false;
    SPARSE_UNROLL
    for (int j = 0; j < Shape::kColumns / 8; ++j) {
      const float first = sums[n / 2][j][n % 2 * 2] * factor;
      const float second = sums[n / 2][j][n % 2 * 2 + 1] * factor;
      if (column_of(j, 0) < room) {
        pairs[column_of(j, 0) / 2] = {{Out(first), Out(second)}};
        has_nan = has_nan || std::isnan(first) || std::isnan(second);
      }
    }
    if (has_nan) {
      atomicOr(plan_.has_nan, 1U);
    }
  }

  const AttentionTask& task_;
  const AttentionGradients& gradients_;
  const AttentionPlan& plan_;
  int line_;
  int first_place_;  // Among the line's rows.
  int first_column_;
  const float* log_sums_ = nullptr;  // Of the streamed queries.
  const float* deltas_ = nullptr;
  Sums sums_ = {};
  Sums value_sums_ = {};
  // Forward, each row's largest score and this lane's part of its total. Backward, the log sums and
  // the deltas of held queries.
  float shifts_[2 * kHeld];
  float totals_[2 * kHeld] = {};
};

}  // namespace sparse_ext::cuda
