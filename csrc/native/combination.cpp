#include "native/combination.h"

#include <ATen/ops/stack.h>

#include "common/value_rows.h"
#include "native/entries.h"
#include "ops/dispatch.h"

namespace sparse_ext {
namespace {

Tensor paired(const Tensor& a, const Tensor& b, Pairing pairing) {
  if (pairing != Pairing::Both) {
    return pairing == Pairing::Sum ? a.add(b) : a.mul(b);
  }
  const SymDimVector shape =
      joined({a.sym_size(0)}, *broadcast(a.sym_sizes().slice(1), b.sym_sizes().slice(1)));
  return at::stack({a.expand_symint(shape), b.expand_symint(shape)}, -1);
}

class Combination {
 public:
  Combination(const Sparse& a, const Sparse& b, bool intersects, Pairing pairing)
      : a_(a),
        b_(b),
        intersects_(intersects),
        pairing_(pairing),
        to_(requested_format(broadcast_shape(a.format.shape, b.format.shape),
                             {.dense_dim = std::min(a.format.dense_dim, b.format.dense_dim)},
                             &a.format)) {}

  Sparse run() const {
    if (to_.numel() == 0) {
      return with_final_shape(without_entries(
          no_values(a_).mul(no_values(b_)), pairing_ == Pairing::Both ? to_.with_dense_dim(2) : to_,
          index_dtype_for(a_, to_, 0)));
    }
    if (intersects_ && !is_whole(a_) && !is_whole(b_) &&
        !(to_.is_blocked() && has_whole_matrices(a_))) {
      return join();
    }
    if (intersects_ && to_.is_blocked() && has_whole_matrices(a_) && would_gain_zeros(b_)) {
      return look_up_cells(fitted(a_, true));
    }
    if (intersects_ && !(is_whole(a_) && is_whole(b_))) {
      return is_whole(b_) ? look_up(fitted(b_, true), fitted(a_, false), /*leads_with_a=*/false)
                          : look_up(fitted(a_, true), fitted(b_, false), /*leads_with_a=*/true);
    }
    return merge(fitted(a_, true), fitted(b_, true));
  }

 private:
  struct Fitted {
    Sparse sparse;
    Tensor is_stored;  // If a product's operand has gained zeros, which must stay missing.
  };

  bool is_whole(const Sparse& input) const {
    return SymIntArrayRef(own_shape(input)).slice(0, to_.sparse_dim()) == to_.sparse_shape();
  }

  bool has_whole_matrices(const Sparse& input) const {
    const SymDimVector own = own_shape(input);
    return own[to_.batch_dim()] == to_.rows() && own[to_.batch_dim() + 1] == to_.columns();
  }

  // Whether the result's blocks are larger than its own, or are cut differently.
  bool would_gain_zeros(const Sparse& input) const {
    const SymDimVector own = own_shape(input);
    return !has_whole_matrices(input) ||
           has_to_count(input.format.with_shape(own).with_coalesced(true), to_.with_shape(own));
  }

  // With the result's rank and dense dimensions, and an entry for each cell.
  Sparse as_cells(const Sparse& input) const {
    return rearranged(input, {Layout::Sparse, own_shape(input), to_.dense_dim});
  }

  SymDimVector own_shape(const Sparse& input) const {
    return with_rank(input.format.shape, to_.dim());
  }

  // In the result's layout. Dense dimensions never expand, and others only if it `expands` or
  // blocks need it.
  Fitted fitted(const Sparse& input, bool expands) const {
    SymDimVector shape = own_shape(input);
    const int64_t first = expands ? 0 : to_.is_blocked() ? to_.batch_dim() : to_.sparse_dim();
    std::copy(to_.shape.begin() + first, to_.shape.begin() + to_.sparse_dim(),
              shape.begin() + first);
    const Sparse whole = expanded_to(input, shape);
    const SymFormat format = to_.with_shape(shape);
    Fitted operand{rearranged(whole, format)};
    if (pairing_ == Pairing::Product && has_to_count(whole.format.with_coalesced(true), format)) {
      operand.is_stored = values_at(filled_with_true(whole), operand.sparse);
    }
    return operand;
  }

  // `place` takes an operand's values to the result's entries.
  template <class Place>
  Tensor values_of(const Fitted& a, const Fitted& b, const Place& place) const {
    Tensor first = place(a.sparse.values, true);
    Tensor second = place(b.sparse.values, false);
    if (a.is_stored.defined()) {
      second = kept(second, place(a.is_stored, true));
    }
    if (b.is_stored.defined()) {
      first = kept(first, place(b.is_stored, false));
    }
    return paired(first, second, pairing_);
  }

  Sparse with_final_shape(Sparse result) const {
    const int64_t leading = result.format.is_blocked() ? 3 : 1;
    const SymIntArrayRef dense = result.values.sym_sizes().slice(leading);
    result.format = result.format.with_dense_shape(dense);
    return result.format.layout == to_.layout ? result
                                              : rearranged(result, to_.with_dense_shape(dense));
  }

  Sparse merge(const Fitted& a, const Fitted& b) const {
    if (shares_pattern(a.sparse, b.sparse)) {
      return with_final_shape(
          a.sparse.with_values(values_of(a, b, [](const Tensor& values, bool) { return values; })));
    }
    const Sparse first = to_.is_coo() ? as_one_line(a.sparse) : a.sparse;
    const Sparse second = to_.is_coo() ? as_one_line(b.sparse) : b.sparse;
    const bool adds = pairing_ == Pairing::Sum && first.format == second.format &&
                      internals::is_constant(first.values) && internals::is_constant(second.values);
    const SymInt most = first.nse() + second.nse();
    const ScalarType dtype = c10::promoteTypes(index_dtype_for(first, first.format, most),
                                               index_dtype_for(second, first.format, most));
    const std::array values{first.values, second.values};
    const auto [compressed, plain, from_a, from_b, largest] =
        call::combine(first.indices, second.indices, first.format.encode(), intersects_,
                      adds ? at::TensorList(values) : at::TensorList(), dtype);
    const std::array sources{from_b, from_a};
    const auto place = [&](const Tensor& own, bool is_a) { return rows_at(own, sources[is_a]); };
    return with_final_shape({adds ? from_a : values_of(a, b, place),
                             {compressed, plain},
                             first.format,
                             known_number(largest)});
  }

  // An intersection with an operand that is broadcast, and so is only searched.
  Sparse look_up(const Fitted& lead, const Fitted& other, bool leads_with_a) const {
    const SymFormat entries = other.sparse.format.entries();
    SymDimVector strides =
        broadcast_strides(entries.is_column_major() ? entries.transposed().shape : entries.shape);
    if (entries.is_column_major()) {
      std::swap(strides.back(), strides[strides.size() - 2]);
    }
    const Sparse searched = to_.is_coo() ? as_one_line(other.sparse) : other.sparse;
    const Tensor found = call::find(searched.indices, searched.format.encode(),
                                    entry_positions(lead.sparse, strides));
    const auto [compressed, plain, from_lead, largest] =
        call::filter(lead.sparse.indices, lead.sparse.format.encode(), found.ge(0), std::nullopt);
    const std::array sources{rows_at(found, from_lead), from_lead};
    const auto place = [&](const Tensor& own, bool is_a) {
      return is_a == leads_with_a ? rows_at(own, sources[1]) : call::take(own, sources[0]);
    };
    return with_final_shape(
        {leads_with_a ? values_of(lead, other, place) : values_of(other, lead, place),
         indices_for(to_.layout, compressed, plain), to_, known_number(largest)});
  }

  // An intersection that looks up each cell of `a`'s blocks in `b`, which is never put into blocks.
  Sparse look_up_cells(const Fitted& a) const {
    const Sparse b = as_cells(b_);
    const Sparse line = as_one_line(b);
    const Tensor positions = cell_positions(a.sparse, broadcast_strides(b.format.sparse_shape()));
    const Tensor found = as_rows(call::find(line.indices, line.format.encode(), positions),
                                 a.sparse.nse(), {to_.block_rows * to_.block_columns});
    const auto [compressed, plain, source, largest] =
        call::filter(a.sparse.indices, a.sparse.format.encode(), found.ge(0).any(1), std::nullopt);
    const Tensor places = rows_at(found, source).flatten();
    const auto in_blocks = [&](const Tensor& cells) {
      return as_rows(cells, source.sym_size(0),
                     joined({to_.block_rows, to_.block_columns}, cells.sym_sizes().slice(1)));
    };
    Tensor second = in_blocks(call::take(b.values, places));
    if (a.is_stored.defined()) {
      second = kept(second, rows_at(a.is_stored, source));
    }
    Tensor first = rows_at(a.sparse.values, source);
    if (pairing_ == Pairing::Product) {
      first = kept(first, in_blocks(places.ge(0)));
    }
    return with_final_shape(
        {paired(first, second, pairing_), {compressed, plain}, to_, known_number(largest)});
  }

  // An intersection in which each operand is broadcast along some dimension. Cells pair up where
  // they agree in the others, so the cost is that of the pairs.
  Sparse join() const {
    const Sparse a = as_cells(a_);
    const Sparse b = as_cells(b_);
    SymDimVector shared(to_.sparse_shape());
    const SymDimVector strides = broadcast_strides(shared);
    SymDimVector only_in_b = strides;
    for (int64_t dim = 0; dim < to_.sparse_dim(); ++dim) {
      shared[dim] = a.format.shape[dim].min(b.format.shape[dim]);
      only_in_b[dim] = a.format.shape[dim] == 1 ? strides[dim] : 0;
    }
    const SymDimVector keys = broadcast_strides(shared);
    const auto [from_a, from_b] =
        places_in(entry_positions(b, keys), entry_positions(a, keys), product(shared));
    const Tensor positions = call::take(entry_positions(a, strides), from_a)
                                 .add_(call::take(entry_positions(b, only_in_b), from_b));
    const Tensor values =
        paired(call::take(a.values, from_a), call::take(b.values, from_b), pairing_);
    const SymFormat to = to_.with_dense_shape(values.sym_sizes().slice(1));
    const ScalarType dtype = index_dtype_for(a_, to, positions.sym_size(0));
    if (!to.is_blocked()) {
      return from_positions(values, positions, /*are_sorted=*/false, to, dtype);
    }
    const SymFormat cells{Layout::Sparse, to.shape, to.dense_dim};
    return rearranged(from_positions(values, positions, /*are_sorted=*/false, cells, at::kLong), to,
                      {}, dtype);
  }

  const Sparse& a_;
  const Sparse& b_;
  bool intersects_;
  Pairing pairing_;
  SymFormat to_;
};

}  // namespace

Sparse combined(const Sparse& a, const Sparse& b, bool intersects, Pairing pairing) {
  return Combination(a, b, intersects, pairing).run();
}

SymDimVector broadcast_shape(SymIntArrayRef a, SymIntArrayRef b) {
  const auto shape = broadcast(a, b);
  SPARSE_CHECK(shape.has_value(), "expected operands whose shapes broadcast, got ", a, " and ", b);
  return *shape;
}

}  // namespace sparse_ext
