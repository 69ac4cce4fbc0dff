// Sums of groups of rows. The order of their terms follows the sizes alone.
#include <algorithm>
#include <bit>
#include <utility>

#include "core/portable/repeats.h"
#include "cpu/kernels.h"
#include "cpu/runtime/parallel.h"

namespace sparse_ext::cpu {
namespace {

template <class T, class Index>
void add_rows(const GroupSums& task, const Index* index, Range rows, double* __restrict sums) {
  const auto* values = static_cast<const T*>(task.values);
  const int64_t size = task.row_size;
  const auto groups = static_cast<uint64_t>(task.groups);
  std::fill_n(sums, task.groups * size, 0.0);
  const auto add = [&](int64_t row, int64_t width) {
    const int64_t group = index[row];
    if (static_cast<uint64_t>(group) >= groups) [[unlikely]] {
      SPARSE_REQUIRE(group < 0, "index must be within the size", ", but index ", group,
                     " is out of bounds for size ", task.groups);
      return;
    }
    for (int64_t i = 0; i < width; ++i) {
      sums[group * width + i] += static_cast<double>(values[row * width + i]);
    }
  };
  constexpr int64_t kStep = 8;
  const bool passes_through = should_pass_through(task.count * (sizeof(T) + sizeof(Index)));
  int64_t row = rows.begin;
  for (; size == 1 && row + kStep <= rows.end; row += kStep) {
    if (passes_through) {
      prefetch<kPassingThrough>(index + row, kPassingAhead);
      prefetch<kPassingThrough>(values + row, kPassingAhead);
    }
    SPARSE_UNROLL
    for (int64_t i = 0; i < kStep; ++i) {
      add(row + i, 1);
    }
  }
  for (; row < rows.end; ++row) {
    add(row, size);
  }
}

// The rows are cut into parts with sums of their own, as many as earn their zeroing and adding.
template <class T>
void add_in_parts(const GroupSums& task, IndexArray index) {
  constexpr int64_t kMostParts = 16;
  constexpr int64_t kFewestTerms = 1 << 15;
  const int64_t terms = task.count * task.row_size;
  const int64_t size = task.groups * task.row_size;
  const auto parts = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(
      std::clamp<int64_t>(smaller(terms / size / 6, terms / kFewestTerms), 1, kMostParts))));
  const Scratch<double> sums(parts * size);
  parallel_tasks(parts, static_cast<double>(terms), [&](int64_t part) {
    const Range rows{part_begin(task.count, parts, part), part_begin(task.count, parts, part + 1)};
    double* own = sums.data() + part * size;
    index.wide ? add_rows<T>(task, static_cast<const int64_t*>(index.data), rows, own)
               : add_rows<T>(task, static_cast<const int32_t*>(index.data), rows, own);
  });
  parallel_ranges(size, parts, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      double sum = 0;
      for (int64_t part = 0; part < parts; ++part) {
        sum += sums.data()[part * size + i];
      }
      static_cast<T*>(task.out)[i] = static_cast<T>(sum);
    }
  });
}

template <class T>
T sum_of_run(const T* values, int64_t count) {
  constexpr int kLanes = 8;
  double sums[kLanes] = {};
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    prefetch(values + i, 2048);
    for (int lane = 0; lane < kLanes; ++lane) {
      sums[lane] += static_cast<double>(values[i + lane]);
    }
  }
  double rest = 0;
  for (; i < count; ++i) {
    rest += static_cast<double>(values[i]);
  }
  return static_cast<T>(((sums[0] + sums[4]) + (sums[2] + sums[6])) +
                        ((sums[1] + sums[5]) + (sums[3] + sums[7])) + rest);
}

// With the bits that merging repeats gives.
template <class T, class Index>
void sum_listed(const GroupSums& task, const Compressed& pattern, Range lines) {
  const auto* values = static_cast<const T*>(task.values);
  const auto* offsets = static_cast<const Index*>(pattern.offsets.data);
  const auto* order = static_cast<const Index*>(pattern.plain.data);
  const Compressed bounds{.width = pattern.width};
  const auto term = [&](int64_t entry) { return values[bounds.checked(order[entry])]; };
  constexpr int64_t kBytesAhead = 8192;
  auto* out = static_cast<T*>(task.out);
  int64_t entry = offsets[lines.begin];
  for (int64_t line = lines.begin; line < lines.end; ++line) {
    const int64_t end = offsets[line + 1];
    if (end == entry) {
      out[line] = T{};
      continue;
    }
    prefetch(values, static_cast<uint64_t>(order[entry]) * sizeof(T) + kBytesAhead);
    const T first = term(entry++);
    if (end == entry) {
      out[line] = first;
    } else if (end == entry + 1) {
      out[line] = static_cast<T>(static_cast<double>(first) + static_cast<double>(term(entry++)));
    } else {
      portable::WideSum<T> sum{static_cast<double>(first)};
#pragma GCC unroll 1
      do {
        sum.add(term(entry++));
      } while (entry < end);
      out[line] = sum.result();
    }
  }
}

template <class T>
void sum_rows(const GroupSums& task, const Compressed& pattern, Range lines) {
  const auto* values = static_cast<const T*>(task.values);
  auto* out = static_cast<T*>(task.out);
  const bool is_listed = pattern.plain.data != nullptr;
  const int64_t size = task.row_size;
  if (size == 1 && is_listed) {
    return (pattern.plain.wide ? sum_listed<T, int64_t> : sum_listed<T, int32_t>)(task, pattern,
                                                                                  lines);
  }
  std::vector<portable::WideSum<T>> sums(size);
  for (int64_t line = lines.begin; line < lines.end; ++line) {
    const Range entries{pattern.offsets[line], pattern.offsets[line + 1]};
    if (size == 1) {
      out[line] = sum_of_run(values + entries.begin, entries.size());
      continue;
    }
    for (int64_t entry = entries.begin; entry < entries.end; ++entry) {
      const T* row = values + (is_listed ? pattern.checked_plain(entry) : entry) * size;
      for (int64_t i = 0; i < size; ++i) {
        sums[i].add(row[i]);
      }
    }
    for (int64_t i = 0; i < size; ++i) {
      out[line * size + i] = std::exchange(sums[i], {}).result();
    }
  }
}

}  // namespace

void add_at(Stream, const GroupSums& task, IndexArray index) {
  with_real(task.element, [&](auto number) { add_in_parts<decltype(number)>(task, index); });
}

void sum_lines(Stream, const GroupSums& task, const Compressed& lines) {
  constexpr int64_t kStrip = 2048;  // Lines whose offsets stay in cache after their check.
  with_real(task.element, [&](auto number) {
    parallel_lines(lines, static_cast<double>(task.row_size), [&](Range part) {
      for (int64_t first = part.begin; first < part.end; first += kStrip) {
        const Range strip{first, smaller(first + kStrip, part.end)};
        check_offsets(lines, strip);
        sum_rows<decltype(number)>(task, lines, strip);
      }
    });
  });
}

}  // namespace sparse_ext::cpu
