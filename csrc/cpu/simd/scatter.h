// Products against the layout, which add each entry's term to memory. The contracts are in
// routines.h.
#pragma once

#include "cpu/simd/vector.h"

namespace sparse_ext::cpu::simd {
namespace {

template <class Stored, class T>
void scatter_lines(const Compressed& pattern, Range lines, const Stored* values,
                   const Stored* factors, int64_t factor_stride, T* __restrict sums) {
  const auto scatter = [&](auto index) {
    const auto* offsets = static_cast<const decltype(index)*>(pattern.offsets.data);
    const auto* plain = static_cast<const decltype(index)*>(pattern.plain.data);
    int64_t entry = offsets[lines.begin];
    for (int64_t line = lines.begin; line < lines.end; ++line) {
      const auto factor = static_cast<T>(factors[(line - lines.begin) * factor_stride]);
      prefetch(values + entry, kStreamAhead / 2);
#pragma GCC unroll 2
      for (const int64_t end = offsets[line + 1]; entry < end; ++entry) {
        sums[plain[entry]] =
            multiply_add(static_cast<T>(values[entry]), factor, sums[plain[entry]]);
      }
    }
  };
  pattern.plain.wide ? scatter(int64_t{}) : scatter(int32_t{});
}

template <class Stored, int kVectors, class T = Accumulator<Stored>>
void scatter_rows_of(const RowScatter<Stored>& scatter) {
  constexpr int64_t kWidth = kVectors * kLanes<T>;
  constexpr int64_t kLinesAhead = 3;
  const RowScatter<Stored> p = scatter;
  const auto places = static_cast<uint64_t>(p.places.size());
  for (int64_t line = 0; line < p.lines; ++line) {
    const int64_t lead = p.entries[smaller(line + kLinesAhead, p.lines - 1)].begin;
    for (int64_t byte = 0; byte < 192; byte += 64) {
      prefetch(p.plain.data, lead * (p.plain.wide ? 8 : 4) + byte);
      prefetch(p.values + lead, byte);
    }
    Vec<T> row[kVectors];
    SPARSE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      row[v] = load(p.dense + line * kWidth + v * kLanes<T>);
    }
    auto [entry, end] = p.entries[line];
    for (uint64_t place = 0; entry < end && (place = p.plain[entry] - p.places.begin) < places;
         ++entry) {
      const Vec<T> factor = splat(static_cast<T>(p.values[entry]));
      T* sums = p.sums + place * kWidth;
      SPARSE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        store(sums + v * kLanes<T>, multiply_add(factor, row[v], load(sums + v * kLanes<T>)));
      }
    }
    p.entries[line].begin = entry;
  }
}

template <class Stored>
void scatter_rows(const RowScatter<Stored>& p) {
  static constexpr auto kKernels = []<int... kFewer>(std::integer_sequence<int, kFewer...>) {
    return std::array{scatter_rows_of<Stored, kFewer + 1>...};
  }
  (std::make_integer_sequence<int, kWideVectors>{});
  kKernels[p.vectors - 1](p);
}

}  // namespace
}  // namespace sparse_ext::cpu::simd
