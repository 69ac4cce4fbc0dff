// Softmax and its relatives: splits the lines by NSE. Half types are widened a line at a time.
#include <algorithm>

#include "cpu/kernels.h"
#include "cpu/runtime/operands.h"

namespace sparse_ext::cpu {
namespace {

template <class Stored>
void reduce_lines(const RowTask& task, int64_t begin, int64_t end) {
  using T = Accumulator<Stored>;
  const auto reduce_line = simd::arithmetic<Stored>().reduce_line;
  const int64_t area = task.outer * task.reduced * task.inner;
  const Scratch<T> totals(area);
  std::fill_n(totals.data(), area, T{});
  Scratch<T> wide;
  for (int64_t line = begin; line < end; ++line) {
    const int64_t first = task.pattern.offsets[line] * area;
    const int64_t size = task.pattern.offsets[line + 1] * area - first;
    if (size == 0) {
      continue;
    }
    const Stored* a = static_cast<const Stored*>(task.a) + first;
    const Stored* b = task.b == nullptr ? nullptr : static_cast<const Stored*>(task.b) + first;
    Stored* out = static_cast<Stored*>(task.out) + first;
    const auto reduce = [&](const T* wide_a, const T* wide_b, T* wide_out) {
      reduce_line({task.operation, size, task.outer, task.reduced, task.inner, wide_a, wide_b,
                   wide_out, totals.data()});
    };
    if constexpr (std::is_same_v<Stored, T>) {
      reduce(a, b, out);
    } else {
      widen_run(a, wide.reserve(2 * size), size);
      widen_run(b, wide.data() + size, b == nullptr ? 0 : size);
      reduce(wide.data(), wide.data() + size, wide.data());
      narrow_run(wide.data(), out, size);
    }
  }
}

}  // namespace

void reduce_rows(Stream, const RowTask& task) {
  const Compressed& pattern = task.pattern;
  const auto line_at = [&](int64_t entry) {
    return first_at_least(pattern.offsets, 0, pattern.all_lines(), entry);
  };
  with_real(task.element, [&](auto stored) {
    parallel_ranges(pattern.nse, 1 + task.outer * task.reduced * task.inner / 2,
                    [&](int64_t begin, int64_t end) {
                      reduce_lines<decltype(stored)>(task, line_at(begin), line_at(end));
                    });
  });
}

}  // namespace sparse_ext::cpu
