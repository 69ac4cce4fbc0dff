// What the rules of solves and of eigenpairs share.
#pragma once

#include "autograd/rules.h"

namespace sparse_ext {

// The matrices of a linear-algebra operator, but for their values.
struct SquarePattern {
  Tensors indices;
  SymFormat format;

  static SquarePattern of(const Saved& saved) {
    return {{saved.indices[0], saved.indices[1]}, format_of(saved)};
  }

  // A @ x, or A^H @ x.
  Tensor times(const Tensor& values, const Tensor& x, bool adjoint = false) const {
    return call::multiply(adjoint ? values.conj() : values, indices,
                          (adjoint ? format.transposed() : format).encode(), x,
                          format.batch_shape(), 1, /*column_major_out=*/false, {});
  }

  // scale * x @ y^H at the entries.
  Tensor outer(const Tensor& x, const Tensor& y, double scale) const {
    return call::sample(x, y.mH(), indices, format.encode(), {}, std::nullopt, scale, 0);
  }

  // With a new first batch dimension, for the items of a vmap.
  static SquarePattern repeated(TensorList indices, SymIntArrayRef code, const SymInt& copies) {
    const SymFormat format = SymFormat::decode(code);
    const Tensor& plain = indices[1];
    return {{repeated_offsets(indices[0].to(at::kLong), plain.sym_size(0), copies),
             plain.to(at::kLong).repeat_symint({copies})},
            format.with_batch(joined({copies}, format.batch_shape()))};
  }
};

// With the mapped dimension first, and at its full size.
inline Tensor for_each_item(const Mapping& mapping, const Tensor& tensor) {
  const Tensor first = mapping.first(tensor);
  return first.expand_symint(joined({mapping.size()}, first.sym_sizes().slice(1)));
}

}  // namespace sparse_ext
