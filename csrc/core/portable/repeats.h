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

// A sum that a large term does not make deaf to the small ones after it.
template <class T>
struct WideSum {
  std::conditional_t<std::is_integral_v<T>, uint64_t, double> sum;

  SPARSE_HD void add(T term) { sum += static_cast<decltype(sum)>(term); }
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
  // Past an infinity, `lost` is NaN.
  SPARSE_HD double result() const { return lost * 0 == 0 ? sum + lost : sum; }
};

// Adds `bytes` from `begin` on, of the rows that share the target of row `first`. One thread does
// so in order, so the sum has the same bits every time.
template <class T, int kMostBytes>
SPARSE_HD void add_run_as(const MoveTask& task, int64_t first, int64_t begin, int64_t bytes) {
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
  auto* out = reinterpret_cast<T*>(task.out + task.target[first] * task.row_bytes + begin);
  for_each_sum([&](int k) { out[k] = sums[k].result(); });
}

template <int kMostBytes>
SPARSE_COLD void add_run(const MoveTask& task, int64_t first, int64_t begin, int64_t bytes) {
  switch (task.element) {
    case Element::Float:
    case Element::ComplexFloat:
      return add_run_as<float, kMostBytes>(task, first, begin, bytes);
    case Element::Double:
    case Element::ComplexDouble:
      return add_run_as<double, kMostBytes>(task, first, begin, bytes);
    case Element::Half:
    case Element::ComplexHalf:
      return add_run_as<c10::Half, kMostBytes>(task, first, begin, bytes);
    case Element::BFloat16:
      return add_run_as<c10::BFloat16, kMostBytes>(task, first, begin, bytes);
    case Element::Int8:
      return add_run_as<uint8_t, kMostBytes>(task, first, begin, bytes);
    case Element::Int16:
      return add_run_as<uint16_t, kMostBytes>(task, first, begin, bytes);
    case Element::Int32:
      return add_run_as<uint32_t, kMostBytes>(task, first, begin, bytes);
    case Element::Int64:
      return add_run_as<uint64_t, kMostBytes>(task, first, begin, bytes);
    case Element::Bool:
      return add_run_as<bool, kMostBytes>(task, first, begin, bytes);
    case Element::Float8E4M3:
      return add_run_as<c10::Float8_e4m3fn, kMostBytes>(task, first, begin, bytes);
    case Element::Float8E5M2:
      return add_run_as<c10::Float8_e5m2, kMostBytes>(task, first, begin, bytes);
    case Element::Float8E4M3Fnuz:
      return add_run_as<c10::Float8_e4m3fnuz, kMostBytes>(task, first, begin, bytes);
    case Element::Float8E5M2Fnuz:
      return add_run_as<c10::Float8_e5m2fnuz, kMostBytes>(task, first, begin, bytes);
    case Element::Opaque:
      SPARSE_FAIL("indices must not repeat for a dtype with no sum", "");
  }
}

}  // namespace sparse_ext::portable
