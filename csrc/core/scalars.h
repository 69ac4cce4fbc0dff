// Element types, and the types in which they are summed.
#pragma once

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <type_traits>

#include "core/portability.h"

namespace sparse_ext {

// Integers go by size alone: wrapping arithmetic has the same bits with and without a sign.
enum class Element {
  Float,
  Double,
  Half,
  BFloat16,
  ComplexFloat,
  ComplexDouble,
  Int8,
  Int16,
  Int32,
  Int64,
  // These are only moved, and added where an index repeats.
  Bool,
  ComplexHalf,
  Float8E4M3,
  Float8E5M2,
  Float8E4M3Fnuz,
  Float8E5M2Fnuz,
  // Moved only.
  Opaque,
};

template <class T>
struct alignas(2 * sizeof(T)) Complex {
  T re;
  T im;

  SPARSE_HD Complex operator+(Complex z) const { return {re + z.re, im + z.im}; }
  SPARSE_HD Complex operator*(Complex z) const {
    return {re * z.re - im * z.im, re * z.im + im * z.re};
  }
  SPARSE_HD Complex& operator+=(Complex z) { return *this = *this + z; }
};

template <class T>
constexpr bool kIsComplex = false;
template <class T>
inline constexpr bool kIsComplex<Complex<T>> = true;

template <class T>
constexpr bool kIsHalf = std::is_same_v<T, c10::Half> || std::is_same_v<T, c10::BFloat16>;

template <class T>
using Accumulator =
    std::conditional_t<kIsHalf<T>, float,
                       std::conditional_t<std::is_integral_v<T> && (sizeof(T) < 4), uint32_t, T>>;

// A number from the caller, ready to become any accumulator type.
struct Constant {
  double re = 0;
  double im = 0;
  int64_t integer = 0;

  bool is_one() const { return re == 1 && im == 0; }

  template <class T>
  T as() const {
    if constexpr (kIsComplex<T>) {
      return {static_cast<decltype(T::re)>(re), static_cast<decltype(T::re)>(im)};
    } else if constexpr (std::is_integral_v<T>) {
      return static_cast<T>(integer);
    } else {
      return static_cast<T>(re);
    }
  }
};

// Calls `f` with a value of the element's type.
template <class F>
void with_real(Element element, const F& f) {
  switch (element) {
    case Element::Float:
      return f(float{});
    case Element::Double:
      return f(double{});
    case Element::Half:
      return f(c10::Half{});
    case Element::BFloat16:
      return f(c10::BFloat16{});
    default:
      throw_fault("no kernel for this dtype");
  }
}

template <class F>
void with_number(Element element, const F& f) {
  switch (element) {
    case Element::ComplexFloat:
      return f(Complex<float>{});
    case Element::ComplexDouble:
      return f(Complex<double>{});
    case Element::Int8:
      return f(uint8_t{});
    case Element::Int16:
      return f(uint16_t{});
    case Element::Int32:
      return f(uint32_t{});
    case Element::Int64:
      return f(uint64_t{});
    default:
      return with_real(element, f);
  }
}

template <class F>
void with_float_or_double(Element element, const F& f) {
  element == Element::Float ? f(float{}) : f(double{});
}

// The types that others are widened to, for kernels that have no form for each.
template <class F>
void with_wide_number(Element element, const F& f) {
  switch (element) {
    case Element::ComplexFloat:
      return f(Complex<float>{});
    case Element::ComplexDouble:
      return f(Complex<double>{});
    case Element::Int64:
      return f(uint64_t{});
    default:
      return with_float_or_double(element, f);
  }
}

// Values are moved as words: the widest of these types that sizes and alignment allow.
struct alignas(16) Word16 {
  uint64_t low;
  uint64_t high;
};

// `spans` is the bitwise or of every address, stride and length involved, in bytes.
inline int widest_word(uint64_t spans) {
  return 1 << __builtin_ctzll(spans | sizeof(Word16));
}

inline uint64_t address_of(const void* pointer) {
  return reinterpret_cast<uintptr_t>(pointer);
}

template <class F>
void with_word(int64_t bytes, const F& f) {
  switch (bytes) {
    case 1:
      return f(uint8_t{});
    case 2:
      return f(uint16_t{});
    case 4:
      return f(uint32_t{});
    case 8:
      return f(uint64_t{});
    default:
      return f(Word16{});
  }
}

// Whether a word has any of the bits of `mask`, which repeats every 8 bytes.
template <class Word>
SPARSE_HD bool has_bits(Word word, uint64_t mask) {
  if constexpr (std::is_same_v<Word, Word16>) {
    return ((word.low | word.high) & mask) != 0;
  } else {
    return (word & static_cast<Word>(mask)) != 0;
  }
}

}  // namespace sparse_ext
