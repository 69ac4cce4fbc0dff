// The maps of a MoveTask, and the sum of the rows that share a target.
#pragma once

#include <c10/util/Float8_e4m3fn.h>
#include <c10/util/Float8_e4m3fnuz.h>
#include <c10/util/Float8_e5m2.h>
#include <c10/util/Float8_e5m2fnuz.h>

#include "core/tasks.h"

namespace sparse_ext::portable {

SPARSE_HD int64_t source_of(const MoveTask& task, int64_t i) {
  const int64_t source = task.source != nullptr ? task.source[i] : i;
  SPARSE_REQUIRE(source < task.sources, "source must be within the values", ", got ", source,
                 " for ", task.sources, " rows");
  return source;
}

SPARSE_HD int64_t target_of(const MoveTask& task, int64_t i) {
  const int64_t target = task.target != nullptr ? task.target[i] : i;
  SPARSE_REQUIRE(target >= 0 && target < task.targets, "target must be within the size", ", got ",
                 target, " for ", task.targets, " rows");
  return target;
}

SPARSE_HD bool starts_run(const MoveTask& task, int64_t i) {
  if (task.target == nullptr || i == 0) {
    return true;
  }
  SPARSE_REQUIRE(task.target[i - 1] <= task.target[i], "target must not decrease", ", got ",
                 task.target[i - 1], " then ", task.target[i]);
  return task.target[i - 1] != task.target[i];
}

// Whether more than `length` rows from `first` on share its target.
SPARSE_HD bool is_longer_run(const MoveTask& task, int64_t first, int64_t length) {
  return task.target != nullptr && first + length < task.count &&
         task.target[first + length] == task.target[first];
}

// A sum that a large term does not make deaf to the small ones after it.
template <class T>
struct WideSum {
  std::conditional_t<std::is_integral_v<T>, uint64_t, double> sum;

  SPARSE_HD void add(T term) { sum += static_cast<decltype(sum)>(term); }
  SPARSE_HD WideSum operator+(WideSum other) const { return {sum + other.sum}; }
  SPARSE_HD T result() const { return static_cast<T>(sum); }
};

// There is no wider type, so what each addition rounds away is summed too.
template <>
struct WideSum<double> {
  double sum;
  double lost;

  SPARSE_HD void add(double term) {
    const double rounded = sum + term;
    const double taken = rounded - sum;
    lost += (sum - (rounded - taken)) + (term - taken);
    sum = rounded;
  }
  SPARSE_HD WideSum operator+(WideSum other) const {
    WideSum both = *this;
    both.add(other.sum);
    both.lost += other.lost;
    return both;
  }
  // Past an infinity, `lost` is NaN.
  SPARSE_HD double result() const { return lost * 0 == 0 ? sum + lost : sum; }
};

// Adds `bytes` from `begin` on, of the rows that share the target of row `first`, into `to`. One
// thread does so in order, so the sum has the same bits every time.
template <class T, int kMostBytes>
SPARSE_HD void add_run_as(const MoveTask& task, int64_t first, int64_t begin, int64_t bytes,
                          char* to) {
  constexpr int kMost = larger<int>(kMostBytes / sizeof(T), 1);
  const int count = kMost == 1 ? 1 : static_cast<int>(bytes / sizeof(T));
  // A whole word has a fixed length, which keeps its sums in registers.
  const auto for_each_sum = [&](auto visit) {
    for (int k = 0; k < (kMostBytes <= static_cast<int>(sizeof(Word16)) ? kMost : count); ++k) {
      visit(k);
    }
  };
  WideSum<T> sums[kMost];
  for_each_sum([&](int k) { sums[k] = {}; });
  for (int64_t i = first; i < task.count && task.target[i] == task.target[first]; ++i) {
    const int64_t source = source_of(task, i);
#ifndef __CUDA_ARCH__
    constexpr int64_t kRowsAhead = 8;
    if (kMostBytes > static_cast<int>(sizeof(Word16)) && i + kRowsAhead < task.count) {
      const auto row = static_cast<uint64_t>(task.source != nullptr ? task.source[i + kRowsAhead]
                                                                    : i + kRowsAhead);
      for (int64_t byte = 0; byte < bytes; byte += 64) {
        prefetch(task.in, row * task.row_bytes + begin + byte);
      }
    }
#endif
    if (source >= 0) {
      const auto* terms = reinterpret_cast<const T*>(task.in + source * task.row_bytes + begin);
      for_each_sum([&](int k) { sums[k].add(terms[k]); });
    }
  }
  auto* out = reinterpret_cast<T*>(to);
  for_each_sum([&](int k) { out[k] = sums[k].result(); });
}

// Calls `f` with a value of the type whose sums make up the element's.
template <class F>
SPARSE_HD void with_summand(Element element, const F& f) {
  switch (element) {
    case Element::Float:
    case Element::ComplexFloat:
      return f(float{});
    case Element::Double:
    case Element::ComplexDouble:
      return f(double{});
    case Element::Half:
    case Element::ComplexHalf:
      return f(c10::Half{});
    case Element::BFloat16:
      return f(c10::BFloat16{});
    case Element::Int8:
      return f(uint8_t{});
    case Element::Int16:
      return f(uint16_t{});
    case Element::Int32:
      return f(uint32_t{});
    case Element::Int64:
      return f(uint64_t{});
    case Element::Bool:
      return f(bool{});
    case Element::Float8E4M3:
      return f(c10::Float8_e4m3fn{});
    case Element::Float8E5M2:
      return f(c10::Float8_e5m2{});
    case Element::Float8E4M3Fnuz:
      return f(c10::Float8_e4m3fnuz{});
    case Element::Float8E5M2Fnuz:
      return f(c10::Float8_e5m2fnuz{});
    case Element::Opaque:
      SPARSE_FAIL("indices must not repeat for a dtype with no sum", "");
  }
}

template <int kMostBytes>
SPARSE_COLD void add_run(const MoveTask& task, int64_t first, int64_t begin, int64_t bytes,
                         char* to) {
  with_summand(task.element, [&](auto term) {
    add_run_as<decltype(term), kMostBytes>(task, first, begin, bytes, to);
  });
}

}  // namespace sparse_ext::portable
