// Arithmetic that reads the same for real and complex floating-point numbers.
#pragma once

#include <cmath>
#include <limits>

#include "core/scalars.h"

namespace sparse_ext {

template <class T>
struct PartsOf {
  using Real = T;
  template <class Other>
  using With = Other;
};
template <class T>
struct PartsOf<Complex<T>> {
  using Real = T;
  template <class Other>
  using With = Complex<Other>;
};

template <class T>
using Real = typename PartsOf<T>::Real;
// Complex if T is, with parts of type R.
template <class T, class R>
using WithParts = typename PartsOf<T>::template With<R>;
template <class T>
using InDouble = WithParts<T, double>;

template <class T>
constexpr double kEpsilon = std::numeric_limits<Real<T>>::epsilon();

template <class T>
SPARSE_HD Complex<T> operator-(Complex<T> z) {
  return {-z.re, -z.im};
}

template <class T>
SPARSE_HD Complex<T> operator-(Complex<T> a, Complex<T> b) {
  return {a.re - b.re, a.im - b.im};
}

template <class T>
SPARSE_HD Complex<T> operator*(Complex<T> z, std::type_identity_t<T> factor) {
  return {z.re * factor, z.im * factor};
}

template <class T>
SPARSE_HD Real<T> real_part(T x) {
  if constexpr (kIsComplex<T>) {
    return x.re;
  } else {
    return x;
  }
}

template <class T>
SPARSE_HD T conjugate(T x) {
  if constexpr (kIsComplex<T>) {
    x.im = -x.im;
  }
  return x;
}

template <class To, class From>
SPARSE_HD To number_cast(From x) {
  if constexpr (kIsComplex<From>) {
    return {static_cast<Real<To>>(x.re), static_cast<Real<To>>(x.im)};
  } else if constexpr (kIsComplex<To>) {
    return {static_cast<Real<To>>(x), 0};
  } else {
    return static_cast<To>(x);
  }
}

template <class T>
SPARSE_HD InDouble<T> in_double(T x) {
  return number_cast<InDouble<T>>(x);
}

// |re| + |im|, which is cheap, and within a factor of 1.42 of the absolute value.
template <class T>
SPARSE_HD double magnitude(T x) {
  if constexpr (kIsComplex<T>) {
    return magnitude(x.re) + magnitude(x.im);
  } else {
    return fabs(static_cast<double>(x));
  }
}

// re(conj(a) * b), in double.
template <class T>
SPARSE_HD double real_dot(T a, T b) {
  return real_part(conjugate(in_double(a)) * in_double(b));
}

template <class T>
SPARSE_HD double absolute(T x) {
  if constexpr (kIsComplex<T>) {
    return hypot(static_cast<double>(x.re), static_cast<double>(x.im));
  } else {
    return magnitude(x);
  }
}

// The divisor is scaled first, so that its square cannot overflow.
template <class T>
SPARSE_HD Complex<T> operator/(Complex<T> a, Complex<T> b) {
  const T size = static_cast<T>(magnitude(b));
  const Complex<T> unit{b.re / size, b.im / size};
  const Complex<T> product = a * conjugate(unit);
  const T square = unit.re * b.re + unit.im * b.im;
  return {product.re / square, product.im / square};
}

SPARSE_HD bool is_finite(double size) {
  return size - size == 0;  // NOLINT(misc-redundant-expression)
}

// The four types in which systems are solved.
template <class F>
void with_field(Element element, const F& f) {
  switch (element) {
    case Element::ComplexFloat:
      return f(Complex<float>{});
    case Element::ComplexDouble:
      return f(Complex<double>{});
    default:
      return with_float_or_double(element, f);
  }
}

}  // namespace sparse_ext
