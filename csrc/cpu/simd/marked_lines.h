// Sparse @ dense in strips, with AVX-512: each line walks the set bits of its bitmap.
//
// The L1 cache holds only 64 rows of a panel of such wide vectors, which is too few to repay the
// sorting of shared_loads.h. So no index is loaded, and float values are read where they lie. Well
// filled lines go in pairs, which share the loads of their common columns. The contracts are in
// routines.h.
#pragma once

#include "cpu/simd/runs.h"
#include "cpu/simd/sums.h"

namespace sparse_ext::cpu::simd {
namespace {

constexpr int kPanelVectors = 9;
constexpr int kFewestPaired = 5;  // Vectors. With fewer, finding a pair's values costs too much.

// A panel's run fills three quarters of the L1 cache.
inline StripShape strip_shape(int64_t vectors, int64_t l1_bytes) {
  const int64_t most =
      std::clamp<int64_t>(l1_bytes * 3 / 4 / (64 * kVectorBytes), 6, kPanelVectors);
  const int64_t panels = ceil_div(vectors, most);
  const int64_t words = smaller<int64_t>((most + 1) / ceil_div(vectors, panels), kRunWords);
  return {
      .lines = kMostStripLines, .panels = panels, .run_columns = 64 * words, .preparing = 0.125};
}

// Widens whole vectors, where the values go on that far.
template <class Stored>
SPARSE_HD void widen_entries(const RunSource<Stored>& p, Range entries, float* to) {
  int64_t entry = entries.begin;
  for (; entry < entries.end && entry + kGroup <= p.pattern.nse; entry += kGroup, to += kGroup) {
    store(to, load_as<float>(p.values + entry));
  }
  for (; entry < entries.end; ++entry) {
    *to++ = static_cast<float>(p.values[entry]);
  }
}

template <class Stored>
void prepare_run(const RunSource<Stored>& source) {
  const RunSource<Stored> p = source;
  const int64_t stride = words_of_a_line(p.pattern);
  const int64_t words = smaller(p.columns.size() / 64, stride - p.columns.begin / 64);
  for (int64_t i = 0; i < p.lines.size(); ++i) {
    const int64_t line = p.lines.begin + i;
    float* to = p.tile + i * p.columns.size();
    MarkedLine& marked = p.marked[i];
    marked.values = to;
    if (p.bitmap == nullptr) {
      marked.bits = place_by_index</*kAtColumns=*/false>(p, line, p.cursors[i], to);
      continue;
    }
    Range entries{p.cursors[i], p.cursors[i]};
    SPARSE_UNROLL
    for (int word = 0; word < kRunWords; ++word) {
      marked.bits[word] = word < words ? p.bitmap[line * stride + p.columns.begin / 64 + word] : 0;
      entries.end += __builtin_popcountll(marked.bits[word]);
    }
    p.cursors[i] = entries.end;
    if constexpr (std::is_same_v<Stored, float>) {
      marked.values = p.values + entries.begin;
    } else {
      widen_entries(p, entries, to);
    }
  }
  if (p.lines.size() % 2 != 0) {
    p.marked[p.lines.size()] = {};
  }
}

// Narrow sums have two parts, so that no addition waits for the last.
template <int kVectors>
struct SingleLine {
  static constexpr int kRows = 1;
  static constexpr int kParts = kVectors <= 4 ? 2 : 1;

  SPARSE_HD void add_word(const MarkedLine* line, int64_t word, const float* (&values)[1],
                          const float* panel) {
    for (uint64_t left = line->bits[word]; left != 0;) {
      SPARSE_UNROLL
      for (int part = 0; part < kParts; ++part) {
        if (left == 0) {
          break;
        }
        const float* dense = in_register(panel + _tzcnt_u64(left) * kVectors * kLanes<float>);
        sums[part].add_row(splat(*values[0]++), dense, AllLanes<float>{});
        left &= left - 1;
      }
    }
  }

  Sums<float, kRows, kVectors> sums[kParts];
};

template <int kVectors>
struct LinePair {
  static constexpr int kRows = 2;
  static constexpr int kParts = 1;

  SPARSE_HD void add_word(const MarkedLine* lines, int64_t word, const float* (&values)[2],
                          const float* panel) {
    const uint64_t bits[] = {lines[0].bits[word], lines[1].bits[word]};
    add_columns<0, 1>(bits[0] & ~bits[1], bits, values, panel);
    add_columns<1, 2>(bits[1] & ~bits[0], bits, values, panel);
    add_columns<0, 2>(bits[0] & bits[1], bits, values, panel);
    values[0] += __builtin_popcountll(bits[0]);
    values[1] += __builtin_popcountll(bits[1]);
  }

  // Columns that just the rows [kBegin, kEnd) store.
  template <int kBegin, int kEnd>
  SPARSE_HD void add_columns(uint64_t left, const uint64_t (&bits)[2],
                             const float* const (&values)[2], const float* panel) {
    for (; left != 0; left &= left - 1) {
      const uint64_t column = _tzcnt_u64(left);
      const float* dense = in_register(panel + column * kVectors * kLanes<float>);
      Vec<float> factors[kRows];
      SPARSE_UNROLL
      for (int row = kBegin; row < kEnd; ++row) {
        factors[row] = splat(values[row][__builtin_popcountll(_bzhi_u64(bits[row], column))]);
      }
      SPARSE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        Vec<float> x = load(dense + v * kLanes<float>);
        if constexpr (kEnd - kBegin > 1) {
          asm("" : "+v"(x));  // Or each FMA would load it again.
        }
        SPARSE_UNROLL
        for (int row = kBegin; row < kEnd; ++row) {
          sums[0].at[row][v] = multiply_add(factors[row], x, sums[0].at[row][v]);
        }
      }
    }
  }

  Sums<float, kRows, kVectors> sums[kParts];
};

template <template <int> class Lines, int kVectors>
__attribute__((noinline)) void multiply_run_by(const RunProduct& product) {
  using Group = Lines<kVectors>;
  constexpr int64_t kWidth = kVectors * kLanes<float>;
  constexpr int64_t kLinesAhead = 4;
  const RunProduct p = product;
  const Upcoming<Group::kRows> upcoming(p);
  const auto line_bytes = static_cast<int64_t>(p.density * static_cast<double>(p.columns * 4)) + 32;
  for (int64_t first = 0; first < p.rows; first += Group::kRows) {
    upcoming.ask(first / Group::kRows);
    const float* values[Group::kRows];
    SPARSE_UNROLL
    for (int row = 0; row < Group::kRows; ++row) {
      values[row] = p.marked[first + row].values;
      const float* ahead = p.marked[smaller(first + row + kLinesAhead, p.rows - 1)].values;
      for (int64_t byte = 0; byte < line_bytes; byte += 64) {
        prefetch(ahead, byte);
      }
    }
    float* out = p.sums + first * kWidth;
    Group group{};
    if (p.adds) {
      group.sums[0].load(out, kWidth, AllLanes<float>{});
    }
    for (int64_t word = 0; word < p.columns / 64; ++word) {
      group.add_word(p.marked + first, word, values, p.panel + word * 64 * kWidth);
    }
    SPARSE_UNROLL
    for (int n = kVectors; n < Group::kParts * kVectors; ++n) {
      group.sums[0].at[0][n % kVectors] += group.sums[n / kVectors].at[0][n % kVectors];
    }
    group.sums[0].store(out, kWidth, AllLanes<float>{});
  }
}

inline void multiply_run(const RunProduct& p) {
  constexpr double kPairedDensity = 0.25;
  with_count<kPanelVectors>(p.vectors, [&](auto vectors) {
    if constexpr (vectors >= kFewestPaired) {
      if (p.density >= kPairedDensity) {
        return multiply_run_by<LinePair, vectors>(p);
      }
    }
    multiply_run_by<SingleLine, vectors>(p);
  });
}

}  // namespace
}  // namespace sparse_ext::cpu::simd
