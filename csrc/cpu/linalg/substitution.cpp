// Solves with a factor: up the tree with one side's panels, and down with the other's. A front's
// part of the right-hand sides is a (columns, size) block, so that vectors run across them.
#include "cpu/linalg/factor.h"
#include "cpu/linalg/walk.h"
#include "cpu/simd/routines.h"

namespace sparse_ext::cpu::linalg {
namespace {

constexpr int64_t kGroup = 4;    // Columns of a panel that one pass over a vector takes.
constexpr int64_t kStrip = 256;  // Columns or rows of a large panel that one thread takes.
constexpr double kCostOfAnEntry = 0.5;

// With one right-hand side: [w1; w2] becomes [L1^-1 w1; w2 - L2 L1^-1 w1].
template <class T>
void eliminate_vector(Block<T> panel, T* w) {
  const auto subtract = simd::front_loops<T>().subtract_columns;
  const bool is_large = panel.rows * panel.columns > kStrip * kStrip;
  for (int64_t first = 0; first < panel.columns; first += kStrip) {
    const int64_t last = smaller(first + kStrip, panel.columns);
    const int64_t near = is_large ? last : panel.rows;
    for (int64_t begin = first; begin < last; begin += kGroup) {
      const int64_t end = smaller(begin + kGroup, last);
      for (int64_t j = begin; j < end; ++j) {
        w[j] = w[j] / panel(j, j);
        for (int64_t i = j + 1; i < end; ++i) {
          w[i] = w[i] - panel(i, j) * w[j];
        }
      }
      subtract(&panel(end, begin), panel.stride, near - end, end - begin, w + begin, w + end);
    }
    if (near < panel.rows) {
      const int64_t rows = panel.rows - near;
      const double cost = cost_of(rows, last - first, kCostOfAnEntry);
      // Long runs of a column are read fastest. A row's sum is the same in any piece.
      in_pieces(rows, ceil_div(rows, threads_for(cost)), cost, [&](int64_t begin, int64_t end) {
        subtract(&panel(near + begin, first), panel.stride, end - begin, last - first, w + first,
                 w + near + begin);
      });
    }
  }
}

// And w1 becomes L1^-T (w1 - L2^T w2).
template <class T>
void substitute_vector(Block<T> panel, T* w) {
  constexpr int64_t kColumnsAtOnce = 32;
  const auto subtract = simd::front_loops<T>().subtract_dots;
  for (int64_t last = panel.columns; last > 0; last -= kStrip) {
    const int64_t first = larger<int64_t>(last - kStrip, 0);
    const int64_t rows = panel.rows - last;
    in_pieces(last - first, kColumnsAtOnce, cost_of(rows, last - first, kCostOfAnEntry),
              [&](int64_t begin, int64_t end) {
                subtract(&panel(last, first + begin), panel.stride, rows, end - begin, w + last,
                         w + first + begin);
              });
    for (int64_t end = last; end > first; end -= kGroup) {
      const int64_t begin = larger(end - kGroup, first);
      if (end < last) {
        subtract(&panel(end, begin), panel.stride, last - end, end - begin, w + end, w + begin);
      }
      for (int64_t j = end - 1; j >= begin; --j) {
        for (int64_t i = j + 1; i < end; ++i) {
          w[j] = w[j] - panel(i, j) * w[i];
        }
        w[j] = w[j] / panel(j, j);
      }
    }
  }
}

// A^H x = b is A^T conj(x) = conj(b), and A^T has the two sides swapped. So does L^H, the U of a
// Cholesky factor. Thus only the right-hand sides are ever conjugated.
template <class T, bool kIsVector>
class Substitution {
 public:
  Substitution(const Factor<T>& factor, int64_t columns, bool adjoint, Interruption& interruption)
      : factor_(factor),
        analysis_(*factor.analysis),
        columns_(columns),
        transposes_(adjoint && !factor.is_cholesky),
        walk_(analysis_, &Node::solve_cost, 1 + static_cast<double>(columns) / 8, interruption),
        halfway_(std::ssize(analysis_.columns) * width()),
        parts_(factor.fronts.size()) {}

  void run(const T* b, int64_t b_stride, T* x, int64_t x_stride) {
    walk_.upwards<T>([&](Index node, Pool<T>& pool) { go_up(node, b, b_stride, pool); });
    walk_.downwards<T>([&](Index node, Pool<T>& pool) { go_down(node, x, x_stride, pool); });
  }

 private:
  int64_t columns() const { return kIsVector ? 1 : columns_; }
  // With zeros that fill up the last vector.
  int64_t width() const { return kIsVector ? 1 : round_up(columns_, 32 / sizeof(Real<T>)); }
  const Side<T>& up_side(Index node) const {
    return transposes_ ? factor_.fronts[node].columns : factor_.fronts[node].rows;
  }
  const Side<T>& down_side(Index node) const {
    return transposes_ ? factor_.fronts[node].rows : factor_.fronts[node].columns;
  }

  void copy_row(const T* from, T* to, bool is_for_rows, Index number, bool conjugates) const {
    const Scales& scales = factor_.scales;
    const double scale =
        factor_.is_cholesky ? 1 : (is_for_rows ? scales.rows : scales.columns)[number];
    for (int64_t j = 0; j < columns(); ++j) {
      to[j] = number_cast<T>(in_double(conjugates ? conjugate(from[j]) : from[j]) * scale);
    }
  }

  void go_up(Index node, const T* b, int64_t b_stride, Pool<T>& pool) {
    const Front<T>& front = factor_.fronts[node];
    const Side<T>& side = up_side(node);
    parts_[node] = pool.take(front.size * width());
    const Block<T> part{parts_[node].data(), width(), front.size};
    std::fill_n(part.data, front.size * width(), T{});
    for (Index i = 0; i < front.pivots; ++i) {
      copy_row(b + side.pivots[i] * b_stride, part.column(i), !transposes_, side.pivots[i],
               transposes_);
    }
    analysis_.for_children(node, [&](Index child) {
      const Front<T>& lower = factor_.fronts[child];
      const Index* places = up_side(child).in_parent;
      const T* from = parts_[child].data() + lower.pivots * width();
      for (Index i = 0; i < lower.rest(); ++i) {
        for (int64_t j = 0; j < part.rows; ++j) {
          part(j, places[i]) += from[i * part.rows + j];
        }
      }
      pool.give_back(parts_[child]);
    });
    const Block<T> panel = front.panel(side);
    const Block<T> solved = part.column_range(0, front.pivots);
    if constexpr (kIsVector) {
      eliminate_vector(panel, part.data);
    } else {
      Dense<T>::divide(solved, panel.transposed(), Triangle::Upper);
      Dense<T>::subtract_product(part.column_range(front.pivots, front.size), solved,
                                 panel.below(front.pivots).transposed());
    }
    std::copy_n(part.data, front.pivots * width(), halfway_.data() + front.first * width());
    if (analysis_.nodes[node].parent == kNone) {
      pool.give_back(parts_[node]);
    }
  }

  void go_down(Index node, T* x, int64_t x_stride, Pool<T>& pool) {
    const Front<T>& front = factor_.fronts[node];
    const Side<T>& side = down_side(node);
    if (analysis_.nodes[node].parent == kNone) {
      parts_[node] = pool.take(front.size * width());
    }
    const Block<T> part{parts_[node].data(), width(), front.size};
    const T* halfway = halfway_.data() + front.first * width();
    std::transform(halfway, halfway + front.pivots * width(), part.data,
                   [&](T y) { return factor_.is_cholesky ? conjugate(y) : y; });
    const Block<T> panel = front.panel(side);
    if constexpr (kIsVector) {
      substitute_vector(panel, part.data);
    } else {
      const Block<T> solved = part.column_range(0, front.pivots);
      Dense<T>::subtract_product(solved, part.column_range(front.pivots, front.size),
                                 panel.below(front.pivots).as_right());
      Dense<T>::divide(solved, panel.as_right(), Triangle::Lower);
    }
    for (Index i = 0; i < front.pivots; ++i) {
      copy_row(part.column(i), x + side.pivots[i] * x_stride, transposes_, side.pivots[i],
               transposes_ || factor_.is_cholesky);
    }
    analysis_.for_children(node, [&](Index child) {
      const Front<T>& lower = factor_.fronts[child];
      const Index* places = down_side(child).in_parent;
      parts_[child] = pool.take(lower.size * width());
      T* to = parts_[child].data() + lower.pivots * width();
      for (Index i = 0; i < lower.rest(); ++i) {
        for (int64_t j = 0; j < part.rows; ++j) {
          to[i * part.rows + j] = part(j, places[i]);
        }
      }
    });
    pool.give_back(parts_[node]);
  }

  const Factor<T>& factor_;
  const Analysis& analysis_;
  int64_t columns_;
  bool transposes_;
  Walk walk_;
  Scratch<T> halfway_;  // In the order of the pivots.
  std::vector<typename Pool<T>::Buffer> parts_;
};

}  // namespace

template <class T>
void substitute(const Factor<T>& factor, const T* b, int64_t b_stride, T* x, int64_t x_stride,
                int64_t columns, bool adjoint, Interruption& interruption) {
  if (columns == 1) {
    Substitution<T, true>(factor, 1, adjoint, interruption).run(b, b_stride, x, x_stride);
  } else {
    Substitution<T, false>(factor, columns, adjoint, interruption).run(b, b_stride, x, x_stride);
  }
}

#define SPARSE_INSTANTIATE(T)                                                                   \
  template void substitute(const Factor<T>&, const T*, int64_t, std::add_pointer_t<T>, int64_t, \
                           int64_t, bool, Interruption&);
SPARSE_FIELDS(SPARSE_INSTANTIATE)
#undef SPARSE_INSTANTIATE

}  // namespace sparse_ext::cpu::linalg
