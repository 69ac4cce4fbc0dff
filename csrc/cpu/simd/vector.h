// Vectors of SPARSE_VECTOR_BYTES, on the compiler's vector extension. A complex vector has one
// lane.
#pragma once

#include "cpu/simd/prelude.h"

namespace sparse_ext::cpu::simd {
namespace {

constexpr int kVectorBytes = SPARSE_VECTOR_BYTES;
// How far ahead a stream through memory is asked for. The hardware's prefetcher stops at each page.
constexpr int kStreamAhead = 4096;
#ifdef __aarch64__
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = kVectorBytes == 64 ? 32 : 16;
#endif

#if SPARSE_VECTOR_BYTES == 64
// The first CPUs with AVX-512 lack these instructions. So nothing is compiled for them, and they
// are written out.
SPARSE_HD bool has_vbmi2() {
  return __builtin_cpu_supports("avx512vbmi2");
}
#endif

template <class T, int kCount>
struct VectorOf {
  typedef T type __attribute__((vector_size(kCount * sizeof(T))));  // NOLINT(modernize-use-using)
};
template <class T>
struct VectorOf<Complex<T>, 1> {
  using type = Complex<T>;
};

template <class T>
constexpr int kLanes = kIsComplex<T> ? 1 : kVectorBytes / static_cast<int>(sizeof(T));
// Integers and complex numbers get only the most general form of each loop.
template <class T>
constexpr bool kIsTuned = std::is_floating_point_v<T>;
template <class T>
using Vec = typename VectorOf<T, kLanes<T>>::type;
template <class T>
using Short = typename VectorOf<T, 16 / sizeof(T)>::type;

// A real vector at any address. Through memcpy, GCC takes 32 bytes for an integer, and then keeps
// each sum that is loaded or stored in two registers.
template <class T>
struct __attribute__((packed, may_alias)) InMemory {
  Vec<T> vector;
};

template <class T>
SPARSE_HD Vec<T> load(const T* from) {
  if constexpr (kIsComplex<T>) {
    Vec<T> v;
    std::memcpy(&v, from, sizeof(v));
    return v;
  } else {
    return reinterpret_cast<const InMemory<T>*>(from)->vector;
  }
}

template <class T>
SPARSE_HD void store(T* to, Vec<T> v) {
  if constexpr (kIsComplex<T>) {
    std::memcpy(to, &v, sizeof(v));
  } else {
    reinterpret_cast<InMemory<T>*>(to)->vector = v;
  }
}

// A store of an aligned vector that need not read its cache line first, and leaves it in no cache.
// Other threads see it after finish_streaming().
template <class T>
SPARSE_HD void stream(T* to, Vec<T> v) {
#if SPARSE_VECTOR_BYTES == 64
  _mm512_stream_ps(reinterpret_cast<float*>(to), (__m512)v);
#elif SPARSE_VECTOR_BYTES == 32
  _mm256_stream_ps(reinterpret_cast<float*>(to), (__m256)v);
#else
  store(to, v);
#endif
}

SPARSE_HD void finish_streaming() {
#if SPARSE_VECTOR_BYTES > 16
  _mm_sfence();
#endif
}

template <class T>
SPARSE_HD Vec<T> splat(T value) {
  if constexpr (kIsComplex<T>) {
    return value;
  } else {
    return value - Vec<T>{};  // Subtraction keeps the sign of a zero, and so compiles to nothing.
  }
}

// a * b + c. The instruction is explicit, so that every loop rounds alike.
template <class V>
SPARSE_HD V multiply_add(V a, V b, V c) {
#if SPARSE_VECTOR_BYTES > 16
  if constexpr (std::is_same_v<V, float>) {
    return __builtin_fmaf(a, b, c);
  } else if constexpr (std::is_same_v<V, double>) {
    return __builtin_fma(a, b, c);
  } else if constexpr (std::is_same_v<V, Short<float>>) {
    return _mm_fmadd_ps(a, b, c);
  } else if constexpr (std::is_same_v<V, Short<double>>) {
    return _mm_fmadd_pd(a, b, c);
  } else if constexpr (std::is_same_v<V, Vec<float>>) {
#if SPARSE_VECTOR_BYTES == 64
    return _mm512_fmadd_ps(a, b, c);
  } else {
    return _mm512_fmadd_pd(a, b, c);
#else
    return _mm256_fmadd_ps(a, b, c);
  } else {
    return _mm256_fmadd_pd(a, b, c);
#endif
  }
#elif defined(__aarch64__)
  if constexpr (std::is_floating_point_v<V>) {
    return std::fma(a, b, c);
  } else if constexpr (std::is_same_v<V, Vec<float>>) {
    return vfmaq_f32(c, a, b);
  } else if constexpr (std::is_same_v<V, Vec<double>>) {
    return vfmaq_f64(c, a, b);
  } else {
    return a * b + c;
  }
#else
  return a * b + c;
#endif
}

// Keeps the compiler from making it a base and an index, which costs Intel's cores a second
// operation in each FMA that reads memory.
template <class T>
SPARSE_HD const T* in_register(const T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

// The first `count` lanes of a vector. Memory behind the others is never touched.
template <class T>
class FirstLanes {
 public:
#if SPARSE_VECTOR_BYTES == 64
  SPARSE_HD explicit FirstLanes(int64_t count) : mask_((1U << count * sizeof(T) / 4) - 1) {}
  SPARSE_HD Vec<T> load(const T* from, Vec<T> rest = Vec<T>{}) const {
    return (Vec<T>)_mm512_mask_loadu_ps((__m512)rest, mask_, from);
  }
  SPARSE_HD void store(T* to, Vec<T> v) const {
    _mm512_mask_storeu_ps(to, mask_, (__m512)v);
  }

 private:
  __mmask16 mask_;
#elif SPARSE_VECTOR_BYTES == 32
  SPARSE_HD explicit FirstLanes(int64_t count)
      : mask_(_mm256_cmpgt_epi32(_mm256_set1_epi32(static_cast<int>(count * sizeof(T) / 4)),
                                 _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7))) {}
  SPARSE_HD Vec<T> load(const T* from) const {
    return (Vec<T>)_mm256_maskload_ps(reinterpret_cast<const float*>(from), mask_);
  }
  SPARSE_HD Vec<T> load(const T* from, Vec<T> rest) const {
    return (Vec<T>)_mm256_blendv_ps((__m256)rest, (__m256)load(from), (__m256)mask_);
  }
  SPARSE_HD void store(T* to, Vec<T> v) const {
    _mm256_maskstore_ps(reinterpret_cast<float*>(to), mask_, (__m256)v);
  }

 private:
  __m256i mask_;
#else
  SPARSE_HD explicit FirstLanes(int64_t count) : count_(count) {}
  SPARSE_HD Vec<T> load(const T* from, Vec<T> rest = Vec<T>{}) const {
    if constexpr (kLanes<T> == 1) {
      return count_ > 0 ? *from : rest;
    } else {
      for (int lane = 0; lane < kLanes<T>; ++lane) {
        rest[lane] = lane < count_ ? from[lane] : rest[lane];
      }
      return rest;
    }
  }
  SPARSE_HD void store(T* to, Vec<T> v) const {
    std::memcpy(to, &v, count_ * sizeof(T));
  }

 private:
  int64_t count_;
#endif
};

// Stands in for FirstLanes where a vector is full.
template <class T>
struct AllLanes {
  SPARSE_HD Vec<T> load(const T* from, Vec<T> = Vec<T>{}) const { return simd::load(from); }
  SPARSE_HD void store(T* to, Vec<T> v) const { simd::store(to, v); }
};

// Calls f(first, lanes) for each vector of an array.
template <class T, class F>
SPARSE_HD void for_each_vector_of(int64_t count, const F& f) {
  int64_t first = 0;
  for (; first + kLanes<T> <= count; first += kLanes<T>) {
    f(first, AllLanes<T>{});
  }
  if (first < count && 1 < kLanes<T>) {
    f(first, FirstLanes<T>(count - first));
  }
}

// Calls f(a constant equal to `count`), which is from 1 to kMost.
template <int kMost, class F>
SPARSE_HD void with_count(int64_t count, const F& f) {
  if constexpr (kMost > 1) {
    if (count < kMost) {
      return with_count<kMost - 1>(count, f);
    }
  }
  f(std::integral_constant<int, kMost>{});
}

// Lane i of the result is lane kPick(i) of a followed by b.
template <int (*kPick)(int), class V, int... kLane>
SPARSE_HD V shuffle(V a, V b, std::integer_sequence<int, kLane...>) {
#if defined(__clang__) || __GNUC__ >= 12
  return __builtin_shufflevector(a, b, kPick(kLane)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){kPick(kLane)...});
#endif
}

template <int kLane>
constexpr int lane_of_each_four(int lane) {
  return lane / 4 * 4 + kLane;
}

// A vector of each of four values, from one load.
SPARSE_HD void splat_four(const float* values, Vec<float> (&to)[4]) {
#if SPARSE_VECTOR_BYTES == 64
  const Vec<float> all = _mm512_maskz_broadcast_f32x4(0xffff, _mm_loadu_ps(values));
#elif SPARSE_VECTOR_BYTES == 32
  const Vec<float> all = _mm256_broadcast_ps(reinterpret_cast<const __m128*>(values));
#else
  const Vec<float> all = load(values);
#endif
  const auto lanes = std::make_integer_sequence<int, kLanes<float>>{};
  to[0] = shuffle<lane_of_each_four<0>>(all, all, lanes);
  to[1] = shuffle<lane_of_each_four<1>>(all, all, lanes);
  to[2] = shuffle<lane_of_each_four<2>>(all, all, lanes);
  to[3] = shuffle<lane_of_each_four<3>>(all, all, lanes);
}

template <int kStep>
constexpr int partner_lane(int lane) {
  return lane ^ kStep;
}

struct Add {
  template <class V>
  SPARSE_HD V operator()(V a, V b) const {
    return a + b;
  }
};

// Combines all lanes, and leaves the result in each.
template <class T, int kStep = kLanes<T> / 2, class Combine>
SPARSE_HD Vec<T> across_lanes(Vec<T> v, Combine combine) {
  if constexpr (kStep == 0) {
    return v;
  } else {
    const auto lanes = std::make_integer_sequence<int, kLanes<T>>{};
    return across_lanes<T, kStep / 2>(combine(v, shuffle<partner_lane<kStep>>(v, v, lanes)),
                                      combine);
  }
}

template <class T>
SPARSE_HD T sum_of_lanes(Vec<T> v) {
  if constexpr (kLanes<T> == 1) {
    return v;
  } else {
    return across_lanes<T>(v, Add{})[0];
  }
}

}  // namespace
}  // namespace sparse_ext::cpu::simd
