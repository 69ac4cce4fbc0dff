// Sparse @ dense in strips, below AVX-512: a few rows share each load of the dense operand.
//
// A group of R rows sorts the columns of a run into 2^R - 1 kinds, by which of the rows store them:
// bit i of a kind stands for row i. Each kind has a loop of its own, which adds a dense row to the
// sums of just those rows, all in registers (Wilkinson, Cheshmi and Dehnavi, PLDI 2023). So only
// stored values are multiplied. The contracts are in routines.h.
#pragma once

#include "cpu/simd/runs.h"
#include "cpu/simd/sums.h"

namespace sparse_ext::cpu::simd {
namespace {

// Their product is three quarters of the registers.
constexpr int kGroupRows = kRegisters == 32 ? 4 : 3;
constexpr int kPanelVectors = kRegisters == 32 ? 6 : 4;
constexpr int kAllRows = (1 << kGroupRows) - 1;

inline StripShape strip_shape(int64_t vectors, int64_t /*l1_bytes*/) {
  return {.lines = 96,
          .panels = ceil_div(vectors, kPanelVectors),
          .run_columns = kRunColumns,
          .preparing = 1};
}

// ---- Preparing a run.

// Of a byte, or of one for each lane. Plain x86-64 has no instruction for this.
SPARSE_HD int64_t count_few_bits(uint64_t bits) {
  if constexpr (kVectorBytes > 16) {
    return __builtin_popcountll(bits);
  } else {
    return static_cast<int64_t>((bits * 0x08040201 >> 3 & 0x11111111) * 0x11111111 >> 28 & 15);
  }
}

// Like `spread`, but the other lanes get anything.
template <class Stored>
SPARSE_HD Vec<float> spread_loosely(const Stored* values, uint64_t bits) {
#if SPARSE_VECTOR_BYTES == 16
  return Vec<float>{static_cast<float>(values[0]), static_cast<float>(values[bits & 1]),
                    static_cast<float>(values[(bits & 1) + (bits >> 1 & 1)]),
                    static_cast<float>(values[count_few_bits(bits & 7)])};
#else
  if constexpr (std::is_same_v<Stored, float>) {
    static constexpr auto kRanks = [] {
      std::array<std::array<uint8_t, 8>, 256> ranks{};
      for (unsigned i = 0; i < 256 * 8; ++i) {
        ranks[i / 8][i % 8] = static_cast<uint8_t>(std::popcount(i / 8 & ((1U << i % 8) - 1)));
      }
      return ranks;
    }();
    const __m128i ranks = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(kRanks[bits].data()));
    return _mm256_permutevar8x32_ps(load(values), _mm256_cvtepu8_epi32(ranks));
  }
  return spread(values, bits);
#endif
}

// Puts one line's values of the run at their columns in `to`, and advances its cursor.
template <class Stored>
SPARSE_HD RunBits place_by_bitmap(const RunSource<Stored>& p, int64_t line, int64_t& cursor,
                                  float* to) {
  constexpr int64_t kReach = kRunColumns + kGroup;
  const int64_t words = words_of_a_line(p.pattern);
  const int64_t first_word = p.columns.begin / 64;
  const Stored* values = p.values + cursor;
  Stored tail[kReach];
  if (cursor + kReach > p.pattern.nse) [[unlikely]] {
    std::fill(std::copy(values, p.values + p.pattern.nse, tail), tail + kReach, Stored{});
    values = tail;
  }
  RunBits bits{};
  for (int word = 0; word < kRunWords && first_word + word < words; ++word) {
    uint64_t left = bits[word] = p.bitmap[line * words + first_word + word];
    cursor += __builtin_popcountll(left);
#if SPARSE_VECTOR_BYTES > 16
    SPARSE_UNROLL
#else
#pragma GCC unroll 1
#endif
    for (int group = 0; group < 64 / kGroup; ++group, to += kGroup, left >>= kGroup) {
      const uint64_t own = left & ((1U << kGroup) - 1);
      store(to, spread_loosely(values, own));
      values += count_few_bits(own);
    }
  }
  return bits;
}

// For each byte, the numbers of its set bits, a byte each.
constexpr std::array<uint64_t, 256> kBitNumbers = [] {
  std::array<uint64_t, 256> table{};
  for (int byte = 0; byte < 256; ++byte) {
    for (int bit = 7; bit >= 0; --bit) {
      table[byte] = (byte >> bit & 1) != 0 ? table[byte] << 8 | bit : table[byte];
    }
  }
  return table;
}();

// Appends the numbers of the set bits, and writes up to 8 bytes beyond them.
SPARSE_HD uint8_t* append_columns(const RunBits& bits, uint8_t* next) {
  // Hidden from the compiler, which would compute all the numbers at once and spill them.
  const uint8_t* bytes = in_register(reinterpret_cast<const uint8_t*>(bits.data()));
  uint64_t first = 0;
  constexpr uint64_t kEightToEach = 0x0808080808080808;
  SPARSE_UNROLL
  for (int word = 0; word < kRunWords; ++word) {
    SPARSE_UNROLL
    for (int i = 0; i < 8; ++i, first += kEightToEach) {
      asm volatile("" : "+r"(first));
      const uint64_t byte = *bytes++;
      const uint64_t numbers = kBitNumbers[byte] + first;
      std::memcpy(next, &numbers, sizeof(numbers));
      next += count_few_bits(byte);
    }
  }
  return next;
}

__attribute__((noinline)) inline void sort_columns(const RunBits (&bits)[kGroupRows],
                                                   RowGroup& group) {
  RunBits of_kind[kAllRows + 1];
  SPARSE_UNROLL
  for (int word = 0; word < kRunWords; ++word) {
    SPARSE_UNROLL
    for (int kind = 1; kind <= kAllRows; ++kind) {
      uint64_t own = ~uint64_t{0};
      SPARSE_UNROLL
      for (int row = 0; row < kGroupRows; ++row) {
        own &= (kind >> row & 1) != 0 ? bits[row][word] : ~bits[row][word];
      }
      of_kind[kind][word] = own;
    }
  }
  uint8_t* next = group.columns;
  group.ends[0] = 0;
#pragma GCC unroll 1
  for (int kind = 1; kind <= kAllRows; ++kind) {
    next = append_columns(of_kind[kind], next);
    group.ends[kind] = static_cast<uint8_t>(next - group.columns);
  }
}

template <class Stored>
void prepare_run(const RunSource<Stored>& source) {
  const RunSource<Stored> p = source;
  for (int64_t first = 0; first < p.lines.size(); first += kGroupRows) {
    RunBits bits[kGroupRows] = {};
    for (int64_t i = first; i < smaller(first + kGroupRows, p.lines.size()); ++i) {
      const int64_t line = p.lines.begin + i;
      float* to = p.tile + i * kRunColumns;
      const int64_t ahead = p.cursors[smaller(i + kGroupRows, p.lines.size() - 1)];
      prefetch(p.values, ahead * p.block_columns * sizeof(Stored));
      prefetch(p.values, ahead * p.block_columns * sizeof(Stored) + 64);
      bits[i - first] = p.bitmap != nullptr
                            ? place_by_bitmap(p, line, p.cursors[i], to)
                            : place_by_index</*kAtColumns=*/true>(p, line, p.cursors[i], to);
    }
    sort_columns(bits, p.groups[first / kGroupRows]);
  }
}

// ---- Multiplying it by a panel.

template <int kVectors>
class GroupTile {
 public:
  SPARSE_HD GroupTile(const RowGroup& group, const float* tile, const float* panel)
      : group_(group), tile_(tile), panel_(panel) {}

  template <int... kBelow>
  SPARSE_HD void add_every_kind(std::integer_sequence<int, kBelow...>) {
    (add_kind<kBelow + 1>(), ...);
  }

  Sums<float, kGroupRows, kVectors> sums;

 private:
  // One row has too few sums to hide an FMA's latency, so its loop is joined with that of the rest.
  static constexpr bool kJoinsLoops = kVectors < 6;

  template <int kKind>
  SPARSE_HD void add_kind() {
    constexpr int kRest = kAllRows ^ kKind;
    if constexpr (kJoinsLoops && std::has_single_bit(unsigned{kKind})) {
      const int64_t both = smaller(count_of(kKind), count_of(kRest));
      add_last<kKind, kRest>(both, 0);
      add_last<kKind>(count_of(kKind) - both, both);
      add_last<kRest>(count_of(kRest) - both, both);
    } else if constexpr (!kJoinsLoops || !std::has_single_bit(unsigned{kRest})) {
      add_last<kKind>(count_of(kKind), 0);
    }
  }

  SPARSE_HD int64_t count_of(int kind) const { return group_.ends[kind] - group_.ends[kind - 1]; }

  // Of each kind, the `count` columns that come before its last `done`.
  template <int... kKinds>
  SPARSE_HD void add_last(int64_t count, int64_t done) {
    const uint8_t* ends[] = {in_register(group_.columns + group_.ends[kKinds] - done)...};
    for (int64_t i = -count; i != 0; ++i) {
      int list = 0;
      (add_column<kKinds>(ends[list++][i]), ...);
    }
  }

  template <int kKind>
  SPARSE_HD void add_column(uint64_t column) {
    const float* dense = in_register(panel_ + column * kVectors * kLanes<float>);
    Vec<float> factors[kGroupRows];
    SPARSE_UNROLL
    for (int row = 0; row < kGroupRows; ++row) {
      if ((kKind >> row & 1) != 0) {
        factors[row] = splat(tile_[row * kRunColumns + column]);
      }
    }
    SPARSE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      Vec<float> x = load(dense + v * kLanes<float>);
#if SPARSE_VECTOR_BYTES > 16
      if constexpr (!std::has_single_bit(unsigned{kKind})) {
        asm("" : "+v"(x));  // Or each FMA would load it again.
      }
#endif
      SPARSE_UNROLL
      for (int row = 0; row < kGroupRows; ++row) {
        if ((kKind >> row & 1) != 0) {
          sums.at[row][v] = multiply_add(factors[row], x, sums.at[row][v]);
        }
      }
    }
  }

  const RowGroup& group_;
  const float* tile_;
  const float* panel_;
};

template <int kVectors>
void multiply_run_by(const RunProduct& product) {
  constexpr int64_t kWidth = kVectors * kLanes<float>;
  const RunProduct p = product;
  const int64_t groups = ceil_div(p.rows, kGroupRows);
  const Upcoming<kGroupRows> upcoming(p);
  for (int64_t i = 0; i < groups; ++i) {
    upcoming.ask(i);
    float* out = p.sums + i * kGroupRows * kWidth;
    GroupTile<kVectors> group(p.groups[i], p.tile + i * kGroupRows * kRunColumns, p.panel);
    if (p.adds) {
      group.sums.load(out, kWidth, AllLanes<float>{});
    }
    group.add_every_kind(std::make_integer_sequence<int, kAllRows>{});
    group.sums.store(out, kWidth, AllLanes<float>{});
  }
}

inline void multiply_run(const RunProduct& p) {
  static constexpr auto kKernels = []<int... kFewer>(std::integer_sequence<int, kFewer...>) {
    return std::array{multiply_run_by<kFewer + 1>...};
  }
  (std::make_integer_sequence<int, kPanelVectors>{});
  kKernels[p.vectors - 1](p);
}

}  // namespace
}  // namespace sparse_ext::cpu::simd
