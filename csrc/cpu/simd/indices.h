// Loops that check indices. The contracts are in routines.h.
#pragma once

#include "cpu/simd/vector.h"

namespace sparse_ext::cpu::simd {
namespace {

// Indices rise within every line if they fail to rise only where a line starts. Counting both
// kinds of place needs no branch per line.
template <class Index, bool kSorted>
bool piece_is_valid(const Compressed& pattern, int64_t begin, int64_t end) {
  using Unsigned = std::make_unsigned_t<Index>;
  const auto* offsets = static_cast<const Index*>(pattern.offsets.data);
  const auto* plain = static_cast<const Index*>(pattern.plain.data);
  const int64_t first = offsets[begin];
  const int64_t last = offsets[end];
  Index falls = first < 0 || last > pattern.nse ? 1 : 0;
  for (int64_t line = begin; line < end; ++line) {
    falls |= offsets[line] > offsets[line + 1] ? 1 : 0;
  }
  if (falls != 0 || plain == nullptr || first == last) {
    return falls == 0;
  }
  auto largest = static_cast<Unsigned>(plain[first]);
  constexpr int64_t kStretch = 1024 / sizeof(Index);
  for (int64_t stretch = first + 1; stretch < last; stretch += kStretch) {
    const int64_t stop = smaller(stretch + kStretch, last);
    for (int64_t entry = stretch; entry < stop; entry += 64 / sizeof(Index)) {
      prefetch(plain + entry, kStreamAhead);
    }
    for (int64_t entry = stretch; entry < stop; ++entry) {
      largest = larger(largest, static_cast<Unsigned>(plain[entry]));
      falls += kSorted && plain[entry] <= plain[entry - 1] ? 1 : 0;
    }
  }
  for (int64_t line = begin; kSorted && line < end; ++line) {
    const int64_t start = offsets[line];
    if (start > first && start < offsets[line + 1]) {
      falls -= plain[start] <= plain[start - 1] ? 1 : 0;
    }
  }
  return falls == 0 && static_cast<Index>(largest) >= 0 &&
         static_cast<Index>(largest) < pattern.width;
}

inline bool lines_are_valid(const Compressed& pattern, int64_t begin, int64_t end, bool sorted) {
  constexpr int64_t kPiece = 128;  // Lines whose indices are likely still cached on a second look.
  const auto is_valid =
      pattern.offsets.wide
          ? (sorted ? piece_is_valid<int64_t, true> : piece_is_valid<int64_t, false>)
          : (sorted ? piece_is_valid<int32_t, true> : piece_is_valid<int32_t, false>);
  for (; begin < end; begin += kPiece) {
    if (!is_valid(pattern, begin, smaller(begin + kPiece, end))) {
      return false;
    }
  }
  return true;
}

inline Range extremes(IndexArray indices, Range entries) {
  const auto of = [&](const auto* plain) {
    auto least = plain[entries.begin];
    auto greatest = least;
    for (int64_t entry = entries.begin; entry < entries.end; ++entry) {
      least = smaller(least, plain[entry]);
      greatest = larger(greatest, plain[entry]);
    }
    return Range{least, greatest};
  };
  return indices.wide ? of(static_cast<const int64_t*>(indices.data))
                      : of(static_cast<const int32_t*>(indices.data));
}

inline uint16_t greatest_short(const uint16_t* numbers, int64_t count) {
  uint16_t greatest = 0;
  for (int64_t i = 0; i < count; ++i) {
    greatest = larger(greatest, numbers[i]);
  }
  return greatest;
}

}  // namespace
}  // namespace sparse_ext::cpu::simd
