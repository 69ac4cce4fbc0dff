// Sparse @ dense where an entry is one row high, so that each load serves one FMA.
#pragma once

#include "cpu/simd/sums.h"

namespace sparse_ext::cpu::simd {
namespace {

template <class T>
SPARSE_HD int64_t end_of_line(const LineProduct<T>& p, int64_t line, int64_t begin) {
  const int64_t end = p.offsets[line + 1];
  return end - begin > p.longest_line ? begin : end;
}

SPARSE_HD void prefetch_index(const uint16_t* plain, int64_t entry) {
  prefetch(plain, entry * sizeof(*plain));
}

SPARSE_HD void prefetch_index(IndexArray plain, int64_t entry) {
  prefetch(plain.data, static_cast<uint64_t>(entry) << (plain.wide ? 3 : 2));
}

// An entry's columns: one, a multiple of four, or any number.
enum class Width { One, Fours, Any };

// Where rows are short, the values are many of the loads, and so four come in one.
template <class T, int kVectors>
constexpr bool kLoadsFour = (kVectors < kWideVectors) &&
                            (kVectorBytes > 16) && std::is_same_v<T, float>;

// Adds four values that lie side by side, times the rows that row_of(0) to row_of(3) give.
template <int kVectors, int kParts, class RowOf, class Lanes>
SPARSE_HD void add_four(Sums<float, 1, kVectors> (&sums)[kParts], const float* values,
                        const RowOf& row_of, Lanes lanes) {
  Vec<float> factors[4];
  splat_four(values, factors);
  SPARSE_UNROLL
  for (int step = 0; step < 4; ++step) {
    sums[step % kParts].add_row(factors[step], in_register(row_of(step)), lanes);
  }
}

// The lines take the dense rows a run at a time, which then stays in the L1 cache. Between runs
// their sums wait in `out`. Narrow sums have several parts, so that no addition waits for the last.
template <class T, int kVectors, Width kWidth, class Plain, class Lanes>
__attribute__((noinline)) void multiply_elements(const LineProduct<T>& product, Plain plain,
                                                 int64_t column, Lanes lanes) {
  constexpr int kParts = smaller(kWideVectors / kVectors, 4);
  constexpr bool kTakesFour = kWidth == Width::One && kLoadsFour<T, kVectors>;
  constexpr int kStep = kWidth == Width::Fours ? 1
                        : kWidth == Width::Any ? kParts
                                               : larger(kParts, kTakesFour ? 4 : 2);
  constexpr int kLinesAhead = 2;
  const LineProduct<T> p = product;
  const int64_t depth = kWidth == Width::One ? 1 : p.block_columns;
  const T* dense = p.dense + column;
  const int64_t lines = p.end - p.begin;
  const bool may_stream = p.streamed != Streamed::None && p.run >= p.width &&
                          kVectors * kVectorBytes % 64 == 0 && std::is_same_v<Lanes, AllLanes<T>> &&
                          (address_of(p.out + column) | p.out_stride * sizeof(T)) % 64 == 0;
  // The next run's rows that each line asks for, where most of them will be read.
  const int64_t share =
      p.prefetches_runs && p.run * depth <= 8 * lines ? ceil_div(p.run * depth, lines) : 0;
  int64_t cursors[kMostLines + kLinesAhead + 1] = {};
  for (int64_t i = 0; i <= lines; ++i) {
    cursors[i] = p.offsets[p.begin + i];
  }
  const auto is_streamed = [&](int64_t i) {
    return may_stream && (p.streamed == Streamed::All || cursors[i] == cursors[i + 1]);
  };
  for (int64_t first = 0; first < p.width; first += smaller(p.run, p.width)) {
    const bool is_last = p.run >= p.width - first;
    const int64_t bound = is_last ? INT64_MAX : first + p.run;
    for (int64_t i = 0; i < lines; ++i) {
      T* out = p.out + i * p.out_stride + column;
      const bool streams = is_streamed(i);
      if (!is_streamed(i + kLinesAhead)) {
        SPARSE_UNROLL
        for (int byte = 0; byte < kVectors * kVectorBytes; byte += 64) {
          prefetch(out, kLinesAhead * p.out_stride * sizeof(T) + byte);
        }
      }
      for (int64_t row = i * share; row < (i + 1) * share; ++row) {
        SPARSE_UNROLL
        for (int byte = 0; byte < kVectors * kVectorBytes; byte += 64) {
          prefetch<kToL2>(
              dense, ((is_last ? 0 : bound * depth) + row) * p.dense_stride * sizeof(T) + byte);
        }
      }
      Sums<T, 1, kVectors> sums[kParts];
      if (first > 0) {
        sums[0].load(out, 0, lanes);
      }
      const auto add = [&](int64_t entry, int part) __attribute__((always_inline)) {
        const T* values = p.block.data + (entry - p.first_entry) * depth;
        const T* row = dense + plain[entry] * depth * p.dense_stride;
        if constexpr (kWidth == Width::Fours) {  // One entry fills all the parts.
          for (int64_t k = 0; k < depth; k += 4) {
            const auto row_of = [&](int step) { return row + (k + step) * p.dense_stride; };
            add_four(sums, values + k, row_of, lanes);
          }
        } else {
          for (int64_t k = 0; k < depth; ++k) {
            sums[part].add(values + k, 0, in_register(row + k * p.dense_stride), lanes);
          }
        }
      };
      int64_t entry = cursors[i];
      const int64_t end = end_of_line(p, p.begin + i, p.offsets[p.begin + i]);
      const int64_t lead = p.run >= p.width ? kStreamAhead / 16 : cursors[i + kLinesAhead] - entry;
      for (; entry + kStep <= end && plain[entry + kStep - 1] < bound; entry += kStep) {
        prefetch(p.block.data, (entry - p.first_entry + lead) * depth * sizeof(T));
        prefetch_index(plain, entry + lead);
        if constexpr (kTakesFour) {
          const auto row_of = [&](int step) {
            return dense + plain[entry + step] * p.dense_stride;
          };
          add_four(sums, p.block.data + (entry - p.first_entry), row_of, lanes);
        } else {
          SPARSE_UNROLL
          for (int step = 0; step < kStep; ++step) {
            add(entry + step, step % kParts);
          }
        }
      }
      for (; is_last && entry < end; ++entry) {
        add(entry, 0);
      }
      cursors[i] = entry;
      SPARSE_UNROLL
      for (int n = kVectors; n < kParts * kVectors; ++n) {
        sums[0].at[0][n % kVectors] += sums[n / kVectors].at[0][n % kVectors];
      }
      SPARSE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        streams ? stream(out + v * kLanes<T>, sums[0].at[0][v])
                : lanes.store(out + v * kLanes<T>, sums[0].at[0][v]);
      }
    }
  }
  if (may_stream) {
    finish_streaming();
  }
}

// The dense column's element for an index, which is checked unless it is a short one.
template <class T, class Index>
SPARSE_HD T element_at(const LineProduct<T>& p, Index index) {
  return p.dense[sizeof(Index) == 2 ? index : Compressed{.width = p.width}.checked(index)];
}

// 16 bytes of them. Loads are what bounds this, so one fetches several indices. Gather instructions
// are no faster, and on some CPUs slow.
template <class T, class Index>
SPARSE_HD Short<T> gather_short(const LineProduct<T>& p, const Index* plain) {
  constexpr size_t kCount = 16 / sizeof(T);
  constexpr size_t kPerLoad = smaller(kCount, 8 / sizeof(Index));
  static_assert(std::endian::native == std::endian::little);
  Short<T> vector;
  uint64_t indices = 0;
  SPARSE_UNROLL
  for (size_t lane = 0; lane < kCount; ++lane) {
    if (lane % kPerLoad == 0) {
      std::memcpy(&indices, plain + lane, kPerLoad * sizeof(Index));
    }
    vector[lane] =
        element_at(p, static_cast<Index>(indices >> lane % kPerLoad * sizeof(Index) * 8));
  }
  return vector;
}

// One column, which is contiguous. With short lines, the count of instructions bounds this.
template <class T, class Offset, bool kPassesThrough, class Index>
__attribute__((noinline)) void multiply_vector_by(const LineProduct<T>& product,
                                                  const Index* all_plain) {
  const LineProduct<T> p = product;
  const auto* offsets = static_cast<const Offset*>(p.offsets.data);
  const T* values = p.block.data;
  const Index* plain = all_plain + p.first_entry;
  const auto plus_entry = [&](int64_t entry, T sum) __attribute__((always_inline)) {
    return multiply_add(values[entry], element_at(p, plain[entry]), sum);
  };
  T* out = p.out;
  int64_t entry = offsets[p.begin] - p.first_entry;
  for (const Offset* next = offsets + p.begin; next != offsets + p.end; out += p.out_stride) {
    const int64_t end = *++next - p.first_entry;
    T sum{};
    if constexpr (std::is_floating_point_v<T>) {
      constexpr int64_t kCount = 16 / sizeof(T);
      const auto add = [&](int64_t first, Short<T> to) __attribute__((always_inline)) {
        Short<T> factors;
        std::memcpy(&factors, values + first, sizeof(factors));
        return multiply_add(factors, gather_short(p, plain + first), to);
      };
      const auto total = [](Short<T> sums) {
        if constexpr (kCount == 4) {
          return (sums[0] + sums[2]) + (sums[1] + sums[3]);
        } else {
          return sums[0] + sums[1];
        }
      };
      // A short line enters no loop: the bits of its length say what to add.
      if (end - entry >= 8) {
        Short<T> sums[2] = {};
        entry = end - entry > p.longest_line ? end : entry;
        for (; entry + 2 * kCount <= end; entry += 2 * kCount) {
          if constexpr (kPassesThrough) {
            prefetch<kPassingThrough>(values + entry, kPassingAhead);
            prefetch<kPassingThrough>(plain + entry, kPassingAhead);
          } else {
            prefetch(values + entry, kStreamAhead / 2);
          }
          sums[0] = add(entry, sums[0]);
          sums[1] = add(entry + kCount, sums[1]);
        }
        sum = total(sums[0] + sums[1]);
      }
      const int64_t left = end - entry;
      if ((left & 4) != 0) {
        const Short<T> sums = add(entry, Short<T>{});
        sum += total(kCount == 4 ? sums : add(entry + 2, sums));
        entry += 4;
      }
      if ((left & 2) != 0) {
        sum = plus_entry(entry + 1, plus_entry(entry, sum));
      }
      if ((left & 1) != 0) {
        sum = plus_entry(end - 1, sum);
      }
    } else if (end - entry <= p.longest_line) {
      for (; entry < end; ++entry) {
        sum = plus_entry(entry, sum);
      }
    }
    *out = sum;
    entry = end;
  }
}

template <class T, class Index>
void multiply_vector(const LineProduct<T>& p, const Index* plain) {
  const auto by = [&](auto offset) {
    using Offset = decltype(offset);
    (p.passes_through ? multiply_vector_by<T, Offset, true, Index>
                      : multiply_vector_by<T, Offset, false, Index>)(p, plain);
  };
  p.offsets.wide ? by(int64_t{}) : by(int32_t{});
}

}  // namespace
}  // namespace sparse_ext::cpu::simd
