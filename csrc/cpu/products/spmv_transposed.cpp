// A vector times the lines of a pattern, with no transpose: each line is added to the result.
//
// A matrix is cut into parts with sums of their own, which are then added in order. Their number
// follows the shapes alone, so the bits do not depend on the threads.
#include <algorithm>
#include <bit>
#include <vector>

#include "cpu/kernels.h"
#include "cpu/runtime/operands.h"

namespace sparse_ext::cpu {
namespace {

template <class Stored>
class Scatterer {
  using T = Accumulator<Stored>;

 public:
  explicit Scatterer(const SpmmTask& task)
      : task_(task), pattern_(task.pattern), arithmetic_(simd::arithmetic<Stored>()) {
    // A part has to earn the zeroing and adding of its sums.
    constexpr int64_t kMostParts = 16;
    constexpr int64_t kFewestEntries = 1 << 14;
    const int64_t entries = pattern_.nse / pattern_.matrices;
    const int64_t earned =
        entries < 2 * pattern_.width ? 1 : larger<int64_t>(entries / pattern_.width / 4, 2);
    const int64_t most =
        std::min({earned, entries / kFewestEntries, kMostParts / task.matrix.count});
    parts_ = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(larger<int64_t>(most, 1))));
    cost_ = entries + pattern_.lines + pattern_.width;
  }

  void run() {
    const int64_t batch = task_.matrix.count;
    const int64_t width = pattern_.width;
    if (parts_ == 1) {
      parallel_ranges(batch, cost_, [&](int64_t begin, int64_t end) {
        const Scratch<T> sums(width);
        for (int64_t item = begin; item < end; ++item) {
          const Range used = add_part(item, 0, sums.data());
          store(item, {0, width}, sums.data(), &used);
        }
      });
      return;
    }
    const Scratch<T> sums(batch * parts_ * width);
    std::vector<Range> used(batch * parts_);
    parallel_tasks(batch * parts_, static_cast<double>(batch * cost_), [&](int64_t i) {
      used[i] = add_part(i / parts_, i % parts_, sums.data() + i * width);
    });
    for (int64_t item = 0; item < batch; ++item) {
      parallel_ranges(width, 1, [&](int64_t begin, int64_t end) {
        store(item, {begin, end}, sums.data() + item * parts_ * width, &used[item * parts_]);
      });
    }
  }

 private:
  // Only the range that it returns is written, which in a banded matrix is short.
  Range add_part(int64_t item, int64_t part, T* sums) const {
    constexpr int64_t kStripLines = 256;
    const int64_t first_line = task_.matrix(item) * pattern_.lines;
    const int64_t end_line = first_line + pattern_.lines;
    const Range all = pattern_.checked_entries(first_line, end_line);
    const auto start_of = [&](int64_t number) {
      if (number == 0 || number == parts_) {  // Whatever the offsets hold, no line is left out.
        return number == 0 ? first_line : end_line;
      }
      return first_at_least(pattern_.offsets, first_line, end_line,
                            all.begin + part_begin(all.size(), parts_, number));
    };
    const auto vector = tile_at<const Stored>(task_.dense, item, 0, 0);
    Range used{0, 0};
    for (int64_t line = start_of(part), end = start_of(part + 1); line < end; line += kStripLines) {
      const Range lines{line, smaller(line + kStripLines, end)};
      task_.check == Check::All ? check_lines(pattern_, lines, Check::All)
                                : check_offsets(pattern_, lines);
      const Range entries{pattern_.offsets[lines.begin], pattern_.offsets[lines.end]};
      if (entries.size() == 0) {
        continue;
      }
      const Range extremes = simd::routines().extremes(pattern_.plain, entries);
      const Range needed{pattern_.checked(extremes.begin), pattern_.checked(extremes.end) + 1};
      used = used.size() == 0 ? Range{needed.begin, needed.begin} : used;
      const Range grown{smaller(used.begin, needed.begin), larger(used.end, needed.end)};
      std::fill(sums + grown.begin, sums + used.begin, T{});
      std::fill(sums + used.end, sums + grown.end, T{});
      used = grown;
      arithmetic_.scatter_lines(
          pattern_, lines, tile_at<const Stored>(task_.values, item, 0, 0).data,
          vector.data + (line - first_line) * vector.row_stride, vector.row_stride, sums);
    }
    return used;
  }

  void store(int64_t item, Range rows, const T* sums, const Range* used) const {
    constexpr int64_t kStretch = 1024;
    T totals[kStretch];
    for (int64_t first = rows.begin; first < rows.end; first += kStretch) {
      const int64_t count = smaller(kStretch, rows.end - first);
      std::fill_n(totals, count, T{});
      for (int64_t part = 0; part < parts_; ++part) {
        const int64_t end = smaller(used[part].end, first + count);
        for (int64_t row = larger(used[part].begin, first); row < end; ++row) {
          totals[row - first] += sums[part * pattern_.width + row];
        }
      }
      finish_sums<Stored>(task_, task_.matrix(item) * pattern_.width + first, {totals, 1, 0}, count,
                          1);
      arithmetic_.narrow({totals, 1, 1}, tile_at<Stored>(task_.out, item, first, 0), count, 1);
    }
  }

  const SpmmTask& task_;
  const Compressed& pattern_;
  const simd::Arithmetic<Stored>& arithmetic_;
  int64_t parts_;
  int64_t cost_;  // Of a matrix.
};

}  // namespace

void multiply_vector_transposed(const SpmmTask& task) {
  with_real(task.element, [&](auto stored) { Scatterer<decltype(stored)>(task).run(); });
}

}  // namespace sparse_ext::cpu
