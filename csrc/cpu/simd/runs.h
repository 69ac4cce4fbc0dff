// What the two ways to multiply a strip's run share: shared_loads.h and marked_lines.h.
#pragma once

#include "cpu/simd/bitmap.h"
#include "cpu/simd/bits.h"

namespace sparse_ext::cpu::simd {
namespace {

// Puts the values in `to`, at their columns or else end to end, and advances the cursor.
template <bool kAtColumns, class Stored, class Plain>
SPARSE_HD RunBits place_by(const RunSource<Stored>& p, Plain plain, int64_t line, int64_t& cursor,
                           float* to) {
  alignas(64) char is_stored[kRunColumns] = {};
  const int64_t begin = cursor;
  const auto for_each_entry = [&](int64_t width, const auto& place) __attribute__((always_inline)) {
    const int64_t first = p.columns.begin;
    const uint64_t columns = kAtColumns ? kRunColumns : p.columns.size();
    // Repeated indices must not overfill `to`.
    const int64_t end = smaller(p.pattern.offsets[line + 1],
                                kAtColumns ? INT64_MAX : begin + p.columns.size() / width);
    int64_t entry = begin;
    for (uint64_t column = 0; entry < end && (column = plain[entry] * width - first) < columns;
         ++entry) {
      place(entry, is_stored + column, to + (kAtColumns ? column : (entry - begin) * width));
    }
    cursor = entry;
  };
  const Stored* values = p.values;
  const IndexArray order = p.order;
  if (const int64_t width = p.block_columns; width > 1) {
    for_each_entry(width, [&](int64_t entry, char* marks, float* own) {
      const Stored* block = values + (order.data != nullptr ? order[entry] : entry) * width;
      int64_t i = 0;
      for (; i + kGroup <= width; i += kGroup) {
        store(own + i, load_as<float>(block + i));
        std::memset(marks + i, 1, kGroup);
      }
      for (; i < width; ++i) {
        own[i] = static_cast<float>(block[i]);
        marks[i] = 1;
      }
    });
  } else if (order.data != nullptr) {
    for_each_entry(1, [&](int64_t entry, char* mark, float* own) {
      *own = static_cast<float>(values[order[entry]]);
      *mark = 1;
    });
  } else {
    for_each_entry(1, [&](int64_t entry, char* mark, float* own) {
      *own = static_cast<float>(values[entry]);
      *mark = 1;
    });
  }
  RunBits bits{};
  SPARSE_UNROLL
  for (int column = 0; column < kRunColumns; column += kVectorBytes) {
    bits[column / 64] |= nonzero_lanes<uint8_t>(is_stored + column, ~uint64_t{0}) << column % 64;
  }
  return bits;
}

template <bool kAtColumns, class Stored>
SPARSE_HD RunBits place_by_index(const RunSource<Stored>& p, int64_t line, int64_t& cursor,
                                 float* to) {
  return p.short_plain != nullptr ? place_by<kAtColumns>(p, p.short_plain, line, cursor, to)
                                  : place_by<kAtColumns>(p, p.pattern.plain, line, cursor, to);
}

// Asks for the upcoming memory, a share of it with each group of rows.
template <int kRows>
class Upcoming {
 public:
  SPARSE_HD explicit Upcoming(const RunProduct& p)
      : p_(p), panel_share_(round_up(p.upcoming_panel_bytes / ceil_div(p.rows, kRows), 64)) {}

  SPARSE_HD void ask(int64_t group) const {
    for (int64_t byte = 0; byte < panel_share_; byte += 64) {
      prefetch<kToL2>(p_.upcoming_panel, group * panel_share_ + byte);
    }
    for (int row = 0; row < kRows; ++row) {
      for (int64_t byte = p_.upcoming_bytes.begin; byte < p_.upcoming_bytes.end; byte += 64) {
        prefetch<kToL2>(p_.upcoming_values[group * kRows + row], byte);
      }
    }
  }

 private:
  const RunProduct& p_;
  int64_t panel_share_;
};

}  // namespace
}  // namespace sparse_ext::cpu::simd
