// Rows of single elements times a few vectors. A bitmap spreads the values out to their columns in
// registers, so the vectors are read in order and no index is read at all.
#pragma once

#include "cpu/simd/copy.h"
#include "cpu/simd/sums.h"

namespace sparse_ext::cpu::simd {
namespace {

constexpr int kGroup = kLanes<float>;
constexpr int kBitmapVectors = kVectorBytes == 64 ? 6 : 4;

// With only four lanes, spreading costs more than reading indices does.
#if SPARSE_VECTOR_BYTES > 16
#if SPARSE_VECTOR_BYTES == 32
// For each byte of the bitmap, the control of a shuffle. A control byte with its top bit set gives
// 0.
template <class Stored>
struct Spreads {
  alignas(32) uint8_t control[256][32] = {};

  constexpr Spreads() {
    constexpr bool kIsFloat = std::is_same_v<Stored, float>;
    constexpr int kPlaceBytes = std::is_same_v<Stored, c10::Half> ? 2 : 4;
    for (int bits = 0; bits < 256; ++bits) {
      for (uint8_t& byte : control[bits]) {
        byte = 0x80;
      }
      for (int lane = 0, rank = 0; lane < 8; rank += bits >> lane & 1, ++lane) {
        rank = kIsFloat && lane == 4 ? 0 : rank;  // Floats are loaded in two halves.
        for (int byte = 0; (bits >> lane & 1) != 0 && byte < int{sizeof(Stored)}; ++byte) {
          control[bits][(lane + 1) * kPlaceBytes - sizeof(Stored) + byte] =
              static_cast<uint8_t>(rank * sizeof(Stored) + byte);
        }
      }
    }
  }
};

template <class Stored>
constexpr Spreads<Stored> kSpreads;
#endif

// The next values at the lanes of `bits`, and zeros at the others. It reads up to kGroup values.
template <class Stored>
SPARSE_HD Vec<float> spread(const Stored* values, uint64_t bits) {
#if SPARSE_VECTOR_BYTES == 64
  return _mm512_maskz_expand_ps(static_cast<__mmask16>(bits), load_as<float>(values));
#else
  const auto* control = reinterpret_cast<const __m256i*>(kSpreads<Stored>.control[bits]);
  const __m128i low = _mm_loadu_si128(reinterpret_cast<const __m128i*>(values));
  if constexpr (std::is_same_v<Stored, float>) {
    const auto* high = reinterpret_cast<const __m128i*>(values + __builtin_popcountll(bits & 15));
    return (Vec<float>)_mm256_shuffle_epi8(_mm256_set_m128i(_mm_loadu_si128(high), low), *control);
  } else if constexpr (std::is_same_v<Stored, c10::BFloat16>) {
    return (Vec<float>)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(low), *control);
  } else {
    return _mm256_cvtph_ps(_mm_shuffle_epi8(low, *reinterpret_cast<const __m128i*>(control)));
  }
#endif
}

template <class Stored>
SPARSE_HD void spread_groups(const Stored* values, uint64_t bits, Vec<float> (&to)[1]) {
  to[0] = spread(values, bits);
}

#if SPARSE_VECTOR_BYTES == 64
// Two groups in half the instructions. It needs VBMI2.
SPARSE_HD void spread_groups(const c10::BFloat16* values, uint64_t bits, Vec<float> (&to)[2]) {
  __m512i cells = _mm512_loadu_si512(values);
  asm("vpexpandw %0, %0%{%1%}%{z%}" : "+v"(cells) : "Yk"(static_cast<uint32_t>(bits)));
  constexpr Vec<uint32_t> kLane{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  constexpr __mmask32 kHighHalves = 0xaaaaaaaa;
  SPARSE_UNROLL
  for (int i = 0; i < 2; ++i) {
    const auto sources = (__m512i)((kLane + i * kGroup) << 16);
    to[i] = (Vec<float>)_mm512_maskz_permutexvar_epi16(kHighHalves, sources, cells);
  }
}
#endif

inline bool are_finite(const float* values, int64_t count) {
  Vec<int32_t> faults{};
  for (int64_t i = 0; i < count; i += kGroup) {
    faults |= load(values + i) * 0 != 0;
  }
  return sum_of_lanes<int32_t>(faults) == 0;
}

// Several rows share each load of a vector. Where sums are few, each has several parts, so that no
// addition waits for the one before.
template <class Stored, int kCount, int kGroupsAtOnce>
__attribute__((noinline)) void multiply_bitmap_by(const BitmapProduct<Stored>& product) {
  constexpr int kRows = kRegisters == 32 && kCount > 2 ? 4 : 2;
  constexpr int kAheadBytes = kStreamAhead * kVectorBytes / 64;  // Wider vectors read faster.
  constexpr int kCells = kGroupsAtOnce * kGroup;
  constexpr int kParts = larger(4 / (kRows * kCount), 1);
  const BitmapProduct<Stored> p = product;
  for (int64_t first = 0; first < p.rows; first += kRows) {
    const Stored* values[kRows];
    const uint64_t* words[kRows];
    for (int i = 0; i < kRows; ++i) {
      const int64_t row = smaller(first + i, p.rows - 1);
      values[i] = p.values[row];
      words[i] = p.bitmap + row * p.words;
    }
    const uint64_t ahead =
        kAheadBytes + (address_of(values[kRows - 1]) - address_of(values[0])) * 2;
    Vec<float> sums[kParts][kRows][kCount] = {};
    const float* x = p.vectors;
    for (int64_t word = 0; word < p.words; ++word) {
      uint64_t left[kRows];
      SPARSE_UNROLL
      for (int i = 0; i < kRows; ++i) {
        left[i] = words[i][word];
      }
      SPARSE_UNROLL
      for (int group = 0; group < 64 / kGroup; group += kGroupsAtOnce) {
        Vec<float> weights[kRows][kGroupsAtOnce];
        SPARSE_UNROLL
        for (int i = 0; i < kRows; ++i) {
          if (group * kGroup * sizeof(Stored) % 128 == 0) {
            prefetch(values[i], ahead);
          }
          const uint64_t bits = left[i] & ((uint64_t{1} << kCells) - 1);
          left[i] >>= kCells;
          spread_groups(values[i], bits, weights[i]);
          values[i] += __builtin_popcountll(bits);
        }
        SPARSE_UNROLL
        for (int n = 0; n < kGroupsAtOnce * kCount; ++n, x += kGroup) {
          const Vec<float> factor = load(x);
          SPARSE_UNROLL
          for (int i = 0; i < kRows; ++i) {
            Vec<float>& sum = sums[(group + n / kCount) % kParts][i][n % kCount];
            sum = multiply_add(weights[i][n / kCount], factor, sum);
          }
        }
      }
    }
    SPARSE_UNROLL
    for (int n = 0; n < kCount; ++n) {
      Vec<float> totals[kRows];
      SPARSE_UNROLL
      for (int i = 0; i < kRows; ++i) {
        totals[i] = sums[0][i][n];
        SPARSE_UNROLL
        for (int part = 1; part < kParts; ++part) {
          totals[i] += sums[part][i][n];
        }
      }
      float* out = p.out + n * p.out_stride + first;
      if constexpr (kRows == 4) {
        const Short<float> four = sums_of_four(totals);
        std::memcpy(out, &four, sizeof(four));
      } else {
        out[0] = sum_of_lanes<float>(totals[0]);
        out[1] = sum_of_lanes<float>(totals[1]);
      }
    }
  }
}

template <class Stored>
void multiply_bitmap(const BitmapProduct<Stored>& p) {
  with_count<kBitmapVectors>(p.count, [&](auto count) {
#if SPARSE_VECTOR_BYTES == 64
    if constexpr (std::is_same_v<Stored, c10::BFloat16> &&
                  count <= 5) {  // More would not fit the registers.
      if (has_vbmi2()) {
        return multiply_bitmap_by<Stored, count, 2>(p);
      }
    }
#endif
    multiply_bitmap_by<Stored, count, 1>(p);
  });
}
#endif

}  // namespace
}  // namespace sparse_ext::cpu::simd
