// einsum of one or two operands as a batched matrix product, and the Kronecker product.
#include <ATen/TensorOperators.h>

#include <map>
#include <numeric>

#include "common/value_rows.h"
#include "native/entries.h"
#include "native/front.h"
#include "ops/dispatch.h"

namespace sparse_ext {
namespace {

// A letter, or for a dimension under `...` its place from the end of those, which is negative.
using Labels = DimVector;

bool has_label(const Labels& labels, int64_t label) {
  return std::ranges::find(labels, label) != labels.end();
}

Labels labels_of(std::string_view term, int64_t dots) {
  Labels labels;
  for (size_t i = 0; i < term.size(); ++i) {
    if (term.substr(i, 3) == "..." && term.find("...") == i) {
      for (int64_t place = -dots; place < 0; ++place) {
        labels.push_back(place);
      }
      i += 2;
    } else {
      SPARSE_CHECK(std::isalpha(static_cast<unsigned char>(term[i])) != 0,
                   "expected subscripts of letters and at most one ..., got '", term, "'");
      labels.push_back(term[i]);
    }
  }
  return labels;
}

struct Equation {
  Equation(std::string_view given, IntArrayRef ranks) {
    std::string text(given);
    std::erase(text, ' ');
    const size_t arrow = text.find("->");
    const std::string_view terms = std::string_view(text).substr(0, arrow);
    SPARSE_CHECK(std::ranges::count(terms, ',') + 1 == std::ssize(ranks),
                 "expected subscripts for ", ranks.size(), " operands, got '", given, "'");
    int64_t most_dots = 0;
    for (const int64_t rank : ranks) {
      const std::string_view term =
          inputs.empty() ? terms.substr(0, terms.find(',')) : terms.substr(terms.find(',') + 1);
      const int64_t dots = std::max<int64_t>(rank - std::ssize(labels_of(term, 0)), 0);
      inputs.push_back(labels_of(term, dots));
      SPARSE_CHECK(std::ssize(inputs.back()) == rank, "expected subscripts for ", rank,
                   " dimensions, got '", term, "'");
      most_dots = std::max(most_dots, dots);
    }
    std::string output = arrow == std::string::npos ? "..." : text.substr(arrow + 2);
    for (char letter = 'A'; arrow == std::string::npos && letter <= 'z'; ++letter) {
      output.append(std::ranges::count(terms, letter) == 1 ? 1 : 0, letter);
    }
    result = labels_of(output, most_dots);
    for (const int64_t label : result) {
      SPARSE_CHECK(std::ranges::count(result, label) == 1 &&
                       (has_label(inputs[0], label) || has_label(inputs.back(), label)),
                   "expected each subscript of the result once, and in an operand, got '", given,
                   "'");
    }
  }

  std::vector<Labels> inputs;
  Labels result;
};

SymIntArrayRef shape_of(const Array& array) {
  const Sparse* sparse = std::get_if<Sparse>(&array);
  return sparse != nullptr ? sparse->format.sizes() : std::get<Tensor>(array).sym_sizes();
}

// An operand with a label for each dimension.
struct Factor {
  Array array;
  Labels labels;

  // Takes the diagonal where a label repeats.
  void merge_repeated_labels() {
    for (int64_t dim = std::ssize(labels) - 1; dim > 0; --dim) {
      const int64_t first = std::ranges::find(labels, labels[dim]) - labels.begin();
      if (first == dim) {
        continue;
      }
      SPARSE_CHECK(shape_of(array)[first] == shape_of(array)[dim],
                   "expected equal sizes under a repeated subscript, got shape ", shape_of(array));
      if (const Tensor* strided = std::get_if<Tensor>(&array)) {
        array = strided->diagonal(0, first, dim).movedim(-1, first);
        labels.erase(labels.begin() + dim);
      } else {
        const Sparse cells = as_elements(std::get<Sparse>(array), Layout::Sparse);
        array = filtered(cells, coordinate_of(cells, first) == coordinate_of(cells, dim));
        sum_over({dim});
      }
    }
  }

  void sum_over(const DimVector& dims) {
    if (dims.empty()) {
      return;
    }
    if (const Tensor* strided = std::get_if<Tensor>(&array)) {
      array = strided->sum(dims).to(strided->scalar_type());
    } else {
      const Sparse cells = as_elements(std::get<Sparse>(array), Layout::Sparse);
      const Sparse sums = std::get<Sparse>(
          reduced(cells, IntArrayRef(dims), false, false, Reduction::Sum, Layout::Sparse));
      array = sums.with_values(sums.values.to(cells.values.scalar_type()));
    }
    for (auto dim = dims.rbegin(); dim != dims.rend(); ++dim) {
      labels.erase(labels.begin() + *dim);
    }
  }

  template <class Predicate>
  void sum_where(const Predicate& goes) {
    DimVector dims;
    for (int64_t dim = 0; dim < std::ssize(labels); ++dim) {
      dims.append(goes(labels[dim], shape_of(array)[dim]) ? 1 : 0, dim);
    }
    sum_over(dims);
  }

  // Where each of `wanted` is among the labels.
  DimVector order_for(const Labels& wanted) const {
    DimVector order;
    for (const int64_t label : wanted) {
      order.push_back(std::ranges::find(labels, label) - labels.begin());
    }
    return order;
  }

  // With its dimensions in the order of `wanted`, and then in `format`'s shape.
  Array arranged(const Labels& wanted, const SymFormat& format) const {
    const DimVector order = order_for(wanted);
    if (const Tensor* strided = std::get_if<Tensor>(&array)) {
      return strided->permute(order).reshape_symint(format.shape);
    }
    const Sparse& sparse = std::get<Sparse>(array);
    return rearranged(std::ranges::is_sorted(order) ? sparse : as_elements(sparse, Layout::Sparse),
                      format, order);
  }
};

// Of a result with single elements that follows `like`. COO if it has too few dimensions.
SymFormat format_like(const SymFormat& like, SymIntArrayRef shape) {
  return SymFormat{shape.size() < 2 ? Layout::Sparse : like.layout, SymDimVector(shape)}.check();
}

// COO matrices (batch, kept, inner) as one, whose rows are only those that have entries.
struct OccupiedRows {
  explicit OccupiedRows(const Sparse& input) {
    const SymIntArrayRef shape = input.format.sizes();
    const Tensor keys = entry_positions(input, {shape[1], 1, 0});
    const SymFormat vector{Layout::Sparse, {shape[0] * shape[1]}};
    const Grouping rows = grouped(keys, vector, vector);
    names = rows.pattern.indices[0][0];
    const SymInt inner = shape[0] * shape[2];
    const Tensor columns = entry_positions(input, {shape[2], 0, 1});
    matrix = from_positions(
        input.values, rows.target.mul(at::Scalar(inner)) + columns, /*are_sorted=*/true,
        SymFormat{Layout::SparseCsr, {names.sym_size(0), inner}}.check(), at::kLong);
  }

  Tensor names;  // batch * kept + row, for each.
  Sparse matrix;
};

// (batch, m, k) and (batch, n, k) give (batch, m, n), all COO. No array has the size of a
// dimension.
Sparse contracted(const Sparse& a, const Sparse& b) {
  const SymInt& columns = b.format.shape[1];
  const SymFormat to{Layout::Sparse, {a.format.shape[0], a.format.shape[1], columns}};
  if (a.format.numel() == 0 || b.format.numel() == 0) {
    return without_entries(no_values(a).mul(no_values(b)), to, at::kLong);
  }
  const OccupiedRows left(a);
  const OccupiedRows right(b);
  const Sparse product = sparse_product({left.matrix, right.matrix.transposed()});
  const Tensor row = call::take(left.names, coordinate_of(product, 0));
  const Tensor column =
      call::take(right.names.remainder(at::Scalar(columns)), coordinate_of(product, 1));
  return from_positions(product.values, row.mul(at::Scalar(columns)) + column, /*are_sorted=*/true,
                        to.check(), at::kLong);
}

// The factors have no repeated label, and none that only one has and the result lacks.
Factor product_of(const Factor& a, const Factor& b, const Labels& result,
                  const std::map<int64_t, SymInt>& sizes) {
  Labels batch;
  Labels rows;
  Labels inner;
  Labels columns;
  for (const int64_t label : a.labels) {
    (!has_label(b.labels, label) ? rows
     : has_label(result, label)  ? batch
                                 : inner)
        .push_back(label);
  }
  std::ranges::copy_if(b.labels, std::back_inserter(columns),
                       [&](int64_t label) { return !has_label(a.labels, label); });
  const auto in_turn = [](Labels first, const Labels& second, const Labels& third) {
    first.append(second);
    first.append(third);
    return first;
  };
  const auto sizes_of = [&](const Labels& labels) {
    SymDimVector shape;
    for (const int64_t label : labels) {
      shape.push_back(sizes.at(label));
    }
    return shape;
  };
  const auto as_matrices = [&](const Factor& factor, const Labels& kept, Layout layout) {
    const SymDimVector shape{product(sizes_of(batch)), product(sizes_of(kept)),
                             product(sizes_of(inner))};
    return factor.arranged(in_turn(batch, kept, inner), {layout, shape});
  };
  const Labels labels = in_turn(batch, rows, columns);
  const SymFormat whole = SymFormat{Layout::Sparse, sizes_of(labels)}.check();
  if (const Tensor* strided = std::get_if<Tensor>(&b.array)) {
    check_memory(whole.numel(), strided->element_size(), *strided);
    const Sparse left = std::get<Sparse>(as_matrices(a, rows, Layout::SparseCsr));
    const Tensor right = std::get<Tensor>(as_matrices(b, columns, Layout::Sparse));
    return {product_with_bias(left, right.mT(), true, std::nullopt).reshape_symint(whole.shape),
            labels};
  }
  const SymInt lines =
      product(sizes_of(batch)) *
      (product(sizes_of(rows)) + product(sizes_of(inner)) + product(sizes_of(columns)));
  const SymInt nse =
      std::get<Sparse>(a.array).values.sym_numel() + std::get<Sparse>(b.array).values.sym_numel();
  const bool is_vast = nse.maybe_as_int() && lines.maybe_as_int() && is_hypersparse(lines, nse);
  const Layout layout = is_vast ? Layout::Sparse : Layout::SparseCsr;
  const Sparse left = std::get<Sparse>(as_matrices(a, rows, layout));
  const Sparse right = std::get<Sparse>(as_matrices(b, columns, layout));
  const Sparse terms =
      is_vast ? contracted(left, right) : sparse_product({left, right.transposed()});
  return {rearranged(terms, whole), labels};
}

// The sparse inputs, with `strided` before or after them.
std::vector<Array> in_their_order(Inputs inputs, const std::optional<Tensor>& strided,
                                  bool sparse_is_first) {
  std::vector<Array> arrays(inputs.begin(), inputs.end());
  SPARSE_CHECK(!inputs.empty() && inputs.size() + (strided ? 1 : 0) <= 2,
               "expected one or two operands, got ", inputs.size() + (strided ? 1 : 0));
  if (strided) {
    check_strided("the other operand", *strided, inputs[0].values);
    arrays.insert(sparse_is_first ? arrays.end() : arrays.begin(), *strided);
  }
  check_strided("the other operand", inputs.back().values, inputs[0].values);
  return arrays;
}

Array contracted_over(Inputs inputs, const std::optional<Tensor>& strided, bool sparse_is_first,
                      IntArrayRef a_dims, IntArrayRef b_dims) {
  const std::vector<Array> arrays = in_their_order(inputs, strided, sparse_is_first);
  return einstein_sum(inputs, strided, sparse_is_first,
                      equation_of_tensordot(std::ssize(shape_of(arrays[0])),
                                            std::ssize(shape_of(arrays.back())), a_dims, b_dims));
}

}  // namespace

Array einstein_sum(Inputs inputs, const std::optional<Tensor>& strided, bool sparse_is_first,
                   std::string_view text) {
  const std::vector<Array> arrays = in_their_order(inputs, strided, sparse_is_first);
  DimVector ranks;
  for (const Array& array : arrays) {
    ranks.push_back(std::ssize(shape_of(array)));
  }
  const Equation equation(text, ranks);
  std::vector<Factor> factors;
  std::map<int64_t, SymInt> sizes;
  for (size_t i = 0; i < arrays.size(); ++i) {
    Factor& factor = factors.emplace_back(arrays[i], equation.inputs[i]);
    factor.merge_repeated_labels();
    for (size_t dim = 0; dim < factor.labels.size(); ++dim) {
      const SymInt& own = shape_of(factor.array)[dim];
      SymInt& size = sizes.emplace(factor.labels[dim], own).first->second;
      SPARSE_CHECK(size == own || size == 1 || own == 1, "expected sizes that broadcast under '",
                   text, "', got shapes ", shape_of(arrays[0]), " and ", shape_of(arrays.back()));
      size = own == 1 ? size : own;
    }
  }
  for (Factor& factor : factors) {  // A dimension that is broadcast is as good as none.
    factor.sum_where([&](int64_t label, const SymInt& size) { return size != sizes.at(label); });
  }
  for (size_t i = 0; i < factors.size(); ++i) {
    const Labels others = factors.size() == 2 ? factors[1 - i].labels : Labels();
    factors[i].sum_where([&](int64_t label, const SymInt&) {
      return !has_label(equation.result, label) && !has_label(others, label);
    });
  }
  const size_t first = strided && !sparse_is_first ? 1 : 0;
  const Factor result =
      factors.size() == 1 ? factors[0]
                          : product_of(factors[first], factors[1 - first], equation.result, sizes);
  SymDimVector shape;
  for (const int64_t label : equation.result) {
    shape.push_back(sizes.at(label));
  }
  const Array array = result.arranged(equation.result, format_like(inputs[0].format, shape));
  return shape.empty() && !strided ? Array(to_strided(std::get<Sparse>(array))) : array;
}

std::string equation_of_tensordot(int64_t a_rank, int64_t b_rank, IntArrayRef a_dims,
                                  IntArrayRef b_dims) {
  constexpr int64_t kLetters = 26;
  SPARSE_CHECK(a_dims.size() == b_dims.size() && std::max(a_rank, b_rank) <= kLetters,
               "expected as many dims for one operand as for the other, got ", a_dims, " and ",
               b_dims);
  std::string a(a_rank, 0);
  std::string b(b_rank, 0);
  std::iota(a.begin(), a.end(), 'A');  // The result of einsum has its letters in this order.
  std::iota(b.begin(), b.end(), 'a');
  for (size_t i = 0; i < a_dims.size(); ++i) {
    const char shared = a[wrapped_dim("dims", a_dims[i], a_rank)];
    char& own = b[wrapped_dim("dims", b_dims[i], b_rank)];
    SPARSE_CHECK(own >= 'a' && b.find(shared) == std::string::npos,
                 "expected dims without repeats, got ", a_dims, " and ", b_dims);
    own = shared;
  }
  return a + "," + b;
}

Array kronecker_product(Inputs inputs, const std::optional<Tensor>& strided, bool sparse_is_first) {
  const std::vector<Array> arrays = in_their_order(inputs, strided, sparse_is_first);
  SPARSE_CHECK(arrays.size() == 2, "expected two operands, got one");
  const size_t rank = std::max(shape_of(arrays[0]).size(), shape_of(arrays[1]).size());
  const SymDimVector inner = with_rank(shape_of(arrays[1]), rank);
  SymDimVector shape = with_rank(shape_of(arrays[0]), rank);
  for (size_t dim = 0; dim < rank; ++dim) {
    const double size = static_cast<double>(shape[dim].maybe_as_int().value_or(0)) *
                        static_cast<double>(inner[dim].maybe_as_int().value_or(0));
    SPARSE_CHECK(size < 0x1p63, "the result is too large: a dimension would have size ", size);
    shape[dim] = shape[dim] * inner[dim];
  }
  const SymFormat to = format_like(inputs[0].format, shape);
  const SymDimVector inner_strides = broadcast_strides(shape);
  SymDimVector outer_strides = inner_strides;
  for (size_t dim = 0; dim < rank; ++dim) {
    outer_strides[dim] = outer_strides[dim] * inner[dim];
  }
  // Each one's values, and their part of a position in the result.
  const auto terms_of = [&](const Array& array,
                            SymIntArrayRef strides) -> std::pair<Tensor, Tensor> {
    const SymIntArrayRef own = strides.slice(rank - shape_of(array).size());
    if (const Sparse* sparse = std::get_if<Sparse>(&array)) {
      const Sparse cells = as_elements(*sparse, Layout::Sparse);
      return {cells.values, entry_positions(cells, own)};
    }
    Tensor positions = strided->new_zeros({}, at::kLong);
    for (size_t dim = 0; dim < own.size(); ++dim) {
      positions = positions.unsqueeze(-1) +
                  multiples_of(1, strided->sym_sizes()[dim], positions).mul(at::Scalar(own[dim]));
    }
    return {strided->flatten(), positions.flatten()};
  };
  const auto [a, a_positions] = terms_of(arrays[0], outer_strides);
  const auto [b, b_positions] = terms_of(arrays[1], inner_strides);
  constexpr int64_t kBytesToSortAnEntry = 32;
  check_memory(a.sym_size(0) * b.sym_size(0), a.element_size() + kBytesToSortAnEntry, a);
  const Tensor values = (a.unsqueeze(1) * b).flatten();
  if (to.numel() == 0) {
    return without_entries(values, to, at::kLong);
  }
  return from_positions(values, (a_positions.unsqueeze(1) + b_positions).flatten(),
                        /*are_sorted=*/false, to,
                        index_dtype_for(inputs[0], to, values.sym_size(0)));
}

TORCH_LIBRARY_FRAGMENT(sparse_ext, m) {
  define_for_several(m, "einsum", "Tensor? strided, bool sparse_is_first, str equation",
                     einstein_sum);
  define_for_several(m, "tensordot",
                     "Tensor? strided, bool sparse_is_first, int[] a_dims, int[] b_dims",
                     contracted_over);
  define_for_several(m, "kron", "Tensor? strided, bool sparse_is_first", kronecker_product);
}

}  // namespace sparse_ext
