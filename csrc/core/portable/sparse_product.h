// One line of a sparse x sparse product, at a given pattern.
//
// A Team has size(), lane() and sync(). An Index of a line has find(plain), which gives its entry
// or -1, and kAdvantage: how many of its answers cost as much as one binary search.
#pragma once

#include "core/kernels.h"

namespace sparse_ext::portable {

struct SearchedLine {
  static constexpr int64_t kAdvantage = 1;

  SPARSE_HD int64_t find(int64_t plain) const { return pattern.find(entries, plain); }

  const Compressed& pattern;
  Range entries;
};

// Calls f(entry of `own`, entry of `other`) where both store, by rising index. It walks along the
// cheaper line, from `first` on in steps of `step`.
template <class Index, class F>
SPARSE_HD void for_each_shared(const Compressed& own, Range own_entries, const Index& index,
                               const Compressed& other, Range other_entries, int first, int step,
                               const F& f) {
  if (other_entries.size() <= Index::kAdvantage * own_entries.size()) {
    for (int64_t entry = other_entries.begin + first; entry < other_entries.end; entry += step) {
      if (const int64_t found = index.find(other.checked_plain(entry)); found >= 0) {
        f(found, entry);
      }
    }
    return;
  }
  for (int64_t entry = own_entries.begin + first; entry < own_entries.end; entry += step) {
    if (const int64_t found = other.find(other_entries, own.plain[entry]); found >= 0) {
      f(entry, found);
    }
  }
}

// The team shares a block's columns.
template <class T, class Team>
SPARSE_HD void add_block_product(const SparseProductTask& task, const Team& team, int64_t x_entry,
                                 int64_t y_entry, int64_t out_entry) {
  const T* __restrict x = static_cast<const T*>(task.x_values) + x_entry * task.rows * task.depth;
  const T* __restrict y =
      static_cast<const T*>(task.y_values) + y_entry * task.depth * task.columns;
  T* __restrict out = static_cast<T*>(task.out_values) + out_entry * task.rows * task.columns;
  for (int64_t row = 0; row < task.rows; ++row, out += task.columns) {
    for (int64_t k = 0; k < task.depth; ++k, ++x) {
      for (int64_t column = team.lane(); column < task.columns; column += team.size()) {
        out[column] += *x * y[k * task.columns + column];
      }
    }
  }
}

// Computes `outs`, some entries of the result's line, from `xs`, the line of x. `index` is of the
// second if the task transposes, and else of the first. If it transposes, results whose line of y
// is longer than `longest` are left alone.
template <class T, bool kIsSingle, class Team, class Index>
SPARSE_HD void multiply_sparse_line(const SparseProductTask& task, Range xs, Range outs,
                                    const Team& team, const Index& index,
                                    int64_t longest = INT64_MAX) {
  const auto* x = static_cast<const T*>(task.x_values);
  const auto* y = static_cast<const T*>(task.y_values);
  auto* out = static_cast<T*>(task.out_values);
  const int first = kIsSingle ? team.lane() : 0;
  const int step = kIsSingle ? team.size() : 1;
  for (int64_t entry = outs.begin + first; task.transposes && entry < outs.end; entry += step) {
    T sum{};
    const Range ys = task.y.checked_line(task.out.checked_plain(entry));
    if (ys.size() > longest) {
      continue;
    }
    for_each_shared(task.x, xs, index, task.y, ys, 0, 1, [&](int64_t x_entry, int64_t y_entry) {
      if constexpr (kIsSingle) {
        sum += x[x_entry] * y[y_entry];
      } else {
        add_block_product<T>(task, team, x_entry, y_entry, entry);
      }
    });
    if constexpr (kIsSingle) {
      out[entry] = sum;
    }
  }
  for (int64_t entry = xs.begin; !task.transposes && entry < xs.end; ++entry) {
    const Range ys = task.y.checked_line(task.x.checked_plain(entry));
    for_each_shared(task.out, outs, index, task.y, ys, first, step,
                    [&](int64_t out_entry, int64_t y_entry) {
                      if constexpr (kIsSingle) {
                        out[out_entry] += x[entry] * y[y_entry];
                      } else {
                        add_block_product<T>(task, team, entry, y_entry, out_entry);
                      }
                    });
    team.sync();
  }
}

}  // namespace sparse_ext::portable
