// Sums that many threads add to in any order, and whose bits are the same every time.
//
// Integer additions have no order. So a first pass finds each sum's largest term, and a second adds
// the terms as integer multiples of a small fraction of that one. With n terms the error is at most
// n^2 2^-60 of the largest for a float, and n^3 2^-120 for a double, before the one rounding.
#pragma once

#include <cmath>

#include "cuda/launch.cuh"

namespace sparse_ext::cuda {

enum class SumPass { Clear, FindLargest, Add, Finish };

// That a word has for the fraction of each term, if it must hold so many terms and a sign.
__device__ inline int digits_for(int64_t terms) {
  return __clzll(terms) - 3;
}

// For a float or a double. A result starts as 0, and holds the largest magnitude in between.
template <class Real>
class ExactSums {
  using Word = unsigned long long;
  using Bits = std::conditional_t<sizeof(Real) == 4, unsigned, Word>;

 public:
  static constexpr int kWords = sizeof(Real) / 4;  // Of scratch, for each result.

  // No sum has more than `most_terms`.
  __device__ ExactSums(void* results, Word* words, int64_t most_terms)
      : results_(static_cast<Real*>(results)), words_(words), digits_(digits_for(most_terms)) {}

  __device__ void add(SumPass pass, int64_t place, Real term) const {
    if (pass == SumPass::FindLargest) {  // As an integer, NaN is above infinity.
      Bits bits = 0;
      memcpy(&bits, &term, sizeof(term));
      atomicMax(reinterpret_cast<Bits*>(results_ + place), bits << 1 >> 1);
      return;
    }
    Word* words = words_ + place * kWords;
    if (!std::isfinite(results_[place])) {
      atomicOr(words, std::isnan(term)    ? 3ULL
                      : term == INFINITY  ? 1ULL
                      : term == -INFINITY ? 2ULL
                                          : 0ULL);
      return;
    }
    double rest = times_power_of_two(term, digits_ - exponent_at(place));
    SPARSE_UNROLL
    for (int i = 0; i < kWords; ++i) {
      const auto whole = static_cast<int64_t>(rest);
      atomicAdd(words + i, static_cast<Word>(whole));
      rest = times_power_of_two(rest - static_cast<double>(whole), digits_);
    }
  }

  __device__ void clear(int64_t place) const {
    for (int i = 0; i < kWords; ++i) {
      words_[place * kWords + i] = 0;
    }
  }

  __device__ void finish(int64_t place) const {
    const Word* words = words_ + place * kWords;
    if (!std::isfinite(results_[place])) {
      results_[place] = words[0] == 3 ? NAN : words[0] == 1 ? INFINITY : -INFINITY;
      return;
    }
    double sum = 0;
    SPARSE_UNROLL
    for (int i = kWords - 1; i >= 0; --i) {
      sum = times_power_of_two(sum, -digits_) + static_cast<double>(static_cast<int64_t>(words[i]));
    }
    results_[place] = static_cast<Real>(times_power_of_two(sum, exponent_at(place) - digits_));
  }

 private:
  // The largest term is below twice this power of two.
  __device__ int exponent_at(int64_t place) const {
    return static_cast<int>(__double_as_longlong(results_[place]) >> 52) - 1023;
  }

  // In two steps, since the power alone may be out of range.
  static __device__ double times_power_of_two(double value, int exponent) {
    const auto power = [](int own) { return __longlong_as_double(int64_t{own + 1023} << 52); };
    return value * power(exponent / 2) * power(exponent - exponent / 2);
  }

  Real* results_;
  Word* words_;
  int digits_;
};

// Integers need one pass, and no scratch.
template <>
class ExactSums<uint64_t> {
 public:
  static constexpr int kWords = 0;

  __device__ ExactSums(void* results, unsigned long long*, int64_t)
      : results_(static_cast<unsigned long long*>(results)) {}

  __device__ void add(SumPass, int64_t place, unsigned long long term) const {
    atomicAdd(results_ + place, term);
  }
  __device__ void clear(int64_t) const {}
  __device__ void finish(int64_t) const {}

 private:
  unsigned long long* results_;
};

}  // namespace sparse_ext::cuda
