// Attention with a running softmax, and its backward pass, which computes the scores again.
#include <cmath>

#include "cpu/attention/tile.h"
#include "cpu/kernels.h"
#include "cpu/runtime/executor.h"

namespace sparse_ext::cpu {
namespace {

// Calls f(worker, i) for each i in [0, count). A thread takes a few at a time.
template <class MakeWorker, class F>
void for_each_unit(int64_t count, double unit_cost, const MakeWorker& make_worker, const F& f) {
  const auto threads = static_cast<int>(
      smaller<int64_t>(threads_for(unit_cost * static_cast<double>(count)), count));
  const auto together = static_cast<int64_t>(1 + 4000 / (unit_cost + 1));
  on_threads_with_own_tasks(threads, ceil_div(count, together), [&](const auto& for_each_task) {
    auto worker = make_worker();
    for_each_task([&](int64_t first) {
      for (int64_t i = first * together; i < smaller((first + 1) * together, count); ++i) {
        f(worker, i);
      }
    });
  });
}

// A state has a row of the largest scores, a row of the sums, and then the results as columns.
template <class Stored>
class Forward {
  using T = Accumulator<Stored>;

 public:
  explicit Forward(const AttentionTask& task) : task_(task), work_(task) {}

  T* own_state(int64_t size) { return state_.reserve(size); }

  void attend(const QueryTile& tile, Range entries, T* state) {
    work_.start(tile);
    const int64_t stride = work_.stride();
    std::fill_n(state, stride, -TileWork<Stored>::kInfinity);
    std::fill_n(state + stride, (1 + task_.value_depth) * stride, T{});
    work_.for_each_chunk(entries, {0, task_.keys}, [&] {
      const auto value_rows = work_.rows_of(task_.v, task_.value_depth, values_);
      work_.compute_scores(work_.rows_of(task_.k, task_.depth, keys_), value_rows);
      simd::arithmetic<T>().advance_softmax(work_.score_tile(), state, state + stride,
                                            state + 2 * stride, task_.value_depth);
      work_.scale_pairs(work_.scores(), work_.dropout_factors());
      work_.accumulate(value_rows, work_.scores(), task_.value_depth, state + 2 * stride);
    });
  }

  // Makes the first of some states, which are `size` apart, that of all their keys.
  void join(const QueryTile& tile, T* states, int64_t count, int64_t size) {
    work_.start(tile);
    const int64_t stride = work_.stride();
    for (const T* other = states + size; other < states + count * size; other += size) {
      for (int64_t query = 0; query < tile.size(); ++query) {
        const T largest = larger(states[query], other[query]);
        const T shift = std::isinf(largest) ? 0 : largest;
        const T own_share = std::exp(std::exchange(states[query], largest) - shift);
        const T other_share = std::exp(other[query] - shift);
        const auto mix = [&](int64_t i) {
          states[i] = states[i] * own_share + other[i] * other_share;
        };
        mix(stride + query);
        const auto results = work_.array(states + 2 * stride, task_.value_depth, query);
        for (int64_t row = 0; row < task_.value_depth; ++row) {
          mix(results.data - states + row * results.row_stride);
        }
      }
    }
  }

  void finish(const QueryTile& tile, T* state) const {
    const int64_t stride = work_.stride();
    T* sums = state + stride;
    work_.for_each_item([&](int64_t item, int64_t first) {
      T* log_sums = static_cast<T*>(task_.log_sums) + work_.first_row(item) - first;
      for (int64_t i = first; i < first + tile.rows.size(); ++i) {
        const RowEnd<T> end = task_.end_of_row(item, state[i], sums[i]);
        log_sums[i] = end.log_sum;
        sums[i] = end.factor;
      }
    });
    work_.scale_columns(sums + stride, task_.value_depth, sums);
    work_.store_columns(sums + stride, task_.value_depth);
  }

 private:
  const AttentionTask& task_;
  TileWork<Stored> work_;
  Scratch<T> keys_;
  Scratch<T> values_;
  Scratch<T> state_;
};

// A few tiles with long lines, as in decoding, are cut into segments. The sizes alone decide.
template <class Stored>
void run_forward(const AttentionTask& task) {
  constexpr int64_t kEnoughUnits = 64;
  constexpr int64_t kSegmentKeys = 512;
  const Tiling tiling(task);
  const int64_t keys = task.pattern.nse * task.block_columns / task.pattern.all_lines();
  const int64_t segments =
      larger<int64_t>(smaller(keys / kSegmentKeys, kEnoughUnits / tiling.count()), 1);
  const int64_t size = (2 + task.value_depth) * TileWork<Stored>::stride_for(tiling.most_queries());
  const Scratch<Accumulator<Stored>> states(segments > 1 ? tiling.count() * segments * size : 0);
  for_each_unit(
      tiling.count() * segments, cost_of_a_tile(task, tiling) / static_cast<double>(segments),
      [&] { return Forward<Stored>(task); },
      [&](Forward<Stored>& worker, int64_t unit) {
        const QueryTile tile = tiling[unit / segments];
        const auto bound = [&](int64_t segment) {
          return tile.entries.begin + part_begin(tile.entries.size(), segments, segment);
        };
        auto* state = segments > 1 ? states.data() + unit * size : worker.own_state(size);
        if (tile.size() > 0) {
          worker.attend(tile, {bound(unit % segments), bound(unit % segments + 1)}, state);
        }
        if (tile.size() > 0 && segments == 1) {
          worker.finish(tile, state);
        }
      });
  for (int64_t i = 0; segments > 1 && i < tiling.count(); ++i) {
    if (const QueryTile tile = tiling[i]; tile.size() > 0) {
      Forward<Stored> worker(task);
      worker.join(tile, states.data() + i * segments * size, segments, size);
      worker.finish(tile, states.data() + i * segments * size);
    }
  }
}

struct Wanted {
  bool queries = false;
  bool keys = false;  // And values.
  bool bias = false;  // Never with the others.
};

// Every gradient gets its terms in the order of the tiles and their keys, however they are shared
// out.
template <class Stored>
class Backward {
  using T = Accumulator<Stored>;

 public:
  Backward(const AttentionTask& task, const AttentionGradients& gradients)
      : task_(task),
        gradients_(gradients),
        work_(task),
        grads_(kChunkKeys * kMostQueries),
        slopes_(task.softcap != 0 ? kChunkKeys * kMostQueries : 0) {}

  void run(QueryTile tile, Range keys, Wanted wanted) {
    const auto entry_of = [&](int64_t column) {
      return first_at_least(task_.pattern.plain, tile.entries.begin, tile.entries.end, column);
    };
    tile.entries = {entry_of(keys.begin / task_.block_columns),
                    entry_of(ceil_div(keys.end, task_.block_columns))};
    if (tile.size() == 0 || (tile.entries.size() <= 0 && !wanted.queries)) {
      return;
    }
    start(tile, wanted);
    const int64_t size = task_.depth * work_.stride();
    T* sums = sums_.reserve(size + 1);
    std::fill_n(sums, size, T{});
    work_.for_each_chunk(tile.entries, keys, [&] {
      const auto key_rows = work_.rows_of(task_.k, task_.depth, keys_);
      differentiate_scores(key_rows);
      work_.scale_pairs(grads_.data(), wanted.bias ? nullptr : slopes_.data());
      if (wanted.queries) {
        work_.accumulate(key_rows, grads_.data(), task_.depth, sums);
      }
      if (wanted.keys) {
        add_to(gradients_.k, tile, grads_.data(), query_rows_.data(), task_.depth);
        add_to(gradients_.v, tile, work_.scores(), grad_rows_.data(), task_.value_depth);
      }
      if (const Matrices& bias = gradients_.bias; wanted.bias) {
        work_.for_each_pair(bias.start, bias.row_stride, bias.column_stride,
                            [&](int64_t i, int64_t offset) {
                              static_cast<T*>(bias.data)[offset] += grads_.data()[i];
                            });
      }
    });
    if (wanted.queries) {
      std::for_each(sums, sums + size, [&](T& sum) { sum *= static_cast<T>(task_.scale); });
      work_.store_columns(sums, task_.depth);
    }
  }

 private:
  void start(const QueryTile& tile, Wanted wanted) {
    work_.start(tile);
    work_.load_columns(gradients_.grad, task_.value_depth, grad_columns_);
    std::fill_n(log_sums_, work_.stride(), TileWork<Stored>::kInfinity);
    std::fill_n(deltas_, work_.stride(), T{});
    work_.for_each_item([&](int64_t item, int64_t first) {
      const int64_t row = work_.first_row(item);
      std::copy_n(static_cast<const T*>(task_.log_sums) + row, tile.rows.size(), log_sums_ + first);
      std::copy_n(static_cast<const T*>(gradients_.deltas) + row, tile.rows.size(),
                  deltas_ + first);
    });
    const auto as_rows = [&](const T* columns, int64_t width, Scratch<T>& rows) {
      simd::arithmetic<T>().widen(work_.array(columns, width).transposed(),
                                  {rows.reserve(tile.size() * width + 1), width, 1}, tile.size(),
                                  width);
    };
    if (wanted.keys) {
      as_rows(work_.queries(), task_.depth, query_rows_);
      as_rows(grad_columns_.data(), task_.value_depth, grad_rows_);
    }
  }

  // Leaves the weights of the values in place of the scores, and the scores' gradient in `grads_`.
  void differentiate_scores(simd::Tile<const T> key_rows) {
    const auto value_rows = work_.rows_of(task_.v, task_.value_depth, values_);
    work_.compute_scores(key_rows, value_rows, slopes_.data());
    work_.multiply(value_rows, grad_columns_.data(), task_.value_depth, grads_.data());
    const T* factors = work_.dropout_factors();
    work_.scale_pairs(grads_.data(), factors);
    simd::arithmetic<T>().differentiate_softmax(work_.score_tile(), log_sums_, deltas_,
                                                grads_.data());
    work_.scale_pairs(work_.scores(), factors);
  }

  void add_to(void* gradient, const QueryTile& tile, const T* weights, const T* rows,
              int64_t width) const {
    const int64_t first_key = tile.items.begin / task_.members * task_.keys;
    const auto all = work_.array(weights, work_.keys());
    work_.for_each_stretch([&](int64_t first, Range keys) {
      if (gradient != nullptr) {
        simd::arithmetic<T>().multiply_dense(
            {{weights + first * all.row_stride, all.row_stride, all.column_stride},
             rows,
             width,
             static_cast<T*>(gradient) + (first_key + keys.begin) * width,
             width,
             keys.size(),
             width,
             tile.size(),
             /*adds=*/true});
      }
    });
  }

  const AttentionTask& task_;
  const AttentionGradients& gradients_;
  TileWork<Stored> work_;
  Scratch<T> grads_;
  Scratch<T> slopes_;  // Null without a cap.
  Scratch<T> grad_columns_;
  Scratch<T> grad_rows_;
  Scratch<T> query_rows_;
  Scratch<T> keys_;
  Scratch<T> values_;
  Scratch<T> sums_;
  T log_sums_[kMostQueries] = {};
  T deltas_[kMostQueries] = {};
};

// A thread that has all of a key's tiles gets every gradient from one pass. With too few such runs,
// threads share the queries in one pass and the keys in another.
template <class Stored>
void run_backward(const AttentionTask& task, const AttentionGradients& gradients) {
  const Tiling tiling(task);
  const double tile_cost = 2.5 * cost_of_a_tile(task, tiling);
  const int64_t threads = threads_for(tile_cost * static_cast<double>(tiling.count()));
  const auto pass = [&](int64_t runs, int64_t key_parts, Wanted wanted) {
    const int64_t tiles = tiling.count() / runs;
    for_each_unit(
        runs * key_parts, tile_cost * static_cast<double>(tiles) / static_cast<double>(key_parts),
        [&] { return Backward<Stored>(task, gradients); },
        [&](Backward<Stored>& worker, int64_t unit) {
          const Range keys{part_begin(task.keys, key_parts, unit % key_parts),
                           part_begin(task.keys, key_parts, unit % key_parts + 1)};
          for (int64_t i = unit / key_parts * tiles; i < (unit / key_parts + 1) * tiles; ++i) {
            worker.run(tiling[i], keys, wanted);
          }
        });
  };
  const int64_t owners = task.matrix.count / task.members;
  const bool has_queries = task.out != nullptr;
  const bool has_keys = gradients.k != nullptr || gradients.v != nullptr;
  const bool is_one_pass = has_keys && round_up(owners, threads) * 5 <= owners * 7;
  const int64_t most_parts = ceil_div(task.keys, kChunkKeys);
  if (has_keys) {
    pass(owners, is_one_pass ? 1 : smaller(ceil_div(4 * threads, owners), most_parts),
         {.queries = has_queries && is_one_pass, .keys = true});
  }
  if (has_queries && !is_one_pass) {
    pass(tiling.count(), 1, {.queries = true});
  }
  if (gradients.bias.data != nullptr) {
    pass(1, smaller(threads == 1 ? 1 : 4 * threads, most_parts), {.bias = true});
  }
}

void forward(Stream, const AttentionTask& task) {
  with_real(task.element, [&](auto stored) { run_forward<decltype(stored)>(task); });
}

void backward(Stream, const AttentionTask& task, const AttentionGradients& gradients) {
  with_real(task.element, [&](auto stored) { run_backward<decltype(stored)>(task, gradients); });
}

}  // namespace

AttentionKernels attention_kernels() {
  return {.wants_transpose = false,
          .forward = forward,
          .backward = backward,
          .dropout = write_dropout<Executor>};
}

}  // namespace sparse_ext::cpu
