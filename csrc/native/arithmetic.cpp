// Elementwise operations with a second operand: on the union or the intersection of two patterns,
// or on one pattern with a strided tensor read there.
#include <ATen/ops/result_type.h>
#include <ATen/ops/stack.h>

#include "common/value_rows.h"
#include "native/entries.h"
#include "native/front.h"
#include "ops/dispatch.h"

namespace sparse_ext {
namespace {

SymDimVector broadcast_shape(SymIntArrayRef a, SymIntArrayRef b) {
  const auto shape = broadcast(a, b);
  SPARSE_CHECK(shape.has_value(), "expected operands whose shapes broadcast, got ", a, " and ", b);
  return *shape;
}

enum class Pairing { Sum, Product, Both };

// `Both` has the two in one more dense dimension.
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

// Repeats add up in their own dtype first.
Sparse in_dtype(const Sparse& input, ScalarType dtype) {
  if (input.values.scalar_type() == dtype) {
    return input;
  }
  const Sparse unique = coalesced(input);
  return unique.with_values(unique.values.to(dtype));
}

ScalarType common_dtype(const Sparse& a, const Sparse& b) {
  check_strided("the second operand", b.values, a.values);
  check_arithmetic(a.values.scalar_type());
  check_arithmetic(b.values.scalar_type());
  return c10::promoteTypes(a.values.scalar_type(), b.values.scalar_type());
}

void check_alpha(const at::Scalar& alpha, ScalarType dtype) {
  SPARSE_CHECK((c10::isComplexType(dtype) || !alpha.isComplex()) &&
                   (!c10::isIntegralType(dtype, true) || alpha.isIntegral(true)) &&
                   (dtype != at::kBool || alpha.isSymbolic() || alpha.toLong() >= 0),
               "expected an alpha that ", dtype, " can hold, got ", alpha,
               dtype == at::kBool ? "; to subtract bools, use ^" : "");
}

bool is_exactly(const at::Scalar& number, double value) {
  return !number.isSymbolic() && number.toComplexDouble() == value;
}

Sparse sparse_sum(Inputs inputs, const at::Scalar& alpha) {
  check_count(inputs, 2);
  const ScalarType dtype = common_dtype(inputs[0], inputs[1]);
  check_alpha(alpha, dtype);
  const bool is_exact = is_exactly(alpha, 1) || is_exactly(alpha, -1);
  const ScalarType work =
      is_exact || !c10::isReducedFloatingType(dtype) ? dtype : ScalarType::Float;
  Sparse b = in_dtype(inputs[1], work);
  if (!is_exactly(alpha, 1)) {
    b.values = is_exact ? b.values.neg() : b.values.mul(alpha).to(work);
  }
  const Sparse sum = Combination(in_dtype(inputs[0], work), b, false, Pairing::Sum).run();
  return sum.with_values(sum.values.to(dtype));
}

Sparse on_two_patterns(Inputs inputs, bool intersects, Pairing pairing) {
  check_count(inputs, 2);
  const ScalarType dtype = common_dtype(inputs[0], inputs[1]);
  return Combination(in_dtype(inputs[0], dtype), in_dtype(inputs[1], dtype), intersects, pairing)
      .run();
}

Sparse sparse_times_sparse(Inputs inputs) {
  return on_two_patterns(inputs, true, Pairing::Product);
}

Tensor strided_sum(const Sparse& sparse, const Tensor& x, bool sparse_is_first,
                   const at::Scalar& alpha) {
  check_operand(x, sparse);
  broadcast_shape(sparse.format.shape, x.sym_sizes());
  const Tensor own = to_strided(sparse);
  check_alpha(alpha, at::result_type(own, x));
  return sparse_is_first ? own.add(x, alpha) : x.add(own, alpha);
}

// For an operand that the caller has expanded to the broadcast shape.
Tensor read_at_pattern(const Sparse& input, const Tensor& x) {
  check_operand(x, input);
  return beside(input, x).second;
}

Tensor times_a_number(const Tensor& a, const at::Scalar& b) {
  const OperatorName scope("mul");
  return on_pattern_of(Operand("a", a, Zeros::Harmless), 0, [&](const Sparse& input) {
    check_arithmetic(input.values.scalar_type());
    input.check_contents();
    const Sparse factor = in_dtype(input, at::result_type(input.values, b));
    return factor.with_values(factor.values.mul(b));
  });
}

}  // namespace

Sparse both_values(Inputs inputs, bool intersects) {
  return on_two_patterns(inputs, intersects, Pairing::Both);
}

Sparse scaled(const Sparse& input, const Tensor& x, bool divides) {
  check_operand(x, input);
  const ScalarType dtype = at::result_type(input.values, x);
  const auto [sparse, factors] =
      beside(dtype == input.values.scalar_type() ? input : coalesced(input), x);
  Tensor values = divides ? sparse.values.div(factors) : sparse.values.mul(factors);
  // A scalar has no say in the dtype, though it was read as a vector.
  if (!divides || !c10::isIntegralType(dtype, /*includeBool=*/true)) {
    values = values.to(dtype);
  }
  const SymIntArrayRef dense = values.sym_sizes().slice(values.dim() - input.format.dense_dim);
  return {values, sparse.indices, sparse.format.with_dense_shape(dense), sparse.largest};
}

void check_operand(const Tensor& x, const Sparse& sparse) {
  check_strided("the other operand", x);
  if (x.dim() > 0 || !x.is_cpu()) {
    check_strided("the other operand", x, sparse.values);
  }
  check_arithmetic(sparse.values.scalar_type());
  check_arithmetic(x.scalar_type());
}

std::pair<Sparse, Tensor> beside(const Sparse& input, const Tensor& x) {
  const SymDimVector whole = broadcast_shape(input.format.shape, x.sym_sizes());
  const size_t sparse_dim = whole.size() - input.format.dense_dim;
  const SymIntArrayRef cells = SymIntArrayRef(whole).slice(0, sparse_dim);
  const Sparse sparse = expanded_to(input, joined(cells, input.format.dense_shape()));
  const SymDimVector own = with_rank(x.sym_sizes(), whole.size());
  const SymIntArrayRef own_cells = SymIntArrayRef(own).slice(0, sparse_dim);
  const SymFormat format = sparse.format.with_dense_shape(SymIntArrayRef(own).slice(sparse_dim));
  if (internals::is_constant(x) && product(own_cells) == 1) {
    sparse.check_contents();
    return {sparse, x.dim() == 0 ? x : as_rows(x, 1, format.dense_shape())};
  }
  const Tensor operand = x.to(input.values.device());
  if (own_cells == cells || !(x.requires_grad() || internals::is_transformed(x))) {
    return {sparse, call::gather_dense(operand.expand_symint(format.check().shape), sparse.indices,
                                       format.encode())};
  }
  // The gradient of the other form would have the broadcast size.
  return {sparse, call::take(as_rows(operand, product(own_cells), format.dense_shape()),
                             cell_positions(sparse, broadcast_strides(own_cells)))
                      .reshape_symint(format.values_shape(sparse.nse()))};
}

Tensor add(const Tensor& a, const Tensor& b, const at::Scalar& alpha) {
  if (is_sparse(a) && is_sparse(b)) {
    return on_torch_tensors("add", "a and b", {a, b}, sparse_sum, alpha);
  }
  return is_sparse(b)
             ? strided_from("add", "b", b, Order::Sorted, strided_sum, a, false, alpha)
             : strided_from("add", "a or b", a, Order::Sorted, strided_sum, b, true, alpha);
}

Tensor mul(const Tensor& a, const Tensor& b) {
  if (is_sparse(a) && is_sparse(b)) {
    return on_torch_tensors("mul", "a and b", {a, b}, watching({a, b}, sparse_times_sparse));
  }
  const OperatorName scope("mul");
  return on_pattern_of(Operand("a or b", is_sparse(b) ? b : a, Zeros::Harmless), 0,
                       watching({a, b}, scaled), is_sparse(b) ? a : b, false);
}

Tensor mul(const Tensor& a, const at::Scalar& b) {
  return times_a_number(a, b);
}

TORCH_LIBRARY_FRAGMENT(sparse_ext, m) {
  define(m, "add(Tensor a, Tensor b, *, Scalar alpha=1) -> Tensor", add);
  define(m, "mul(Tensor a, Tensor b) -> Tensor",
         static_cast<Tensor (*)(const Tensor&, const Tensor&)>(mul));
  define(m, "mul.Scalar(Tensor a, Scalar b) -> Tensor", times_a_number);
  define_for_several(m, "add", "Scalar alpha", sparse_sum);
  define_for_several(m, "mul", "", sparse_times_sparse);
  define_for_several(m, "pair", "bool intersects", both_values);
  define_ragged(m, "add_strided", "Tensor x, bool sparse_is_first, Scalar alpha", strided_sum);
  define_ragged(m, "scale", "Tensor x, bool divides", scaled);
  define_ragged(m, "read", "Tensor x", read_at_pattern);
}

}  // namespace sparse_ext
