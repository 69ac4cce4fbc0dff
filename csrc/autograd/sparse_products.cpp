// Sparse x sparse at a pattern, and products that take an extreme. Each is linear in every operand,
// once the winners are fixed. Under vmap, the items lie along the diagonal of one matrix.
#include "autograd/rules.h"

namespace sparse_ext {
namespace {

SymInt lines_of(TensorList pattern) {
  return pattern[0].sym_size(0) - 1;
}

Tensors along_a_diagonal(TensorList pattern, const SymInt& width, const SymInt& copies) {
  const Tensor plain = pattern[1].to(at::kLong);
  return {repeated_offsets(pattern[0].to(at::kLong), plain.sym_size(0), copies),
          (multiples_of(width, copies, plain).unsqueeze(1) + plain).flatten()};
}

// The rows of all items, one after the other.
Tensor all_rows(const Mapping& mapping, const Tensor& tensor) {
  return mapping.first(tensor)
      .expand_symint(joined({mapping.size()}, tensor.sym_sizes()))
      .flatten(0, 1);
}

Tensor items_of(const Mapping& mapping, const Tensor& all, const SymInt& rows) {
  return mapping.wrap(all.unflatten_symint(0, {mapping.size(), rows}), 0);
}

struct Blocks {
  Tensor values;
  TensorList pattern;
};

Tensor product_of(const Blocks& x, const Blocks& y, TensorList at, const SymInt& width,
                  bool transposes) {
  return call::product_at(x.values, y.values,
                          {x.pattern[0], x.pattern[1], y.pattern[0], y.pattern[1], at[0], at[1]},
                          width, transposes);
}

// x^T @ y at a pattern that has a line for each column of x.
Tensor transposed_product_of(const Blocks& x, const Blocks& y, TensorList at, const SymInt& width) {
  const SymFormat rows{Layout::SparseCsr,
                       joined({lines_of(x.pattern), lines_of(at)}, x.values.sym_sizes().slice(1)),
                       2};
  SymFormat columns = rows;
  columns.layout = Layout::SparseCsc;
  const Rearranged moved =
      rearrange(x.values, x.pattern, SymRearrangement{rows, columns}, {.unit = rows.entry_size()});
  const std::array pattern{moved.compressed, moved.plain};
  return product_of({moved.values.mT(), pattern}, y, at, width, false);
}

// Each gradient has the product's own terms, and no others.
Gradients product_at_vjp(const Tensor& grad, const Saved& saved) {
  const TensorList indices = saved.indices;
  const Blocks x{saved.tensors[0].conj(), indices.slice(0, 2)};
  const Blocks y{saved.tensors[1].mH(), indices.slice(2, 2)};
  const Blocks out{grad, indices.slice(4, 2)};
  const SymInt width = saved.constants[0].toSymInt();
  const bool transposes = saved.constants[1].toBool();
  Gradients grads(2);
  if (saved.needs[0]) {
    grads[0] = product_of(out, y, x.pattern, width, !transposes);
  }
  if (saved.needs[1]) {
    grads[1] = transposes ? transposed_product_of(out, x, y.pattern, width).mT()
                          : transposed_product_of(x, out, y.pattern, width);
  }
  return grads;
}

Tensor product_at(const Tensor& x, const Tensor& y, TensorList indices, SymInt width,
                  bool transposes) {
  const auto run = [&](const Tensor& a, const Tensor& b) {
    return call::product_at(a, b, indices, width, transposes);
  };
  const Tensor out = below_autograd(run, x, y);
  const auto backward = [&] {
    return Backward{
        "SparseProductBackward", product_at_vjp, {x, y}, Tensors(indices), {width, transposes}};
  };
  differentiate(out, {x, y}, backward, [&](TensorList primals, TensorList tangents) {
    return bilinear_jvp(primals, tangents, run);
  });
  return out;
}

Tensor mapped_product_at(const Tensor& x, const Tensor& y, TensorList indices, SymInt width,
                         bool transposes) {
  const Mapping mapping({x, y}, indices);
  if (!mapping) {
    return call::product_at(x, y, indices, width, transposes);
  }
  const SymInt lines = lines_of(indices.slice(2, 2));
  const auto tiled = [&](size_t first, const SymInt& own_width) {
    return along_a_diagonal(indices.slice(first, 2), own_width, mapping.size());
  };
  return items_of(
      mapping,
      product_of({all_rows(mapping, x), tiled(0, transposes ? width : lines)},
                 {all_rows(mapping, y), tiled(2, width)}, tiled(4, transposes ? lines : width),
                 width * mapping.size(), transposes),
      indices[5].sym_size(0));
}

// Values, dense and rows. The undefined one is to be computed.
using Three = std::array<Tensor, 3>;

Tensor third_of(const Three& arrays, const Tensor& winners, TensorList indices,
                const SymInt& width) {
  return call::at_winners(if_defined(arrays[0]), if_defined(arrays[1]), if_defined(arrays[2]),
                          winners, indices, width);
}

// The saved tensors start with the three, and the winners.
Gradients winners_vjp(const Tensor& grad, const Saved& saved) {
  Gradients grads(saved.needs.size());
  for (size_t input = 0; input < grads.size(); ++input) {
    if (saved.needs[input]) {
      Three arrays;
      for (size_t other = 0; other < arrays.size(); ++other) {
        const Tensor& operand = saved.tensors[other];
        arrays[other] = other == input ? Tensor() : operand.defined() ? operand : grad;
      }
      grads[input] =
          third_of(arrays, saved.tensors[3], saved.indices, saved.constants[0].toSymInt());
    }
  }
  return grads;
}

Tensor winners_jvp(TensorList primals, TensorList tangents, const Tensor& winners,
                   TensorList indices, const SymInt& width) {
  Tensor sum;
  for (size_t input = 0; input < tangents.size(); ++input) {
    if (tangents[input].defined()) {
      Three arrays;
      std::copy(primals.begin(), primals.end(), arrays.begin());
      arrays[input] = tangents[input];
      const Tensor term = third_of(arrays, winners, indices, width);
      sum = sum.defined() ? sum + term : term;
    }
  }
  return sum;
}

Tensor at_winners(const OptionalTensor& values, const OptionalTensor& dense,
                  const OptionalTensor& rows, const Tensor& winners, TensorList indices,
                  SymInt width) {
  const Three given{values.value_or(Tensor()), dense.value_or(Tensor()), rows.value_or(Tensor())};
  const Tensor out = below_autograd(third_of, given, winners, indices, width);
  const auto backward = [&] {
    return Backward{"AtWinnersBackward",
                    winners_vjp,
                    {given[0], given[1], given[2], winners},
                    Tensors(indices),
                    {width}};
  };
  differentiate(out, given, backward, [&](TensorList primals, TensorList tangents) {
    return winners_jvp(primals, tangents, winners, indices, width);
  });
  return out;
}

Tensor mapped_at_winners(const OptionalTensor& values, const OptionalTensor& dense,
                         const OptionalTensor& rows, const Tensor& winners, TensorList indices,
                         SymInt width) {
  const auto or_winners = [&](const OptionalTensor& t) { return t && t->defined() ? *t : winners; };
  const Mapping mapping({or_winners(values), or_winners(dense), or_winners(rows), winners},
                        indices);
  if (!mapping) {
    return call::at_winners(values, dense, rows, winners, indices, width);
  }
  const auto stacked = [&](const OptionalTensor& t) {
    return t && t->defined() ? all_rows(mapping, *t) : Tensor();
  };
  const Three arrays{stacked(values), stacked(dense), stacked(rows)};
  return items_of(
      mapping,
      third_of(arrays, all_rows(mapping, winners), along_a_diagonal(indices, width, mapping.size()),
               width * mapping.size()),
      !arrays[0].defined()   ? winners.sym_size(0)
      : !arrays[1].defined() ? width
                             : lines_of(indices));
}

using Extremes = std::tuple<Tensor, Tensor, Tensor>;

// Terms that tie share the derivative evenly, as in torch's amax.
Extremes extremes(const Tensor& values, const Tensor& dense, TensorList indices, bool smallest,
                  bool with_winners) {
  const bool has_derivative = internals::has_derivative(values) || internals::has_derivative(dense);
  Extremes all = below_autograd(call::extremes, values, dense, indices, smallest,
                                with_winners || has_derivative);
  const Tensor winners = std::get<1>(all);
  const Tensor ties = std::get<2>(all);
  const auto backward = [&] {
    const auto vjp = [](const Tensor& grad, const Saved& saved) {
      return winners_vjp(grad / saved.tensors[4], saved);
    };
    return Backward{"SparseExtremesBackward",
                    vjp,
                    {values, dense, {}, winners, ties},
                    Tensors(indices),
                    {dense.sym_size(0)}};
  };
  differentiate(std::get<0>(all), {values, dense}, backward,
                [&](TensorList primals, TensorList tangents) {
                  return winners_jvp(primals, tangents, winners, indices, dense.sym_size(0)) / ties;
                });
  if (has_derivative && !with_winners) {
    std::get<1>(all) = winners.new_empty_symint({0, winners.sym_size(1)});
    std::get<2>(all) = ties.new_empty_symint({0, ties.sym_size(1)});
  }
  return all;
}

Extremes mapped_extremes(const Tensor& values, const Tensor& dense, TensorList indices,
                         bool smallest, bool with_winners) {
  const Mapping mapping({values, dense}, indices);
  if (!mapping) {
    return call::extremes(values, dense, indices, smallest, with_winners);
  }
  const auto [out, winners, ties] = call::extremes(
      all_rows(mapping, values), all_rows(mapping, dense),
      along_a_diagonal(indices, dense.sym_size(0), mapping.size()), smallest, with_winners);
  return {items_of(mapping, out, lines_of(indices)),
          items_of(mapping, winners, with_winners ? values.sym_size(0) : 0),
          items_of(mapping, ties, with_winners ? lines_of(indices) : 0)};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(sparse_ext, m) {
  define_rules(m, "_product_at", product_at, mapped_product_at);
  define_rules(m, "_extremes", extremes, mapped_extremes);
  define_rules(m, "_at_winners", at_winners, mapped_at_winners);
}

}  // namespace sparse_ext
