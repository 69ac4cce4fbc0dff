// Sparse x sparse, and products that take a mean or an extreme. Their operators know one matrix, so
// the batch becomes its rows.

#include "common/value_rows.h"
#include "native/entries.h"
#include "native/front.h"
#include "ops/dispatch.h"

namespace sparse_ext {
namespace {

ScalarType product_dtype(const Tensor& a, const Tensor& b) {
  const bool is_cast = a.is_floating_point() && b.is_floating_point() &&
                       internals::is_autocast_on(a.is_cuda() ? at::kCUDA : at::kCPU);
  SPARSE_CHECK(a.dtype() == b.dtype() || is_cast, "expected operands of one dtype, got ",
               a.scalar_type(), " and ", b.scalar_type());
  check_arithmetic(a.scalar_type());
  SPARSE_CHECK(a.dtype() != at::kBool, "expected operands that are numbers, got ", a.scalar_type());
  return c10::promoteTypes(a.scalar_type(), b.scalar_type());
}

Sparse by_rows(const Sparse& input, int64_t height, int64_t width) {
  SymFormat format = input.format;
  format.layout = compressed_layout(height * width > 1, false);
  format.block_rows = height;
  format.block_columns = width;
  return format == input.format ? input : rearranged(input, format);
}

// Its indices as one matrix, whose columns run through the other operand's matrices.
internals::Tensors against_a_batch(const Sparse& rows, SymIntArrayRef other_batch) {
  if (product(other_batch) == 1) {
    return rows.indices;
  }
  const SymFormat& format = rows.format;
  SymDimVector strides = broadcast_strides(
      joined(with_rank(other_batch, format.batch_dim()), {1, format.grid_columns()}));
  return {rows.indices[0].to(at::kLong), entry_positions(rows, strides)};
}

Tensor wide_blocks(const Sparse& input, ScalarType dtype) {
  return as_rows(input.values.to(widened(dtype)), input.nse(),
                 {input.format.block_rows, input.format.block_columns});
}

// The inner sides of the blocks are cut to agree. Filling them up would multiply what is missing.
Sparse product_by_rows(const Sparse& a, const Sparse& b, SymIntArrayRef batch, ScalarType dtype) {
  const int64_t depth = std::gcd(a.format.block_columns, b.format.block_rows);
  const Sparse x = expanded(by_rows(a, a.format.block_rows, depth), batch);
  const Sparse y = by_rows(b, depth, b.format.block_columns);
  SymFormat to{compressed_layout(x.format.is_blocked() || y.format.is_blocked(), false),
               joined(batch, {x.format.rows(), y.format.columns()}), 0, x.format.block_rows,
               y.format.block_columns};
  const internals::Tensors rows = against_a_batch(x, y.format.batch_shape());
  const ScalarType index_dtype =
      c10::promoteTypes(index_dtype_for(x, to.check(), 0), index_dtype_for(y, to, 0));
  const auto [compressed, plain, largest] =
      call::product_pattern(rows, y.indices, to.encode(),
                            static_cast<int64_t>(c10::elementSize(widened(dtype))), index_dtype);
  const Tensor values = call::product_at(
      wide_blocks(x, dtype), wide_blocks(y, dtype),
      {rows[0], rows[1], y.indices[0], y.indices[1], compressed, plain}, to.width(), false);
  return {as_rows(values.to(dtype), plain.sym_size(0), to.entry_shape()),
          {compressed, plain},
          to,
          known_number(largest)};
}

// Numbers the places along each operand's inner dimension that either has a cell at, and leaves
// out the others. The operands are COO.
std::array<Sparse, 2> without_unused_places(std::array<Sparse, 2> operands) {
  const std::array dims{operands[0].format.dim() - 1,
                        std::max<int64_t>(operands[1].format.dim() - 2, 0)};
  const Tensor used = std::get<0>(
      at::cat({coordinate_of(operands[0], dims[0]), coordinate_of(operands[1], dims[1])}).sort());
  for (size_t i = 0; i < 2; ++i) {
    Sparse& operand = operands[i];
    const Tensor numbers = at::searchsorted(used, coordinate_of(operand, dims[i]));
    operand.indices = {operand.indices[0].select_scatter(numbers, 0, dims[i])};
    operand.format.shape[dims[i]] = used.sym_size(0);
  }
  return operands;
}

// As matrices. A row of the second for each place of a vast inner dimension would be the main cost.
std::array<Sparse, 2> factors_of(Inputs inputs) {
  const SymFormat& second = inputs[1].format;
  const SymInt& inner = inputs[0].format.shape.back();
  SymInt size = 0;
  for (const Sparse& input : inputs) {
    size += input.values.sym_numel() + (input.format.is_coo() ? 0 : input.format.offset_count());
  }
  std::array<Sparse, 2> factors{inputs[0], inputs[1]};
  if (inner == second.shape[std::max<int64_t>(second.dim() - 2, 0)] && size.maybe_as_int() &&
      is_hypersparse(inner, size)) {
    const Request cells{.layout = Layout::Sparse, .dense_dim = 0};
    factors = without_unused_places({converted(factors[0], cells), converted(factors[1], cells)});
  }
  return {as_matrices(factors[0], false), as_matrices(factors[1], false)};
}

// One CSR matrix and its strided operand, both widened. If that has far more rows than are read,
// each entry gets a row of its own.
std::pair<Sparse, Tensor> as_one_product(const Sparse& a, const Tensor& b, SymIntArrayRef batch,
                                         ScalarType dtype, bool gathers) {
  const Sparse rows = expanded(by_rows(a, 1, 1), batch);
  Sparse flat = rows.with_values(rows.values.to(widened(dtype)));
  Tensor dense;
  if (gathers) {
    dense =
        beside({rows.values, rows.indices, rows.format.with_dense_dim(1)}, b.unsqueeze(-3)).second;
    const Tensor offsets = rows.indices[0].to(at::kLong);
    flat.indices = {offsets, multiples_of(1, rows.nse(), offsets)};
  } else {
    dense = b.flatten(0, -2);
    flat.indices = against_a_batch(rows, batch_of(b.sym_sizes()));
  }
  flat.format.shape = {rows.format.matrices() * rows.format.rows(), dense.sym_size(0)};
  return {flat, dense.to(widened(dtype))};
}

}  // namespace

Sparse sparse_product(Inputs inputs) {
  check_count(inputs, 2);
  const SymFormat& first = inputs[0].format;
  const SymFormat& second = inputs[1].format;
  check_strided("b", inputs[1].values, inputs[0].values);
  if (inputs[0].values.dtype() == at::kBool && inputs[1].values.dtype() == at::kBool) {
    const auto as_numbers = [](const Sparse& s) { return s.with_values(s.values.to(at::kFloat)); };
    const Sparse counts = sparse_product({as_numbers(inputs[0]), as_numbers(inputs[1])});
    return counts.with_values(counts.values.gt(0));
  }
  const ScalarType dtype = product_dtype(inputs[0].values, inputs[1].values);
  const SymDimVector batch = batch_of_product(first.sizes(), second.sizes());
  auto [a, b] = factors_of(inputs);
  b = second.dim() == 1 ? b.transposed() : b;

  SymDimVector shape = batch;
  shape.append(first.dim() > 1 ? 1 : 0, a.format.rows());
  shape.append(second.dim() > 1 ? 1 : 0, b.format.columns());
  const Layout layout = first.dim() > 1 && second.dim() > 1 ? first.layout : Layout::Sparse;
  const SymFormat to = requested_format(shape, {.layout = layout, .dense_dim = 0}, &first);
  if (a.format.numel() == 0 || b.format.numel() == 0) {
    return without_entries(no_values(a).mul(no_values(b)), to, index_dtype_for(a, to, 0));
  }
  const Sparse result =
      a.format.is_column_major()
          ? product_by_rows(b.transposed(), a.transposed(), batch, dtype).transposed()
          : product_by_rows(a, b, batch, dtype);
  return result.format == to ? result : rearranged(result, to);
}

Tensor reduced_product(const Sparse& a, const Tensor& b, SymIntArrayRef batch, Reduction kind) {
  const ScalarType dtype = product_dtype(a.values, b);
  const bool is_mean = kind == Reduction::Mean;
  SPARSE_CHECK(is_mean ? !c10::isIntegralType(dtype, false) : !c10::isComplexType(dtype),
               is_mean ? "expected floating-point or complex operands for a mean, got "
                       : "expected real operands for amax and amin, got ",
               dtype);
  constexpr int64_t kRowsPerEntry = 4;
  constexpr int64_t kFewRows = 512;
  const SymInt rows = product(b.sym_sizes().slice(0, b.dim() - 1));
  const SymInt terms =
      a.nse() * a.format.entry_size() * product(batch) / a.format.matrices().max(1);
  const bool gathers = TORCH_GUARD_OR_FALSE(rows.sym_gt(terms * kRowsPerEntry + kFewRows));
  const SymDimVector shape = joined(batch, {a.format.rows(), b.sym_size(-1)});
  const auto sum_of = [](const Sparse& left, const Tensor& right, SymIntArrayRef own_batch) {
    return call::multiply(left.values, left.indices, left.format.encode(), right, own_batch, 1,
                          false, std::nullopt);
  };
  Tensor out;
  if (is_mean && (widened(dtype) == dtype || !gathers)) {
    out = sum_of(a.with_values(a.values.to(widened(dtype))), b.to(widened(dtype)), batch);
  } else {
    const auto [flat, dense] = as_one_product(a, b, batch, dtype, gathers);
    out = is_mean ? sum_of(flat, dense, {})
                  : std::get<0>(call::extremes(flat.values, dense, flat.indices,
                                               kind == Reduction::Amin, false));
    out = out.view_symint(shape);
  }
  if (is_mean) {
    const Tensor one = a.indices[0].new_ones({}, c10::toRealValueType(widened(dtype)));
    const Array counts = reduced(a.with_values(one.expand_symint(a.values.sym_sizes())),
                                 IntArrayRef(-1), true, false, Reduction::Sum, std::nullopt);
    out = out.div(std::get<Tensor>(counts).clamp_min(1));
  }
  return out.to(dtype);
}

TORCH_LIBRARY_FRAGMENT(sparse_ext, m) {
  // A product with a vector is COO.
  define_for_several(
      m, "sparse_matmul", "", +[](Inputs inputs) -> Array {
        const Sparse result = sparse_product(inputs);
        const bool has_a_vector = inputs[0].format.dim() == 1 || inputs[1].format.dim() == 1;
        return has_a_vector ? Array(to_torch(result, {})) : Array(result);
      });
}

}  // namespace sparse_ext
