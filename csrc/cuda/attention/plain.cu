// Attention for any mask, width and dtype. A warp takes one query, or one key. Its lanes each weigh
// a pair, and then share the columns of the rows that they add up.
//
// It skips hidden pairs, so it also serves to compute again the rows in which the tiles left a NaN.
#include <cmath>

#include "cuda/attention/results.cuh"
#include "cuda/executor.cuh"
#include "cuda/group.cuh"
#include "cuda/scratch.h"

namespace sparse_ext::cuda {
namespace {

constexpr int kColumnsPerLane = 4;
constexpr int kColumnsPerWarp = kColumnsPerLane * kWarp;

struct Pair {
  int64_t query;
  int64_t key;
  bool is_visible;
};

// One item of the batch.
template <class Stored>
class Item {
  using T = Accumulator<Stored>;

 public:
  __device__ Item(const AttentionTask& task, const AttentionGradients& gradients, int64_t item)
      : task_(task),
        gradients_(gradients),
        item_(item),
        first_row_(task.number(item) * task.queries) {}

  __device__ int64_t first_row() const { return first_row_; }

  // All lanes call f(pair) together, for the pairs of a query or of a key.
  template <class F>
  __device__ void for_each_pair(bool by_key, int64_t own, int lane, const F& f) const {
    const Compressed& pattern = by_key ? gradients_.transposed : task_.pattern;
    const int64_t own_side = by_key ? task_.block_columns : task_.block_rows;
    const int64_t side = by_key ? task_.block_rows : task_.block_columns;
    const int64_t within = own % own_side;
    const Range entries =
        pattern.checked_line(task_.matrix(item_) * pattern.lines + own / own_side);
#pragma unroll 1
    for (int64_t first = 0; first < entries.size() * side; first += kWarp) {
      Pair pair{0, 0, false};
      if (const int64_t term = first + lane; term < entries.size() * side) {
        const int64_t entry = entries.begin + term / side;
        const int64_t other = pattern.checked_plain(entry) * side + term % side;
        pair = by_key ? Pair{other, own, task_.allows(gradients_.order[entry], term % side, within)}
                      : Pair{own, other, task_.allows(entry, within, term % side)};
        pair.is_visible = pair.is_visible && pair.query < task_.queries && pair.key < task_.keys &&
                          (!task_.is_causal || pair.key <= pair.query);
      }
      f(pair);
    }
  }

  // `slope` gets the derivative of the cap.
  __device__ T score(Pair pair, T& slope) const {
    const Matrices& bias = task_.bias;
    T scaled = dot(task_.q, task_.k, pair, task_.depth) * static_cast<T>(task_.scale);
    slope = 1;
    if (const auto cap = static_cast<T>(task_.softcap); cap != 0) {
      const T tanh = tanh_by(scaled / cap, [](T x) { return std::exp(x); });
      slope = 1 - tanh * tanh;
      scaled = cap * tanh;
    }
    return scaled +
           (bias.data == nullptr ? 0 : task_.bias_at<Stored>(offset(bias, pair.query, pair.key)));
  }

  __device__ T dropout(Pair pair) const {
    const bool is_kept = task_.dropout.seed == nullptr ||
                         task_.dropout.keeps((first_row_ + pair.query) * task_.keys + pair.key);
    return is_kept ? static_cast<T>(task_.dropout.factor) : 0;
  }

  // The value's weight, or the gradient of the bias, or else that of the scaled product.
  __device__ T weight(Pair pair, bool of_value, bool of_bias) const {
    T slope;
    const int64_t row = first_row_ + pair.query;
    const T probability = std::exp(score(pair, slope) - static_cast<const T*>(task_.log_sums)[row]);
    return probability * (of_value || of_bias ? 1 : slope) *
           (of_value ? dropout(pair)
                     : dot(gradients_.grad, task_.v, pair, task_.value_depth) * dropout(pair) -
                           static_cast<const T*>(gradients_.deltas)[row]);
  }

  __device__ int64_t offset(const Matrices& operand, int64_t row, int64_t column) const {
    return operand.start(item_) + row * operand.row_stride + column * operand.column_stride;
  }

  // Adds each lane's row of `operand`, times its weight. A negative row is none.
  __device__ void add_rows(const Group& warp, const Matrices& operand, int64_t row, T weight,
                           Range columns, T (&sums)[kColumnsPerLane]) const {
    const Stored* first = static_cast<const Stored*>(operand.data) + operand.start(item_);
    for (unsigned lanes = __ballot_sync(~0U, row >= 0 ? 1 : 0); lanes != 0; lanes &= lanes - 1) {
      const int lane = __ffs(static_cast<int>(lanes)) - 1;
      const Stored* from = first + warp.from_lane(row, lane) * operand.row_stride;
      const T factor = warp.from_lane(weight, lane);
      SPARSE_UNROLL
      for (int i = 0; i < kColumnsPerLane; ++i) {
        if (const int64_t column = columns.begin + i * kWarp; column < columns.end) {
          sums[i] += factor * static_cast<T>(from[column * operand.column_stride]);
        }
      }
    }
  }

 private:
  __device__ T dot(const Matrices& by_query, const Matrices& by_key, Pair pair,
                   int64_t width) const {
    const Stored* a = static_cast<const Stored*>(by_query.data) + offset(by_query, pair.query, 0);
    const Stored* b = static_cast<const Stored*>(by_key.data) + offset(by_key, pair.key, 0);
    T sum = 0;
#pragma unroll 2
    for (int64_t i = 0; i < width; ++i) {
      sum += static_cast<T>(a[i * by_query.column_stride]) *
             static_cast<T>(b[i * by_key.column_stride]);
    }
    return sum;
  }

  const AttentionTask& task_;
  const AttentionGradients& gradients_;
  int64_t item_;
  int64_t first_row_;
};

// A warp's work: some columns of one row of one owner's matrix.
struct Place {
  int64_t owner;
  int64_t row;
  Range columns;  // Every 32nd is the lane's.
};

struct Places {
  Places(int64_t owners, int64_t rows_of_each, int64_t row_width, const unsigned* tiles_left_nan)
      : has_nan(tiles_left_nan),
        rows(rows_of_each),
        pieces(ceil_div(row_width, kColumnsPerWarp)),
        width(row_width),
        count(owners * rows_of_each * pieces.value()) {}

  __device__ Place at(int64_t i, int lane) const {
    const Division piece = pieces.split(i);
    const Division row = rows.split(piece.quotient);
    return {row.quotient, row.remainder, {piece.remainder * kColumnsPerWarp + lane, width}};
  }

  __device__ int64_t count_to_visit() const {
    return has_nan == nullptr || *has_nan != 0 ? count : 0;
  }

  // Whether the tiles have left these columns of a row as they should be.
  template <class Out>
  __device__ bool is_done(const void* results, int64_t row, Range columns) const {
    bool is_nan = has_nan == nullptr;
    for (int i = 0; i < kColumnsPerLane && !is_nan; ++i) {
      const int64_t column = columns.begin + i * kWarp;
      is_nan = column < width && std::isnan(static_cast<Accumulator<Out>>(
                                     static_cast<const Out*>(results)[row * width + column]));
    }
    return __ballot_sync(~0U, is_nan ? 1 : 0) == 0;
  }

  const unsigned* has_nan;  // Null if no tiles ran.
  Divisor rows;
  Divisor pieces;
  int64_t width;
  int64_t count;
};

template <class Out, class T>
__device__ void store_row(void* rows, int64_t row, Range columns, const T (&sums)[kColumnsPerLane],
                          T factor) {
  SPARSE_UNROLL
  for (int i = 0; i < kColumnsPerLane; ++i) {
    if (const int64_t column = columns.begin + i * kWarp; column < columns.end) {
      static_cast<Out*>(rows)[row * columns.end + column] = static_cast<Out>(sums[i] * factor);
    }
  }
}

template <class Stored, class T = Accumulator<Stored>>
__global__ void __launch_bounds__(kThreads, 1)
    attend_rows(const __grid_constant__ AttentionTask task,
                const __grid_constant__ AttentionGradients none, Places places) {
  const Group warp(kWarp);
  for (int64_t i = warp.index(); i < places.count_to_visit(); i += warp.count()) {
    const Place at = places.at(i, warp.lane());
    const Item<Stored> item(task, none, at.owner);
    const int64_t row = item.first_row() + at.row;
    if (places.is_done<Stored>(task.out, row, at.columns)) {
      continue;
    }
    T largest = -INFINITY;
    T sum = 0;
    T results[kColumnsPerLane] = {};
    item.for_each_pair(false, at.row, warp.lane(), [&](Pair pair) {
      T slope;
      const T score = pair.is_visible ? item.score(pair, slope) : -INFINITY;
      const T most = warp.reduce(std::fmax(largest, score), [](T a, T b) { return larger(a, b); });
      const T shift = most == -INFINITY ? 0 : most;
      const T power = std::exp(score - shift);
      const T fading = std::exp(largest - shift);
      largest = most;
      sum = sum * fading + warp.sum(power);
      for (T& result : results) {
        result *= fading;
      }
      item.add_rows(warp, task.v, pair.is_visible ? pair.key : -1,
                    pair.is_visible ? power * item.dropout(pair) : 0, at.columns, results);
    });
    const RowEnd<T> end = task.end_of_row(at.owner, largest, sum);
    store_row<Stored>(task.out, row, at.columns, results, end.factor);
    if (at.columns.begin == 0) {
      static_cast<T*>(task.log_sums)[row] = end.log_sum;
    }
  }
}

// A warp adds all terms of its row in order. If a bias has one row, that is all its queries'.
template <class Stored, class T = Accumulator<Stored>>
__global__ void __launch_bounds__(kThreads, 1)
    differentiate_rows(const __grid_constant__ AttentionTask task,
                       const __grid_constant__ AttentionGradients gradients, Places places,
                       AttentionResult result) {
  const Group warp(kWarp);
  const bool by_key = is_by_keys(result);
  const bool of_value = result == AttentionResult::ValueGradient;
  const bool of_bias = result == AttentionResult::BiasGradient;
  const int64_t members = by_key ? task.members : of_bias ? gradients.bias_members : 1;
  const int64_t rows = of_bias && gradients.bias.row_stride == 0 ? task.queries : 1;
  const Matrices& operand = of_value ? gradients.grad : by_key ? task.q : task.k;
  for (int64_t i = warp.index(); i < places.count_to_visit(); i += warp.count()) {
    const Place at = places.at(i, warp.lane());
    void* results = of_value ? gradients.v : by_key ? gradients.k : task.out;
    const int64_t row =
        (by_key ? at.owner * task.keys : task.number(at.owner) * task.queries) + at.row;
    const bool is_wide = by_key && kIsHalf<Stored>;
    if (is_wide ? places.is_done<float>(results, row, at.columns)  // NOLINT(bugprone-branch-clone)
                : places.is_done<Stored>(results, row, at.columns)) {
      continue;
    }
    T sums[kColumnsPerLane] = {};
#pragma unroll 1
    for (int64_t turn = 0; turn < members * rows; ++turn) {
      const int64_t number = at.owner * members + turn / rows;
      const Item<Stored> item(task, gradients, of_bias ? gradients.by_bias(number) : number);
      item.for_each_pair(by_key, at.row + turn % rows, warp.lane(), [&](Pair pair) {
        const T weight = pair.is_visible ? item.weight(pair, of_value, of_bias) : 0;
        if (!of_bias) {
          const int64_t other = by_key ? pair.query : pair.key;
          item.add_rows(warp, operand, pair.is_visible ? other : -1, weight, at.columns, sums);
        } else if (pair.is_visible) {
          const Matrices& bias = gradients.bias;
          static_cast<T*>(bias.data)[item.offset(bias, pair.query, pair.key)] += weight;
        }
      });
      warp.sync();
    }
    const T scale = of_value ? 1 : static_cast<T>(task.scale);
    if (by_key) {
      store_row<T>(results, row, at.columns, sums, scale);
    } else if (!of_bias) {
      store_row<Stored>(results, row, at.columns, sums, scale);
    }
  }
}

// A pass that only looks for NaN is nearly always empty, so it gets few blocks.
Launch launch_for(Stream stream, const Places& places) {
  Launch shape = one_group_each(stream, places.count, kWarp);
  if (places.has_nan != nullptr) {
    shape.blocks = smaller<int64_t>(shape.blocks, 2 * processors());
  }
  return shape;
}

void forward(Stream stream, const AttentionTask& task) {
  const Scratch<unsigned> has_nan(stream, suits_tiles(task, {}) ? 1 : 0);
  if (has_nan.data() != nullptr) {
    attend_in_tiles(stream, AttentionResult::Output, task, {}, has_nan.data());
  }
  const Places places(task.matrix.count, task.queries, task.value_depth, has_nan.data());
  with_real(task.element, [&](auto stored) {
    launch(launch_for(stream, places), attend_rows<decltype(stored)>, task, AttentionGradients{},
           places);
  });
}

void backward(Stream stream, const AttentionTask& task, const AttentionGradients& gradients) {
  using Result = AttentionResult;
  const Scratch<unsigned> has_nan(stream, suits_tiles(task, gradients) ? 1 : 0);
  const auto in_tiles = [&](Result result, bool is_wanted) {
    const bool runs = is_wanted && has_nan.data() != nullptr;
    if (runs) {
      attend_in_tiles(stream, result, task, gradients, has_nan.data());
    }
    return runs;
  };
  const auto by_rows = [&](Result result, const void* out, const Places& places) {
    if (out != nullptr && places.width > 0) {
      with_real(task.element, [&](auto stored) {
        launch(launch_for(stream, places), differentiate_rows<decltype(stored)>, task, gradients,
               places, result);
      });
    }
  };
  const int64_t items = task.matrix.count;
  const int64_t owners = items / task.members;
  in_tiles(Result::QueryGradient, task.out != nullptr);
  by_rows(Result::QueryGradient, task.out, {items, task.queries, task.depth, has_nan.data()});
  in_tiles(Result::KeyGradient, gradients.k != nullptr || gradients.v != nullptr);
  by_rows(Result::KeyGradient, gradients.k, {owners, task.keys, task.depth, has_nan.data()});
  by_rows(Result::ValueGradient, gradients.v,
          {owners, task.keys, task.value_depth, has_nan.data()});
  // In tiles, the threads of all queries would add to a bias that has one row.
  const Matrices& bias = gradients.bias;
  if (!in_tiles(Result::BiasGradient, bias.data != nullptr && bias.row_stride != 0)) {
    by_rows(Result::BiasGradient, bias.data,
            {items / gradients.bias_members, bias.row_stride == 0 ? 1 : task.queries, 1, nullptr});
  }
}

}  // namespace

AttentionKernels attention_kernels() {
  return {.wants_transpose = true,
          .forward = forward,
          .backward = backward,
          .dropout = write_dropout<Executor>};
}

}  // namespace sparse_ext::cuda
