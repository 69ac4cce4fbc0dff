// Copies that convert and transpose. The contracts are in routines.h.
#pragma once

#include "cpu/simd/vector.h"

namespace sparse_ext::cpu::simd {
namespace {

template <int64_t kPiece>
void copy_runs_by(const char* from, const IndexMap& runs, int64_t run_bytes, char* to,
                  const char* upcoming) {
  constexpr int64_t kWritesAhead = 2048;
  const int64_t count = runs.count;
  const int64_t stride = runs.stride[0];
  const bool is_one_axis = runs.outermost == 0;
  const int64_t last = run_bytes - kPiece;
  for (int64_t run = 0; run < count; ++run, to += run_bytes) {
    const int64_t offset = is_one_axis ? run * stride : runs(run);
    for (int64_t done = 0; done < last; done += kPiece) {
      prefetch(upcoming, offset + done);
      prefetch(to, kWritesAhead + done);
      std::memcpy(to + done, from + offset + done, kPiece);
    }
    prefetch(upcoming, offset + last);
    prefetch(to, kWritesAhead + last);
    std::memcpy(to + last, from + offset + last, kPiece);
  }
}

inline void copy_runs(const char* from, const IndexMap& runs, int64_t run_bytes, char* to,
                      const char* upcoming) {
  const auto copy = run_bytes >= kVectorBytes ? copy_runs_by<kVectorBytes>
                    : run_bytes >= 16         ? copy_runs_by<16>
                    : run_bytes >= 4          ? copy_runs_by<4>
                    : run_bytes >= 2          ? copy_runs_by<2>
                                              : copy_runs_by<1>;
  if (from != nullptr) {
    copy(from, runs, run_bytes, to, upcoming);
  }
}

using Shorts = VectorOf<uint16_t, kLanes<float>>::type;

// The compiler's own conversion goes by halves, in four instructions.
SPARSE_HD Vec<uint32_t> load_widened(const uint16_t* from) {
  Shorts shorts;
  std::memcpy(&shorts, from, sizeof(shorts));
#if SPARSE_VECTOR_BYTES == 64
  return (Vec<uint32_t>)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)shorts);
#elif SPARSE_VECTOR_BYTES == 32
  return (Vec<uint32_t>)_mm256_cvtepu16_epi32((__m128i)shorts);
#else
  return __builtin_convertvector(shorts, Vec<uint32_t>);
#endif
}

template <class T, class Stored>
SPARSE_HD Vec<T> load_as(const Stored* from) {
  if constexpr (std::is_same_v<Stored, T>) {
    return load(from);
  } else if constexpr (std::is_same_v<Stored, c10::BFloat16>) {
    return (Vec<float>)(load_widened(reinterpret_cast<const uint16_t*>(from)) << 16);
#ifdef __aarch64__
  } else if constexpr (std::is_same_v<Stored, c10::Half>) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(reinterpret_cast<const uint16_t*>(from))));
#endif
  } else {
#if SPARSE_VECTOR_BYTES == 64
    return _mm512_maskz_cvtph_ps(0xffff,
                                 _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
#elif SPARSE_VECTOR_BYTES == 32
    return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
#else
    return Vec<T>{static_cast<T>(from[0]), static_cast<T>(from[1]), static_cast<T>(from[2]),
                  static_cast<T>(from[3])};
#endif
  }
}

// Rounds to nearest, ties to even.
template <class T, class Stored>
SPARSE_HD void store_as(Stored* to, Vec<T> v) {
  if constexpr (std::is_same_v<Stored, T>) {
    store(to, v);
  } else if constexpr (std::is_same_v<Stored, c10::BFloat16>) {
    const auto bits = (Vec<uint32_t>)v;
    const Vec<uint32_t> rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    const auto is_nan = (bits & 0x7fffffff) > 0x7f800000;
    const auto shorts = __builtin_convertvector(is_nan ? splat<uint32_t>(0x7fc0) : rounded, Shorts);
    std::memcpy(static_cast<void*>(to), &shorts, sizeof(shorts));
#ifdef __aarch64__
  } else if constexpr (std::is_same_v<Stored, c10::Half>) {
    vst1_u16(reinterpret_cast<uint16_t*>(to), vreinterpret_u16_f16(vcvt_f16_f32(v)));
#endif
  } else {
#if SPARSE_VECTOR_BYTES == 64
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                        _mm512_maskz_cvtps_ph(0xffff, v, _MM_FROUND_TO_NEAREST_INT));
#elif SPARSE_VECTOR_BYTES == 32
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#else
    for (int lane = 0; lane < kLanes<T>; ++lane) {
      to[lane] = static_cast<Stored>(v[lane]);
    }
#endif
  }
}

template <int kCount, int kStep, int kHalf>
constexpr int exchanged_lane(int lane) {
  return ((lane & kStep) != 0 ? kCount + lane - kStep : lane) + kHalf * kStep;
}

// Transposes a square of vectors by swapping ever smaller off-diagonal squares.
template <class T, int kStep = kLanes<T> / 2>
SPARSE_HD void transpose_square(Vec<T> (&rows)[kLanes<T>]) {
  if constexpr (kStep > 0) {
    const auto lanes = std::make_integer_sequence<int, kLanes<T>>{};
    SPARSE_UNROLL
    for (int row = 0; row < kLanes<T>; ++row) {
      if ((row & kStep) == 0) {
        const Vec<T> a = rows[row];
        const Vec<T> b = rows[row + kStep];
        rows[row] = shuffle<exchanged_lane<kLanes<T>, kStep, 0>>(a, b, lanes);
        rows[row + kStep] = shuffle<exchanged_lane<kLanes<T>, kStep, 1>>(a, b, lanes);
      }
    }
    transpose_square<T, kStep / 2>(rows);
  }
}

template <class From, class To>
void copy_tile(Tile<const From> from, Tile<To> to, int64_t rows, int64_t columns) {
  using T = Accumulator<To>;
  constexpr int64_t kSide = kLanes<T>;
  constexpr int64_t kRowsAhead = 16;
  if (to.column_stride != 1 || (columns == 1 && to.row_stride == 1)) {
    std::swap(from.row_stride, from.column_stride);
    std::swap(to.row_stride, to.column_stride);
    std::swap(rows, columns);
  }
  const auto source = [&](int64_t row, int64_t column) {
    return from.data + row * from.row_stride + column * from.column_stride;
  };
  const int64_t vector_columns = to.column_stride == 1 ? columns / kSide * kSide : 0;
  int64_t vector_rows = 0;
  if (from.column_stride == 1) {
    vector_rows = rows;
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = 0; column < vector_columns; column += kSide) {
        prefetch(source(row, column), kRowsAhead * from.row_stride * sizeof(From));
        store_as<T>(to.data + row * to.row_stride + column, load_as<T>(source(row, column)));
      }
    }
  } else if (from.column_stride == 0) {  // The gradient of a sum.
    vector_rows = rows;
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = 0; column < vector_columns; column += kSide) {
        store_as<T>(to.data + row * to.row_stride + column, splat(static_cast<T>(*source(row, 0))));
      }
    }
  } else if (from.row_stride == 1) {
    vector_rows = rows / kSide * kSide;
    // The inner loop follows the side whose rows lie further apart, as that one is in memory.
    const bool follows_source = from.column_stride > to.row_stride;
    const int64_t outer_end = follows_source ? vector_columns : vector_rows;
    const int64_t inner_end = follows_source ? vector_rows : vector_columns;
    for (int64_t outer = 0; outer < outer_end; outer += kSide) {
      for (int64_t inner = 0; inner < inner_end; inner += kSide) {
        const int64_t row = follows_source ? inner : outer;
        const int64_t column = follows_source ? outer : inner;
        Vec<T> square[kSide];
        SPARSE_UNROLL
        for (int i = 0; i < kSide; ++i) {
          square[i] = load_as<T>(source(row, column + i));
        }
        transpose_square<T>(square);
        SPARSE_UNROLL
        for (int i = 0; i < kSide; ++i) {
          store_as<T>(to.data + (row + i) * to.row_stride + column, square[i]);
        }
      }
    }
  }
  for (int64_t row = vector_columns == columns ? vector_rows : 0; row < rows; ++row) {
    for (int64_t column = row < vector_rows ? vector_columns : 0; column < columns; ++column) {
      to.data[row * to.row_stride + column * to.column_stride] =
          static_cast<To>(*source(row, column));
    }
  }
}

}  // namespace
}  // namespace sparse_ext::cpu::simd
