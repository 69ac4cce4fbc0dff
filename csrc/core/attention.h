// Attention that stores no score. Its kernels check the bounds of the indices that they read.
#pragma once

#include <cmath>

#include "core/tasks.h"

namespace sparse_ext {

// Which terms dropout keeps follows from a seed and their position, so backward finds them again.
struct Dropout {
  const int64_t* seed = nullptr;  // Null for none.
  uint64_t threshold = 0;         // Of 2^32.
  double factor = 1;

  SPARSE_HD bool keeps(int64_t position) const {  // By SplitMix64.
    uint64_t z =
        static_cast<uint64_t>(*seed) + static_cast<uint64_t>(position) * 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z >> 32 >= threshold;
  }
};

template <class T>
struct RowEnd {
  T factor;  // Of the row's weighted values.
  T log_sum;
};

// tanh(x) / x as a series in x^2, highest power first. It is exact to rounding below kSmallTanh.
template <class T>
constexpr T kSmallTanh = sizeof(T) == 4 ? 0.4 : 0.1;
#define SPARSE_TANH_SERIES \
  { 21844.0 / 6081075, -1382.0 / 155925, 62.0 / 2835, -17.0 / 315, 2.0 / 15, -1.0 / 3, 1 }

// Items are the batch's (query, key, value) triples. Runs of `members` of them share their keys and
// values, and runs of `group` the mask too. A "wide" array has the accumulator's type.
struct AttentionTask {
  Element element = Element::Float;
  Compressed pattern;
  int64_t block_rows = 1;
  int64_t block_columns = 1;
  IndexMap matrix;  // Of the mask, for each item.
  const uint8_t* keep = nullptr;
  int64_t keep_strides[3] = {};  // Of an entry, and of a block's row and column.
  int64_t members = 1;
  int64_t group = 1;

  int64_t queries = 0;
  int64_t keys = 0;
  int64_t depth = 0;
  int64_t value_depth = 0;
  Matrices q;
  Matrices k;
  Matrices v;
  Matrices bias;  // May be null.
  bool bias_is_wide = false;
  double scale = 1;
  double softcap = 0;  // Unless it is 0, a scaled score s becomes softcap * tanh(s / softcap).
  // Wide, or null: a logit for each item, at its `number`, which joins the sum of each row.
  const void* sinks = nullptr;
  bool is_causal = false;
  Dropout dropout;

  // These have a matrix or a vector for each item, at its `number`, without gaps.
  IndexMap number;
  void* out = nullptr;       // The queries' gradient, in backward.
  void* log_sums = nullptr;  // Wide. Infinity for a row with no key.

  SPARSE_HD bool allows(int64_t entry, int64_t row, int64_t column) const {
    return keep[entry * keep_strides[0] + row * keep_strides[1] + column * keep_strides[2]] != 0;
  }

  // `total` is the sum of the row's powers, relative to its `largest` score.
  template <class T>
  SPARSE_HD RowEnd<T> end_of_row(int64_t item, T largest, T total) const {
    T share = 1;
    if (sinks != nullptr) {
      const T sink = static_cast<const T*>(sinks)[number(item)];
      const bool is_largest = sink > largest;
      const T smaller_one = sink == -INFINITY ? 0 : std::exp(-std::fabs(sink - largest));
      share = is_largest ? smaller_one : 1;
      total = total * share + (is_largest ? 1 : smaller_one);
      largest = is_largest ? sink : largest;
    }
    return total == 0 ? RowEnd<T>{0, INFINITY}
                      : RowEnd<T>{share / total, largest + std::log(total)};
  }

  template <class Stored, class T = Accumulator<Stored>>
  SPARSE_HD T bias_at(int64_t offset) const {
    return bias_is_wide ? static_cast<const T*>(bias.data)[offset]
                        : static_cast<T>(static_cast<const Stored*>(bias.data)[offset]);
  }
};

// tanh(x), with `exp_of` for the exponential.
template <class T, class Exp>
SPARSE_HD T tanh_by(T x, const Exp& exp_of) {
  if (std::fabs(x) < kSmallTanh<T>) {
    constexpr T kSeries[] = SPARSE_TANH_SERIES;
    T ratio = 0;
    for (const T term : kSeries) {
      ratio = ratio * (x * x) + term;
    }
    return x * ratio;
  }
  const T size = 2 / (1 + exp_of(-2 * std::fabs(x))) - 1;
  return x < 0 ? -size : size;
}

// What backward has beside that. The gradients here are wide and zeroed, and each may be null.
struct AttentionGradients {
  Matrices grad;
  // Like log_sums: the dot product of a row of `grad` and of the result.
  const void* deltas = nullptr;
  void* k = nullptr;  // For each run of members, without gaps.
  void* v = nullptr;
  Matrices bias;
  // For a device that wants_transpose: the mask by columns, and the items in runs that share a
  // bias.
  Compressed transposed;
  IndexArray order;
  IndexMap by_bias;
  int64_t bias_members = 1;
};

struct AttentionKernels {
  bool wants_transpose;
  void (*forward)(Stream, const AttentionTask&);
  void (*backward)(Stream, const AttentionTask&, const AttentionGradients&);
  void (*dropout)(Stream, const Dropout&, const int64_t* positions, int64_t count, bool* keep);
};

template <class Exec>
void write_dropout(Stream stream, const Dropout& dropout, const int64_t* positions, int64_t count,
                   bool* keep) {
  Exec::for_each(
      stream, count, SPARSE_LAMBDA(int64_t i) { keep[i] = dropout.keeps(positions[i]); });
}

}  // namespace sparse_ext
