// Dense @ dense at a pattern: stages y for a few matrices at a time, and splits their entries
// evenly.
#include <algorithm>

#include "cpu/kernels.h"
#include "cpu/runtime/operands.h"

namespace sparse_ext::cpu {
namespace {

constexpr int64_t kStagedRows = 32;  // Rows of x staged at a time.
// Results that wait in cache to be scaled and converted.
constexpr int64_t kStretchElements = 8192;

template <class Stored>
class Sampler {
  using T = Accumulator<Stored>;
  static constexpr bool kWidens = !std::is_same_v<Stored, T>;

 public:
  explicit Sampler(const SddmmTask& task)
      : task_(task),
        pattern_(task.pattern),
        arithmetic_(simd::arithmetic<Stored>()),
        batch_(task.copies * pattern_.matrices),
        area_(task.block_rows * task.block_columns),
        uses_slabs_(area_ > 1 && 2 * task.block_columns >= arithmetic_.lanes) {}

  void run() {
    constexpr int64_t kBytesPerThread = 1 << 19;
    const int64_t columns = pattern_.width * task_.block_columns;
    const int64_t entry_cost = 2 + area_ * (task_.depth + 16) / (uses_slabs_ ? 64 : 32);
    const int threads = threads_for(static_cast<double>(task_.copies * pattern_.nse) *
                                    static_cast<double>(entry_cost));
    // Dots load every vector of y from cache, where a misaligned one costs double.
    const bool is_aligned =
        (address_of(task_.y_transposed.data) | task_.y_transposed.row_stride * sizeof(T)) % 64 == 0;
    const bool is_reused =
        pattern_.nse * area_ / pattern_.matrices >= 8 * columns && task_.depth >= 64;
    const bool in_place = !uses_slabs_ &&
                          is_usable_in_place<Stored>(task_.y_transposed, task_.depth) &&
                          (is_aligned || !is_reused);
    const Distinct distinct(task_.y_transposed);
    const bool is_one_round = in_place || distinct.has_repeats();
    const int64_t y_bytes = columns * task_.depth * static_cast<int64_t>(sizeof(T));
    const int64_t round =
        is_one_round ? batch_ : larger<int64_t>(1, threads * kBytesPerThread / y_bytes);
    for (int64_t first = 0; first < batch_; first += round) {
      const Range matrices{first, smaller(first + round, batch_)};
      const Range entries{first_entry(matrices.begin), first_entry(matrices.end)};
      if (entries.size() <= 0) {
        continue;
      }
      round_ = matrices;
      const Range staged = is_one_round ? Range{0, distinct.count()} : matrices;
      y_ = in_place      ? task_.y_transposed
           : uses_slabs_ ? stage_slabs(distinct, staged)
                         : stage_rows<Stored>(distinct, staged, columns, task_.depth, staged_y_);
      parallel_ranges(entries.size(), entry_cost, [&](int64_t from, int64_t to) {
        Worker worker;
        for (from += entries.begin, to += entries.begin; from < to;) {
          const int64_t copy = from / pattern_.nse;
          const int64_t stop = smaller(to, (copy + 1) * pattern_.nse);
          run_entries(copy, from - copy * pattern_.nse, stop - copy * pattern_.nse, worker);
          from = stop;
        }
      });
    }
  }

 private:
  struct Worker {
    Scratch<T> staged_x;
    Scratch<T> results;
  };

  // Of a matrix of the batch, counted through all copies.
  int64_t first_entry(int64_t matrix) const {
    const int64_t line = matrix % pattern_.matrices * pattern_.lines;
    return matrix / pattern_.matrices * pattern_.nse + pattern_.checked_entries(0, line).size();
  }

  // Each row of the result is a slab: (depth, lanes) of one block column, with zeros past its end.
  Matrices stage_slabs(const Distinct& y, Range which) {
    const int64_t lanes = arithmetic_.lanes;
    const int64_t per_block = ceil_div(task_.block_columns, lanes);
    const int64_t slabs = pattern_.width * per_block;
    const int64_t stride = (task_.depth | 1) * lanes;
    staged_y_.reserve(which.size() * slabs * stride);
    // A stretch of the depth at a time, so that a row-major y is read in long runs.
    constexpr int64_t kStretch = 32;
    parallel_ranges(which.size() * slabs, 1 + stride / 8, [&](int64_t begin, int64_t end) {
      for (int64_t k = 0; k < task_.depth; k += kStretch) {
        const int64_t depth = smaller(kStretch, task_.depth - k);
        for (int64_t i = begin; i < end; ++i) {
          const int64_t within = i % per_block * lanes;
          const int64_t columns = smaller(lanes, task_.block_columns - within);
          const int64_t column = i % slabs / per_block * task_.block_columns + within;
          const auto from = tile_at<const Stored>(y.matrices, which.begin + i / slabs, column, k);
          T* slab = staged_y_.data() + i * stride + k * lanes;
          std::fill_n(slab, columns < lanes ? depth * lanes : 0, T{});
          arithmetic_.widen({from.data, from.column_stride, from.row_stride}, {slab, lanes, 1},
                            depth, columns);
        }
      }
    });
    return y.batch_in(staged_y_.data(), slabs * stride, stride);
  }

  void run_entries(int64_t copy, int64_t entry, int64_t end, Worker& worker) const {
    const bool x_in_place = is_usable_in_place<Stored>(task_.x, task_.depth);
    const int64_t stretch = ceil_div(kStretchElements, area_);
    for (int64_t line = pattern_.line_of(entry); entry < end;) {
      line = pattern_.line_of(entry, line);
      const int64_t matrix = copy * pattern_.matrices + line / pattern_.lines;
      const int64_t within = line % pattern_.lines;
      const int64_t lines =
          smaller(ceil_div(kStagedRows, task_.block_rows), pattern_.lines - within);
      check_lines(pattern_, {line, line + lines}, task_.check);
      SPARSE_REQUIRE(pattern_.offsets[line] <= entry && entry < pattern_.offsets[line + 1] &&
                         round_.begin <= matrix && matrix < round_.end,
                     "compressed_indices must not decrease", "");
      const auto source = tile_at<const Stored>(task_.x, matrix, within * task_.block_rows, 0);
      simd::Tile<const T> x{reinterpret_cast<const T*>(source.data), source.row_stride, 1};
      if (!x_in_place) {
        const int64_t stride = staged_stride<T>(task_.depth);
        const int64_t rows = lines * task_.block_rows;
        arithmetic_.widen(source, {worker.staged_x.reserve(rows * stride), stride, 1}, rows,
                          task_.depth);
        x = {worker.staged_x.data(), stride, 1};
      }
      for (const int64_t stop = smaller(end, pattern_.offsets[line + lines]); entry < stop;) {
        const int64_t count = smaller(stretch, stop - entry);
        const int64_t first = (copy * pattern_.nse + entry) * area_;
        const int64_t first_line =
            first_at_least(pattern_.offsets, line + 1, line + lines, entry + 1) - 1;
        Stored* out = static_cast<Stored*>(task_.out) + first;
        const simd::LineSample<T> sample{
            .offsets = pattern_.offsets,
            .plain = pattern_.plain,
            .line = first_line,
            .begin = entry,
            .end = entry + count,
            .block_rows = task_.block_rows,
            .block_columns = task_.block_columns,
            .depth = task_.depth,
            .x = x.data + (first_line - line) * task_.block_rows * x.row_stride,
            .x_stride = x.row_stride,
            .y = tile_at<const T>(y_, matrix - round_.begin, 0, 0).data,
            .y_stride = y_.row_stride,
            .out = kWidens ? worker.results.reserve(count * area_) : reinterpret_cast<T*>(out)};
        (uses_slabs_ ? arithmetic_.sample_blocks : arithmetic_.sample_dots)(sample);
        finish_samples<Stored>(task_, sample.out, first, count * area_);
        entry += count;
      }
    }
  }

  const SddmmTask& task_;
  const Compressed& pattern_;
  const simd::Arithmetic<Stored>& arithmetic_;
  int64_t batch_;
  int64_t area_;
  bool uses_slabs_;
  Scratch<T> staged_y_;
  Matrices y_;  // Of T, for the matrices of this round.
  Range round_{};
};

}  // namespace

void sddmm(Stream, const SddmmTask& task) {
  if (task.experts) {
    sample_experts(task);
  } else if (!sample_by_panels(task)) {
    with_number(task.element, [&](auto stored) { Sampler<decltype(stored)>(task).run(); });
  }
}

}  // namespace sparse_ext::cpu
