// Products in which each matrix has tokens of its own. Each is a task for the usual kernels, and
// small ones run side by side.
#include <algorithm>
#include <cstring>
#include <numeric>

#include "cpu/kernels.h"

namespace sparse_ext::cpu {
namespace {

int64_t bytes_of(Element element) {
  int64_t bytes = 0;
  with_number(element, [&](auto number) { bytes = sizeof(number); });
  return bytes;
}

template <class T>
T* advanced(T* data, int64_t bytes) {
  using Byte = std::conditional_t<std::is_const_v<T>, const char, char>;
  return data == nullptr ? nullptr : reinterpret_cast<T*>(reinterpret_cast<Byte*>(data) + bytes);
}

IndexArray from_entry(IndexArray array, int64_t entry) {
  return {advanced(array.data, entry * (array.wide ? 8 : 4)), array.wide};
}

// One item's matrix, from an element on.
Matrices one_of(const Matrices& all, int64_t item, int64_t element, int64_t bytes) {
  return {advanced(all.data, (all.start(item) + element) * bytes),
          {},
          all.row_stride,
          all.column_stride};
}

// The expert past the last matrix has none.
Range entries_of(const Compressed& all, int64_t expert) {
  return expert < all.matrices ? all.checked_entries(expert * all.lines, (expert + 1) * all.lines)
                               : Range{0, 0};
}

// A expert's matrix as a pattern of its own.
struct OneMatrix {
  OneMatrix(const Compressed& all, int64_t expert)
      : offsets(all.lines + 1), entries(entries_of(all, expert)) {
    pattern = {{offsets.data(), all.offsets.wide},
               from_entry(all.plain, entries.begin),
               1,
               all.lines,
               all.width,
               entries.size()};
    for (int64_t line = 0; line <= all.lines; ++line) {
      const int64_t offset = expert < all.matrices ? all.offsets[expert * all.lines + line] : 0;
      pattern.offsets.set(line, std::clamp(offset, entries.begin, entries.end) - entries.begin);
    }
  }

  Scratch<int64_t> offsets;
  Range entries;
  Compressed pattern;
};

// Calls f(copy, expert) for each of the first `experts`. One that is much of the work has all
// threads to itself. The others get a thread each, the largest first.
template <class Task, class F>
void for_each_expert(const Task& task, int64_t copies, int64_t experts, const F& f) {
  std::vector<double> costs(experts);
  for (int64_t expert = 0; expert < experts; ++expert) {
    const auto tokens = static_cast<double>(task.experts[expert].size());
    const auto elements = static_cast<double>(
        (entries_of(task.pattern, expert).size() * task.block_columns + task.pattern.lines) *
        task.block_rows);
    costs[expert] = elements * (tokens > 0 ? 0.3 + tokens / 16 : 0.01);
  }
  std::vector<int64_t> order(experts);
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(), [&](int64_t a, int64_t b) { return costs[a] > costs[b]; });
  const auto run = [&](int64_t i) { f(i % copies, order[i / copies]); };
  double left = std::accumulate(costs.begin(), costs.end(), 0.0) * static_cast<double>(copies);
  int64_t next = 0;
  for (; next < copies * experts && costs[order[next / copies]] * 2 * threads_for(left) > left;
       ++next) {
    run(next);
    left -= costs[order[next / copies]];
  }
  parallel_tasks(copies * experts - next, left, [&](int64_t i) { run(next + i); });
}

}  // namespace

void multiply_experts(const SpmmTask& task) {
  const Compressed& all = task.pattern;
  const int64_t bytes = bytes_of(task.element);
  const int64_t copies = task.matrix.count / all.matrices;
  for_each_expert(task, copies, all.matrices + 1, [&](int64_t copy, int64_t expert) {
    const Range tokens = task.experts[expert];
    if (tokens.size() == 0) {
      return;
    }
    const bool has_matrix = expert < all.matrices;
    const int64_t item = copy * all.matrices + (has_matrix ? expert : 0);
    const int64_t first_line = (has_matrix ? expert : 0) * all.lines;
    const OneMatrix matrix(all, expert);
    const int64_t first = matrix.entries.begin;
    SpmmTask own = task;
    own.experts = {};
    own.pattern = matrix.pattern;
    own.matrix = {};
    own.columns = tokens.size();
    own.values = one_of(
        task.values, item,
        task.order.data != nullptr ? 0 : first * task.block_rows * task.block_columns, bytes);
    own.order = from_entry(task.order, first);
    own.dense = one_of(task.dense, item, tokens.begin * task.dense.column_stride, bytes);
    own.out = one_of(task.out, item, tokens.begin * task.out.column_stride, bytes);
    own.bias = has_matrix ? advanced(task.bias, first_line * task.block_rows * bytes) : nullptr;
    own.is_packed = task.is_packed && has_matrix;
    own.short_plain = advanced(task.short_plain, first * 2);
    own.bitmap =
        has_matrix ? advanced(task.bitmap, first_line * words_of_a_line(all) * 8) : nullptr;
    spmm(nullptr, own, plan_spmm(own));
  });
}

void sample_experts(const SddmmTask& task) {
  const Compressed& all = task.pattern;
  const int64_t bytes = bytes_of(task.element);
  const int64_t entry_bytes = task.block_rows * task.block_columns * bytes;
  check_offsets(all, {0, all.all_lines()});
  for_each_expert(task, task.copies, all.matrices, [&](int64_t copy, int64_t expert) {
    const Range tokens = task.experts[expert];
    const OneMatrix matrix(all, expert);
    SddmmTask own = task;
    own.out = advanced(task.out, (copy * all.nse + matrix.entries.begin) * entry_bytes);
    if (tokens.size() == 0 || matrix.entries.size() == 0) {
      std::memset(own.out, 0, matrix.entries.size() * entry_bytes);
      return;
    }
    const int64_t item = copy * all.matrices + expert;
    own.experts = {};
    own.pattern = matrix.pattern;
    own.copies = 1;
    own.depth = tokens.size();
    own.x = one_of(task.x, item, tokens.begin * task.x.column_stride, bytes);
    own.y_transposed =
        one_of(task.y_transposed, item, tokens.begin * task.y_transposed.column_stride, bytes);
    sddmm(nullptr, own);
  });
}

}  // namespace sparse_ext::cpu
