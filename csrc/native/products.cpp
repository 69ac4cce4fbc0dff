// matmul and masked_matmul: torch.matmul's rules for vectors and batches.
#include "native/front.h"
#include "ops/dispatch.h"
#include "ops/spmm.h"

namespace sparse_ext {
namespace {

Tensor with_batch_dims(const Tensor& matrices, size_t count) {
  Tensor result = matrices;
  while (result.dim() < static_cast<int64_t>(count) + 2) {
    result = result.unsqueeze(0);
  }
  return result;
}

Tensor multiplied(const Sparse& sparse, const Tensor& dense, bool sparse_is_left) {
  if (sparse_is_left && dense.defined() && dense.dim() == 1) {
    if (Tensor out = plain_product(sparse, dense); out.defined()) {
      return out;
    }
  }
  return product_with_bias(sparse, dense, sparse_is_left, std::nullopt);
}

Tensor multiplied_and_reduced(const Sparse& sparse, const Tensor& dense, bool sparse_is_left,
                              std::string_view reduce) {
  return product_with_bias(sparse, dense, sparse_is_left, std::nullopt, reduction_named(reduce))
      .contiguous();
}

Sparse sampled(const Sparse& mask, const Tensor& x, const Tensor& y, const at::Scalar& scale,
               const at::Scalar& fill) {
  check_strided("x", x, mask.values);
  check_strided("y", y, mask.values);
  const SymIntArrayRef shape = mask.format.shape;
  SPARSE_CHECK(x.dim() >= 2 && y.dim() >= 2 && shape.size() >= 2 &&
                   x.sym_size(-1) == y.sym_size(-2) && x.sym_size(-2) == shape[shape.size() - 2] &&
                   y.sym_size(-1) == shape.back(),
               "expected x, y and mask of shapes (..., m, k), (..., k, n) and (..., m, n), got ",
               x.sym_sizes(), ", ", y.sym_sizes(), " and ", shape);
  auto batch = broadcast(batch_of(x.sym_sizes()), batch_of(y.sym_sizes()));
  batch = batch ? broadcast(*batch, batch_of(shape)) : batch;
  SPARSE_CHECK(batch.has_value(), "expected x, y and mask whose batches broadcast, got shapes ",
               x.sym_sizes(), ", ", y.sym_sizes(), " and ", shape);
  const bool is_bool = mask.values.scalar_type() == at::kBool;
  SPARSE_CHECK(is_bool || fill.isSymbolic() || fill.toComplexDouble() == 0.0,
               "expected a bool mask, whose stored False gets the fill, got ",
               mask.values.scalar_type(), "; make the mask from `dense_mask != 0`");

  // COO has no offsets, so it gets them along the shorter side where they would be the main cost.
  const bool prefers_columns =
      mask.format.is_coo() && shape.back() < x.sym_size(-2) &&
      is_hypersparse(product(shape.slice(0, shape.size() - 1)), mask.nse());
  const Sparse pattern =
      expanded(as_matrices(mask.with_values(mask.values.detach()), prefers_columns), *batch);
  const Sparse result = pattern.with_values(
      call::sample(with_batch_dims(x, batch->size()), with_batch_dims(y, batch->size()),
                   pattern.indices, pattern.format.encode(), {},
                   is_bool ? std::optional(pattern.values) : std::nullopt, scale, fill));
  SymFormat format = mask.format.with_coalesced(true);
  format.shape = pattern.format.shape;
  if (format == result.format) {
    return result;
  }
  // A hybrid mask's entries are cut up for the product. They are known, and need no counting.
  if (!format.is_coo() &&
      format.sizes().slice(format.batch_dim()) == shape.slice(mask.format.batch_dim())) {
    const Sparse whole = expanded(mask.with_values(mask.values.detach()), format.batch_shape());
    return whole.with_values(values_at(result, whole));
  }
  return rearranged(result, format.check());
}

}  // namespace

SymDimVector batch_of_product(SymIntArrayRef own, SymIntArrayRef other, bool own_is_left) {
  const SymIntArrayRef a = own_is_left ? own : other;
  const SymIntArrayRef b = own_is_left ? other : own;
  SPARSE_CHECK(!a.empty() && !b.empty(),
               "expected a and b with at least one dimension, got shapes ", a, " and ", b);
  SPARSE_CHECK(a.back() == b[b.size() == 1 ? 0 : b.size() - 2],
               "expected a and b with equal inner sizes, got shapes ", a, " and ", b);
  const auto before_matrix = [](SymIntArrayRef shape) {
    return shape.size() < 2 ? SymIntArrayRef() : batch_of(shape);
  };
  const auto batch = broadcast(before_matrix(a), before_matrix(b));
  SPARSE_CHECK(batch.has_value(), "expected a and b whose batches broadcast, got shapes ", a,
               " and ", b);
  return *batch;
}

Tensor plain_product(const Sparse& matrix, const Tensor& x, const Tensor& bias) {
  const SymFormat& own = matrix.format;
  if (own.dim() != 2 || own.dense_dim > 0 || own.is_coo() || own.is_column_major() ||
      !x.defined() ||
      !internals::are_plain({matrix.values, matrix.indices[0], matrix.indices[1], x, bias})) {
    return {};
  }
  const Format format{own.layout, concrete(own.shape), 0, own.block_rows, own.block_columns};
  const internals::BelowAutograd untracked;
  return multiply_rows_directly(matrix.values, matrix.indices, format, x, bias);
}

Tensor product_with_bias(const Sparse& sparse, const Tensor& dense, bool sparse_is_left,
                         const std::optional<Tensor>& bias, Reduction kind) {
  check_strided("the other operand", dense, sparse.values);
  if (dense.dtype() == at::kBool && sparse.values.dtype() == at::kBool && kind == Reduction::Sum) {
    return product_with_bias(sparse.with_values(sparse.values.to(at::kFloat)), dense.to(at::kFloat),
                             sparse_is_left, bias)
        .gt(0);
  }
  const SymDimVector batch =
      batch_of_product(sparse.format.sizes(), dense.sym_sizes(), sparse_is_left);
  const bool sparse_is_vector = sparse.format.dim() == 1;
  const bool dense_is_vector = dense.dim() == 1;
  // dense @ sparse is computed as (sparse^T @ dense^T)^T, and a vector is its own transpose.
  const bool flips = !sparse_is_left && !dense_is_vector;
  const Tensor b = dense_is_vector ? dense.unsqueeze(-1) : flips ? dense.mT() : dense;
  Sparse a = as_matrices(sparse, !sparse_is_left);
  if (!sparse_is_left && !sparse_is_vector) {
    a = a.transposed();
  }
  a.format.shape = with_rank(a.format.shape, batch.size() + 2);
  const Tensor operand = with_batch_dims(b, batch.size());
  Tensor out = kind == Reduction::Sum ? call::multiply(a.values, a.indices, a.format.encode(),
                                                       operand, batch, 1, flips, bias)
                                      : reduced_product(a, operand, batch, kind);
  if (sparse_is_vector) {
    out = out.squeeze(-2);
  }
  return dense_is_vector ? out.squeeze(-1) : flips && !sparse_is_vector ? out.mT() : out;
}

Sparse as_matrices(const Sparse& input, bool prefers_columns) {
  const SymFormat& format = input.format;
  if (!format.is_coo() && format.dense_dim == 0) {
    return input;
  }
  const bool is_vector = format.dim() == 1;
  const bool is_hybrid = format.dense_dim > 0;
  SymFormat matrices{compressed_layout(is_hybrid, prefers_columns && !is_hybrid && !is_vector),
                     with_rank(format.shape, 2)};
  matrices.block_columns = is_hybrid ? std::max<int64_t>(concrete(format.shape.back()), 1) : 1;
  return rearranged(input, matrices);
}

Tensor matmul(const Tensor& a, const Tensor& b, std::string_view reduce) {
  const OperatorName scope("matmul");
  SPARSE_CHECK(a.defined() && b.defined(), "expected a and b to be tensors, got None");
  SPARSE_CHECK(is_sparse(a) || is_sparse(b), "expected a sparse operand, got layouts ", a.layout(),
               " and ", b.layout());
  SPARSE_CHECK(is_sparse(a) != is_sparse(b) || reduce == "sum",
               "expected reduce='sum' for two sparse operands, got '", reduce, "'");
  if (is_sparse(a) && is_sparse(b)) {
    return on_torch_tensors("matmul", "a and b", {a, b}, watching({a, b}, sparse_product));
  }
  const bool sparse_is_left = is_sparse(a);
  const Tensor& dense = sparse_is_left ? b : a;
  const Operand sparse(sparse_is_left ? "a" : "b", sparse_is_left ? a : b,
                       reduce == "sum" ? Zeros::Harmless : Zeros::Matter);
  const auto product = [&](const Sparse& input) {
    return multiplied_and_reduced(input, dense, sparse_is_left, reduce);
  };
  // Padding adds zeros to a sum, unless it meets an infinity or a NaN, which then shows.
  if (sparse.is_padded() && reduce == "sum" && !is_asynchronous(dense.device()) &&
      internals::are_plain({sparse.stored().values, dense})) {
    Tensor result = product(sparse.stored());
    if (!number_on_host<bool>(result.sum().isnan())) {
      return result;
    }
  }
  if (sparse.needs_a_wait()) {  // An error must not show the padding's dimension.
    batch_of_product(a.sym_sizes(), b.sym_sizes());
  }
  Tensor result = sparse.needs_a_wait()
                      ? product(sparse.with_padding_apart(std::max(a.dim(), b.dim()) + 1))[0]
                      : product(sparse.entries(/*is_read_only=*/true));
  watch_values(result, is_sparse(a) ? a : b);
  return result;
}

Tensor masked_matmul(const Tensor& x, const Tensor& y, const Tensor& mask, const at::Scalar& scale,
                     const at::Scalar& fill) {
  const OperatorName scope("masked_matmul");
  return on_pattern_of(Operand("mask", mask, Zeros::MatterUnlessBool), 0, sampled, x, y, scale,
                       fill);
}

TORCH_LIBRARY_FRAGMENT(sparse_ext, m) {
  define(m, "matmul(Tensor a, Tensor b, *, str reduce='sum') -> Tensor", matmul);
  define_ragged(m, "matmul", "Tensor other, bool sparse_is_left", multiplied);
  define_ragged(m, "reduced_matmul", "Tensor other, bool sparse_is_left, str reduce",
                multiplied_and_reduced);
  define(m,
         "masked_matmul(Tensor x, Tensor y, Tensor mask, *, Scalar scale=1.0, Scalar fill=0.0) -> "
         "Tensor",
         masked_matmul);
  define_ragged(m, "masked_matmul", "Tensor x, Tensor y, Scalar scale, Scalar fill", sampled);
}

}  // namespace sparse_ext
