// Loops over patterns and bit masks. The contracts are in routines.h.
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

// One bit for each element of the vector at `data`.
template <class Word>
SPARSE_HD uint64_t nonzero_lanes(const char* data, uint64_t mask) {
#if SPARSE_VECTOR_BYTES == 64
  const __m512i v = _mm512_loadu_si512(data);
  const __m512i bits = _mm512_set1_epi64(static_cast<int64_t>(mask));
  return sizeof(Word) == 1   ? _mm512_test_epi8_mask(v, bits)
         : sizeof(Word) == 2 ? _mm512_test_epi16_mask(v, bits)
         : sizeof(Word) == 4 ? _mm512_test_epi32_mask(v, bits)
                             : _mm512_test_epi64_mask(v, bits);
#else
  const Vec<Word> masked = load(reinterpret_cast<const Word*>(data)) & static_cast<Word>(mask);
  const auto zero = masked == Word{0};
#if SPARSE_VECTOR_BYTES == 32
  const __m128i halves = _mm_packs_epi16(_mm256_castsi256_si128((__m256i)zero),
                                         _mm256_extracti128_si256((__m256i)zero, 1));
  const uint32_t zeros = sizeof(Word) == 1   ? _mm256_movemask_epi8((__m256i)zero)
                         : sizeof(Word) == 2 ? _mm_movemask_epi8(halves)
                         : sizeof(Word) == 4 ? _mm256_movemask_ps((__m256)zero)
                                             : _mm256_movemask_pd((__m256d)zero);
#else
  uint32_t zeros = 0;
  for (int lane = 0; lane < kLanes<Word>; ++lane) {
    zeros |= zero[lane] & 1U << lane;
  }
#endif
  return zeros ^ ((uint64_t{1} << kLanes<Word>)-1);
#endif
}

// Called for each cache line of one window of pages, it asks for all of the next window, in an
// order that takes the pages in turns.
SPARSE_HD void prefetch_across_pages(const char* data) {
  constexpr uint64_t kLine = 64;
  constexpr uint64_t kPage = 4096;
  constexpr uint64_t kPages = 8;
  const uint64_t within = address_of(data) % (kPages * kPage);
  const uint64_t turn = within / kLine;
  prefetch(data, kPages * kPage - within + turn % kPages * kPage + turn / kPages * kLine);
}

// A Xeon reads several streams faster than one, and an EPYC a third slower.
SPARSE_HD bool prefers_several_streams() {
#ifdef __x86_64__
  return __builtin_cpu_is("intel");
#else
  return false;
#endif
}

template <class Word, bool kAcrossPages>
void mark_words(const char* data, int64_t count, uint64_t mask, uint64_t* bits) {
  for (; count >= 64; count -= 64, data += 64 * sizeof(Word)) {
    uint64_t word = 0;
    SPARSE_UNROLL
    for (int lane = 0; lane < 64; lane += kLanes<Word>) {
      if (lane * sizeof(Word) % 64 == 0) {
        kAcrossPages ? prefetch_across_pages(data + lane * sizeof(Word))
                     : prefetch(data + lane * sizeof(Word), kStreamAhead);
      }
      word |= nonzero_lanes<Word>(data + lane * sizeof(Word), mask) << lane;
    }
    *bits++ |= word;
  }
  int64_t lane = 0;
  for (; lane + kLanes<Word> <= count; lane += kLanes<Word>) {
    *bits |= nonzero_lanes<Word>(data + lane * sizeof(Word), mask) << lane;
  }
  for (; lane < count; ++lane) {
    *bits |= uint64_t{has_bits(reinterpret_cast<const Word*>(data)[lane], mask)} << lane;
  }
}

template <bool kAcrossPages>
void mark_nonzero(const char* data, int64_t count, int64_t bytes, uint64_t mask, uint64_t* bits) {
  switch (bytes) {
    case 1:
      return mark_words<uint8_t, kAcrossPages>(data, count, mask, bits);
    case 2:
      return mark_words<uint16_t, kAcrossPages>(data, count, mask, bits);
    case 4:
      return mark_words<uint32_t, kAcrossPages>(data, count, mask, bits);
    default:
      return mark_words<uint64_t, kAcrossPages>(data, count, mask, bits);
  }
}

inline void count_bits(const uint64_t* bits, int64_t rows, int64_t words, int64_t* counts) {
  for (int64_t row = 0; row < rows; ++row) {
    int64_t count = 0;
    for (int64_t word = 0; word < words; ++word) {
      count += __builtin_popcountll(*bits++);
    }
    counts[row] = count;
  }
}

// For each byte, the numbers of its set bits.
struct BitLists {
  alignas(16) uint16_t of[256][kListSlack] = {};

  constexpr BitLists() {
    for (int byte = 0; byte < 256; ++byte) {
      for (int bit = 0, rank = 0; bit < 8; rank += byte >> bit & 1, ++bit) {
        of[byte][rank] = static_cast<uint16_t>(bit);
      }
    }
  }
};

inline int64_t list_bits(const uint64_t* bits, int64_t words, uint16_t* numbers) {
  static constexpr BitLists kLists;
  const auto* bytes = reinterpret_cast<const uint8_t*>(bits);
  uint16_t* next = numbers;
  Short<uint16_t> first{};
  for (int64_t word = 0; word < words; ++word) {
    SPARSE_UNROLL
    for (int i = 0; i < 8; ++i, first += 8) {
      const uint64_t byte = *bytes++;
      Short<uint16_t> list;
      std::memcpy(&list, kLists.of[byte], sizeof(list));
      list += first;
      std::memcpy(next, &list, sizeof(list));
      next += __builtin_popcountll(byte);
    }
  }
  return next - numbers;
}

inline uint16_t greatest_short(const uint16_t* numbers, int64_t count) {
  uint16_t greatest = 0;
  for (int64_t i = 0; i < count; ++i) {
    greatest = larger(greatest, numbers[i]);
  }
  return greatest;
}

// Byte j of tally[k] counts column 8 * j + k, for as many rows as a byte can.
inline void count_bit_columns(const uint64_t* bits, int64_t rows, int64_t words, int64_t columns,
                              int64_t* counts) {
  std::memset(counts, 0, columns * sizeof(int64_t));
  for (int64_t first = 0; first < rows; first += 255) {
    for (int64_t word = 0; word * 64 < columns; ++word) {
      uint64_t tally[8] = {};
      for (int64_t row = first; row < smaller(first + 255, rows); ++row) {
        for (int k = 0; k < 8; ++k) {
          tally[k] += bits[row * words + word] >> k & 0x0101010101010101;
        }
      }
      for (int64_t bit = 0; bit < smaller<int64_t>(64, columns - word * 64); ++bit) {
        counts[word * 64 + bit] += static_cast<int64_t>(tally[bit % 8] >> (bit / 8 * 8) & 0xff);
      }
    }
  }
}

}  // namespace
}  // namespace sparse_ext::cpu::simd
