// Splits sparse @ dense into pieces of about equal cost, for threads to take.
#pragma once

#include <vector>

#include "cpu/kernels.h"

namespace sparse_ext::cpu {

struct ProductPiece {
  Range batch;
  Range panels;
  Range lines;
};

class ProductSplitter {
 public:
  ProductSplitter(const SpmmTask& task, int64_t panels, int64_t sum_bytes)
      : task_(task), pattern_(task.pattern), panels_(panels), sum_bytes_(sum_bytes) {}

  double total_cost() const {
    const int64_t repeats = task_.matrix.count / pattern_.matrices;
    return cost_of({0, pattern_.all_lines()}) * static_cast<double>(repeats);
  }

  // Small matrices go together into one piece; large ones are cut into panels and runs of lines.
  std::vector<ProductPiece> split(int threads) const {
    const Range all_panels{0, panels_};
    const Range all_lines{0, pattern_.lines};
    if (threads == 1) {
      return {{{0, task_.matrix.count}, all_panels, all_lines}};
    }
    const double aim = total_cost() / (8.0 * threads);
    std::vector<ProductPiece> pieces;
    double open_cost = aim;
    for (int64_t batch = 0; batch < task_.matrix.count; ++batch) {
      const Range lines = lines_of(batch);
      const double cost = cost_of(lines);
      if (cost > aim) {
        cut_matrix(batch, cost / aim, pieces);
        open_cost = aim;
      } else if (open_cost + cost <= aim) {
        pieces.back().batch.end = batch + 1;
        open_cost += cost;
      } else {
        pieces.push_back({{batch, batch + 1}, all_panels, all_lines});
        open_cost = cost;
      }
    }
    return pieces;
  }

 private:
  // For stacked lines, over all columns. The offsets may not have been checked yet.
  double cost_of(Range lines) const {
    const int64_t entries = pattern_.checked_entries(lines.begin, lines.end).size();
    const int64_t rows = (lines.end - lines.begin) * task_.block_rows;
    const double vectors = static_cast<double>(ceil_div(task_.columns * sum_bytes_, 64));
    return static_cast<double>(entries) *
               (1 + static_cast<double>(task_.block_rows * task_.block_columns) * vectors / 4) +
           static_cast<double>(rows) * (2 + vectors);
  }

  Range lines_of(int64_t batch) const {
    const int64_t first = task_.matrix(batch) * pattern_.lines;
    return {first, first + pattern_.lines};
  }

  void cut_matrix(int64_t batch, double wanted, std::vector<ProductPiece>& pieces) const {
    struct CostBefore {
      const ProductSplitter& self;
      int64_t first;
      int64_t operator[](int64_t line) const {
        return static_cast<int64_t>(self.cost_of({first, first + line}));
      }
    };
    const CostBefore before{*this, lines_of(batch).begin};
    const int64_t groups = smaller(panels_, static_cast<int64_t>(wanted) + 1);
    const int64_t runs = ceil_div(static_cast<int64_t>(wanted) + 1, groups);
    for (int64_t group = 0; group < groups; ++group) {
      const Range panels{part_begin(panels_, groups, group),
                         part_begin(panels_, groups, group + 1)};
      for (int64_t run = 1, begin = 0; run <= runs; ++run) {
        const int64_t bound = part_begin(before[pattern_.lines], runs, run);
        const int64_t end =
            run == runs ? pattern_.lines : first_at_least(before, begin, pattern_.lines, bound);
        if (end > begin) {
          pieces.push_back({{batch, batch + 1}, panels, {begin, end}});
        }
        begin = end;
      }
    }
  }

  const SpmmTask& task_;
  const Compressed& pattern_;
  int64_t panels_;
  int64_t sum_bytes_;
};

}  // namespace sparse_ext::cpu
