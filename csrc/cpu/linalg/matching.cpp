#include "cpu/linalg/matching.h"

#include <algorithm>
#include <tuple>
#include <utility>

namespace sparse_ext::cpu::linalg {
namespace {

double power_of_two(int64_t exponent) {
  return std::ldexp(1.0, static_cast<int>(std::clamp<int64_t>(exponent, -1022, 1022)));
}

// A power of two that brings `size` into [0.5, 1).
double normalizer(double size) {
  int exponent = 0;
  std::frexp(size, &exponent);
  return power_of_two(-exponent);
}

// Makes the largest entry of each row, and then of each column, about 1.
Scales equilibrated(const Structure& matrix, const std::vector<double>& sizes) {
  Scales scales{std::vector<double>(matrix.size()), std::vector<double>(matrix.size())};
  for (Index row = 0; row < matrix.size(); ++row) {
    double largest = 0;
    for (Index entry = matrix.starts[row]; entry < matrix.starts[row + 1]; ++entry) {
      largest = larger(largest, sizes[entry]);
    }
    scales.rows[row] = normalizer(largest);
    for (Index entry = matrix.starts[row]; entry < matrix.starts[row + 1]; ++entry) {
      double& of_column = scales.columns[matrix.columns[entry]];
      of_column = larger(of_column, sizes[entry] * scales.rows[row]);
    }
  }
  std::ranges::transform(scales.columns, scales.columns.begin(), normalizer);
  return scales;
}

bool has_good_diagonal(const Structure& matrix, const std::vector<double>& sizes,
                       const Scales& scales) {
  constexpr double kLeast = 1.0 / 16;
  for (Index row = 0; row < matrix.size(); ++row) {
    const Index entry = matrix.diagonal[row];
    if (entry == kNone || sizes[entry] * scales.rows[row] * scales.columns[row] < kLeast) {
      return false;
    }
  }
  return true;
}

// The matching with about the largest product, by shortest augmenting paths (Duff and Koster,
// 2001). An entry costs minus its binary exponent. No cost is below its row's and column's
// potentials together, and a matched one equals them, so the potentials are the exponents of the
// scales. Whole numbers tie often, which ends searches early, and keeps the matching when values
// change a little.
class Assignment {
 public:
  Assignment(const Structure& matrix, const std::vector<double>& sizes)
      : matrix_(matrix),
        costs_(sizes.size()),
        of_rows_(matrix.size(), kNever),
        columns_(matrix.size()),
        column_of_(matrix.size(), kNone) {
    std::ranges::transform(sizes, costs_.begin(),
                           [](double size) { return size == 0 ? kZero : -1 - std::ilogb(size); });
  }

  // A row or column that nothing is left for, or kNone.
  Index run(Interruption& interruption) {
    if (const Index empty = start_potentials(); empty != kNone) {
      return empty;
    }
    // Ties go to the diagonal, which keeps a symmetric pattern so.
    for (Index row = 0; row < matrix_.size(); ++row) {
      if (matrix_.diagonal[row] != kNone && slack(row, matrix_.diagonal[row]) == 0) {
        assign(row, row);
      }
    }
    // Short searches go first.
    constexpr int64_t kShortSearch = 16;
    for (const int64_t reach : {int64_t{0}, kShortSearch, kNever}) {
      for (Index row = 0; row < matrix_.size(); ++row) {
        if (column_of_[row] == kNone) {
          interruption.check();
          if (!augment(row, reach) && reach == kNever) {
            return row;
          }
        }
      }
    }
    return kNone;
  }

  Indices rows() const { return inverse_of(column_of_); }

  // Leaves them alone if its own are out of range, even when rows and columns are balanced.
  void write_scales(Scales& scales, int range) const {
    const auto [low, high] = std::ranges::minmax(of_rows_);
    const int64_t shift = (low + high) / 2;
    const auto fits = [&](const Column& c) { return std::abs(c.potential + shift) <= range; };
    if (high - shift > range || !std::ranges::all_of(columns_, fits)) {
      return;
    }
    for (Index i = 0; i < matrix_.size(); ++i) {
      scales.rows[i] = power_of_two(of_rows_[i] - shift);
      scales.columns[i] = power_of_two(columns_[i].potential + shift);
    }
  }

 private:
  static constexpr int64_t kNever = int64_t{1} << 60;
  static constexpr int kZero = INT32_MAX;  // The cost of an entry that is one.

  struct Column {
    int64_t potential = kNever;
    int64_t distance = kNever;  // From the row that the search began at.
    Index row = kNone;
    Index reached_from = kNone;
  };

  Index start_potentials() {
    for (Index row = 0; row < matrix_.size(); ++row) {
      const std::span own(costs_.data() + matrix_.starts[row],
                          costs_.data() + matrix_.starts[row + 1]);
      of_rows_[row] = own.empty() ? kZero : std::ranges::min(own);
      if (of_rows_[row] == kZero) {
        return row;
      }
      for (Index entry = matrix_.starts[row]; entry < matrix_.starts[row + 1]; ++entry) {
        int64_t& potential = columns_[matrix_.columns[entry]].potential;
        potential =
            costs_[entry] == kZero ? potential : smaller(potential, costs_[entry] - of_rows_[row]);
      }
    }
    const auto empty = std::ranges::find(columns_, kNever, &Column::potential);
    return empty == columns_.end() ? kNone : static_cast<Index>(empty - columns_.begin());
  }

  int64_t slack(Index row, Index entry) const {
    return costs_[entry] == kZero
               ? kNever
               : costs_[entry] - of_rows_[row] - columns_[matrix_.columns[entry]].potential;
  }

  void assign(Index row, Index column) {
    column_of_[row] = column;
    columns_[column].row = row;
  }

  // Dijkstra's search from a free row to the nearest free column. It gives up after `reach` rows.
  bool augment(Index start, int64_t reach) {
    int64_t shortest = kNever;
    Index end = kNone;
    const auto scan = [&](Index row, int64_t distance) {
      for (Index entry = matrix_.starts[row]; entry < matrix_.starts[row + 1]; ++entry) {
        const Index number = matrix_.columns[entry];
        Column& column = columns_[number];
        const int64_t through = distance + slack(row, entry);
        if (through >= smaller(shortest, column.distance)) {
          continue;
        }
        if (column.distance == kNever) {
          reached_.push_back(number);
        }
        column.distance = through;
        column.reached_from = row;
        if (column.row == kNone) {
          shortest = through;
          end = number;
        } else if (through == distance) {
          as_near_.push_back(number);
        } else {
          farther_.emplace_back(through, number);
          std::ranges::push_heap(farther_, std::greater{});
        }
      }
    };
    scan(start, 0);
    int64_t distance = 0;
    for (size_t next = 0; distance < shortest && (next < as_near_.size() || !farther_.empty());) {
      Index column = kNone;
      if (next < as_near_.size()) {
        column = as_near_[next++];
      } else {
        std::ranges::pop_heap(farther_, std::greater{});
        std::tie(distance, column) = farther_.back();
        farther_.pop_back();
      }
      if (distance < shortest && distance == columns_[column].distance) {
        if (reach-- == 0) {
          end = kNone;
          break;
        }
        scan(columns_[column].row, distance);
      }
    }
    shortest = end == kNone ? 0 : shortest;
    of_rows_[start] += shortest;
    for (const Index number : reached_) {
      Column& column = columns_[number];
      if (const int64_t lead = shortest - std::exchange(column.distance, kNever); lead > 0) {
        column.potential -= lead;
        of_rows_[column.row] += lead;
      }
    }
    for (Index column = end; column != kNone;) {
      const Index row = columns_[column].reached_from;
      const Index former = column_of_[row];
      assign(row, std::exchange(column, former));
    }
    reached_.clear();
    as_near_.clear();
    farther_.clear();
    return end != kNone;
  }

  const Structure& matrix_;
  std::vector<int> costs_;
  std::vector<int64_t> of_rows_;  // Potentials.
  std::vector<Column> columns_;
  Indices column_of_;
  // The columns of a search: all, those as near as the row being scanned, and a heap of the rest.
  Indices reached_;
  Indices as_near_;
  std::vector<std::pair<int64_t, Index>> farther_;
};

}  // namespace

Matching match_rows(const Structure& matrix, const std::vector<double>& sizes, int range,
                    Interruption& interruption) {
  Matching matching{.outcome = {}, .rows = {}, .scales = equilibrated(matrix, sizes)};
  if (has_good_diagonal(matrix, sizes, matching.scales)) {
    return matching;
  }
  Assignment assignment(matrix, sizes);
  if (const Index unmatched = assignment.run(interruption); unmatched != kNone) {
    matching.outcome = {Outcome::Singular, unmatched, 0};
    return matching;
  }
  matching.rows = assignment.rows();
  if (std::ranges::is_sorted(matching.rows)) {
    matching.rows.clear();
  }
  assignment.write_scales(matching.scales, range);
  return matching;
}

}  // namespace sparse_ext::cpu::linalg
