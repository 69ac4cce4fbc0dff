// Selected inversion (Takahashi, Fagan and Chen, 1973), down the tree. Z is the inverse at a
// front's columns and rows. With the pivots as part 1, and Z22 from the parent:
//
//   Z21 = -Z22 L21 L11^-1,   Z12^T = -Z22^T U12^T U11^-T,   Z11 = (U11^-1 - Z12 L21) L11^-1
#include "cpu/linalg/factor.h"
#include "cpu/linalg/walk.h"

namespace sparse_ext::cpu::linalg {
namespace {

template <class T>
class Inversion {
 public:
  Inversion(const Factor<T>& factor, T* out)
      : factor_(factor), analysis_(*factor.analysis), out_(out), buffers_(factor.fronts.size()) {}

  void invert(Index node, Pool<T>& pool) {
    const Front<T>& front = factor_.fronts[node];
    if (analysis_.nodes[node].parent == kNone) {
      buffers_[node] = pool.take(int64_t{front.size} * front.size);
    }
    const Block<T> z = inverse_at(node);
    if (front.pivots > 0) {
      complete(front, z, pool);
    }
    write_entries(analysis_.nodes[node], front, z);
    analysis_.for_children(node, [&](Index child) { hand_down(z, child, pool); });
    pool.give_back(buffers_[node]);
  }

 private:
  Block<T> inverse_at(Index node) const {
    return {buffers_[node].data(), factor_.fronts[node].size, factor_.fronts[node].size};
  }

  void complete(const Front<T>& front, Block<T> z, Pool<T>& pool) const {
    const int64_t pivots = front.pivots;
    const Block<T> lower = front.panel(front.rows);
    const Block<T> upper = front.panel(front.columns);
    const Block<T> z11 = z.column_range(0, pivots).row_range(0, pivots);
    const Block<T> z21 = z.column_range(0, pivots).below(pivots);
    const Block<T> z12 = z.column_range(pivots, z.columns).row_range(0, pivots);
    const Block<T> z22 = z.column_range(pivots, z.columns).below(pivots);
    const auto across = [&](Block<T> known, Block<T> panel, Block<T> result) {
      Dense<T>::subtract_product(result, known, panel.below(pivots).as_right(),
                                 {.overwrites = true});
      Dense<T>::divide(result, panel.as_right(), Triangle::Lower);
    };
    across(z22, lower, z21);
    if (factor_.is_cholesky) {
      Dense<T>::transpose(z21, z12, /*conjugates=*/true);
    } else {
      auto buffer = pool.take(z22.rows * z.columns);
      const Block<T> flipped{buffer.data(), z22.rows, z.columns};
      Dense<T>::transpose(z22, flipped.column_range(pivots, z.columns));
      across(flipped.column_range(pivots, z.columns), upper, flipped.column_range(0, pivots));
      Dense<T>::transpose(flipped.column_range(0, pivots), z12);
      pool.give_back(buffer);
    }
    Dense<T>::zero(z11);
    constexpr int64_t kRows = 48;  // Of U11^-1, which are zero before their diagonal.
    in_pieces(pivots, kRows, cost_of(pivots * pivots, pivots, 0.02),
              [&](int64_t begin, int64_t end) {
                for (int64_t i = begin; i < end; ++i) {
                  z11(i, i) = number_cast<T>(1);
                }
                Dense<T>::divide(z11.row_range(begin, end).column_range(begin, pivots),
                                 upper.transposed(factor_.is_cholesky).from(begin, begin),
                                 Triangle::Upper);
              });
    Dense<T>::subtract_product(z11, z12, lower.below(pivots).as_right());
    Dense<T>::divide(z11, lower.as_right(), Triangle::Lower);
  }

  void write_entries(const Node& node, const Front<T>& front, Block<T> z) const {
    const auto place = [&](const Side<T>& side, Index planned) {
      return planned >= node.pivots  ? planned + front.size - node.size()
             : side.moved != nullptr ? side.moved[planned]
                                     : planned;
    };
    for (Index i = node.entries_begin; i < node.entries_end; ++i) {
      const Placed& placed = analysis_.entries[i];
      out_[placed.entry] =
          conjugate(z(place(front.columns, placed.column), place(front.rows, placed.row)));
    }
  }

  void hand_down(Block<T> z, Index child, Pool<T>& pool) {
    constexpr int64_t kColumnsAtOnce = 64;
    const Front<T>& front = factor_.fronts[child];
    buffers_[child] = pool.take(int64_t{front.size} * front.size);
    const Block<T> z22 =
        inverse_at(child).column_range(front.pivots, front.size).below(front.pivots);
    const Index* places = front.columns.in_parent;
    in_pieces(z22.columns, kColumnsAtOnce, cost_of(z22.rows, z22.columns, 0.5),
              [&](int64_t begin, int64_t end) {
                for (int64_t j = begin; j < end; ++j) {
                  const T* from = z.column(front.rows.in_parent[j]);
                  T* to = z22.column(j);
                  for (int64_t i = 0; i < z22.rows; ++i) {
                    to[i] = from[places[i]];
                  }
                }
              });
  }

  const Factor<T>& factor_;
  const Analysis& analysis_;
  T* out_;
  std::vector<typename Pool<T>::Buffer> buffers_;
};

}  // namespace

template <class T>
void invert_selected(const Factor<T>& factor, const Structure& matrix, T* out,
                     Interruption& interruption) {
  Inversion<T> inversion(factor, out);
  Walk(*factor.analysis, &Node::factor_cost, 2, interruption)
      .downwards<T>([&](Index node, Pool<T>& pool) { inversion.invert(node, pool); });
  for (Index row = 0; row < matrix.size() && !factor.is_cholesky; ++row) {
    for (Index entry = matrix.starts[row]; entry < matrix.starts[row + 1]; ++entry) {
      out[entry] = number_cast<T>(in_double(out[entry]) * factor.scales.rows[row] *
                                  factor.scales.columns[matrix.columns[entry]]);
    }
  }
}

#define SPARSE_INSTANTIATE(T)                                                              \
  template void invert_selected(const Factor<T>&, const Structure&, std::add_pointer_t<T>, \
                                Interruption&);
SPARSE_FIELDS(SPARSE_INSTANTIATE)
#undef SPARSE_INSTANTIATE

}  // namespace sparse_ext::cpu::linalg
