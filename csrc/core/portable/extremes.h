// Products whose rows take the largest or the smallest term: what both devices share of them.
#pragma once

#include "core/portable/values.h"

namespace sparse_ext::portable {

template <class T>
SPARSE_HD T term_of(T value, T factor) {
  if constexpr (std::is_integral_v<T>) {
    return static_cast<T>(static_cast<uint64_t>(value) * static_cast<uint64_t>(factor));
  } else {
    return value * factor;
  }
}

template <class T>
SPARSE_HD bool is_nan(T value) {
  return value != value;  // NOLINT(misc-redundant-expression)
}

// Calls f(column) for each of an entry's winners.
template <class F>
SPARSE_HD void for_each_winner(const ExtremeTask& task, int64_t entry, const F& f) {
  const uint32_t* words = task.winners + entry * task.words;
  for (int64_t word = 0; word < task.words; word += 2) {
    const uint64_t high = word + 1 < task.words ? words[word + 1] : 0;
    for (uint64_t bits = words[word] | high << kWinnersPerWord; bits != 0; bits &= bits - 1) {
#ifdef __CUDA_ARCH__
      const int64_t column = word * kWinnersPerWord + __ffsll(static_cast<long long>(bits)) - 1;
#else
      const int64_t column = word * kWinnersPerWord + __builtin_ctzll(bits);
#endif
      if (column < task.columns) {
        f(column);
      }
    }
  }
}

// On the host, asks for what an entry some way ahead has won of its dense row, if that is one of
// `rows`.
template <class T>
inline void prefetch_winning_row(const ExtremeTask& task, int64_t entry,
                                 Range rows = {0, INT64_MAX}) {
  constexpr int64_t kAhead = 12;
  constexpr int kPerLine = 64 / sizeof(T);
  const int64_t ahead = smaller(entry + kAhead, task.pattern.nse - 1);
  const int64_t row = task.pattern.plain[ahead];
  for (int64_t column = 0; rows.begin <= row && row < rows.end && column < task.columns;
       column += kPerLine) {
    const uint32_t bits = task.winners[ahead * task.words + column / kWinnersPerWord];
    const bool is_needed = (bits >> column % kWinnersPerWord & ((1U << kPerLine) - 1)) != 0;
    prefetch(task.dense,
             is_needed ? (static_cast<uint64_t>(row) * task.columns + column) * sizeof(T) : 0);
  }
}

template <class Exec, class T>
void sum_winners_of_entries(Stream stream, const ExtremeTask& task) {
  Exec::for_each_item(
      stream, task.pattern, Divisor(1),
      SPARSE_LAMBDA(int64_t line) {
        return static_cast<const T*>(task.rows) + line * task.columns;
      },
      SPARSE_LAMBDA(const T* row, int64_t entry, int64_t) {
        const T* dense =
            static_cast<const T*>(task.dense) + task.pattern.checked_plain(entry) * task.columns;
#ifndef __CUDA_ARCH__
        prefetch_winning_row<T>(task, entry);
#endif
        T sum = 0;
        for_each_winner(task, entry, [&](int64_t column) { sum += row[column] * dense[column]; });
        static_cast<T*>(task.values)[entry] = sum;
      });
}

template <class Exec>
void winners_to_values(Stream stream, const ExtremeTask& task) {
  with_float_or_double(task.element, [&](auto number) {
    sum_winners_of_entries<Exec, decltype(number)>(stream, task);
  });
}

}  // namespace sparse_ext::portable
