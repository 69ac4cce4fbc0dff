// Runs the portable kernels on CPU threads. See core/portable/positions.h.
#pragma once

#include <cstring>

#include "core/kernels.h"
#include "cpu/runtime/parallel.h"

namespace sparse_ext::cpu {

// Each loop works on its own copy of the function: the compiler then knows that stores leave the
// captures alone, and keeps them in registers.
struct Executor {
  static constexpr int64_t kChunk = 64;
  static constexpr int kPieceBytes = 512;
  static constexpr int64_t kLongestRun = 0;

  template <class F>
  static void for_each(Stream, int64_t count, const F& f, int64_t weight = 1) {
    parallel_ranges(
        count, weight, [&](int64_t begin, int64_t end) __attribute__((flatten)) {
          const F local = f;
          for (int64_t i = begin; i < end; ++i) {
            local(i);
          }
        });
  }

  template <class F>
  static void for_each_range(Stream, int64_t count, const F& f, int64_t weight = 1) {
    parallel_ranges(count, weight, [&](int64_t begin, int64_t end) { F{f}(begin, end); });
  }

  template <class OfLine, class F>
  static void for_each_item(Stream, const Compressed& pattern, const Divisor& per_entry,
                            const OfLine& of_line, const F& f) {
    const int64_t items = per_entry.value();
    const int64_t last = pattern.offsets[pattern.all_lines()];  // Ends every walk along the lines.
    SPARSE_REQUIRE(last == pattern.nse, "compressed_indices must end at the NSE", " (", pattern.nse,
                   "), got ", last);
    parallel_ranges(
        pattern.nse, items, [&](int64_t entry, int64_t end) __attribute__((flatten)) {
          const F local = f;
          for (int64_t line = pattern.line_of(entry); entry < end; ++line) {
            const int64_t stop = smaller(end, pattern.offsets[line + 1]);
            const auto line_value = of_line(line);
            if (items == 1) {
              for (; entry < stop; ++entry) {
                local(line_value, entry, 0);
              }
            }
            for (; entry < stop; ++entry) {
              for (int64_t item = 0; item < items; ++item) {
                local(line_value, entry, item);
              }
            }
          }
        });
  }

  template <class F, class OfLine, class G>
  static void for_each_and_entries(Stream stream, int64_t count, const F& f, int64_t weight,
                                   const Compressed& pattern, const OfLine& of_line, const G& g) {
    for_each(stream, count, f, weight);
    if (pattern.plain.data != nullptr) {
      for_each_item(stream, pattern, Divisor(1), of_line, g);
    }
  }

  static void zero(Stream, void* data, int64_t bytes) {
    constexpr int64_t kPiece = 64;
    parallel_ranges(ceil_div(bytes, kPiece), 2, [&](int64_t begin, int64_t end) {
      std::memset(static_cast<char*>(data) + begin * kPiece, 0,
                  smaller(end * kPiece, bytes) - begin * kPiece);
    });
  }

  static void atomic_store(int64_t* place, int64_t value) {
    __atomic_store_n(place, value, __ATOMIC_RELAXED);
  }

  static void atomic_max(int64_t* place, int64_t value) {
    int64_t seen = __atomic_load_n(place, __ATOMIC_RELAXED);
    while (seen < value && !__atomic_compare_exchange_n(place, &seen, value, true, __ATOMIC_RELAXED,
                                                        __ATOMIC_RELAXED)) {
    }
  }
};

}  // namespace sparse_ext::cpu
