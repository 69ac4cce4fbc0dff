// The two products, which are each other's gradients. Under autocast they run in the lower
// precision.
#include <ATen/ops/where.h>
#include <ATen/ops/zeros_like.h>

#include "autograd/rules.h"
#include "ops/allocator.h"

namespace sparse_ext {
namespace {

using at::Scalar;

// Gradients take the memory order of their operand, so that a view's backward copies nothing.
bool is_column_major(const Tensor& matrices) {
  return TORCH_GUARD_OR_FALSE(matrices.sym_stride(-2).sym_eq(1)) &&
         TORCH_GUARD_OR_FALSE(matrices.sym_stride(-1).sym_gt(1));
}

// The batch in which to compute the gradient of an operand with the batch `own`. The operator sums
// over the pattern's matrices, and autograd over whatever else of `full` the operand lacks.
SymDimVector gradient_batch(const SymFormat& format, SymIntArrayRef own, SymIntArrayRef full) {
  SymDimVector batch(full);
  const SymDimVector matrices = with_rank(format.batch_shape(), full.size());
  for (size_t dim = 0; dim < full.size(); ++dim) {
    if (matrices[dim] != 1) {
      batch[dim] = own[dim];
    }
  }
  return batch;
}

// scale * (conj(A)^T @ dense)
Tensor adjoint_product(const Tensor& values, const Saved& saved, const Tensor& dense,
                       SymIntArrayRef batch, const Scalar& scale, bool column_major_out) {
  const SymFormat format = format_of(saved);
  return call::multiply(format.is_blocked() ? values.mH() : values.conj(), saved.indices,
                        format.transposed().encode(), dense, batch, scale, column_major_out, {});
}

// The masked product takes no packed indices.
Tensors with_unpacked_plain(const Saved& saved, const Tensor& values) {
  Tensors indices(saved.indices.begin(), saved.indices.end());
  if (has_packed_plain(indices)) {
    const SymFormat format = format_of(saved);
    indices[1] = call::unpack(without_offs(indices), format.encode(),
                              values.sym_size(format.is_blocked() ? -3 : -1));
  }
  return indices;
}

// The adjoint of bias_by_column.
Tensor bias_gradient(const Tensor& grad, SymIntArrayRef shape, const Tensor& offs) {
  if (!offs.defined()) {
    return grad.sum_to_size_symint(joined(shape, {1})).squeeze(-1);
  }
  const Tensor bounds =
      at::cat({offs.new_zeros({1}), offs, offs.new_full({1}, Scalar(grad.sym_size(-1)))});
  const Tensor columns =
      (grad.dim() == 3 ? grad[0] : grad.sum_to_size_symint(grad.sym_sizes().slice(grad.dim() - 2)))
          .mT();
  return call::sum_lines(columns, bounds, std::nullopt).slice(0, 0, -1).reshape_symint(shape);
}

Gradients multiply_vjp(const Tensor& grad, const Saved& saved) {
  enum { kFormat, kScale, kCopies, kDenseBatch, kDenseIsColumnMajor, kBiasShape };
  const auto& [tensors, indices, constants, needs] = saved;
  const Scalar scale = constants[kScale].toScalar().conj();
  Gradients out(3);
  if (needs[0]) {
    out[0] = call::sample(grad, tensors[1].mH(), with_unpacked_plain(saved, tensors[0]),
                          constants[kFormat].toSymIntVector(), constants[kCopies].toSymIntVector(),
                          std::nullopt, scale, 0);
  }
  if (needs[1]) {
    out[1] = adjoint_product(tensors[0], saved, grad, constants[kDenseBatch].toSymIntVector(),
                             scale, constants[kDenseIsColumnMajor].toBool());
  }
  if (needs[2]) {
    out[2] = bias_gradient(grad, constants[kBiasShape].toSymIntVector(), offs_in(indices));
  }
  return out;
}

Tensor multiply(const Tensor& values, TensorList indices, SymIntArrayRef code, const Tensor& dense,
                SymIntArrayRef batch, const Scalar& scale, bool column_major_out,
                const OptionalTensor& given_bias) {
  const Tensor out = below_autograd(call::multiply, values, indices, code, dense, batch, scale,
                                    column_major_out, given_bias);
  const Tensor bias = given_bias.value_or(Tensor());
  const auto backward = [&] {
    const SymFormat format = SymFormat::decode(code);
    const SymIntArrayRef copies = values.sym_sizes().slice(0, batch.size() - format.batch_dim());
    const SymDimVector dense_batch = gradient_batch(format, batch_of(dense.sym_sizes()), batch);
    return Backward{"SparseMatmulBackward",
                    multiply_vjp,
                    {values, values.requires_grad() ? dense : Tensor()},
                    Tensors(indices),
                    {code, scale, copies, SymIntArrayRef(dense_batch), is_column_major(dense),
                     bias.defined() ? bias.sym_sizes() : SymIntArrayRef()}};
  };
  differentiate(out, {values, dense, bias}, backward, [&](TensorList primals, TensorList tangents) {
    const auto product = [&](const Tensor& a, const Tensor& b) {
      return call::multiply(a, indices, code, b, batch, scale, column_major_out, {});
    };
    const Tensor tangent = tangents[0].defined() || tangents[1].defined()
                               ? bilinear_jvp(primals, tangents, product)
                               : at::zeros_like(out);
    return tangents[2].defined()
               ? tangent + bias_by_column(tangents[2], offs_in(indices), out.sym_size(-1))
               : tangent;
  });
  return out;
}

Tensor mapped_multiply(const Tensor& values, TensorList indices, SymIntArrayRef code,
                       const Tensor& dense, SymIntArrayRef batch, const Scalar& scale,
                       bool column_major_out, const OptionalTensor& bias) {
  if (bias && bias->defined()) {
    return mapped_multiply(values, indices, code, dense, batch, scale, column_major_out, {}) +
           bias_by_column(*bias, offs_in(indices), dense.sym_size(-1));
  }
  const Mapping mapping({values, dense}, indices);
  if (!mapping) {
    return call::multiply(values, indices, code, dense, batch, scale, column_major_out, {});
  }
  return mapping.wrap(call::multiply(mapping.first(values), indices, code, mapping.first(dense),
                                     joined({mapping.size()}, batch), scale, column_major_out, {}),
                      0);
}

// A gradient as large as attention's scores costs more in page faults than in arithmetic, unless it
// goes on huge pages as an operator's result does.
Tensor kept_gradient(const Tensor& grad, const Tensor& keep) {
  if (!grad.is_cpu() || !internals::is_constant(grad) || !internals::is_constant(keep) ||
      !grad.is_contiguous() || grad.sizes() != keep.sizes()) {
    return kept(grad, keep);
  }
  Tensor out = empty_on_cpu(grad.sizes(), grad.scalar_type());
  return at::where_out(out, keep, grad, grad.new_zeros({}));
}

Gradients sample_vjp(const Tensor& given, const Saved& saved) {
  enum { kFormat, kScale, kCopies };
  const auto& [tensors, indices, constants, needs] = saved;
  const Tensor& x = tensors[0];
  const Tensor& y = tensors[1];
  const Tensor grad = tensors[2].defined() ? kept_gradient(given, tensors[2]) : given;
  const Scalar scale = constants[kScale].toScalar().conj();
  const SymFormat format = format_of(saved);
  const SymDimVector full =
      *broadcast(*broadcast(batch_of(x.sym_sizes()), batch_of(y.sym_sizes())),
                 joined(constants[kCopies].toSymIntVector(), format.batch_shape()));
  Gradients out(2);
  if (needs[0]) {
    out[0] = call::multiply(grad, indices, format.encode(), y.mH(),
                            gradient_batch(format, batch_of(x.sym_sizes()), full), scale,
                            is_column_major(x), {});
  }
  if (needs[1]) {
    out[1] = adjoint_product(grad, saved, x, gradient_batch(format, batch_of(y.sym_sizes()), full),
                             scale.conj(), is_column_major(y.mT()))
                 .mH();
  }
  return out;
}

Tensor sample(const Tensor& x, const Tensor& y, TensorList indices, SymIntArrayRef code,
              SymIntArrayRef copies, const OptionalTensor& keep, const Scalar& scale,
              const Scalar& fill) {
  const Tensor out = below_autograd(call::sample, x, y, indices, code, copies, keep, scale, fill);
  const auto backward = [&] {
    return Backward{"MaskedMatmulBackward",
                    sample_vjp,
                    {x, y, keep.value_or(Tensor())},
                    Tensors(indices),
                    {code, scale, copies}};
  };
  differentiate(out, {x, y}, backward, [&](TensorList primals, TensorList tangents) {
    return bilinear_jvp(primals, tangents, [&](const Tensor& a, const Tensor& b) {
      return call::sample(a, b, indices, code, copies, keep, scale, 0);
    });
  });
  return out;
}

Tensor mapped_sample(const Tensor& x, const Tensor& y, TensorList indices, SymIntArrayRef code,
                     SymIntArrayRef copies, const OptionalTensor& keep, const Scalar& scale,
                     const Scalar& fill) {
  const bool has_keep = keep && keep->defined();
  const Mapping mapping({x, y, has_keep ? *keep : x}, indices);
  if (!mapping) {
    return call::sample(x, y, indices, code, copies, keep, scale, fill);
  }
  return mapping.wrap(call::sample(mapping.first(x), mapping.first(y), indices, code,
                                   joined({mapping.size()}, copies),
                                   has_keep ? mapping.first(*keep) : keep, scale, fill),
                      0);
}

template <c10::DeviceType kDevice>
struct Autocast {
  static Tensor lowered(const Tensor& operand) {
    const auto cast = [](const Tensor& tensor) {
      return internals::autocast_lowered(tensor, kDevice);
    };
    // A cast would copy out what is broadcast. Autograd needs that copy's gradient in any case.
    Tensor distinct = operand;
    for (int64_t dim = 0; dim < operand.dim() && !internals::has_derivative(operand); ++dim) {
      if (TORCH_GUARD_OR_FALSE(operand.sym_stride(dim).sym_eq(0) &
                               operand.sym_size(dim).sym_gt(1))) {
        distinct = distinct.narrow(dim, 0, 1);
      }
    }
    return distinct.is_same(operand) ? cast(operand)
                                     : cast(distinct).expand_symint(operand.sym_sizes());
  }

  static Tensor multiply(const Tensor& values, TensorList indices, SymIntArrayRef code,
                         const Tensor& dense, SymIntArrayRef batch, const Scalar& scale,
                         bool column_major_out, const OptionalTensor& bias) {
    const internals::WithoutAutocast without_autocast;
    return call::multiply(lowered(values), indices, code, lowered(dense), batch, scale,
                          column_major_out, bias && bias->defined() ? lowered(*bias) : bias);
  }

  static Tensor sample(const Tensor& x, const Tensor& y, TensorList indices, SymIntArrayRef code,
                       SymIntArrayRef copies, const OptionalTensor& keep, const Scalar& scale,
                       const Scalar& fill) {
    const internals::WithoutAutocast without_autocast;
    return call::sample(lowered(x), lowered(y), indices, code, copies, keep, scale, fill);
  }

  static void install(torch::Library& m) {
    m.impl("_multiply", internals::autocast_key(kDevice), multiply);
    m.impl("_sample", internals::autocast_key(kDevice), sample);
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(sparse_ext, m) {
  define_rules(m, "_multiply", multiply, mapped_multiply);
  define_rules(m, "_sample", sample, mapped_sample);
  Autocast<c10::kCPU>::install(m);
  Autocast<c10::kCUDA>::install(m);
}

}  // namespace sparse_ext
