// Dense @ dense at a well-filled pattern of single elements. The depth is cut into panels: a row of
// x then fits in registers, and a run of y's columns in the L1 cache.
#include <algorithm>

#include "cpu/kernels.h"
#include "cpu/runtime/operands.h"

namespace sparse_ext::cpu {
namespace {

template <class Stored>
class PanelSampler {
 public:
  explicit PanelSampler(const SddmmTask& task)
      : task_(task),
        pattern_(task.pattern),
        arithmetic_(simd::arithmetic<Stored>()),
        panel_(simd::kWideVectors * arithmetic_.lanes),
        panels_(ceil_div(task.depth, panel_)),
        run_(run_length(pattern_, 1, panel_ * sizeof(float))) {}

  // Each matrix has to be worth waking the threads for, and each row of x and of y worth its
  // staging.
  bool pays() const {
    constexpr int64_t kFewestTerms = 1 << 20;
    const int64_t entries = pattern_.nse / pattern_.matrices;
    return task_.depth >= 2 * arithmetic_.lanes && entries >= kFewestTerms / task_.depth &&
           entries >= 8 * pattern_.width && entries >= 40 * pattern_.lines && run_ < INT64_MAX;
  }

  void run() {
    y_.reserve(panels_ * pattern_.width * panel_);
    const Stored* staged = nullptr;
    for (int64_t matrix = 0; matrix < task_.copies * pattern_.matrices; ++matrix) {
      const Stored* y = tile_at<const Stored>(task_.y_transposed, matrix, 0, 0).data;
      if (std::exchange(staged, y) != y) {
        stage_y(matrix);
      }
      const int64_t cost = pattern_.nse / pattern_.matrices * task_.depth / 16;
      const int threads = threads_for(static_cast<double>(cost));
      const int64_t parts = smaller(
          round_up(ceil_div(pattern_.lines, simd::kMostLines), 2 * threads), pattern_.lines);
      on_threads_with_own_tasks(threads, parts, [&](const auto& for_each_task) {
        const Scratch<float> x(simd::kMostLines * panel_);
        Scratch<float> sums;
        for_each_task([&](int64_t part) {
          run_strip(matrix,
                    {part_begin(pattern_.lines, parts, part),
                     part_begin(pattern_.lines, parts, part + 1)},
                    x.data(), sums);
        });
      });
    }
  }

 private:
  // The last panel may be narrower, by halves.
  int64_t stride_of(int64_t panel) const {
    const int64_t depth = task_.depth - panel * panel_;
    return depth > panel_ / 2 ? panel_ : depth > panel_ / 4 ? panel_ / 2 : panel_ / 4;
  }

  void stage(const Matrices& operand, int64_t matrix, Range rows, int64_t panel, float* to) const {
    const int64_t stride = stride_of(panel);
    const int64_t depth = smaller(panel_, task_.depth - panel * panel_);
    std::fill_n(to, depth < stride ? rows.size() * stride : 0, 0.0F);
    arithmetic_.widen(tile_at<const Stored>(operand, matrix, rows.begin, panel * panel_),
                      {to, stride, 1}, rows.size(), depth);
  }

  float* y_panel(int64_t panel) const { return y_.data() + panel * pattern_.width * panel_; }

  void stage_y(int64_t matrix) const {
    constexpr int64_t kRows = 128;
    const int64_t strips = ceil_div(pattern_.width, kRows);
    parallel_ranges(strips * panels_, kRows * panel_ / 4, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const int64_t row = i / panels_ * kRows;
        const int64_t panel = i % panels_;
        stage(task_.y_transposed, matrix, {row, smaller(row + kRows, pattern_.width)}, panel,
              y_panel(panel) + row * stride_of(panel));
      }
    });
  }

  void run_strip(int64_t matrix, Range rows, float* x, Scratch<float>& scratch) const {
    const int64_t first_line = matrix % pattern_.matrices * pattern_.lines;
    const Range lines{first_line + rows.begin, first_line + rows.end};
    check_lines(pattern_, lines, task_.check);
    const Range entries = pattern_.checked_entries(lines.begin, lines.end);
    const int64_t first = matrix / pattern_.matrices * pattern_.nse + entries.begin;
    Stored* out = static_cast<Stored*>(task_.out) + first;
    float* sums = kIsHalf<Stored> ? scratch.reserve(entries.size()) : reinterpret_cast<float*>(out);
    std::fill_n(sums, entries.size(), 0.0F);
    for (int64_t panel = 0; panel < panels_; ++panel) {
      stage(task_.x, matrix, rows, panel, x);
      arithmetic_.sample_panel({.offsets = pattern_.offsets,
                                .plain = pattern_.plain,
                                .lines = lines,
                                .width = pattern_.width,
                                .run = run_,
                                .depth = stride_of(panel),
                                .x = x,
                                .y = y_panel(panel),
                                .sums = sums});
    }
    finish_samples<Stored>(task_, sums, first, entries.size());
  }

  const SddmmTask& task_;
  const Compressed& pattern_;
  const simd::Arithmetic<Stored>& arithmetic_;
  int64_t panel_;
  int64_t panels_;
  int64_t run_;
  Scratch<float> y_;
};

}  // namespace

bool sample_by_panels(const SddmmTask& task) {
  bool pays = false;
  if (task.block_rows * task.block_columns == 1 && task.element <= Element::BFloat16) {
    with_real(task.element, [&]<class Stored>(Stored) {
      if constexpr (!std::is_same_v<Stored, double>) {
        PanelSampler<Stored> sampler(task);
        if ((pays = sampler.pays())) {
          sampler.run();
        }
      }
    });
  }
  return pays;
}

}  // namespace sparse_ext::cpu
