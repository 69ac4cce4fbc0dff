// The row passes that set up smoothed aggregation (Vanek, Mandel and Brezina, 1996), with roots
// from a maximal independent set of distance two (Bell, Dalton and Olson, 2012).
#pragma once

#include "core/numbers.h"
#include "core/solver_kernels.h"

namespace sparse_ext::portable {

// f(row, its entries)
template <class Exec, class F>
void for_each_row(Stream stream, const Compressed& pattern, const F& f) {
  Exec::for_each(
      stream, pattern.lines,
      SPARSE_LAMBDA(int64_t row) {
        f(row, Range{pattern.offsets[row], pattern.offsets[row + 1]});
      },
      2 + pattern.nse / larger<int64_t>(pattern.lines, 1));
}

template <class Exec, class T>
void measure_rows(Stream stream, const CsrMatrices& matrix, const RowSizes& out) {
  for_each_row<Exec>(
      stream, matrix.pattern, SPARSE_LAMBDA(int64_t row, Range entries) {
        T diagonal{};
        double others = 0;
        double strongest = 0;
        for (int64_t entry = entries.begin; entry < entries.end; ++entry) {
          const T value = static_cast<const T*>(matrix.values)[entry];
          const bool is_diagonal = matrix.pattern.plain[entry] == row;
          const double size = is_diagonal ? 0 : magnitude(value);
          diagonal = is_diagonal ? value : diagonal;
          others += size;
          strongest = larger(strongest, size);
        }
        static_cast<T*>(out.diagonal)[row] = diagonal;
        out.others[row] = others;
        out.strongest[row] = strongest;
      });
}

template <class Exec, class T>
void mark_strong(Stream stream, const CsrMatrices& matrix, const RowSizes& sizes, bool* keep,
                 T* smoother) {
  constexpr double kStrong = 0.1;    // Of the largest entry of either row.
  constexpr double kDominant = 0.2;  // A row with less beside its diagonal needs no coarser level.
  constexpr double kDamping = 1.5;   // Over a bound on the spectral radius.
  for_each_row<Exec>(
      stream, matrix.pattern, SPARSE_LAMBDA(int64_t row, Range entries) {
        const T* values = static_cast<const T*>(matrix.values);
        const T* diagonals = static_cast<const T*>(sizes.diagonal);
        const auto is_tied = [&](int64_t i) {
          return sizes.others[i] > kDominant * magnitude(diagonals[i]);
        };
        const bool is_row_tied = is_tied(row);
        T lumped{};
        double of_strong = 0;
        int64_t diagonal = -1;
        for (int64_t entry = entries.begin; entry < entries.end; ++entry) {
          const int64_t column = matrix.pattern.plain[entry];
          const double size = magnitude(values[entry]);
          const bool is_strong =
              column != row && is_row_tied &&
              size > kStrong * smaller(sizes.strongest[row], sizes.strongest[column]) &&
              is_tied(column);
          keep[entry] = is_strong || column == row;
          diagonal = column == row ? entry : diagonal;
          of_strong += is_strong ? size : 0;
          lumped += is_strong ? T{} : values[entry];
        }
        const double own = magnitude(diagonals[row]);
        const double bound = larger(magnitude(lumped) + of_strong, own);
        const T weight = own > 0 ? number_cast<T>(conjugate(in_double(diagonals[row])) * (1 / own) *
                                                  (-kDamping / bound))
                                 : T{};
        for (int64_t entry = entries.begin; entry < entries.end; ++entry) {
          smoother[entry] =
              entry == diagonal ? number_cast<T>(1) + weight * lumped : weight * values[entry];
        }
      });
}

// A key is 0 for a row that is no root, and has kRoot for one that is.
constexpr int64_t kRoot = int64_t{1} << 62;
constexpr int64_t kRowBits = (int64_t{1} << 40) - 1;

template <class Exec>
void start_roots(Stream stream, const Aggregation& task) {
  for_each_row<Exec>(
      stream, task.strong.pattern, SPARSE_LAMBDA(int64_t row, Range entries) {
        uint64_t hash = (static_cast<uint64_t>(row) + 1) * 0x9e3779b97f4a7c15;
        hash = (hash ^ hash >> 32) * 0xd6e8feb86659fd93;
        const auto priority = static_cast<int64_t>(hash >> 43) + 1;
        task.keys[row] = entries.size() > 1 ? priority << 40 | row : 0;
        task.near[row] = 1;
      });
}

SPARSE_HD int64_t largest_at(const int64_t* keys, const Compressed& pattern, Range entries) {
  int64_t largest = 0;
  for (int64_t entry = entries.begin; entry < entries.end; ++entry) {
    largest = larger(largest, keys[pattern.plain[entry]]);
  }
  return largest;
}

template <class Exec>
void look_at_neighbours(Stream stream, const Aggregation& task) {
  for_each_row<Exec>(
      stream, task.strong.pattern, SPARSE_LAMBDA(int64_t row, Range entries) {
        if (task.near[row] != 0 && task.near[row] < kRoot) {  // Either of those is final.
          task.near[row] = largest_at(task.keys, task.strong.pattern, entries);
        }
      });
}

template <class Exec>
void choose_roots(Stream stream, const Aggregation& task, int64_t* is_open) {
  look_at_neighbours<Exec>(stream, task);
  for_each_row<Exec>(
      stream, task.strong.pattern, SPARSE_LAMBDA(int64_t row, Range entries) {
        const int64_t key = task.keys[row];
        if (key == 0 || key >= kRoot) {
          return;
        }
        const int64_t largest = largest_at(task.near, task.strong.pattern, entries);
        if (largest <= key) {
          task.keys[row] = key | kRoot;
        } else if (largest >= kRoot) {
          task.keys[row] = 0;
        } else {
          Exec::atomic_store(is_open, 1);
        }
      });
}

// A root's neighbours join it, and the others join the neighbour that they are tied to most.
template <class Exec, class T>
void join_roots(Stream stream, const Aggregation& task, int64_t* roots) {
  look_at_neighbours<Exec>(stream, task);
  for_each_row<Exec>(
      stream, task.strong.pattern, SPARSE_LAMBDA(int64_t row, Range entries) {
        int64_t key = task.keys[row] >= kRoot ? task.keys[row] : task.near[row];
        double strongest = key >= kRoot ? HUGE_VAL : -1;
        for (int64_t entry = entries.begin; entry < entries.end; ++entry) {
          const int64_t theirs = task.near[task.strong.pattern.plain[entry]];
          const double size = magnitude(static_cast<const T*>(task.strong.values)[entry]);
          if (theirs >= kRoot && size > strongest) {
            key = theirs;
            strongest = size;
          }
        }
        roots[row] = key >= kRoot ? key & kRowBits : -1;
      });
}

}  // namespace sparse_ext::portable
