// torch.matmul's rules for vectors and batches, on top of the batched product operators.
#include "native/sparse.h"
#include "ops/dispatch.h"

namespace sparse_ext {
namespace {

using c10::SymDimVector;
using c10::SymInt;

// The same tensor as compressed matrices with no dense dimensions; a vector becomes one row. A
// hybrid tensor's last dimension becomes a block.
Sparse as_matrices(const Sparse& input, bool prefers_columns) {
  const Format& format = input.format;
  if (!format.is_coo() && format.dense_dim == 0) {
    return input;
  }
  const bool is_vector = format.dim() == 1;
  const bool is_hybrid = format.dense_dim > 0;
  Format matrices{compressed_layout(is_hybrid, prefers_columns && !is_hybrid && !is_vector),
                  is_vector ? joined({1}, format.shape) : format.shape};
  matrices.block_columns = is_hybrid ? std::max<int64_t>(format.shape.back(), 1) : 1;
  return rearranged(input, matrices);
}

c10::SymIntArrayRef batch_of(const Tensor& matrices) {
  return matrices.sym_sizes().slice(0, matrices.dim() - 2);
}

// The broadcast shape, or nothing.
std::optional<SymDimVector> broadcast(c10::SymIntArrayRef a, c10::SymIntArrayRef b) {
  if (a.size() < b.size()) {
    std::swap(a, b);
  }
  SymDimVector result(a);
  for (size_t i = 0; i < b.size(); ++i) {
    SymInt& size = result[a.size() - b.size() + i];
    if (size == 1) {
      size = b[i];
    } else if (b[i] != 1 && b[i] != size) {
      return std::nullopt;
    }
  }
  return result;
}

SymDimVector with_matrix(c10::SymIntArrayRef batch, const SymInt& rows, const SymInt& columns) {
  SymDimVector shape(batch);
  shape.append({rows, columns});
  return shape;
}

Tensor expanded_to(const Tensor& matrices, c10::SymIntArrayRef batch) {
  return batch_of(matrices) == batch ? matrices
                                     : matrices.expand_symint(with_matrix(
                                           batch, matrices.sym_size(-2), matrices.sym_size(-1)));
}

Tensor with_flat_batch(const Tensor& matrices) {
  return matrices.dim() == 2 ? matrices.unsqueeze(0) : matrices.flatten(0, -3);
}

// a @ dense, or with `flips` dense @ a^T, for a `dense` that has the result's batch shape.
Tensor multiply_batch(const Sparse& a, const Tensor& dense, bool flips) {
  const auto multiply = [&](const Tensor& flat) {
    const Tensor out =
        call::spmm(a.values, a.indices, a.format.encode(), flips ? flat.mT() : flat, flips);
    return flips ? out.mT() : out;
  };
  if (flips && a.format.matrices() == 1) {  // All rows of the batch are one matrix.
    SymDimVector shape(dense.sym_sizes());
    shape.back() = a.format.rows();
    return multiply(dense.flatten(0, -2).unsqueeze(0)).view_symint(shape);
  }
  // The operator cycles through a's matrices, so the dimensions that repeat them must come first.
  const int64_t batch_dims = dense.dim() - 2;
  const IntArrayRef own = a.format.batch_shape();
  DimVector order;
  for (const bool repeats : {true, false}) {
    for (int64_t dim = 0; dim < batch_dims; ++dim) {
      const int64_t own_dim = dim - (batch_dims - std::ssize(own));
      if ((own_dim < 0 || own[own_dim] == 1) == repeats) {
        order.push_back(dim);
      }
    }
  }
  DimVector places(order);
  std::sort(places.begin(), places.end());
  const Tensor ordered = order == places ? dense : dense.movedim(order, places);
  Tensor out = multiply(with_flat_batch(ordered));
  if (batch_dims != 1) {
    out = out.view_symint(with_matrix(batch_of(ordered), out.sym_size(1), out.sym_size(2)));
  }
  return order == places ? out : out.movedim(places, order).contiguous();
}

}  // namespace

Tensor multiplied(const Sparse& sparse, const Tensor& dense, bool sparse_is_left) {
  check_strided("the other operand", dense, sparse.values);
  const auto shapes = [&] {
    return sparse_is_left ? c10::str(IntArrayRef(sparse.format.shape), " and ", dense.sym_sizes())
                          : c10::str(dense.sym_sizes(), " and ", IntArrayRef(sparse.format.shape));
  };
  SPARSE_CHECK(sparse.format.dim() > 0 && dense.dim() > 0,
               "expected a and b with at least one dimension, got shapes ", shapes());
  const bool sparse_is_vector = sparse.format.dim() == 1;
  const int64_t sparse_dim =
      sparse_is_left ? -2 : -1;  // Where each operand's free dimension ends up.
  const int64_t dense_dim = sparse_is_left ? -1 : -2;
  const Tensor matrices = dense.dim() == 1 ? dense.unsqueeze(dense_dim) : dense;
  Sparse a = as_matrices(sparse, !sparse_is_left);
  if (!sparse_is_left && !sparse_is_vector) {
    a = a.transposed();
  }
  SPARSE_CHECK(matrices.sym_size(sparse_dim) == a.format.columns(),
               "expected a and b with equal inner sizes, got shapes ", shapes());
  const auto batch =
      broadcast(c10::fromIntArrayRefSlow(a.format.batch_shape()), batch_of(matrices));
  SPARSE_CHECK(batch.has_value(), "expected a and b whose batches broadcast, got shapes ",
               shapes());
  const Tensor out = multiply_batch(a, expanded_to(matrices, *batch), !sparse_is_left);
  if (sparse_is_vector && dense.dim() == 1) {
    return out.squeeze();
  }
  return sparse_is_vector   ? out.squeeze(sparse_dim)
         : dense.dim() == 1 ? out.squeeze(dense_dim)
                            : out;
}

Sparse sampled_product(const Tensor& x, const Tensor& y, const Sparse& mask,
                       const at::Scalar& scale, const at::Scalar& fill) {
  check_strided("x", x, mask.values);
  check_strided("y", y, mask.values);
  const IntArrayRef shape = mask.format.shape;
  SPARSE_CHECK(x.dim() >= 2 && y.dim() >= 2 && shape.size() >= 2 &&
                   x.sym_size(-1) == y.sym_size(-2) && x.sym_size(-2) == shape[shape.size() - 2] &&
                   y.sym_size(-1) == shape.back(),
               "expected x, y and mask of shapes (..., m, k), (..., k, n) and (..., m, n), got ",
               x.sym_sizes(), ", ", y.sym_sizes(), " and ", shape);
  auto batch = broadcast(batch_of(x), batch_of(y));
  batch =
      batch ? broadcast(*batch, c10::fromIntArrayRefSlow(shape.slice(0, shape.size() - 2))) : batch;
  SPARSE_CHECK(batch.has_value(), "expected x, y and mask whose batches broadcast, got shapes ",
               x.sym_sizes(), ", ", y.sym_sizes(), " and ", shape);

  const Sparse pattern =
      expanded(as_matrices(mask.with_values(mask.values.detach()), /*prefers_columns=*/false),
               concrete(*batch));
  const bool is_bool = mask.values.scalar_type() == at::kBool;
  const Sparse result = pattern.with_values(
      call::sddmm(with_flat_batch(expanded_to(x, *batch)), with_flat_batch(expanded_to(y, *batch)),
                  pattern.indices, pattern.format.encode(),
                  is_bool ? std::optional(pattern.values) : std::nullopt, scale, fill));
  Format format = mask.format;
  format.shape = pattern.format.shape;
  format.coalesced = true;
  return format == result.format ? result : rearranged(result, format.check());
}

}  // namespace sparse_ext
