// The diagonals and triangles of matrices.
#include "common/value_rows.h"
#include "native/entries.h"
#include "native/front.h"
#include "ops/dispatch.h"

namespace sparse_ext {
namespace {

Sparse with_sparse_matrices(const Sparse& input) {
  const SymFormat& format = input.format;
  SPARSE_CHECK(format.dim() >= 2, "expected at least 2 dimensions, got shape ", format.sizes());
  SymFormat to = format;
  to.dense_dim = format.dim() - 2;
  return format.sparse_dim() >= 2 ? input : rearranged(input, to);
}

// Strides that give a place's column minus its row, for steps of this size.
SymDimVector toward_the_right(const SymFormat& format, int64_t height = 1, int64_t width = 1) {
  return joined(SymDimVector(format.batch_dim(), 0), {-height, width});
}

// Beyond the matrix all diagonals are alike, and this keeps sums with one from overflowing.
SymInt within_matrix(int64_t offset, const SymFormat& format) {
  constexpr int64_t kFar = int64_t{1} << 61;
  return SymInt(std::clamp(offset, -kFar, kFar)).min(format.columns()).max(-format.rows());
}

}  // namespace

Sparse diagonal_matrices(const Tensor& v, int64_t offset) {
  check_strided("v", v);
  SPARSE_CHECK(v.dim() > 0, "expected v with at least one dimension, got a scalar");
  SPARSE_CHECK(offset > -INT32_MAX && offset < INT32_MAX, "expected an offset of 32 bits, got ",
               offset);
  const SymInt length = v.sym_size(-1);
  const SymInt side = length + std::abs(offset);
  const SymFormat format{Layout::SparseCsr,
                         joined(v.sym_sizes().slice(0, v.dim() - 1), {side, side})};
  const Tensor like = v.new_empty({0}, at::kLong);
  const Tensor within = multiples_of(1, side, like)
                            .add_(std::min<int64_t>(offset, 0) + 1)
                            .clamp_(0, at::Scalar(length));
  const Tensor ends = multiples_of(1, format.check().matrices(), like)
                          .mul_(at::Scalar(length))
                          .unsqueeze(1)
                          .add(within);
  const Tensor plain = multiples_of(1, length, like).add_(std::max<int64_t>(offset, 0));
  return {v.flatten(),
          {at::cat({multiples_of(1, 1, like), ends.flatten()}),
           plain.repeat_symint({format.matrices()})},
          format,
          length.maybe_as_int()};
}

Tensor diagonal_of(const Sparse& original, int64_t given_offset) {
  const Sparse input = with_sparse_matrices(original);
  const SymFormat& format = input.format;
  const SymInt offset = within_matrix(given_offset, format);
  const SymInt first_row = given_offset < 0 ? -offset : 0;
  const SymInt first_column = given_offset < 0 ? 0 : offset;
  const SymInt length = (format.rows() - first_row).min(format.columns() - first_column);
  const SymDimVector shape = joined(format.batch_shape(), {length});
  Tensor rows;
  if (format.is_coo() || format.is_blocked() || is_hypersparse(product(shape), input.nse())) {
    SymDimVector strides = joined(broadcast_strides(shape), {0});
    strides[format.batch_dim()] = 1;
    const Tensor is_off = cell_positions(input, toward_the_right(format)).ne(at::Scalar(offset));
    const Tensor places = cell_positions(input, strides).sub_(at::Scalar(first_row));
    rows = call::add_at(cell_rows(input), places.masked_fill_(is_off, -1), product(shape));
  } else {
    const Tensor like = input.indices[0].new_empty({0}, at::kLong);
    const SymInt corner = format.is_column_major() ? first_column * format.width() + first_row
                                                   : first_row * format.width() + first_column;
    const Tensor corners = multiples_of(format.lines() * format.width(), format.matrices(), like)
                               .add_(at::Scalar(corner));
    const Tensor positions =
        corners.unsqueeze(1).add(multiples_of(format.width() + 1, length, like));
    rows = rows_at(input.values, call::find(input.indices, format.encode(), positions.flatten()));
  }
  return rows.reshape_symint(joined(shape, format.dense_shape()));
}

Sparse triangle_of(const Sparse& original, int64_t diagonal, bool is_lower) {
  Sparse input = with_sparse_matrices(original);
  if (input.format.is_blocked() && input.values.dtype() != at::kBool) {
    constexpr std::array<int64_t, 2> kElements{1, 1};
    input = converted(input, {.blocksize = IntArrayRef(kElements)});
  }
  const SymFormat& format = input.format;
  const SymInt offset = within_matrix(diagonal, format);
  const auto are_inside = [&](const Tensor& distances, int64_t below, int64_t beyond) {
    return is_lower ? distances.le(at::Scalar(offset + below))
                    : distances.ge(at::Scalar(offset - beyond));
  };
  const Tensor corners =
      entry_positions(input, toward_the_right(format, format.block_rows, format.block_columns));
  const Sparse result =
      filtered(input, are_inside(corners, format.block_rows - 1, format.block_columns - 1));
  if (format.block_rows * format.block_columns == 1) {
    return result;
  }
  const Tensor keep = are_inside(cell_positions(result, toward_the_right(format)), 0, 0);
  return result.with_values(
      kept(result.values, as_rows(keep, result.nse(), format.cells().entry_shape())));
}

Tensor diagonal(const Tensor& s, int64_t offset) {
  return strided_from("diagonal", "s", s, Order::Sorted, diagonal_of, offset);
}

Tensor tril(const Tensor& s, int64_t diagonal) {
  return on_torch_tensor("tril", "s", s, triangle_of, diagonal, true);
}

Tensor triu(const Tensor& s, int64_t diagonal) {
  return on_torch_tensor("triu", "s", s, triangle_of, diagonal, false);
}

Tensor diag(const Tensor& v, int64_t offset) {
  const OperatorName scope("diag");
  return to_torch(diagonal_matrices(v, offset), Sparse{v});
}

TORCH_LIBRARY_FRAGMENT(sparse_ext, m) {
  define(m, "diagonal(Tensor s, int offset=0) -> Tensor", diagonal);
  define(m, "tril(Tensor s, int diagonal=0) -> Tensor", tril);
  define(m, "triu(Tensor s, int diagonal=0) -> Tensor", triu);
  define(m, "diag(Tensor v, int offset=0) -> Tensor", diag);
  define_ragged(m, "diagonal", "int offset", diagonal_of);
  define_ragged(m, "triangle", "int diagonal, bool is_lower", triangle_of, in_whole_blocks);
  const auto to_ragged = [](const Tensor& v, int64_t offset) {
    const OperatorName scope("diag");
    return to_python(diagonal_matrices(v, offset));
  };
  define(m, "_ragged.diag(Tensor v, int offset=0) -> " SPARSE_RAGGED_RESULT, to_ragged,
         {at::Tag::pt2_compliant_tag});
}

}  // namespace sparse_ext
