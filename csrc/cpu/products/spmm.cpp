// Sparse @ dense by lines: feeds the register tiles a panel of columns at a time.
#include <algorithm>
#include <vector>

#include "cpu/kernels.h"
#include "cpu/products/pieces.h"
#include "cpu/runtime/operands.h"

namespace sparse_ext::cpu {
namespace {

// A longer line is summed in segments of this many entries, whatever the number of threads.
constexpr int64_t kSegment = 1 << 14;
constexpr int64_t kStripRows = 32;         // Rows that wait in cache to be converted or transposed.
constexpr int64_t kCachedBytes = 1 << 19;  // That the L2 cache holds.

template <class Stored>
class Multiplier {
  using T = Accumulator<Stored>;
  static constexpr bool kWidens = !std::is_same_v<Stored, T>;
  static constexpr int64_t kUsualWidth = 256 / sizeof(T);  // Of a panel.

 public:
  explicit Multiplier(const SpmmTask& task)
      : task_(task),
        pattern_(task.pattern),
        area_(task.block_rows * task.block_columns),
        depth_(pattern_.width * task.block_columns),
        batch_(task.matrix.count),
        values_(task.values),
        order_(task.order),
        dense_(task.dense),
        passes_through_(
            should_pass_through(pattern_.nse * (sizeof(Stored) + (task.short_plain != nullptr ? 2
                                                                  : pattern_.plain.wide       ? 8
                                                                                        : 4)))) {
    choose_panels();
    if (order_.data != nullptr && (area_ > 1 ? kWidens : panels_ > 1)) {
      prepare_all_values();
    }
    if (task.is_packed && task.bitmap != nullptr && panels_ > 1) {
      list_all_indices();
    }
  }

  void run() {
    const ProductSplitter splitter(task_, panels_, sizeof(T));
    const int threads = threads_for(splitter.total_cost());
    const std::vector<ProductPiece> pieces = splitter.split(threads);
    on_threads_with_own_tasks(threads, std::ssize(pieces), [&](const auto& for_each_task) {
      Worker worker;
      for_each_task([&](int64_t i) { run_piece(pieces[i], worker); });
    });
    sum_long_lines();
  }

 private:
  struct Worker {
    Scratch<T> panel;
    const Stored* panel_source = nullptr;
    int64_t panel_columns = 0;
    Scratch<T> strip;
    Scratch<T> values;
    Scratch<uint16_t> plain;
  };

  // Widens some entries' values, and puts them in the entries' order.
  void prepare(const Stored* from, Range entries, T* to) const {
    if (order_.data == nullptr) {
      return widen_run(from + entries.begin * area_, to, entries.size() * area_);
    }
    for (int64_t entry = entries.begin; entry < entries.end; ++entry, to += area_) {
      if (area_ == 1) {
        *to = static_cast<T>(from[order_[entry]]);
      } else {
        widen_run(from + order_[entry] * area_, to, area_);
      }
    }
  }

  // Where each panel would fetch them from all over memory again.
  void prepare_all_values() {
    const int64_t size = pattern_.nse * area_;
    const Distinct distinct(task_.values);
    T* all = prepared_values_.reserve(distinct.count() * size);
    parallel_ranges(distinct.count() * pattern_.nse, 2 + area_ / 8,
                    [&](int64_t begin, int64_t end) {
                      for (int64_t copy = begin / pattern_.nse; copy * pattern_.nse < end; ++copy) {
                        const Range entries{larger<int64_t>(begin - copy * pattern_.nse, 0),
                                            smaller(end - copy * pattern_.nse, pattern_.nse)};
                        prepare(tile_at<const Stored>(distinct.matrices, copy, 0, 0).data, entries,
                                all + copy * size + entries.begin * area_);
                      }
                    });
    values_.data = all;
    values_.start = distinct.batch_in(all, size, 0).start;
    order_.data = nullptr;
  }

  // Where each panel would read them from the bitmap again.
  void list_all_indices() {
    uint16_t* all = listed_.reserve(pattern_.nse);
    on_threads_with_lines(pattern_, 1, [&](const auto& for_each_part) {
      Scratch<uint16_t> scratch;
      for_each_part([&](Range part) {
        for (int64_t line = part.begin; line < part.end; line += kStripRows) {
          const Range lines{line, smaller(line + kStripRows, part.end)};
          check_offsets(pattern_, lines);
          const Range entries = pattern_.checked_entries(lines.begin, lines.end);
          std::copy_n(packed_plain(task_, lines, scratch) + entries.begin, entries.size(),
                      all + entries.begin);
        }
      });
    });
  }

  // Points the product at the values of its lines, which may first be prepared in cache.
  void provide_values(simd::LineProduct<T>& product, int64_t batch, Scratch<T>& scratch) const {
    if (prepared_values_.data() != nullptr || (!kWidens && (area_ > 1 || order_.data == nullptr))) {
      product.block = tile_at<const T>(values_, batch, 0, 0);
      product.order = order_;
      return;
    }
    const Range entries{product.offsets[product.begin], product.offsets[product.end]};
    prepare(tile_at<const Stored>(values_, batch, 0, 0).data, entries,
            scratch.reserve(entries.size() * area_));
    product.block = {scratch.data(), values_.row_stride, values_.column_stride};
    product.first_entry = entries.begin;
  }

  int64_t widest_panel(int64_t lanes) const {
    if (task_.block_rows > 1) {
      return kUsualWidth;
    }
    return larger(kUsualWidth, simd::kWideVectors * lanes);
  }

  // A staged panel is aligned and stays in the L2 cache. It pays when its rows are used often.
  void choose_panels() {
    const bool in_place = is_usable_in_place<Stored>(dense_, task_.columns);
    const int64_t lanes = simd::arithmetic<Stored>().lanes;
    panel_width_ = smaller(widest_panel(lanes), task_.columns);
    if (std::is_same_v<T, float> && area_ == 1 && panel_width_ < task_.columns) {
      // Even ones, since a narrow panel reads as many entries as a wide one.
      const int64_t even = ceil_div(task_.columns, ceil_div(task_.columns, panel_width_));
      panel_width_ = round_up(even, lanes);
    }
    panel_stride_ = panel_width_ == 1 ? 1 : round_up(panel_width_, lanes);
    run_ = run_length(pattern_, task_.block_columns, panel_stride_ * sizeof(T),
                      /*is_for_l1=*/task_.block_rows == 1);
    if (run_ == INT64_MAX && task_.block_rows == 1) {
      // Rows come from memory, best in long pieces.
      panel_width_ = smaller(2 * kUsualWidth, task_.columns);
      panel_stride_ = panel_width_ < lanes ? panel_width_ : round_up(panel_width_, lanes);
    }
    const auto panel_bytes = static_cast<double>(depth_) * panel_stride_ * sizeof(T);
    const bool is_reused = pattern_.nse * area_ / pattern_.matrices >= 8 * depth_;
    panels_ = ceil_div(task_.columns, panel_width_);
    if (in_place) {
      stages_panels_ = task_.longest_line <= kSegment && is_reused &&
                       (panels_ > 1 || panel_stride_ > panel_width_) &&
                       panel_bytes <= (run_ < INT64_MAX ? 8 : 2) * kCachedBytes;
      return;
    }
    // A broadcast matrix would have its panels staged again for each use.
    const Distinct distinct(dense_);
    const bool is_staged_once = !distinct.has_repeats() || distinct.count() * panels_ == 1;
    stages_panels_ = task_.longest_line <= kSegment && (is_staged_once || is_reused) &&
                     panel_bytes <= 8 * kCachedBytes;
    if (!stages_panels_) {
      dense_ =
          stage_rows<Stored>(distinct, {0, distinct.count()}, depth_, task_.columns, staged_dense_);
    }
  }

  simd::LineProduct<T> product_for(int64_t batch, int64_t column, int64_t columns) const {
    return {.offsets = pattern_.offsets,
            .plain = pattern_.plain,
            .short_plain = task_.short_plain,
            .nse = pattern_.nse,
            .width = pattern_.width,
            .run = run_,
            .begin = 0,
            .end = 0,
            .longest_line = kSegment,
            .block_rows = task_.block_rows,
            .block_columns = task_.block_columns,
            .dense = stages_panels_ ? nullptr : tile_at<const T>(dense_, batch, 0, column).data,
            .dense_stride = stages_panels_ ? panel_stride_ : dense_.row_stride,
            .columns = columns,
            .out = nullptr,
            .out_stride = panel_stride_,
            .passes_through = passes_through_,
            .prefetches_runs =
                run_ < pattern_.width && depth_ * panel_stride_ * sizeof(T) > kCachedBytes &&
                run_ * task_.block_columns * panel_stride_ * sizeof(T) > kCachedBytes / 16};
  }

  const T* staged_panel(int64_t batch, int64_t column, int64_t columns, Worker& worker) const {
    const auto source = tile_at<const Stored>(dense_, batch, 0, column);
    T* panel = worker.panel.reserve(depth_ * panel_stride_);
    if (source.data != worker.panel_source || columns != worker.panel_columns) {
      std::fill_n(panel,
                  columns % simd::arithmetic<Stored>().lanes != 0 && panel_stride_ > 1
                      ? depth_ * panel_stride_
                      : 0,
                  T{});
      simd::arithmetic<Stored>().widen(source, {panel, panel_stride_, 1}, depth_, columns);
      worker.panel_source = source.data;
      worker.panel_columns = columns;
    }
    return panel;
  }

  int64_t lines_in_a_strip(bool writes_in_place) const {
    constexpr int64_t kEntries = 4096;  // For a vector. If widened, they wait in the L1 cache.
    if (product_for(0, 0, panel_width_).is_by_a_vector()) {
      return 1 + kEntries / (1 + pattern_.nse / pattern_.all_lines());
    }
    return ceil_div(writes_in_place || task_.block_rows == 1 || run_ < pattern_.width
                        ? simd::kMostLines
                        : kStripRows,
                    task_.block_rows);
  }

  // A result beyond the last cache would have left it before it is read. Rows of zeros have no
  // arithmetic that would hide the wait for their memory, so for them it pays earlier.
  simd::Streamed rows_to_stream() const {
    const size_t bytes = batch_ * pattern_.lines * task_.columns * sizeof(T);
    if (!task_.scale.is_one() || task_.bias != nullptr || bytes <= last_cache_bytes() / 8) {
      return simd::Streamed::None;
    }
    return bytes > last_cache_bytes() ? simd::Streamed::All : simd::Streamed::EmptyLines;
  }

  void check(const simd::LineProduct<T>& product) const {
    const Range lines{product.begin, product.end};
    if (task_.check == Check::Bounds &&
        (task_.is_packed || task_.short_plain != nullptr || product.is_by_a_vector())) {
      check_offsets(pattern_, lines);
    } else {
      check_lines(pattern_, lines, task_.check);
    }
  }

  void run_piece(const ProductPiece& piece, Worker& worker) const {
    const auto& arithmetic = simd::arithmetic<Stored>();
    // A staged panel is filled up with zeros, so that only whole vectors need to be added.
    const bool is_out_usable = is_usable_in_place<Stored>(task_.out, task_.columns);
    const int64_t multiple = stages_panels_ && panel_stride_ % arithmetic.lanes == 0 &&
                                     (task_.block_rows == 1 || !is_out_usable)
                                 ? arithmetic.lanes
                                 : 1;
    const bool writes_in_place = is_out_usable && task_.columns % multiple == 0;
    const simd::Streamed streamed = writes_in_place ? rows_to_stream() : simd::Streamed::None;
    const int64_t strip_lines = lines_in_a_strip(writes_in_place);
    for (int64_t batch = piece.batch.begin; batch < piece.batch.end; ++batch) {
      const int64_t first_line = task_.matrix(batch) * pattern_.lines;
      for (int64_t panel = piece.panels.begin; panel < piece.panels.end; ++panel) {
        const int64_t column = panel * panel_width_;
        const int64_t columns = smaller(panel_width_, task_.columns - column);
        auto product = product_for(batch, column, round_up(columns, multiple));
        if (stages_panels_) {
          product.dense = staged_panel(batch, column, columns, worker);
        }
        for (int64_t line = piece.lines.begin; line < piece.lines.end; line += strip_lines) {
          product.begin = first_line + line;
          product.end = first_line + smaller(line + strip_lines, piece.lines.end);
          if (panel == piece.panels.begin) {
            check(product);
          }
          if (listed_.data() != nullptr) {
            product.short_plain = listed_.data();
          } else if (task_.is_packed) {
            product.short_plain = packed_plain(task_, {product.begin, product.end}, worker.plain);
          }
          provide_values(product, batch, worker.values);
          const auto out = tile_at<Stored>(task_.out, batch, line * task_.block_rows, column);
          const int64_t rows = (product.end - product.begin) * task_.block_rows;
          product.out = writes_in_place ? reinterpret_cast<T*>(out.data)
                                        : worker.strip.reserve(rows * panel_stride_);
          product.out_stride = writes_in_place ? out.row_stride : panel_stride_;
          product.streamed = streamed;
          arithmetic.multiply_lines(product);
          finish_sums<Stored>(task_, product.begin, {product.out, product.out_stride, 1}, rows,
                              columns);
          if (!writes_in_place) {
            arithmetic.narrow({product.out, panel_stride_, 1}, out, rows, columns);
          }
        }
      }
    }
  }

  // Every long line holds an entry whose number is a multiple of kSegment.
  void sum_long_lines() const {
    for (int64_t entry = 0; task_.longest_line > kSegment && entry < pattern_.nse;) {
      const int64_t line = pattern_.line_of(entry);
      const Range entries{pattern_.offsets[line], pattern_.offsets[line + 1]};
      if (entries.end - entries.begin > kSegment) {
        for (int64_t batch = 0; batch < batch_; ++batch) {
          if (task_.matrix(batch) == line / pattern_.lines) {
            sum_long_line(batch, line % pattern_.lines, entries);
          }
        }
      }
      entry = round_up(entries.end, kSegment);
    }
  }

  void sum_long_line(int64_t batch, int64_t line, Range entries) const {
    const int64_t segments = ceil_div(entries.end - entries.begin, kSegment);
    const int64_t size = task_.block_rows * task_.columns;
    const Scratch<T> sums(segments * size);
    Scratch<uint16_t> listed;
    const int64_t stacked = task_.matrix(batch) * pattern_.lines + line;
    const uint16_t* short_plain =
        task_.is_packed ? packed_plain(task_, {stacked, stacked + 1}, listed) : task_.short_plain;
    parallel_tasks(segments, static_cast<double>(segments * kSegment * ceil_div(size, 64)),
                   [&](int64_t i) {
                     const int64_t begin = entries.begin + i * kSegment;
                     int64_t bounds[2] = {begin, smaller(begin + kSegment, entries.end)};
                     auto product = product_for(batch, 0, task_.columns);
                     product.offsets = {bounds, true};
                     product.end = 1;
                     product.short_plain = short_plain;
                     Scratch<T> values;
                     provide_values(product, batch, values);
                     product.out = sums.data() + i * size;
                     product.out_stride = task_.columns;
                     simd::arithmetic<Stored>().multiply_lines(product);
                   });
    for (int64_t segment = 1; segment < segments; ++segment) {
      for (int64_t i = 0; i < size; ++i) {
        sums.data()[i] += sums.data()[segment * size + i];
      }
    }
    finish_sums<Stored>(task_, stacked, {sums.data(), task_.columns, 1}, task_.block_rows,
                        task_.columns);
    simd::arithmetic<Stored>().narrow({sums.data(), task_.columns, 1},
                                      tile_at<Stored>(task_.out, batch, line * task_.block_rows, 0),
                                      task_.block_rows, task_.columns);
  }

  const SpmmTask& task_;
  const Compressed& pattern_;
  int64_t area_;
  int64_t depth_;
  int64_t batch_;
  Matrices values_;  // Of T if they are all prepared, else of Stored.
  IndexArray order_;
  Matrices dense_;  // Of Stored if panels are staged, else of T.
  bool passes_through_;
  Scratch<T> prepared_values_;
  Scratch<T> staged_dense_;
  Scratch<uint16_t> listed_;
  bool stages_panels_ = false;
  int64_t panel_width_ = 0;
  int64_t panel_stride_ = 0;
  int64_t panels_ = 0;
  int64_t run_ = 0;
};

}  // namespace

void multiply_by_lines(const SpmmTask& task) {
  with_number(task.element, [&](auto stored) { Multiplier<decltype(stored)>(task).run(); });
}

}  // namespace sparse_ext::cpu
