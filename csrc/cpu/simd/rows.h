// Softmax and its relatives over one line.
#pragma once

#include "cpu/simd/vector.h"

namespace sparse_ext::cpu::simd {
namespace {

template <class T>
constexpr T kInfinity = std::numeric_limits<T>::infinity();

// e^x for x <= 0 or NaN, within about one unit in the last place. Subnormal results become 0.
template <class T>
SPARSE_HD Vec<T> exponential(Vec<T> x) {
  constexpr bool kIsFloat = sizeof(T) == 4;
  using Bits = Vec<std::conditional_t<kIsFloat, uint32_t, uint64_t>>;
  constexpr int kMantissa = std::numeric_limits<T>::digits - 1;
  constexpr T kLowest = kIsFloat ? -87.3 : -708.3;
  // Adding this rounds to an integer, and leaves the exponent of its power of two in the low bits.
  constexpr T kRounder = 3 * static_cast<T>(uint64_t{1} << (kMantissa - 1)) +
                         (std::numeric_limits<T>::max_exponent - 1);
  constexpr T kLn2High = kIsFloat ? 0.693359375 : 6.93147180369123816490e-01;
  constexpr T kLn2Low = kIsFloat ? -2.12194440054690583e-4 : 1.90821492927058770002e-10;
  constexpr int kDegree = kIsFloat ? 7 : 13;

  const auto vanishes = x < kLowest;
  x = vanishes ? Vec<T>{} : x;
  const Vec<T> rounded = multiply_add(x, splat<T>(1.4426950408889634), splat(kRounder));
  const Vec<T> n = rounded - kRounder;
  const Vec<T> r = multiply_add(n, splat(-kLn2Low), multiply_add(n, splat(-kLn2High), x));
  double factorial = kIsFloat ? 5040.0 : 6227020800.0;
  Vec<T> series = splat(static_cast<T>(1 / factorial));
  SPARSE_UNROLL
  for (int power = kDegree; power > 0; --power) {
    factorial /= power;
    series = multiply_add(series, r, splat(static_cast<T>(1 / factorial)));
  }
  return vanishes ? Vec<T>{} : series * (Vec<T>)((Bits)rounded << kMantissa);
}

// Passes over NaN, which reaches the result through the exponential instead.
struct Max {
  template <class V>
  SPARSE_HD V operator()(V a, V b) const {
    return a < b ? b : a;
  }
};

// The end of a line. What waits for the next pass stays in a register, since a masked load would
// stall behind the masked store.
template <class T>
struct TailLanes : FirstLanes<T> {
  Vec<T>& waiting;
};

template <class T, class Lanes>
SPARSE_HD void put_aside(Lanes lanes, T* place, Vec<T> v) {
  if constexpr (std::is_same_v<Lanes, TailLanes<T>>) {
    lanes.waiting = v;
  } else {
    lanes.store(place, v);
  }
}

template <class T, class Lanes>
SPARSE_HD Vec<T> take_back(Lanes lanes, const T* place) {
  if constexpr (std::is_same_v<Lanes, TailLanes<T>>) {
    return lanes.waiting;
  } else {
    return lanes.load(place);
  }
}

// A pass takes a vector of the line and its rows' totals from the pass before, and returns what to
// combine into the next totals. `Lanes` fills missing lanes with the given neutral value.
template <class T>
struct MaxPass {
  static constexpr T kNeutral = -kInfinity<T>;
  using Combine = Max;
  template <class Lanes>
  static SPARSE_HD Vec<T> at(const LineRows<T>& rows, int64_t i, Lanes lanes, Vec<T>) {
    return lanes.load(rows.a + i, splat(kNeutral));
  }
  // Shifting a row of -inf by 0 gives it zeros, where shifting by its maximum would give NaN.
  static SPARSE_HD Vec<T> finish(Vec<T> most) { return most == kNeutral ? Vec<T>{} : most; }
};

template <class T>
struct SummingPass {
  static constexpr T kNeutral = 0;
  using Combine = Add;
  static SPARSE_HD Vec<T> finish(Vec<T> sum) { return sum; }
};

template <class T>
struct ExponentialPass : SummingPass<T> {
  template <class Lanes>
  static SPARSE_HD Vec<T> at(const LineRows<T>& rows, int64_t i, Lanes lanes, Vec<T> most) {
    const Vec<T> power = exponential<T>(lanes.load(rows.a + i, splat(-kInfinity<T>)) - most);
    put_aside<T>(lanes, rows.out + i, power);
    return power;
  }
  static SPARSE_HD Vec<T> finish(Vec<T> sum) { return sum == 0 ? Vec<T>{} : 1 / sum; }
};

template <class T, bool kWeighted>
struct SumPass : SummingPass<T> {
  template <class Lanes>
  static SPARSE_HD Vec<T> at(const LineRows<T>& rows, int64_t i, Lanes lanes, Vec<T>) {
    return kWeighted ? lanes.load(rows.a + i) * lanes.load(rows.b + i) : lanes.load(rows.a + i);
  }
};

template <class T, RowOperation kOperation>
struct LastPass : SummingPass<T> {
  template <class Lanes>
  static SPARSE_HD Vec<T> at(const LineRows<T>& rows, int64_t i, Lanes lanes, Vec<T> total) {
    if constexpr (kOperation == RowOperation::Softmax) {
      total *= take_back<T>(lanes, rows.out + i);
    } else if constexpr (kOperation == RowOperation::SoftmaxBackward) {
      total = lanes.load(rows.b + i) * (lanes.load(rows.a + i) - total);
    }
    lanes.store(rows.out + i, total);
    return Vec<T>{};
  }
};

// A line that is one contiguous row. Its total stays in a register.
template <class T>
struct WholeLine {
  const LineRows<T>& rows;
  Vec<T> total{};
  Vec<T> tail{};

  template <class Pass, bool kIsLast = false>
  SPARSE_HD void run() {
    const typename Pass::Combine combine;
    Vec<T> partial = splat(Pass::kNeutral);
    int64_t i = 0;
    for (; i + kLanes<T> <= rows.size; i += kLanes<T>) {
      partial = combine(partial, Pass::at(rows, i, AllLanes<T>{}, total));
    }
    if (i < rows.size) {
      const TailLanes<T> lanes{FirstLanes<T>(rows.size - i), tail};
      partial = combine(partial, Pass::at(rows, i, lanes, total));
    }
    total = Pass::finish(across_lanes<T>(partial, combine));
  }
};

// A line of blocks. It is combined entry over entry into one block of totals, which is then folded
// along `reduced`.
template <class T>
struct BlockLine {
  const LineRows<T>& rows;
  int64_t area = rows.outer * rows.reduced * rows.inner;

  template <class Pass, class Lanes>
  SPARSE_HD void combine_entries(int64_t first, Lanes lanes) const {
    const Vec<T> total = lanes.load(rows.scratch + first);
    Vec<T> partial = splat(Pass::kNeutral);
    for (int64_t i = first; i < rows.size; i += area) {
      partial = typename Pass::Combine{}(partial, Pass::at(rows, i, lanes, total));
    }
    lanes.store(rows.scratch + first, partial);
  }

  // Folds `reduced` vectors that lie `step` apart, and with kAcross their lanes too.
  template <class Pass, bool kAcross>
  SPARSE_HD void fold(T* first, int64_t count, int64_t step, int64_t lanes_in_all,
                      int64_t lanes_in_last) const {
    const typename Pass::Combine combine;
    const FirstLanes<T> all(lanes_in_all);
    const FirstLanes<T> last(lanes_in_last);
    const Vec<T> neutral = splat(Pass::kNeutral);
    Vec<T> total = last.load(first + (count - 1) * step, neutral);
    for (int64_t i = 0; i + 1 < count; ++i) {
      total = combine(total, all.load(first + i * step, neutral));
    }
    total = Pass::finish(kAcross ? across_lanes<T>(total, combine) : total);
    for (int64_t i = 0; i < count; ++i) {
      (i + 1 < count ? all : last).store(first + i * step, total);
    }
  }

  template <class Pass, bool kIsLast = false>
  SPARSE_HD void run() const {
    int64_t i = 0;
    for (; i + kLanes<T> <= area; i += kLanes<T>) {
      combine_entries<Pass>(i, AllLanes<T>{});
    }
    if (i < area) {
      combine_entries<Pass>(i, FirstLanes<T>(area - i));
    }
    for (int64_t outer = 0; !kIsLast && outer < rows.outer; ++outer) {
      T* first = rows.scratch + outer * rows.reduced * rows.inner;
      if (rows.inner == 1) {
        const int64_t count = ceil_div(rows.reduced, kLanes<T>);
        fold<Pass, true>(first, count, kLanes<T>, kLanes<T>,
                         rows.reduced - (count - 1) * kLanes<T>);
        continue;
      }
      for (int64_t inner = 0; inner < rows.inner; inner += kLanes<T>) {
        const int64_t lanes = smaller<int64_t>(kLanes<T>, rows.inner - inner);
        fold<Pass, false>(first + inner, rows.reduced, rows.inner, lanes, lanes);
      }
    }
  }
};

template <class T, class Line>
SPARSE_HD void run_passes(Line line) {
  switch (line.rows.operation) {
    case RowOperation::Softmax:
      line.template run<MaxPass<T>>();
      line.template run<ExponentialPass<T>>();
      return line.template run<LastPass<T, RowOperation::Softmax>, true>();
    case RowOperation::SoftmaxBackward:
      line.template run<SumPass<T, true>>();
      return line.template run<LastPass<T, RowOperation::SoftmaxBackward>, true>();
    case RowOperation::Sum:
      line.template run<SumPass<T, false>>();
      return line.template run<LastPass<T, RowOperation::Sum>, true>();
  }
}

template <class T>
void reduce_line(const LineRows<T>& line) {
  const LineRows<T> rows = line;
  if (rows.outer * rows.inner == 1) {
    run_passes<T>(WholeLine<T>{rows});
  } else {
    run_passes<T>(BlockLine<T>{rows});
  }
}

}  // namespace
}  // namespace sparse_ext::cpu::simd
