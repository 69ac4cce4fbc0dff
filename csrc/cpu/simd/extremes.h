// Lines of a product that takes the largest or the smallest term. The dense rows are read twice,
// the second time from cache, to see which terms won.
#pragma once

#include "cpu/simd/bits.h"
#include "cpu/simd/multiply.h"

namespace sparse_ext::cpu::simd {
namespace {

template <class V>
SPARSE_HD auto are_nan(V v) {
  return v != v;  // NOLINT(misc-redundant-expression)
}

template <class T>
struct ExtremeColumns {
  const ExtremeTask& task;
  int64_t line;
  Range entries;
  T sign;  // The smallest term is the negative of the largest negated one.
  T* ties;

  template <int kVectors, class Lanes>
  void operator()(int64_t column, Lanes lanes) const {
    constexpr int64_t kAhead = 12;
    const Compressed pattern = task.pattern;
    const int64_t columns = task.columns;
    const auto* values = static_cast<const T*>(task.values);
    const T* dense = static_cast<const T*>(task.dense) + column;
    const auto for_each_term = [&](int64_t entry, const auto& visit)
        __attribute__((always_inline)) {
      const T* row = dense + pattern.checked_plain(entry) * columns;
      const Vec<T> factor = splat(sign * values[entry]);
      SPARSE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        visit(v, factor * lanes.load(row + v * kLanes<T>));
      }
    };
    Vec<T> best[kVectors];
    for_each_term(entries.begin, [&](int v, Vec<T> term) { best[v] = term; });
    for (int64_t entry = entries.begin; entry < entries.end; ++entry) {
      const auto ahead =
          static_cast<uint64_t>(pattern.plain[smaller(entry + kAhead, pattern.nse - 1)]);
      SPARSE_UNROLL
      for (int byte = 0; byte < kVectors * kVectorBytes; byte += 64) {
        prefetch(dense, ahead * columns * sizeof(T) + byte);
      }
      for_each_term(entry, [&](int v, Vec<T> term) {
        best[v] = (term > best[v]) | are_nan(term) ? term : best[v];
      });
    }
    const int64_t place = line * columns + column;
    SPARSE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      lanes.store(static_cast<T*>(task.rows) + place + v * kLanes<T>, best[v] * sign);
    }
    if (ties == nullptr) {
      return;
    }
    using Word = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
    const uint64_t in_range = (uint64_t{1} << smaller<int64_t>(columns - column, 32)) - 1;
    Vec<T> counts[kVectors] = {};
    uint32_t* winners = task.winners + entries.begin * task.words + column / kWinnersPerWord;
    for (int64_t entry = entries.begin; entry < entries.end; ++entry, winners += task.words) {
      uint64_t bits = 0;
      for_each_term(entry, [&](int v, Vec<T> term) {
        const auto wins = (term == best[v]) | are_nan(term);
        counts[v] += wins ? splat<T>(1) : Vec<T>{};
        bits |= nonzero_lanes<Word>(reinterpret_cast<const char*>(&wins), ~uint64_t{0})
                << v * kLanes<T>;
      });
      const int64_t shift = column % kWinnersPerWord;
      *winners = (shift == 0 ? 0 : *winners) | static_cast<uint32_t>((bits & in_range) << shift);
    }
    SPARSE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      lanes.store(ties + place + v * kLanes<T>, counts[v]);
    }
  }
};

template <class T>
void take_extremes(const ExtremeTask& task, Range lines, bool smallest, T* ties) {
  for (int64_t line = lines.begin; line < lines.end; ++line) {
    const Range entries = task.pattern.checked_line(line);
    if (entries.size() > 0) {
      cover_columns<T, smaller(kWinnersPerWord / kLanes<T>, 4)>(
          0, task.columns, ExtremeColumns<T>{task, line, entries, smallest ? T{-1} : T{1}, ties});
      continue;
    }
    for (int64_t i = line * task.columns; i < (line + 1) * task.columns; ++i) {
      static_cast<T*>(task.rows)[i] = 0;
      if (ties != nullptr) {
        ties[i] = 1;
      }
    }
  }
}

}  // namespace
}  // namespace sparse_ext::cpu::simd
