// LU with threshold pivoting. A front's "candidates" are the rows and columns that no other front
// adds to: the node's own pivots, and those that its children left. A column with no large enough
// entry in those rows is left to the parent. A root has no other rows, so none is left there.
#include <numeric>

#include "cpu/linalg/factor.h"
#include "cpu/linalg/walk.h"

namespace sparse_ext::cpu::linalg {
namespace {

constexpr double kThreshold = 0.05;  // The least pivot, over the largest entry of its column.

// Eliminates as many candidates of a square front as it can. L is left below the diagonal and U
// from it on, but the columns after the candidates are only permuted.
template <class T>
class Pivoting {
 public:
  // `rows` and `columns` label the candidates, and move with them.
  Pivoting(Block<T> front, int64_t candidates, Index* rows, Index* columns)
      : front_(front), candidates_(candidates), rows_(rows), columns_(columns) {}

  // False if column number pivots() is zero, and the matrix thus singular.
  bool run(Pool<T>& pool, Interruption& interruption) {
    constexpr int64_t kPanel = 64;
    for (int64_t untried = candidates_; pivots_ < untried;) {
      const int64_t first = pivots_;
      const int64_t end = smaller(first + kPanel, untried);
      if (!eliminate_up_to(end, pool)) {
        return false;
      }
      update_columns({first, pivots_}, {end, candidates_}, pool);
      for (int64_t refused = end - 1; refused >= pivots_; --refused) {
        swap_columns(refused, --untried);
      }
      if (first > 0) {
        interruption.check();
      }
    }
    return true;
  }

  int64_t pivots() const { return pivots_; }

 private:
  // Tries each column from pivots_ to `end`. Those that it refuses come last, and are up to date.
  bool eliminate_up_to(int64_t end, Pool<T>& pool) {
    constexpr int64_t kNarrow = 8;
    const int64_t first = pivots_;
    if (end - first <= kNarrow) {
      return eliminate_each(end);
    }
    const int64_t middle = first + round_up((end - first) / 2, kNarrow);
    if (!eliminate_up_to(middle, pool)) {
      return false;
    }
    update_columns({first, pivots_}, {middle, end}, pool);
    const int64_t second = pivots_;
    int64_t untried = end;
    for (int64_t refused = middle - 1; refused >= second; --refused) {
      swap_columns(refused, --untried);
    }
    if (!eliminate_up_to(untried, pool)) {
      return false;
    }
    update_columns({second, pivots_}, {untried, end}, pool);
    return true;
  }

  bool eliminate_each(int64_t end) {
    for (int64_t untried = end; pivots_ < untried;) {
      const int64_t k = pivots_;
      T* column = front_.column(k);
      const double own = magnitude(column[k]);
      const double of_candidates = largest(column, {k, candidates_});
      const double least =
          kThreshold * larger(of_candidates, largest(column, {candidates_, front_.rows}));
      if (least == 0) {
        return false;
      }
      if (of_candidates < least) {
        swap_columns(k, --untried);
        continue;
      }
      if (own < least || own < of_candidates / 4) {
        const auto is_largest = [&](T x) { return !(magnitude(x) < of_candidates); };
        swap_rows(k, std::find_if(column + k, column + candidates_, is_largest) - column);
      }
      const Block<T> below = front_.column_range(k, k + 1).below(k + 1);
      Dense<T>::divide(below, front_.as_right().from(k, k), Triangle::Upper);
      Dense<T>::subtract_product(front_.column_range(k + 1, end).below(k + 1), below,
                                 front_.as_right().from(k, k + 1));
      ++pivots_;
    }
    return true;
  }

  static double largest(const T* column, Range rows) {
    double most[4] = {};
    int64_t i = rows.begin;
    for (; i + 4 <= rows.end; i += 4) {
      for (int k = 0; k < 4; ++k) {
        most[k] = larger(most[k], magnitude(column[i + k]));
      }
    }
    for (; i < rows.end; ++i) {
      most[0] = larger(most[0], magnitude(column[i]));
    }
    return larger(larger(most[0], most[1]), larger(most[2], most[3]));
  }

  void update_columns(Range pivots, Range columns, Pool<T>& pool) const {
    const int64_t count = pivots.size();
    if (count == 0 || columns.size() == 0) {
      return;
    }
    auto buffer = pool.take((columns.size() + count) * count);
    const Block<T> unit{buffer.data(), count, count};
    const Block<T> flipped{unit.column(count), columns.size(), count};
    const Block<T> lower = front_.column_range(pivots.begin, pivots.end).below(pivots.begin);
    for (int64_t j = 0; j < count; ++j) {
      std::copy_n(lower.column(j), count, unit.column(j));
      unit(j, j) = number_cast<T>(1);
    }
    const Block<T> part = front_.column_range(columns.begin, columns.end).below(pivots.begin);
    Dense<T>::transpose(part.row_range(0, count), flipped);
    Dense<T>::divide(flipped, unit.transposed(), Triangle::Upper);
    Dense<T>::transpose(flipped, part.row_range(0, count));
    Dense<T>::subtract_product(part.below(count), lower.below(count), flipped.transposed());
    pool.give_back(buffer);
  }

  void swap_rows(int64_t a, int64_t b) const {
    for (int64_t j = 0; j < front_.columns; ++j) {
      std::swap(front_(a, j), front_(b, j));
    }
    std::swap(rows_[a], rows_[b]);
  }

  void swap_columns(int64_t a, int64_t b) const {
    if (a != b) {
      std::swap_ranges(front_.column(a), front_.column(a) + front_.rows, front_.column(b));
      std::swap(columns_[a], columns_[b]);
    }
  }

  Block<T> front_;
  int64_t candidates_;
  Index* rows_;
  Index* columns_;
  int64_t pivots_ = 0;
};

template <class T>
class Lu {
 public:
  Lu(const T* scaled, double most_bytes, Factor<T>& factor, Interruption& interruption)
      : values_(scaled),
        most_bytes_(most_bytes),
        factor_(factor),
        analysis_(*factor.analysis),
        interruption_(interruption),
        left_(analysis_.nodes.size()) {
    factor.fronts.resize(analysis_.nodes.size());
    factor.memory.resize(analysis_.nodes.size() + 1);
    factor.memory.back().reserve(2 * analysis_.panel_elements * static_cast<int64_t>(sizeof(T)));
  }

  Outcome run() {
    Walk(analysis_, &Node::factor_cost, 2, interruption_)
        .upwards<T>([&](Index node, Pool<T>& pool) { eliminate(node, pool); });
    Index first = 0;
    for (Front<T>& front : factor_.fronts) {
      front.first = std::exchange(first, first + front.pivots);
    }
    return stop_.outcome();
  }

 private:
  // What a front leaves to its parent. The arrays are for rows and for columns.
  struct Left {
    typename Pool<T>::Buffer buffer;
    Block<T> update;
    Index delayed = 0;
    std::array<const Index*, 2> numbers{};  // Of those that are delayed, in the matrix.
    std::array<Index*, 2> in_parent{};
  };

  void eliminate(Index number, Pool<T>& pool) {
    if (stop_.precedes(number)) {
      return;
    }
    const Node& node = analysis_.nodes[number];
    Index candidates = node.pivots;
    analysis_.for_children(number, [&](Index child) { candidates += left_[child].delayed; });
    const int64_t size = candidates + node.border;
    if (const double bytes = cost_of(size, size, 2 * sizeof(T)); bytes > most_bytes_) {
      return stop_.note(number, {Outcome::TooLarge, 0, bytes});
    }
    Left& left = left_[number];
    left.buffer = pool.take(size * size);
    const Block<T> front{left.buffer.data(), size, size};
    assemble(number, front, pool);

    // For each side: where each candidate came from, where each went, and their first numbers.
    Indices work(6 * static_cast<size_t>(candidates));
    const auto part = [&](int i) { return work.data() + i * int64_t{candidates}; };
    for (int side = 0; side < 2; ++side) {
      std::iota(part(side), part(side + 1), 0);
      Index* end = std::copy_n(&(side == 0 ? analysis_.rows : analysis_.columns)[node.first],
                               node.pivots, part(4 + side));
      analysis_.for_children(number, [&](Index child) {
        end = std::copy_n(left_[child].numbers[side], left_[child].delayed, end);
      });
    }
    Pivoting<T> pivoting(front, candidates, part(0), part(1));
    if (!pivoting.run(pool, interruption_)) {
      return stop_.note(number, {Outcome::Singular, part(5)[part(1)[pivoting.pivots()]], 0});
    }
    Front<T>& stored = factor_.fronts[number];
    stored.pivots = static_cast<Index>(pivoting.pivots());
    stored.size = static_cast<Index>(size);
    Index* labels = allocate(number, stored, candidates);
    for (int side = 0; side < 2; ++side) {
      Side<T>& own = side == 0 ? stored.rows : stored.columns;
      Index* moved = part(2 + side);
      for (Index i = 0; i < candidates; ++i) {
        moved[part(side)[i]] = i;
        labels[i] = part(4 + side)[part(side)[i]];
      }
      analysis_.for_children(number, [&](Index child) {
        for (Index& place : std::span(left_[child].in_parent[side], factor_.fronts[child].rest())) {
          place = place < candidates ? moved[place] : place;
        }
      });
      own.pivots = labels;
      left.numbers[side] = labels + stored.pivots;
      own.moved = labels += candidates;
      own.in_parent = left.in_parent[side] = labels = std::copy_n(moved, node.pivots, labels);
      labels += stored.rest();
    }
    left.delayed = candidates - stored.pivots;
    finish(stored, front, candidates, left, pool);
  }

  // The front has the node's pivots, then what its children delayed, then its border.
  void assemble(Index number, Block<T> front, Pool<T>& pool) {
    constexpr int64_t kColumnsAtOnce = 64;
    const Node& node = analysis_.nodes[number];
    const auto growth = static_cast<Index>(front.rows - node.size());
    const auto grown = [&](Index place) { return place < node.pivots ? place : place + growth; };
    Dense<T>::zero(front);
    for (Index i = node.entries_begin; i < node.entries_end; ++i) {
      const Placed& placed = analysis_.entries[i];
      front(grown(placed.row), grown(placed.column)) = values_[placed.entry];
    }
    Index next_delayed = node.pivots;
    analysis_.for_children(number, [&](Index child) {
      Left& left = left_[child];
      const Block<T> update = left.update;
      Index* places = left.in_parent[0];
      std::iota(places, places + left.delayed, next_delayed);
      next_delayed += left.delayed;
      const Index* planned = analysis_.in_parent.data() + analysis_.nodes[child].border_begin;
      std::transform(planned, planned + analysis_.nodes[child].border, places + left.delayed,
                     grown);
      std::copy_n(places, update.rows, left.in_parent[1]);
      in_pieces(update.columns, kColumnsAtOnce, cost_of(update.rows, update.columns, 0.5),
                [&](int64_t begin, int64_t end) {
                  for (int64_t j = begin; j < end; ++j) {
                    const T* from = update.column(j);
                    T* to = front.column(places[j]);
                    for (int64_t i = 0; i < update.rows; ++i) {
                      to[places[i]] += from[i];
                    }
                  }
                });
      pool.give_back(left.buffer);
    });
  }

  // Finds room for the panels, which is the planned one unless they have outgrown it, and returns
  // room for the labels of both sides.
  Index* allocate(Index number, Front<T>& front, Index candidates) {
    const Node& node = analysis_.nodes[number];
    const int64_t elements = int64_t{front.size} * front.pivots;
    const bool fits = elements <= int64_t{node.size()} * node.pivots;
    const int64_t panel_bytes = fits ? 0 : 2 * elements * static_cast<int64_t>(sizeof(T));
    const int64_t labels = 2 * (int64_t{candidates} + node.pivots + front.rest());
    char* own = factor_.memory[number].reserve(panel_bytes + labels * int64_t{sizeof(Index)});
    front.rows.panel =
        fits ? reinterpret_cast<T*>(factor_.memory.back().data()) + 2 * node.panel_begin
             : reinterpret_cast<T*>(own);
    front.columns.panel = front.rows.panel + elements;
    return reinterpret_cast<Index*>(own + panel_bytes);
  }

  // Writes both panels, and brings the border's columns up to date.
  static void finish(const Front<T>& stored, Block<T> front, Index candidates, Left& left,
                     Pool<T>& pool) {
    constexpr int64_t kWorthShrinking = 512;
    const int64_t pivots = stored.pivots;
    const Block<T> lower = stored.panel(stored.rows);
    const Block<T> upper = stored.panel(stored.columns);
    std::copy_n(front.data, front.rows * pivots, lower.data);
    for (int64_t j = 0; j < pivots; ++j) {
      lower(j, j) = number_cast<T>(1);
    }
    Dense<T>::transpose(front.row_range(0, pivots), upper);
    Dense<T>::divide(upper.below(candidates), lower.transposed(), Triangle::Upper);
    Dense<T>::subtract_product(front.below(pivots).column_range(candidates, front.columns),
                               lower.below(pivots), upper.below(candidates).transposed());
    left.update = front.below(pivots).column_range(pivots, front.columns);
    if (front.rows > kWorthShrinking || left.update.rows == 0) {
      auto smaller_buffer = pool.take(left.update.rows * left.update.rows);
      const Block<T> copy{smaller_buffer.data(), left.update.rows, left.update.rows};
      for (int64_t j = 0; j < copy.columns; ++j) {
        std::copy_n(left.update.column(j), copy.rows, copy.column(j));
      }
      pool.give_back(left.buffer);
      left.buffer = std::move(smaller_buffer);
      left.update = copy;
    }
  }

  const T* values_;
  double most_bytes_;
  Factor<T>& factor_;
  const Analysis& analysis_;
  Interruption& interruption_;
  std::vector<Left> left_;
  FirstFailure stop_;
};

}  // namespace

template <class T>
Outcome factor_by_lu(const Structure& matrix, const T* values, double most_bytes, Factor<T>& factor,
                     Interruption& interruption) {
  const Scratch<T> scaled(std::ssize(matrix.columns));
  for (Index row = 0; row < matrix.size(); ++row) {
    for (Index entry = matrix.starts[row]; entry < matrix.starts[row + 1]; ++entry) {
      scaled.data()[entry] = number_cast<T>(in_double(values[entry]) * factor.scales.rows[row] *
                                            factor.scales.columns[matrix.columns[entry]]);
    }
  }
  return Lu<T>(scaled.data(), most_bytes, factor, interruption).run();
}

#define SPARSE_INSTANTIATE(T) \
  template Outcome factor_by_lu(const Structure&, const T*, double, Factor<T>&, Interruption&);
SPARSE_FIELDS(SPARSE_INSTANTIATE)
#undef SPARSE_INSTANTIATE

}  // namespace sparse_ext::cpu::linalg
