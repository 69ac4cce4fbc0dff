// Products whose rows take the largest or the smallest term, and their derivatives.
#include "core/portable/extremes.h"

#include "cuda/executor.cuh"
#include "cuda/kernels.h"

namespace sparse_ext::cuda {
namespace {

template <class T>
void mark_winners(Stream stream, const ExtremeTask& task) {
  Executor::for_each_item(
      stream, task.pattern, Divisor(task.words),
      SPARSE_LAMBDA(int64_t line) {
        return static_cast<const T*>(task.rows) + line * task.columns;
      },
      SPARSE_LAMBDA(const T* best, int64_t entry, int64_t word) {
        const T value = static_cast<const T*>(task.values)[entry];
        const T* dense =
            static_cast<const T*>(task.dense) + task.pattern.checked_plain(entry) * task.columns;
        const int64_t first = word * kWinnersPerWord;
        uint32_t bits = 0;
        for (int bit = 0; bit < smaller<int64_t>(kWinnersPerWord, task.columns - first); ++bit) {
          const T term = value * dense[first + bit];
          bits |= (term == best[first + bit] || portable::is_nan(term) ? 1U : 0U) << bit;
        }
        task.winners[entry * task.words + word] = bits;
      });
}

template <class T>
void sum_winners_of_lines(Stream stream, const ExtremeTask& task) {
  portable::for_each_word<Executor>(
      stream, task.pattern.all_lines(), task.columns, SPARSE_LAMBDA(int64_t line, int64_t column) {
        const Range entries = task.pattern.checked_line(line);
        T sum = 0;
        for (int64_t entry = entries.begin; entry < entries.end; ++entry) {
          const int64_t own = task.order.data != nullptr ? task.order[entry] : entry;
          const uint32_t bits = task.winners[own * task.words + column / kWinnersPerWord];
          if ((bits >> column % kWinnersPerWord & 1) != 0) {
            sum += static_cast<const T*>(task.values)[own] *
                   static_cast<const T*>(
                       task.dense)[task.pattern.checked_plain(entry) * task.columns + column];
          }
        }
        static_cast<T*>(task.rows)[line * task.columns + column] = sum;
      });
}

}  // namespace

void extremes(Stream stream, const ExtremeTask& task, bool smallest, void* ties) {
  portable::take_extremes_or<Executor>(stream, task, smallest, [&](auto number) {
    using T = decltype(number);
    portable::take_extremes<Executor>(stream, task, smallest, static_cast<T*>(ties));
    if (ties != nullptr) {
      mark_winners<T>(stream, task);
    }
  });
}

void winners_to_values(Stream stream, const ExtremeTask& task) {
  portable::winners_to_values<Executor>(stream, task);
}

void winners_to_rows(Stream stream, const ExtremeTask& task) {
  with_float_or_double(task.element,
                       [&](auto number) { sum_winners_of_lines<decltype(number)>(stream, task); });
}

}  // namespace sparse_ext::cuda
