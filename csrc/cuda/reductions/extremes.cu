// Products whose rows take the largest or the smallest term, and their derivatives.
#include "core/portable/extremes.h"

#include "cuda/executor.cuh"
#include "cuda/kernels.h"
#include "cuda/reductions/line_sums.cuh"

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

// The largest term so far, and how many equal it. NaN beats every number.
template <class T>
struct Largest {
  T term;
  std::conditional_t<sizeof(T) == 4, unsigned, uint64_t> ties;  // None before the first term.

  __device__ Largest operator+(Largest other) const {
    const bool is_nan = portable::is_nan(term);
    const bool other_is_nan = portable::is_nan(other.term);
    if (ties == 0 || (other.ties != 0 && (other.term > term || (other_is_nan && !is_nan)))) {
      return other;
    }
    return {term, ties + (other.term == term || other_is_nan ? other.ties : 0)};
  }
};

template <class T>
struct ExtremeTerms {
  using Partial = Largest<T>;

  ExtremeTask task;
  bool smallest;
  T* ties;

  // For the smallest, a map that reverses the order and undoes itself.
  __device__ T ordered(T term) const {
    if constexpr (std::is_integral_v<T>) {
      return smallest ? ~term : term;
    } else {
      return smallest ? -term : term;
    }
  }

  __device__ Bundle<T, 2> load(int64_t entry, int64_t column) const {
    const int64_t row = task.pattern.checked_plain(entry);
    return {{static_cast<const T*>(task.values)[entry],
             static_cast<const T*>(task.dense)[row * task.columns + column]}};
  }
  __device__ void add(Partial& best, Bundle<T, 2> factors) const {
    best = best + Partial{ordered(portable::term_of(factors.at[0], factors.at[1])), 1};
  }
  __device__ void store(int64_t line, int64_t column, Partial best) const {
    static_cast<T*>(task.rows)[line * task.columns + column] =
        best.ties == 0 ? 0 : ordered(best.term);
    if (ties != nullptr) {
      ties[line * task.columns + column] = best.ties == 0 ? 1 : static_cast<T>(best.ties);
    }
  }
};

template <class T>
struct WinningTerms {
  using Partial = T;

  ExtremeTask task;

  __device__ T load(int64_t entry, int64_t column) const {
    const int64_t own = task.order.data != nullptr ? task.order[entry] : entry;
    const int64_t row = task.pattern.checked_plain(entry);
    const uint32_t bits = task.winners[own * task.words + column / kWinnersPerWord];
    return (bits >> column % kWinnersPerWord & 1) == 0
               ? 0
               : static_cast<const T*>(task.values)[own] *
                     static_cast<const T*>(task.dense)[row * task.columns + column];
  }
  __device__ void add(T& sum, T term) const { sum += term; }
  __device__ void store(int64_t line, int64_t column, T sum) const {
    static_cast<T*>(task.rows)[line * task.columns + column] = sum;
  }
};

}  // namespace

void extremes(Stream stream, const ExtremeTask& task, bool smallest, void* ties) {
  if (task.element == Element::Int64) {
    return sum_along_lines(stream, task.pattern, task.columns,
                           ExtremeTerms<int64_t>{task, smallest, nullptr});
  }
  with_float_or_double(task.element, [&](auto number) {
    using T = decltype(number);
    sum_along_lines(stream, task.pattern, task.columns,
                    ExtremeTerms<T>{task, smallest, static_cast<T*>(ties)});
    if (ties != nullptr) {
      mark_winners<T>(stream, task);
    }
  });
}

void winners_to_values(Stream stream, const ExtremeTask& task) {
  portable::winners_to_values<Executor>(stream, task);
}

void winners_to_rows(Stream stream, const ExtremeTask& task) {
  with_float_or_double(task.element, [&](auto number) {
    sum_along_lines(stream, task.pattern, task.columns, WinningTerms<decltype(number)>{task});
  });
}

}  // namespace sparse_ext::cuda
