// (A pattern's transpose) @ several columns, with no transpose: each entry adds its line's dense
// row to a row of the result. The values are read in order, which pays where they exceed the
// caches.
//
// Each thread has rows of the result to itself, and adds to them in the order of the lines. So the
// bits do not depend on the threads.
#include <algorithm>
#include <vector>

#include "cpu/kernels.h"
#include "cpu/runtime/operands.h"

namespace sparse_ext::cpu {
namespace {

constexpr int64_t kStripLines = 512;

// Bounds on plain indices that cut a matrix's entries into about equal parts, from a sample.
std::vector<int64_t> even_bounds(const Compressed& pattern, Range entries, int64_t parts) {
  constexpr int64_t kSamples = 1021;  // A prime, so that they do not keep step with the lines.
  std::vector<int64_t> sample;
  for (int64_t i = 0; i < smaller(kSamples, entries.size()); ++i) {
    sample.push_back(
        pattern.checked_plain(entries.begin + part_begin(entries.size(), kSamples, i)));
  }
  std::sort(sample.begin(), sample.end());
  std::vector<int64_t> bounds(parts + 1, pattern.width);
  bounds[0] = 0;
  for (int64_t part = 1; part < parts && !sample.empty(); ++part) {
    bounds[part] = sample[part_begin(std::ssize(sample) - 1, parts, part)];
  }
  return bounds;
}

// The rows `rows` and the columns `columns` of one item's result.
template <class Stored, class T = Accumulator<Stored>>
void scatter(const SpmmTask& task, int64_t item, Range rows, Range columns) {
  const auto& arithmetic = simd::arithmetic<Stored>();
  const Compressed& pattern = task.pattern;
  const int64_t stride = round_up(columns.size(), arithmetic.lanes);
  const int64_t run = scattered_run(pattern, stride * sizeof(T));
  const int64_t first_line = task.matrix(item) * pattern.lines;
  const Scratch<T> sums(rows.size() * stride);
  const Scratch<T> strip(kStripLines * stride);
  std::fill_n(sums.data(), rows.size() * stride, T{});
  std::fill_n(strip.data(), kStripLines * stride, T{});
  Range entries[kStripLines];
  for (int64_t line = 0; line < pattern.lines; line += kStripLines) {
    const int64_t count = smaller(kStripLines, pattern.lines - line);
    arithmetic.widen(tile_at<const Stored>(task.dense, item, line, columns.begin),
                     {strip.data(), stride, 1}, count, columns.size());
    for (int64_t i = 0; i < count; ++i) {
      const Range all = pattern.checked_line(first_line + line + i);
      entries[i] = {near_first_at_least(pattern, all, rows.begin), all.end};
    }
    for (int64_t row = rows.begin; row < rows.end; row += run) {
      arithmetic.scatter_rows({.plain = pattern.plain,
                               .values = tile_at<const Stored>(task.values, item, 0, 0).data,
                               .entries = entries,
                               .lines = count,
                               .places = {row, smaller(row + run, rows.end)},
                               .dense = strip.data(),
                               .vectors = stride / arithmetic.lanes,
                               .sums = sums.data() + (row - rows.begin) * stride});
    }
    for (int64_t i = 0; i < count; ++i) {  // An index that is out of place stops its line.
      SPARSE_REQUIRE(entries[i].size() == 0 || pattern.checked_plain(entries[i].begin) >= rows.end,
                     "plain_indices must be sorted", "");
    }
  }
  finish_sums<Stored>(task, task.matrix(item) * pattern.width + rows.begin,
                      {sums.data(), stride, 1}, rows.size(), columns.size());
  arithmetic.narrow({sums.data(), stride, 1},
                    tile_at<Stored>(task.out, item, rows.begin, columns.begin), rows.size(),
                    columns.size());
}

template <class Stored>
void multiply_by_scattering(const SpmmTask& task) {
  const Compressed& pattern = task.pattern;
  const int64_t lanes = simd::arithmetic<Stored>().lanes;
  const int64_t vectors = ceil_div(task.columns, lanes);
  const int64_t panels = ceil_div(vectors, simd::kWideVectors);
  const double cost = static_cast<double>(pattern.nse) * static_cast<double>(vectors);
  const int64_t parts = ceil_div(threads_for(cost), panels);
  for (int64_t item = 0; item < task.matrix.count; ++item) {
    const int64_t line = task.matrix(item) * pattern.lines;
    const auto bounds =
        even_bounds(pattern, pattern.checked_entries(line, line + pattern.lines), parts);
    parallel_tasks(panels * parts, cost, [&](int64_t i) {
      const Range rows{bounds[i % parts], bounds[i % parts + 1]};
      const Range columns{
          part_begin(vectors, panels, i / parts) * lanes,
          smaller(part_begin(vectors, panels, i / parts + 1) * lanes, task.columns)};
      if (rows.size() > 0) {
        scatter<Stored>(task, item, rows, columns);
      }
    });
  }
}

}  // namespace

void multiply_transposed(Stream, const SpmmTask& task) {
  if (task.columns == 1) {
    return multiply_vector_transposed(task);
  }
  with_real(task.element, [&](auto stored) { multiply_by_scattering<decltype(stored)>(task); });
}

}  // namespace sparse_ext::cpu
