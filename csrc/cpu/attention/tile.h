// A tile of queries that see the same blocks of a mask, and the keys there, a chunk at a time.
#pragma once

#include <algorithm>
#include <cstring>
#include <functional>
#include <limits>

#include "core/attention.h"
#include "cpu/runtime/operands.h"

namespace sparse_ext::cpu {

constexpr int64_t kMostQueries = 64;
constexpr int64_t kChunkKeys = 64;

// Some rows of one line of the mask, in some items of a group. Query i is row i % rows of item i /
// rows.
struct QueryTile {
  Range items;
  Range rows;
  Range entries;

  int64_t size() const { return items.size() * rows.size(); }
};

// Numbers the tiles, by their items first.
class Tiling {
 public:
  explicit Tiling(const AttentionTask& task) : task_(task) {
    const int64_t rows = smaller(task.block_rows, task.queries);
    rows_ = ceil_div(rows, ceil_div(rows, kMostQueries));
    items_ = smaller(task.group, kMostQueries / rows_);
    per_line_ = ceil_div(rows, rows_);
    per_items_ = per_line_ * ceil_div(task.queries, task.block_rows);
    per_group_ = per_items_ * ceil_div(task.group, items_);
  }

  int64_t count() const { return task_.matrix.count / task_.group * per_group_; }
  int64_t most_queries() const { return rows_ * items_; }

  // It may have no rows.
  QueryTile operator[](int64_t i) const {
    const int64_t group = i / per_group_ * task_.group;
    const int64_t item = group + i % per_group_ / per_items_ * items_;
    const int64_t line = i % per_items_ / per_line_;
    const int64_t end = smaller((line + 1) * task_.block_rows, task_.queries);
    const int64_t row = smaller(line * task_.block_rows + i % per_line_ * rows_, end);
    return {{item, smaller(item + items_, group + task_.group)},
            {row, smaller(row + rows_, end)},
            task_.pattern.checked_line(task_.matrix(item) * task_.pattern.lines + line)};
  }

 private:
  const AttentionTask& task_;
  int64_t rows_;
  int64_t items_;
  int64_t per_line_;
  int64_t per_items_;
  int64_t per_group_;
};

// One thread's work on one tile after another. An array has a column for each of `stride()`
// queries, of which those past the tile's are zeros. It is row-major, unless queries are few.
template <class Stored>
class TileWork {
 public:
  using T = Accumulator<Stored>;
  static constexpr T kInfinity = std::numeric_limits<T>::infinity();

  // Neighbouring keys, from place `first` of the chunk on.
  struct Run {
    int64_t first;
    Range keys;
    int64_t entry;
  };

  explicit TileWork(const AttentionTask& task)
      : task_(task), scores_(kChunkKeys * kMostQueries), factors_(kChunkKeys * kMostQueries) {}

  // They would leave lanes empty, or give each load one use.
  static bool are_few(int64_t queries) { return queries <= simd::arithmetic<T>().lanes; }

  static int64_t stride_for(int64_t queries) {
    return are_few(queries) ? queries : round_up(queries, simd::arithmetic<T>().lanes);
  }

  void start(const QueryTile& tile) {
    tile_ = tile;
    stride_ = stride_for(tile.size());
    is_by_queries_ = are_few(tile.size());
    load_columns(task_.q, task_.depth, queries_);
    simd::arithmetic<T>().scale_or_fill(queries_.data(), task_.depth * stride_,
                                        static_cast<T>(task_.scale), nullptr, T{});
  }

  int64_t stride() const { return stride_; }
  int64_t keys() const { return keys_; }
  T* scores() const { return scores_.data(); }
  simd::ScoreTile<T> score_tile() const { return {scores(), keys_, stride_, is_by_queries_}; }
  const T* queries() const { return queries_.data(); }

  // An array of `height` rows, from column `query` on.
  template <class Number>
  simd::Tile<Number> array(Number* data, int64_t height, int64_t query = 0) const {
    return is_by_queries_ ? simd::Tile<Number>{data + query * height, 1, height}
                          : simd::Tile<Number>{data + query, stride_, 1};
  }

  // Calls f(item, its first query) for each item.
  template <class F>
  void for_each_item(const F& f) const {
    for (int64_t item = tile_.items.begin; item < tile_.items.end; ++item) {
      f(item, (item - tile_.items.begin) * tile_.rows.size());
    }
  }

  // Where the tile's first row of an item is among all rows of all items.
  int64_t first_row(int64_t item) const {
    return task_.number(item) * task_.queries + tile_.rows.begin;
  }

  // The tile's rows of an operand, as columns.
  T* load_columns(const Matrices& operand, int64_t width, Scratch<T>& to) const {
    T* columns = to.reserve(larger<int64_t>(width, 1) * stride_);
    std::fill_n(columns, stride_ > tile_.size() ? width * stride_ : 0, T{});
    for_each_item([&](int64_t item, int64_t first) {
      simd::arithmetic<Stored>().widen(tile_at<const Stored>(operand, item, tile_.rows.begin, 0),
                                       array(columns, width, first).transposed(), tile_.rows.size(),
                                       width);
    });
    return columns;
  }

  // The way back, into the task's `out`.
  void store_columns(const T* columns, int64_t width) const {
    for_each_item([&](int64_t item, int64_t first) {
      simd::arithmetic<Stored>().narrow(
          array(columns, width, first).transposed(),
          {static_cast<Stored*>(task_.out) + first_row(item) * width, width, 1}, tile_.rows.size(),
          width);
    });
  }

  // Calls f() for each chunk of those keys of `entries` that are `wanted`.
  template <class F>
  void for_each_chunk(Range entries, Range wanted, const F& f) {
    const int64_t side = task_.block_columns;
    wanted.end = smaller(wanted.end, task_.is_causal ? tile_.rows.end : INT64_MAX);
    keys_ = run_count_ = 0;
    for (int64_t entry = entries.begin; entry < entries.end; ++entry) {
      const int64_t corner = task_.pattern.checked_plain(entry) * side;
      const int64_t end = smaller(corner + side, wanted.end);
      // A chunk that is long enough ends at a gap, and so is read in place.
      if (2 * keys_ >= kChunkKeys &&
          runs_[0].keys.begin + keys_ == runs_[run_count_ - 1].keys.end &&
          runs_[run_count_ - 1].keys.end != corner) {
        f();
        keys_ = run_count_ = 0;
      }
      for (int64_t key = larger(corner, wanted.begin); key < end;) {
        const int64_t count = smaller(end - key, kChunkKeys - keys_);
        runs_[run_count_++] = {keys_, {key, key + count}, entry};
        key += count;
        if ((keys_ += count) == kChunkKeys) {
          f();
          keys_ = run_count_ = 0;
        }
      }
    }
    if (keys_ > 0) {
      f();
    }
  }

  // Calls f(first, keys) for each longest stretch of neighbouring keys in the chunk.
  template <class F>
  void for_each_stretch(const F& f) const {
    for (int64_t i = 0; i < run_count_;) {
      Run run = runs_[i];
      while (++i < run_count_ && runs_[i].keys.begin == run.keys.end) {
        run.keys.end = runs_[i].keys.end;
      }
      f(run.first, run.keys);
    }
  }

  // The chunk's keys or values, in place if they can be read so.
  simd::Tile<const T> rows_of(const Matrices& operand, int64_t width, Scratch<T>& copy) const {
    simd::Tile<const T> rows{copy.reserve(kChunkKeys * width), width, 1};
    const auto all = tile_at<const Stored>(operand, tile_.items.begin, 0, 0);
    for_each_stretch([&](int64_t first, Range keys) {
      const Stored* source = all.data + keys.begin * all.row_stride;
      if (keys.size() == keys_ && is_usable_in_place<Stored>(operand, width)) {
        rows = {reinterpret_cast<const T*>(source), all.row_stride, 1};
      } else {
        simd::arithmetic<Stored>().widen({source, all.row_stride, all.column_stride},
                                         {copy.data() + first * width, width, 1}, keys.size(),
                                         width);
      }
    });
    return rows;
  }

  // out = rows @ columns. With few queries memory bounds the work, so `upcoming` is asked for.
  void multiply(simd::Tile<const T> rows, const T* columns, int64_t width, T* out,
                simd::Tile<const T> upcoming = {}) const {
    if (is_by_queries_) {
      simd::arithmetic<T>().multiply_rows({rows, keys_, columns, stride_, width, out, upcoming,
                                           upcoming.data != nullptr ? task_.value_depth : 0});
    } else {
      simd::arithmetic<T>().multiply_dense(
          {rows, columns, stride_, out, stride_, keys_, stride_, width, /*adds=*/false});
    }
  }

  // columns += rows^T @ weights
  void accumulate(simd::Tile<const T> rows, const T* weights, int64_t width, T* columns) const {
    using Product = simd::DenseProduct<T>;
    simd::arithmetic<T>().multiply_dense(is_by_queries_ ? Product{{weights, keys_, 1},
                                                                  rows.data,
                                                                  rows.row_stride,
                                                                  columns,
                                                                  width,
                                                                  stride_,
                                                                  width,
                                                                  keys_,
                                                                  /*adds=*/true}
                                                        : Product{rows.transposed(), weights,
                                                                  stride_, columns, stride_, width,
                                                                  stride_, keys_, /*adds=*/true});
  }

  // Calls f(place in the scores, offset in `matrices`) for each of the chunk's pairs.
  template <class F>
  void for_each_pair(const IndexMap& starts, int64_t row_stride, int64_t column_stride,
                     const F& f) const {
    const auto steps = array(scores(), keys_);
    for_each_item([&](int64_t item, int64_t first_query) {
      const int64_t corner = starts(item) + tile_.rows.begin * row_stride;
      for_each_stretch([&](int64_t first, Range keys) {
        for (int64_t row = 0; row < tile_.rows.size(); ++row) {
          for (int64_t key = 0; key < keys.size(); ++key) {
            f((first + key) * steps.row_stride + (first_query + row) * steps.column_stride,
              corner + row * row_stride + (keys.begin + key) * column_stride);
          }
        }
      });
    });
  }

  // With the cap and the bias, and -infinity for what is hidden. `slopes` gets the cap's
  // derivatives.
  void compute_scores(simd::Tile<const T> key_rows, simd::Tile<const T> value_rows,
                      T* slopes = nullptr) const {
    multiply(key_rows, queries(), task_.depth, scores(), value_rows);
    if (task_.softcap != 0) {
      simd::arithmetic<T>().cap_scores(scores(), keys_ * stride_, static_cast<T>(task_.softcap),
                                       slopes);
    }
    if (const Matrices& bias = task_.bias; bias.data != nullptr) {
      for_each_pair(bias.start, bias.row_stride, bias.column_stride,
                    [&](int64_t i, int64_t offset) {
                      scores()[i] += task_.template bias_at<Stored>(offset);
                    });
    }
    for (int64_t i = 0; i < run_count_; ++i) {
      if (!is_all_visible(runs_[i])) {
        hide(runs_[i]);
      }
    }
  }

  // For each pair, what dropout multiplies it by. Null without dropout.
  const T* dropout_factors() const {
    if (task_.dropout.seed == nullptr) {
      return nullptr;
    }
    IndexMap starts = task_.number;
    for (int64_t& stride : starts.stride) {
      stride *= task_.queries * task_.keys;
    }
    std::fill_n(factors_.data(), keys_ * stride_, T{});
    const Dropout dropout = task_.dropout;
    for_each_pair(starts, task_.keys, 1, [&](int64_t i, int64_t position) {
      factors_.data()[i] = static_cast<T>(dropout.keeps(position)) * static_cast<T>(dropout.factor);
    });
    return factors_.data();
  }

  // Multiplies each query's column by its factor.
  void scale_columns(T* __restrict columns, int64_t height, const T* factors) const {
    for (int64_t query = 0; is_by_queries_ && query < stride_; ++query) {
      simd::arithmetic<T>().scale_or_fill(columns + query * height, height, factors[query], nullptr,
                                          T{});
    }
    for (int64_t row = 0; !is_by_queries_ && row < height; ++row, columns += stride_) {
      std::transform(columns, columns + stride_, factors, columns, std::multiplies<>());
    }
  }

  void scale_pairs(T* pairs, const T* factors) const {
    for (int64_t i = 0; factors != nullptr && i < keys_ * stride_; ++i) {
      pairs[i] *= factors[i];
    }
  }

 private:
  const uint8_t* flags_of(const Run& run) const {
    const int64_t* strides = task_.keep_strides;
    return task_.keep + run.entry * strides[0] +
           (task_.block_rows * task_.block_columns == 1
                ? 0
                : tile_.rows.begin % task_.block_rows * strides[1] +
                      run.keys.begin % task_.block_columns * strides[2]);
  }

  bool is_all_visible(const Run& run) const {
    const int64_t* strides = task_.keep_strides;
    if (task_.is_causal && run.keys.end > tile_.rows.begin + 1) {
      return false;
    }
    const uint8_t* flags = flags_of(run);
    const int64_t rows = strides[1] == 0 ? 1 : tile_.rows.size();
    const int64_t columns = strides[2] == 0 ? 1 : run.keys.size();
    if (strides[2] == 1 && strides[1] == columns) {
      return std::memchr(flags, 0, rows * columns) == nullptr;
    }
    uint8_t least = 1;
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = 0; column < columns; ++column) {
        least = smaller(least, flags[row * strides[1] + column * strides[2]]);
      }
    }
    return least != 0;
  }

  // A bit for each of up to 32 flags.
  static uint32_t bits_of(const uint8_t* flags, int64_t stride, int64_t count) {
    constexpr uint64_t kLowBits = 0x7f7f7f7f7f7f7f7f;
    constexpr uint64_t kTopBitsToTopByte = 0x0002040810204081;
    uint64_t bits = 0;
    int64_t i = 0;
    for (; stride == 1 && i + 8 <= count; i += 8) {
      uint64_t bytes = 0;
      std::memcpy(&bytes, flags + i, sizeof(bytes));
      const uint64_t nonzero = (((bytes & kLowBits) + kLowBits) | bytes) & ~kLowBits;
      bits |= nonzero * kTopBitsToTopByte >> 56 << i;
    }
    for (; i < count; ++i) {
      bits |= uint64_t{flags[i * stride] != 0} << i;
    }
    return bits;
  }

  void hide(const Run& run) const {
    constexpr int64_t kWordKeys = 32;
    const int64_t* strides = task_.keep_strides;
    const int64_t rows = tile_.rows.size();
    for (int64_t first = 0; first < run.keys.size(); first += kWordKeys) {
      const uint8_t* flags = flags_of(run) + first * strides[2];
      const int64_t count = smaller(kWordKeys, run.keys.size() - first);
      const int64_t reach = task_.is_causal ? tile_.rows.begin + 1 - run.keys.begin - first : count;
      uint32_t visible[kMostQueries];
      for (int64_t i = 0; i < tile_.size(); ++i) {
        visible[i] = i < rows
                         ? bits_of(flags + i * strides[1], strides[2], smaller(count, reach + i))
                         : visible[i - rows];
      }
      auto own = array(scores(), keys_);
      own.data += (run.first + first) * own.row_stride;
      simd::arithmetic<T>().hide_scores(own, count, tile_.size(), visible);
    }
  }

  const AttentionTask& task_;
  QueryTile tile_{};
  int64_t stride_ = 1;
  bool is_by_queries_ = true;
  Run runs_[kChunkKeys] = {};
  int64_t run_count_ = 0;
  int64_t keys_ = 0;
  Scratch<T> queries_;  // Scaled.
  Scratch<T> scores_;
  Scratch<T> factors_;
};

// Of one tile, on average.
inline double cost_of_a_tile(const AttentionTask& task, const Tiling& tiling) {
  const double keys = static_cast<double>(task.pattern.nse * task.block_columns) /
                      static_cast<double>(task.pattern.all_lines());
  return (keys + 8) *
         static_cast<double>((task.depth + task.value_depth + 16) * (tiling.most_queries() + 4)) /
         32;
}

}  // namespace sparse_ext::cpu
