// Each front is assembled straight into its panel of the factor and its update.
#include "cpu/linalg/factor.h"
#include "cpu/linalg/walk.h"

namespace sparse_ext::cpu::linalg {
namespace {

constexpr int64_t kBand = 192;

// The lower triangle of an update, as bands of columns that each start at the diagonal.
template <class T>
struct Bands {
  T* data;
  int64_t size;

  static int64_t start_of(int64_t band, int64_t size) {
    return band * kBand * size - band * (band - 1) / 2 * kBand * kBand;
  }
  static int64_t elements(int64_t size) {
    return start_of(size / kBand, size) + size % kBand * (size % kBand);
  }
  Block<T> band(int64_t number) const {
    const int64_t rows = size - number * kBand;
    return {data + start_of(number, size), rows, smaller(rows, kBand)};
  }
  T* diagonal(int64_t column) const {
    return &band(column / kBand)(column % kBand, column % kBand);
  }
};

// Leaves a pivot that is not positive in its place, and returns its column. Otherwise kNone.
template <class T>
int64_t factor_narrow(Block<T> square) {
  for (int64_t j = 0; j < square.columns; ++j) {
    const Real<T> pivot = real_part(square(j, j));
    if (!(pivot > 0)) {
      return j;
    }
    const Real<T> root = std::sqrt(pivot);
    square(j, j) = number_cast<T>(root);
    for (int64_t i = j + 1; i < square.rows; ++i) {
      square(i, j) = square(i, j) * (1 / root);
      for (int64_t k = j + 1; k <= i; ++k) {
        square(i, k) = square(i, k) - square(i, j) * conjugate(square(k, j));
      }
    }
  }
  return kNone;
}

template <class T>
int64_t factor_panel(Block<T> panel, Interruption& interruption) {
  constexpr int64_t kNarrow = 4;
  const int64_t width = panel.columns;
  if (width <= kNarrow || (width <= kBand && panel.rows > 2 * kBand)) {
    const Block<T> top = panel.row_range(0, width);
    const int64_t failed = width <= kNarrow ? factor_narrow(top) : factor_panel(top, interruption);
    if (failed == kNone) {
      Dense<T>::divide(panel.below(width), top.transposed(true), Triangle::Upper);
    }
    return failed;
  }
  const int64_t half = round_up(width / 2, width > kBand ? kBand / 2 : kNarrow);
  const Block<T> left = panel.column_range(0, half);
  if (const int64_t failed = factor_panel(left, interruption); failed != kNone) {
    return failed;
  }
  if (width > kBand) {
    interruption.check();
  }
  const Block<T> right = panel.column_range(half, width).below(half);
  Dense<T>::subtract_product(right, left.below(half), left.below(half).transposed(true),
                             {.is_lower = true});
  const int64_t failed = factor_panel(right, interruption);
  return failed == kNone ? kNone : half + failed;
}

template <class T>
class Cholesky {
 public:
  Cholesky(const T* values, Factor<T>& factor, Interruption& interruption)
      : values_(values),
        factor_(factor),
        analysis_(*factor.analysis),
        interruption_(interruption),
        updates_(analysis_.nodes.size()) {
    factor.is_cholesky = true;
    factor.fronts.resize(analysis_.nodes.size());
    factor.memory.emplace_back(analysis_.panel_elements * static_cast<int64_t>(sizeof(T)));
  }

  Outcome run() {
    Walk(analysis_, &Node::factor_cost, 1, interruption_)
        .upwards<T>([&](Index node, Pool<T>& pool) { eliminate(node, pool); });
    return stop_.outcome();
  }

 private:
  void eliminate(Index number, Pool<T>& pool) {
    if (stop_.precedes(number)) {
      return;
    }
    const Node& node = analysis_.nodes[number];
    const Side<T> side{reinterpret_cast<T*>(factor_.memory[0].data()) + node.panel_begin,
                       &analysis_.columns[node.first],
                       analysis_.in_parent.data() + node.border_begin};
    const Front<T>& front =
        factor_.fronts[number] = {node.pivots, node.size(), node.first, side, side};
    const Block<T> panel = front.panel(side);
    Dense<T>::zero(panel);
    for (Index i = node.entries_begin; i < node.upper_begin; ++i) {
      const Placed& placed = analysis_.entries[i];
      panel(placed.row, placed.column) = values_[placed.entry];
    }
    add_children(number, {0, node.pivots}, [&](int64_t j) { return &panel(j, j); });
    if (const int64_t failed = factor_panel(panel, interruption_); failed != kNone) {
      return stop_.note(
          number, {Outcome::NotDefinite, side.pivots[failed], real_part(panel(failed, failed))});
    }
    updates_[number] = pool.take(Bands<T>::elements(node.border));
    const Bands<T> update{updates_[number].data(), node.border};
    const Block<T> border = panel.below(node.pivots);
    const auto write_band = [&](int64_t band) {
      const Block<T> rows = border.below(band * kBand);
      Dense<T>::subtract_product(update.band(band), rows, rows.transposed(true),
                                 {.overwrites = true, .is_lower = true});
    };
    in_pieces(node.border, kBand, cost_of(border.rows * border.rows, node.pivots, 0.03),
              [&](int64_t begin, int64_t) {
                if (node.border > kBand) {
                  interruption_.check();
                }
                write_band(begin / kBand);
              });
    add_children(number, {node.pivots, node.size()},
                 [&](int64_t j) { return update.diagonal(j - node.pivots); });
    analysis_.for_children(number, [&](Index child) { pool.give_back(updates_[child]); });
  }

  // Adds to these columns of the front. diagonal_of(j) is where column j meets the diagonal.
  template <class F>
  void add_children(Index number, Range columns, const F& diagonal_of) {
    constexpr int64_t kColumnsAtOnce = 64;
    analysis_.for_children(number, [&](Index child) {
      const int64_t size = analysis_.nodes[child].border;
      const Index* places = analysis_.in_parent.data() + analysis_.nodes[child].border_begin;
      const Bands<T> update{updates_[child].data(), size};
      const int64_t first = first_at_least(places, 0, size, columns.begin);
      const int64_t count = first_at_least(places, first, size, columns.end) - first;
      in_pieces(count, kColumnsAtOnce, cost_of(count, size - first, 0.4),
                [&](int64_t begin, int64_t end) {
                  for (int64_t j = first + begin; j < first + end; ++j) {
                    add_column(update.diagonal(j), places + j, size - j, diagonal_of(places[j]));
                  }
                });
    });
  }

  // Places often run on without a gap, and such a run is added as vectors.
  static void add_column(const T* __restrict from, const Index* places, int64_t count,
                         T* __restrict to) {
    constexpr int kRun = 8;
    const int64_t first = places[0];
    int64_t i = 0;
    for (; i + kRun <= count; i += kRun) {
      if (places[i + kRun - 1] - places[i] == kRun - 1) {
        T* run = to + (places[i] - first);
        for (int k = 0; k < kRun; ++k) {
          run[k] += from[i + k];
        }
      } else {
        for (int k = 0; k < kRun; ++k) {
          to[places[i + k] - first] += from[i + k];
        }
      }
    }
    for (; i < count; ++i) {
      to[places[i] - first] += from[i];
    }
  }

  const T* values_;
  Factor<T>& factor_;
  const Analysis& analysis_;
  Interruption& interruption_;
  std::vector<typename Pool<T>::Buffer> updates_;
  FirstFailure stop_;
};

}  // namespace

template <class T>
Outcome factor_by_cholesky(const T* values, Factor<T>& factor, Interruption& interruption) {
  return Cholesky<T>(values, factor, interruption).run();
}

#define SPARSE_INSTANTIATE(T) \
  template Outcome factor_by_cholesky(const T*, Factor<T>&, Interruption&);
SPARSE_FIELDS(SPARSE_INSTANTIATE)
#undef SPARSE_INSTANTIATE

}  // namespace sparse_ext::cpu::linalg
