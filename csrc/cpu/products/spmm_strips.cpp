// Sparse @ many columns, in strips of lines whose entries are one row high.
//
// A thread stages a slab of the dense columns as panels. A strip of lines then takes the depth a
// run at a time: it prepares the run in cache, and multiplies it by that part of each panel, which
// the L1 cache holds. No part of this depends on the threads but where slabs and strips end.
#include <algorithm>
#include <cmath>

#include "core/portable/packing.h"
#include "cpu/kernels.h"
#include "cpu/runtime/operands.h"

namespace sparse_ext::cpu {
namespace {

using simd::kMostStripLines;

constexpr int64_t kWidestSlab = 576;       // Columns. A strip's sums stay in the L2 cache.
constexpr int64_t kLargestSlab = 1 << 22;  // Elements.

// How the work is cut. A task is one strip of one slab of one matrix.
struct Cuts {
  Cuts(const SpmmTask& task, int threads)
      : lanes(simd::arithmetic<float>().lanes),
        depth(task.pattern.width * task.block_columns),
        vectors(ceil_div(task.columns, lanes)),
        density(static_cast<double>(task.pattern.nse) /
                static_cast<double>(task.pattern.all_lines()) /
                static_cast<double>(task.pattern.width)) {
    const simd::StripShape shape = simd::routines().strip_shape(vectors, first_cache_bytes());
    panels = shape.panels;
    run = shape.run_columns;
    const int64_t lines = task.pattern.lines;
    const int64_t sharing = ceil_div(threads, task.matrix.count);  // Threads for each matrix.
    // Threads that share a slab each stage it, and those that share a strip each prepare it.
    const double preparing =
        static_cast<double>(lines) * (task.bitmap != nullptr ? shape.preparing : 1);
    const auto balanced =
        static_cast<int64_t>(std::sqrt(static_cast<double>(sharing * task.columns) / preparing));
    const int64_t fewest =
        ceil_div(task.columns, std::clamp<int64_t>(kLargestSlab / depth, 1, kWidestSlab));
    slabs = smaller(panels, larger(fewest, smaller(balanced, sharing)));
    strip_lines = slabs * lines >= 3 * sharing * shape.lines ? shape.lines : shape.lines / 2;
    strips = ceil_div(lines, strip_lines);
  }

  int64_t first_column_of(int64_t panel) const {
    return part_begin(vectors, panels, panel) * lanes;
  }
  Range panels_of(int64_t slab) const {
    return {part_begin(panels, slabs, slab), part_begin(panels, slabs, slab + 1)};
  }

  int64_t lanes;
  int64_t depth;
  int64_t vectors;
  double density;
  int64_t panels;
  int64_t run;  // Columns.
  int64_t slabs;
  int64_t strip_lines;
  int64_t strips;
};

// One thread's part.
template <class Stored>
class StripWorker {
 public:
  StripWorker(const SpmmTask& task, const Cuts& cuts)
      : task_(task),
        pattern_(task.pattern),
        cuts_(cuts),
        arithmetic_(simd::arithmetic<Stored>()),
        tile_(cuts.strip_lines * cuts.run),
        groups_(cuts.strip_lines / 3) {}

  void run(int64_t batch, int64_t slab, int64_t strip) {
    const Range panels = cuts_.panels_of(slab);
    const int64_t first_line = task_.matrix(batch) * pattern_.lines;
    const int64_t row = strip * cuts_.strip_lines;
    const Range lines{first_line + row,
                      first_line + smaller(row + cuts_.strip_lines, pattern_.lines)};
    const Stored* values = tile_at<const Stored>(task_.values, batch, 0, 0).data;
    stage(batch, panels);
    start(lines);
    for (int64_t first = 0; first < cuts_.depth; first += cuts_.run) {
      const bool is_last = first + cuts_.run >= cuts_.depth;
      arithmetic_.prepare_run({.pattern = pattern_,
                               .short_plain = task_.short_plain,
                               .bitmap = task_.bitmap,
                               .order = task_.order,
                               .block_columns = task_.block_columns,
                               .values = values,
                               .lines = lines,
                               .columns = {first, first + cuts_.run},
                               .cursors = cursors_,
                               .tile = tile_.data(),
                               .groups = groups_.data(),
                               .marked = marked_});
      const int64_t upcoming_bytes = find_upcoming(values, lines, is_last);
      for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
        const int64_t turn = panel - panels.begin;
        const bool has_next = panel + 1 < panels.end;
        const int64_t next_first = has_next ? first : is_last ? 0 : first + cuts_.run;
        const int64_t next = has_next ? panel + 1 : panels.begin;
        float* sums =
            sums_.data() + (cuts_.first_column_of(panel) - slab_begin_) * cuts_.strip_lines;
        simd::routines().multiply_run(
            {.groups = groups_.data(),
             .marked = marked_,
             .tile = tile_.data(),
             .rows = lines.size(),
             .columns = cuts_.run,
             .density = cuts_.density,
             .panel = staged_at(panel, first),
             .vectors = width_of(panel) / cuts_.lanes,
             .sums = sums,
             .adds = first > 0,
             .upcoming_panel = staged_at(next, next_first),
             .upcoming_panel_bytes = smaller(cuts_.run, cuts_.depth - next_first) * width_of(next) *
                                     int64_t{sizeof(float)},
             .upcoming_values = upcoming_,
             .upcoming_bytes = {64 * part_begin(upcoming_bytes / 64, panels.size(), turn),
                                64 * part_begin(upcoming_bytes / 64, panels.size(), turn + 1)}});
        if (is_last) {
          write(batch, lines, row, panel, sums);
        }
      }
    }
    check_all_were_read(lines);
  }

 private:
  int64_t width_of(int64_t panel) const {
    return cuts_.first_column_of(panel + 1) - cuts_.first_column_of(panel);
  }
  int64_t columns_of(int64_t panel) const {
    return smaller(width_of(panel), task_.columns - cuts_.first_column_of(panel));
  }
  float* staged_at(int64_t panel, int64_t row) const {
    return staged_.data() + (cuts_.first_column_of(panel) - slab_begin_) * cuts_.depth +
           row * width_of(panel);
  }

  void stage(int64_t batch, Range panels) {
    slab_begin_ = cuts_.first_column_of(panels.begin);
    const Stored* source = tile_at<const Stored>(task_.dense, batch, 0, slab_begin_).data;
    if (source == staged_source_ && panels.begin == staged_panel_) {
      return;
    }
    const int64_t width = cuts_.first_column_of(panels.end) - slab_begin_;
    staged_.reserve(width * cuts_.depth);
    sums_.reserve(width * cuts_.strip_lines);
    for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
      float* to = staged_at(panel, 0);
      std::fill_n(to, columns_of(panel) < width_of(panel) ? width_of(panel) * cuts_.depth : 0, 0.F);
      arithmetic_.widen(tile_at<const Stored>(task_.dense, batch, 0, cuts_.first_column_of(panel)),
                        {to, width_of(panel), 1}, cuts_.depth, columns_of(panel));
    }
    staged_source_ = source;
    staged_panel_ = panels.begin;
  }

  // After this, no read can leave the arrays.
  void start(Range lines) {
    check_offsets(pattern_, lines);
    if (task_.bitmap != nullptr) {
      const int64_t words = words_of_a_line(pattern_);
      simd::routines().count_bits(task_.bitmap + lines.begin * words, lines.size(), words,
                                  cursors_);
      for (int64_t line = lines.begin; line < lines.end; ++line) {
        check_marks(pattern_, cursors_[line - lines.begin],
                    pattern_.offsets[line + 1] - pattern_.offsets[line],
                    task_.bitmap[(line + 1) * words - 1]);
      }
    } else if (task_.is_packed) {
      Scratch<uint16_t> unused;
      packed_plain(task_, lines, unused);
    } else if (task_.short_plain == nullptr) {
      check_lines(pattern_, lines, task_.check);
    }
    for (int64_t line = lines.begin; line < lines.end; ++line) {
      cursors_[line - lines.begin] = pattern_.offsets[line];
    }
  }

  // An index that is out of order stops its line's cursor.
  void check_all_were_read(Range lines) const {
    for (int64_t line = lines.begin; line < lines.end; ++line) {
      SPARSE_REQUIRE(cursors_[line - lines.begin] == pattern_.offsets[line + 1],
                     "expected the indices of each line to be sorted", ", but those of line ", line,
                     " are not");
    }
  }

  // Where each line's values of the next run begin, and about how many bytes they are.
  int64_t find_upcoming(const Stored* values, Range lines, bool is_last) {
    if (task_.order.data != nullptr) {
      return 0;
    }
    for (int64_t i = 0; i < cuts_.strip_lines; ++i) {
      const int64_t entry = is_last ? pattern_.offsets[smaller(lines.end + i, pattern_.all_lines())]
                                    : cursors_[smaller(i, lines.size() - 1)];
      upcoming_[i] = values + std::clamp<int64_t>(entry, 0, pattern_.nse) * task_.block_columns;
    }
    const int64_t entries = pattern_.offsets[lines.end] - pattern_.offsets[lines.begin];
    const int64_t each = entries * cuts_.run / lines.size() /
                         larger(pattern_.width, cuts_.run / task_.block_columns);
    return round_up(each * int64_t{sizeof(Stored)} + 32, 64);
  }

  void write(int64_t batch, Range lines, int64_t row, int64_t panel, float* sums) const {
    const int64_t width = width_of(panel);
    finish_sums<Stored>(task_, lines.begin, {sums, width, 1}, lines.size(), width);
    arithmetic_.narrow({sums, width, 1},
                       tile_at<Stored>(task_.out, batch, row, cuts_.first_column_of(panel)),
                       lines.size(), columns_of(panel));
  }

  const SpmmTask& task_;
  const Compressed& pattern_;
  const Cuts& cuts_;
  const simd::Arithmetic<Stored>& arithmetic_;
  Scratch<float> tile_;
  Scratch<simd::RowGroup> groups_;
  Scratch<float> staged_;
  Scratch<float> sums_;
  const Stored* staged_source_ = nullptr;
  int64_t staged_panel_ = 0;
  int64_t slab_begin_ = 0;
  int64_t cursors_[kMostStripLines] = {};
  simd::MarkedLine marked_[kMostStripLines] = {};
  const void* upcoming_[kMostStripLines] = {};
};

template <class Stored>
void multiply_strips_of(const SpmmTask& task) {
  const double terms = static_cast<double>(task.pattern.nse * task.block_columns) *
                       static_cast<double>(task.matrix.count * task.columns) /
                       static_cast<double>(task.pattern.matrices);
  const int threads = threads_for(terms / 16);
  const Cuts cuts(task, threads);
  const int64_t each = cuts.slabs * cuts.strips;
  on_threads_with_own_tasks(threads, task.matrix.count * each, [&](const auto& for_each_task) {
    StripWorker<Stored> worker(task, cuts);
    for_each_task(
        [&](int64_t i) { worker.run(i / each, i % each / cuts.strips, i % cuts.strips); });
  });
}

}  // namespace

void multiply_in_strips(const SpmmTask& task) {
  (task.element == Element::Float  ? multiply_strips_of<float>
   : task.element == Element::Half ? multiply_strips_of<c10::Half>
                                   : multiply_strips_of<c10::BFloat16>)(task);
}

}  // namespace sparse_ext::cpu
