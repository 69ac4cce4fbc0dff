// Products whose rows take the largest or the smallest term, and their derivatives.
#include "core/portable/extremes.h"

#include "cpu/kernels.h"
#include "cpu/runtime/executor.h"
#include "cpu/simd/routines.h"

namespace sparse_ext::cpu {
namespace {

double cost_of_an_entry(const ExtremeTask& task) {
  return 4 + static_cast<double>(task.columns) / 4;
}

// Adds to the dense rows in `own`. Each gets its terms in the entries' order, whoever owns it.
template <class T>
void add_winners_to_dense(const ExtremeTask& given, Range own) {
  const ExtremeTask task = given;
  auto* dense = static_cast<T*>(task.dense);
  std::fill(dense + own.begin * task.columns, dense + own.end * task.columns, T{});
  for (int64_t line = 0; line < task.pattern.all_lines(); ++line) {
    const T* row = static_cast<const T*>(task.rows) + line * task.columns;
    const Range entries = task.pattern.checked_line(line);
    for (int64_t entry = entries.begin; entry < entries.end; ++entry) {
      portable::prefetch_winning_row<T>(task, entry, own);
      const int64_t target = task.pattern.checked_plain(entry);
      if (own.begin <= target && target < own.end) {
        const T value = static_cast<const T*>(task.values)[entry];
        T* sums = dense + target * task.columns;
        portable::for_each_winner(task, entry,
                                  [&](int64_t column) { sums[column] += value * row[column]; });
      }
    }
  }
}

template <class T>
void add_winners_to_rows(const ExtremeTask& task, Range lines) {
  for (int64_t line = lines.begin; line < lines.end; ++line) {
    T* sums = static_cast<T*>(task.rows) + line * task.columns;
    std::fill_n(sums, task.columns, T{});
    const Range entries = task.pattern.checked_line(line);
    for (int64_t entry = entries.begin; entry < entries.end; ++entry) {
      const T value = static_cast<const T*>(task.values)[entry];
      const T* row =
          static_cast<const T*>(task.dense) + task.pattern.checked_plain(entry) * task.columns;
      portable::for_each_winner(task, entry,
                                [&](int64_t column) { sums[column] += value * row[column]; });
    }
  }
}

void take_integer_extremes(const ExtremeTask& task, Range lines, bool smallest) {
  for (int64_t line = lines.begin; line < lines.end; ++line) {
    int64_t* best = static_cast<int64_t*>(task.rows) + line * task.columns;
    std::fill_n(best, task.columns, 0);
    const Range entries = task.pattern.checked_line(line);
    for (int64_t entry = entries.begin; entry < entries.end; ++entry) {
      const int64_t value = static_cast<const int64_t*>(task.values)[entry];
      const int64_t* row = static_cast<const int64_t*>(task.dense) +
                           task.pattern.checked_plain(entry) * task.columns;
      for (int64_t column = 0; column < task.columns; ++column) {
        const int64_t term = portable::term_of(value, row[column]);
        if (entry == entries.begin || (smallest ? term < best[column] : term > best[column])) {
          best[column] = term;
        }
      }
    }
  }
}

}  // namespace

void extremes(Stream, const ExtremeTask& task, bool smallest, void* ties) {
  if (task.element == Element::Int64) {
    return parallel_lines(task.pattern, cost_of_an_entry(task),
                          [&](Range lines) { take_integer_extremes(task, lines, smallest); });
  }
  with_float_or_double(task.element, [&](auto number) {
    using T = decltype(number);
    parallel_lines(task.pattern, cost_of_an_entry(task), [&](Range lines) {
      simd::arithmetic<T>().take_extremes(task, lines, smallest, static_cast<T*>(ties));
    });
  });
}

void winners_to_values(Stream stream, const ExtremeTask& task) {
  portable::winners_to_values<Executor>(stream, task);
}

void winners_to_rows(Stream, const ExtremeTask& task) {
  with_float_or_double(task.element, [&](auto number) {
    parallel_lines(task.pattern, cost_of_an_entry(task),
                   [&](Range lines) { add_winners_to_rows<decltype(number)>(task, lines); });
  });
}

void winners_to_dense(Stream, const ExtremeTask& task) {
  const int64_t width = task.pattern.width;
  const int threads =
      threads_for(static_cast<double>(task.pattern.nse + width) * cost_of_an_entry(task));
  with_float_or_double(task.element, [&](auto number) {
    on_threads(threads, [&](int thread) {
      add_winners_to_dense<decltype(number)>(
          task, {part_begin(width, threads, thread), part_begin(width, threads, thread + 1)});
    });
  });
}

}  // namespace sparse_ext::cpu
