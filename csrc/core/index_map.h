// Index arithmetic that is exact for every index below 2^63.
#pragma once

#include "core/portability.h"

namespace sparse_ext {

struct Division {
  int64_t quotient;
  int64_t remainder;
};

// The upper 64 bits of a * b.
SPARSE_HD uint64_t high_product(uint64_t a, uint64_t b) {
#ifdef __CUDA_ARCH__
  return __umul64hi(a, b);
#else
  return static_cast<uint64_t>(static_cast<unsigned __int128>(a) * b >> 64);
#endif
}

// Divides non-negative numbers by a fixed one with a multiplication and a shift.
class Divisor {
 public:
  Divisor() = default;

  // Nothing indexes an axis of size 0, so 0 is taken as 1.
  explicit Divisor(int64_t value) {
    if (value > 1) {
      value_ = value;
      shift_ = 64 - __builtin_clzll(static_cast<uint64_t>(value - 1));
      const auto scaled = static_cast<unsigned __int128>(1) << (63 + shift_);
      magic_ = static_cast<uint64_t>(scaled / static_cast<uint64_t>(value)) + 1;
    }
  }

  SPARSE_HD int64_t value() const { return value_; }

  SPARSE_HD int64_t divide(int64_t n) const {
    return static_cast<int64_t>(high_product(static_cast<uint64_t>(n) << 1, magic_) >> shift_);
  }

  SPARSE_HD Division split(int64_t n) const {
    const int64_t quotient = divide(n);
    return {quotient, n - quotient * value_};
  }

 private:
  uint64_t magic_ = (uint64_t{1} << 63) + 1;
  int64_t value_ = 1;
  int shift_ = 0;
};

// Takes a row-major index into some axes to the sum of its coordinates times their strides.
struct IndexMap {
  static constexpr int kMaxAxes = 20;  // Keeps a kernel's arguments small.

  int outermost = 0;  // Axes are listed innermost first.
  int64_t count = 1;  // The product of the sizes.
  int64_t stride[kMaxAxes] = {};
  Divisor size[kMaxAxes];

  SPARSE_HD int64_t operator()(int64_t index) const {
    int64_t offset = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 1  // There are few axes, and kernels have many copies of this loop.
#endif
    for (int axis = 0; axis < outermost; ++axis) {
      const auto [rest, coordinate] = size[axis].split(index);
      offset += coordinate * stride[axis];
      index = rest;
    }
    return offset + index * stride[outermost];
  }
};

}  // namespace sparse_ext
