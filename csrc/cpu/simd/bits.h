// Loops over bit masks. The contracts are in routines.h.
#pragma once

#include "cpu/simd/vector.h"

namespace sparse_ext::cpu::simd {
namespace {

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
#elif defined(__aarch64__)
  Vec<Word> weights;  // Each half of a vector of bytes has its own.
  SPARSE_UNROLL
  for (int lane = 0; lane < kLanes<Word>; ++lane) {
    weights[lane] = static_cast<Word>(1U << lane % 8);
  }
  const auto weighted = (uint8x16_t)((Vec<Word>)zero & weights);
  const uint32_t zeros =
      sizeof(Word) == 1 ? vaddv_u8(vget_low_u8(weighted)) | vaddv_u8(vget_high_u8(weighted)) << 8
                        : vaddvq_u8(weighted);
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
  alignas(16) uint16_t of[256][8] = {};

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

#if SPARSE_VECTOR_BYTES == 64
// It needs VBMI2.
inline int64_t list_bits_by_compression(const uint64_t* bits, int64_t words, uint16_t* numbers) {
  static constexpr auto kFirst = [] {
    std::array<uint16_t, 32> lanes{};
    std::iota(lanes.begin(), lanes.end(), 0);
    return lanes;
  }();
  Vec<uint16_t> all = load(kFirst.data());
  uint16_t* next = numbers;
  for (int64_t word = 0; word < words; ++word) {
    SPARSE_UNROLL
    for (int half = 0; half < 2; ++half, all += 32) {
      const auto own = static_cast<uint32_t>(bits[word] >> 32 * half);
      Vec<uint16_t> list = all;
      asm("vpcompressw %0, %0%{%1%}" : "+v"(list) : "Yk"(own));
      store(next, list);
      next += __builtin_popcount(own);
    }
  }
  return next - numbers;
}
#endif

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
