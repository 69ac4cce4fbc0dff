// Attention on tensor cores. A warp holds 16 queries in registers while the keys and values of
// their line stream through shared memory; for the keys' gradients the two sides change places.
#include "cuda/attention.cuh"
#include "cuda/tile/main_loop.cuh"

namespace sparse_ext::cuda {
namespace {

using Result = AttentionResult;

constexpr int kMostWarps = 4;
constexpr int kStages = 3;
constexpr float kLog2E = 1.4426950408889634F;

template <class T, int kWidth>
using Rows = Panel<T, kWidth, /*kIsAlongDepth=*/false>;
template <int kWidth>
constexpr int kRowsBytes = kWidth* kPanelDepthBytes;

// Sizes that fit an int, from the side whose rows are held.
struct Sides {
  int held;
  int streamed;
  int held_block;
  int streamed_block;
  Divisor slices_per_block;
  Divisor tiles;  // Of one owner.
  int64_t count;
};

// 16 rows of a block of the streamed side.
struct Slice {
  int64_t entry;
  int within;
  int first;  // Past all rows if the line has ended.
};

// Sums for 16 held rows and 16 columns. A lane has sums[j][i] of row i / 2 * 8 + lane / 4 and
// column j * 8 + lane % 4 * 2 + i % 2.
using Square = float[2][4];

__device__ __forceinline__ int row_of(int i) {
  return i / 2 * 8 + lane_index() / 4;
}

__device__ __forceinline__ int column_of(int j, int i) {
  return j * 8 + lane_index() % 4 * 2 + i % 2;
}

// Over the four lanes that share a row.
template <class Combine>
__device__ float across_row(float value, Combine combine) {
  value = combine(value, __shfl_sync(~0U, value, lane_index() ^ 1));
  return combine(value, __shfl_sync(~0U, value, lane_index() ^ 2));
}

template <class T, int kWidth>
class HeldRows {
 public:
  __device__ void load(const Matrices& operand, int64_t item, int first, int size) {
    const T* rows = static_cast<const T*>(operand.data) + operand.start(item);
    SPARSE_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int row = first + row_of(2 * i);
      const auto* pairs = reinterpret_cast<const unsigned*>(rows + row * operand.row_stride);
      SPARSE_UNROLL
      for (int n = 0; n < kWidth / 8; ++n) {
        fragments_[n / 2][n % 2 * 2 + i] = row < size ? pairs[n * 4 + lane_index() % 4] : 0;
      }
    }
  }

  // Their dot products with a slice's rows.
  __device__ void dots(Square& sums, const char* panel, int slice) const {
    using Layout = Rows<T, kWidth>;
    const unsigned own =
        Layout::offset(lane_index() / 16 * 8 + lane_index() % 8, lane_index() / 8 % 2);
    SPARSE_UNROLL
    for (int n = 0; n < kWidth / kFragment; ++n) {
      unsigned right[4];
      load_matrices<false>(right,
                           shared_address(panel) + Layout::moved(own, slice * kFragment, n * 2));
      multiply_fragments<T>(sums[0], fragments_[n], right);
      multiply_fragments<T>(sums[1], fragments_[n], right + 2);
    }
  }

 private:
  unsigned fragments_[kWidth / kFragment][4];
};

template <class T, int kWidth, Result kResult>
class Attender {
  static constexpr bool kByKeys = is_by_keys(kResult);
  static constexpr bool kOfScores =
      kResult == Result::QueryGradient || kResult == Result::KeyGradient;
  using Layout = Rows<T, kWidth>;

 public:
  __device__ Attender(const AttentionTask& task, const AttentionGradients& gradients,
                      const Sides& sides, int64_t item, int first)
      : task_(task), gradients_(gradients), sides_(sides), first_(first) {
    held_.load(kByKeys ? task.k : task.q, item, first, sides.held);
    if constexpr (kOfScores) {
      partners_.load(kByKeys ? task.v : gradients.grad, item, first, sides.held);
    }
  }

  __device__ void add_line(int64_t item) {
    const Compressed& pattern = kByKeys ? gradients_.transposed : task_.pattern;
    const int line = first_ / sides_.held_block;
    Range entries = pattern.checked_line(task_.matrix(item) * pattern.lines + line);
    if (task_.is_causal && kByKeys) {
      entries.begin = first_at_least(pattern.plain, entries.begin, entries.end,
                                     line * sides_.held_block / sides_.streamed_block);
    } else if (task_.is_causal) {
      entries.end = first_at_least(pattern.plain, entries.begin, entries.end,
                                   ceil_div((line + 1) * sides_.held_block, sides_.streamed_block));
    }
    const auto slices = static_cast<int>(entries.size() * sides_.slices_per_block.value());
    const auto slice_at = [&](int number) {
      const Division place = sides_.slices_per_block.split(smaller(number, slices - 1));
      const int64_t entry = entries.begin + place.quotient;
      const int within = static_cast<int>(place.remainder) * kFragment;
      const auto column = static_cast<unsigned>(pattern.plain[entry]);
      // An index that has changed since its check gives no rows.
      const bool has_rows = number < slices && column < pattern.width;
      return Slice{
          entry, within,
          has_rows ? static_cast<int>(column) * sides_.streamed_block + within : sides_.streamed};
    };
    const Matrices& first = kByKeys ? task_.q : task_.k;
    const Matrices& second = kByKeys ? gradients_.grad : task_.v;
    const T* first_rows = static_cast<const T*>(first.data) + first.start(item);
    const T* second_rows = static_cast<const T*>(second.data) + second.start(item);
    first_row_ = task_.number(item) * task_.queries;
    const auto load = [&](int step, unsigned stage) {
      const int starts[kSlices] = {slice_at(step * kSlices).first,
                                   slice_at(step * kSlices + 1).first};
      const int chunk = static_cast<int>(threadIdx.x % Layout::kChunks);
#pragma unroll 1
      for (int row = static_cast<int>(threadIdx.x / Layout::kChunks); row < kSlices * kFragment;
           row += static_cast<int>(blockDim.x / Layout::kChunks)) {
        const int own = (row < kFragment ? starts[0] : starts[1]) + row % kFragment;
        const unsigned to = stage + Layout::offset(row, chunk);
        const int column = chunk * kPerVector<T>;
        copy_async(to, first_rows + own * first.row_stride + column, own < sides_.streamed);
        copy_async(to + kRowsBytes<kWidth>, second_rows + own * second.row_stride + column,
                   own < sides_.streamed);
      }
    };
    run_stages<kStages, 2 * kRowsBytes<kWidth>>(
        (slices + 1) / kSlices, load, [&](int step, const char* stage) {
          if constexpr (kResult == Result::Output) {
            add_values(slice_at(step * kSlices), slice_at(step * kSlices + 1), stage);
          } else {
#pragma unroll 1
            for (int slice = 0; slice < kSlices; ++slice) {
              add_gradient(slice_at(step * kSlices + slice),
                           stage + slice * kRowsBytes<kWidth> / kSlices);
            }
          }
        });
  }

  __device__ void store(int64_t owner) {
    using Out = std::conditional_t<kByKeys, float, T>;
    void* all = !kByKeys ? task_.out : kOfScores ? gradients_.k : gradients_.v;
    const int64_t first = (kByKeys ? owner * task_.keys : first_row_) + first_;
    SPARSE_UNROLL
    for (int i = 0; i < 4; i += 2) {
      float factor = kOfScores ? static_cast<float>(task_.scale) : 1;
      const bool is_there = first_ + row_of(i) < sides_.held;
      if constexpr (kResult == Result::Output) {
        const float total = across_row(totals_[i / 2], [](float a, float b) { return a + b; });
        factor = total == 0 ? 0 : 1 / total;
        if (is_there && lane_index() % 4 == 0) {
          static_cast<float*>(task_.log_sums)[first + row_of(i)] =
              total == 0 ? INFINITY : largest_[i / 2] / kLog2E + logf(total);
        }
      }
      auto* row =
          reinterpret_cast<Pack<Out, 2>*>(static_cast<Out*>(all) + (first + row_of(i)) * kWidth);
      SPARSE_UNROLL
      for (int j = 0; j < kWidth / 8; ++j) {
        if (is_there) {
          row[column_of(j, 0) / 2] = {{Out(sums_[j][i] * factor), Out(sums_[j][i + 1] * factor)}};
        }
      }
    }
  }

 private:
  // In powers of 2, and -infinity for what is hidden.
  __device__ void compute_scores(Square& scores, Slice slice, const char* stage, int number) const {
    held_.dots(scores, stage, number);
    const int64_t* strides = task_.keep_strides;
    const auto held_stride = static_cast<int>(strides[kByKeys ? 2 : 1]);
    const auto stride = static_cast<int>(strides[kByKeys ? 1 : 2]);
    const uint8_t* flags =
        task_.keep + (kByKeys ? gradients_.order[slice.entry] : slice.entry) * strides[0] +
        ((within_ + row_of(0)) * held_stride + (slice.within + column_of(0, 0)) * stride);
    const float scale = static_cast<float>(task_.scale) * kLog2E;
    const int lead = task_.is_causal ? first_ - slice.first : kByKeys ? -kFragment : kFragment;
    SPARSE_UNROLL
    for (int n = 0; n < 8; ++n) {
      const int j = n / 4;
      const int i = n % 4;
      const int ahead = lead + row_of(i) - column_of(j, i);
      const bool is_allowed = flags[i / 2 * 8 * held_stride + (j * 8 + i % 2) * stride] != 0;
      const bool is_visible = is_allowed && column_of(j, i) < sides_.streamed - slice.first &&
                              (kByKeys ? ahead <= 0 : ahead >= 0);
      scores[j][i] = is_visible ? scores[j][i] * scale : -INFINITY;
    }
  }

  __device__ void add_rows(const Square& weights, const char* panel, int slice) {
    unsigned left[4];
    SPARSE_UNROLL
    for (int n = 0; n < 4; ++n) {
      left[n] = pair_of<T>(weights[n / 2][n % 2 * 2], weights[n / 2][n % 2 * 2 + 1]);
    }
    SPARSE_UNROLL
    for (int n = 0; n < kWidth / kFragment; ++n) {
      unsigned right[4];
      load_fragment<Layout, false>(right, panel, 0, n, slice);
      multiply_fragments<T>(sums_[2 * n], left, right);
      multiply_fragments<T>(sums_[2 * n + 1], left, right + 2);
    }
  }

  __device__ void add_values(Slice first, Slice second, const char* stage) {
    Square scores[kSlices] = {};
    compute_scores(scores[0], first, stage, 0);
    compute_scores(scores[1], second, stage, 1);
    SPARSE_UNROLL
    for (int row = 0; row < 2; ++row) {
      const auto score = [&](int n) -> float& { return scores[n / 4][n / 2 % 2][row * 2 + n % 2]; };
      float most = largest_[row];
      SPARSE_UNROLL
      for (int n = 0; n < 8; ++n) {
        most = fmaxf(most, score(n));
      }
      most = across_row(most, [](float a, float b) { return fmaxf(a, b); });
      const float shift = most == -INFINITY ? 0 : most;
      const float fading = power_of_two(largest_[row] - shift);
      largest_[row] = most;
      totals_[row] *= fading;
      SPARSE_UNROLL
      for (int n = 0; n < 8; ++n) {
        totals_[row] += score(n) = power_of_two(score(n) - shift);
      }
      SPARSE_UNROLL
      for (int n = 0; n < kWidth / 4; ++n) {
        sums_[n / 2][row * 2 + n % 2] *= fading;
      }
    }
    add_rows(scores[0], stage + kRowsBytes<kWidth>, 0);
    add_rows(scores[1], stage + kRowsBytes<kWidth>, 1);
  }

  __device__ void add_gradient(Slice slice, const char* rows) {
    Square weights = {};
    Square grads = {};
    compute_scores(weights, slice, rows, 0);
    if constexpr (kOfScores) {
      partners_.dots(grads, rows + kRowsBytes<kWidth>, 0);
    }
    const float* log_sums = static_cast<const float*>(task_.log_sums) + first_row_;
    const float* deltas = static_cast<const float*>(gradients_.deltas) + first_row_;
    SPARSE_UNROLL
    for (int n = 0; n < 8; ++n) {
      const int query = kByKeys ? smaller(slice.first + column_of(n / 4, n), sides_.streamed - 1)
                                : smaller(first_ + row_of(n % 4), sides_.held - 1);
      float& weight = weights[n / 4][n % 4];
      weight = power_of_two(weight - log_sums[query] * kLog2E);
      if constexpr (kOfScores) {
        weight *= grads[n / 4][n % 4] - deltas[query];
      }
    }
    add_rows(weights, rows + (kOfScores ? 0 : kRowsBytes<kWidth>), 0);
  }

  const AttentionTask& task_;
  const AttentionGradients& gradients_;
  const Sides& sides_;
  int first_;
  int within_ = first_ % sides_.held_block;
  int64_t first_row_ = 0;
  HeldRows<T, kWidth> held_;
  HeldRows<T, kWidth> partners_;  // The rows that the second streamed operand meets.
  float sums_[kWidth / 8][4] = {};
  float largest_[2] = {-INFINITY, -INFINITY};
  float totals_[2] = {};  // This lane's part.
};

template <class T, int kWidth, Result kResult>
__global__ void __launch_bounds__(kMostWarps* kWarp, 1)
    attend_tiles(const __grid_constant__ AttentionTask task,
                 const __grid_constant__ AttentionGradients gradients,
                 const __grid_constant__ Sides sides) {
  if constexpr (kHasTileInstructions) {
    const int64_t members = is_by_keys(kResult) ? task.members : 1;
    for (int64_t i = blockIdx.x; i < sides.count; i += gridDim.x) {
      const Division tile = sides.tiles.split(sides.count - 1 - i);  // Causal lines end longest.
      const auto first = static_cast<int>((tile.remainder * blockDim.x + threadIdx.x) / kWarp);
      Attender<T, kWidth, kResult> attender(task, gradients, sides, tile.quotient * members,
                                            first * kFragment);
#pragma unroll 1
      for (int64_t member = 0; member < members; ++member) {
        attender.add_line(tile.quotient * members + member);
      }
      attender.store(tile.quotient);
    }
  }
}

template <class T, int kWidth>
void launch_attention(Stream stream, Result result, const AttentionTask& task,
                      const AttentionGradients& gradients) {
  const bool by_keys = is_by_keys(result);
  const auto side = [&](bool is_held, int64_t of_queries, int64_t of_keys) {
    return static_cast<int>(is_held == by_keys ? of_keys : of_queries);
  };
  Sides sides{side(true, task.queries, task.keys), side(false, task.queries, task.keys),
              side(true, task.block_rows, task.block_columns),
              side(false, task.block_rows, task.block_columns)};
  const int warps =
      smaller(sides.held_block / kFragment & -(sides.held_block / kFragment), kMostWarps);
  sides.slices_per_block = Divisor(sides.streamed_block / kFragment);
  sides.tiles = Divisor(ceil_div(sides.held, int64_t{warps} * kFragment));
  sides.count = task.matrix.count / (by_keys ? task.members : 1) * sides.tiles.value();
  launch({stream, sides.count, warps * kWarp, size_t{kStages} * 2 * kRowsBytes<kWidth>},
         result == Result::Output          ? attend_tiles<T, kWidth, Result::Output>
         : result == Result::QueryGradient ? attend_tiles<T, kWidth, Result::QueryGradient>
         : result == Result::KeyGradient   ? attend_tiles<T, kWidth, Result::KeyGradient>
                                           : attend_tiles<T, kWidth, Result::ValueGradient>,
         task, gradients, sides);
}

}  // namespace

bool attend_in_tiles(Stream stream, Result result, const AttentionTask& task,
                     const AttentionGradients& gradients) {
  constexpr int64_t kLongest = 1 << 30;
  const auto has_vectors = [](const Matrices& operand) {
    return operand.data == nullptr || has_vector_rows<c10::Half>(operand, 0);
  };
  const bool fits =
      task.element != Element::Float && (task.depth == 64 || task.depth == 128) &&
      task.value_depth == task.depth && task.bias.data == nullptr && task.dropout.seed == nullptr &&
      task.pattern.lines * task.block_rows < kLongest &&
      task.pattern.width * task.block_columns < kLongest &&
      task.block_rows * task.keep_strides[1] + task.block_columns * task.keep_strides[2] <
          kLongest &&
      has_vectors(task.q) && has_vectors(task.k) && has_vectors(task.v) &&
      has_vectors(gradients.grad) &&
      fits_pipelined_tiles(task.element, task.block_rows, task.block_columns);
  const auto with_type = [&](auto stored) {
    using T = decltype(stored);
    (task.depth == 64 ? launch_attention<T, 64> : launch_attention<T, 128>)(stream, result, task,
                                                                            gradients);
  };
  if (fits) {
    task.element == Element::Half ? with_type(c10::Half{}) : with_type(c10::BFloat16{});
  }
  return fits;
}

}  // namespace sparse_ext::cuda
