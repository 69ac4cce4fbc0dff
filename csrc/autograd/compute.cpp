// Gradients of the products, which are each other's, and of the row reductions.
#include <ATen/TensorOperators.h>
#include <torch/library.h>

#include "autograd/support.h"

namespace sparse_ext {
namespace {

// conj(A)^T @ dense
Tensor adjoint_product(const Tensor& values, const Saved& saved, const Tensor& dense,
                       bool column_major_out) {
  const Format format = saved.format();
  return call::spmm(format.is_blocked() ? values.mH() : values.conj(), saved.indices(),
                    format.transposed().encode(), dense, column_major_out);
}

// Gradients take the memory order of their operand, so that a view's backward copies nothing.
bool is_column_major(const Tensor& matrices) {
  return TORCH_GUARD_OR_FALSE(matrices.sym_stride(1).sym_eq(1)) &&
         TORCH_GUARD_OR_FALSE(matrices.sym_stride(2).sym_gt(1));
}

// (repeats * matrices, rows, n) to (matrices, rows, repeats * n): a product then sums the repeats.
Tensor with_repeats_as_columns(const Tensor& batch, int64_t matrices) {
  if (batch.sym_size(0) == matrices) {
    return batch;
  }
  const c10::SymInt repeats = batch.sym_size(0) / matrices;
  return batch.reshape_symint({repeats, matrices, batch.sym_size(1), batch.sym_size(2)})
      .permute({1, 2, 0, 3})
      .reshape_symint({matrices, batch.sym_size(1), repeats * batch.sym_size(2)});
}

struct Spmm : Function<Spmm> {
  static Tensor compute(const Tensor& values, const Tensor& dense, const PatternArgument& pattern,
                        bool column_major_out) {
    const Below below;
    return call::spmm(values, pattern.indices, pattern.format, dense, column_major_out);
  }

  static Tensor forward(AutogradContext* ctx, const Tensor& values, const Tensor& dense,
                        const PatternArgument& pattern, bool column_major_out) {
    Tensor out = compute(values, dense, pattern, column_major_out);
    save(ctx, {values, values.requires_grad() ? dense : Tensor()}, pattern);
    ctx->saved_data["column_major"] = is_column_major(dense);
    return out;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const Saved saved(ctx);
    variable_list out(4);
    if (ctx->needs_input_grad(0)) {
      const int64_t matrices = saved.format().matrices();
      out[0] = call::sddmm(with_repeats_as_columns(grads[0], matrices),
                           with_repeats_as_columns(saved[1], matrices).mH(), saved.indices(),
                           saved.code, std::nullopt, 1, 0);
    }
    if (ctx->needs_input_grad(1)) {
      out[1] = adjoint_product(saved[0], saved, grads[0], ctx->saved_data["column_major"].toBool());
    }
    return out;
  }
};

struct Sddmm : Function<Sddmm> {
  struct Options {
    PatternArgument pattern;
    const ops::OptionalTensor& keep;
    at::Scalar scale;
    at::Scalar fill;
  };

  static Tensor compute(const Tensor& x, const Tensor& y, const Options& o) {
    const Below below;
    return call::sddmm(x, y, o.pattern.indices, o.pattern.format, o.keep, o.scale, o.fill);
  }

  static Tensor forward(AutogradContext* ctx, const Tensor& x, const Tensor& y, const Options& o) {
    Tensor out = compute(x, y, o);
    save(ctx, {x, y, o.keep.value_or(Tensor())}, o.pattern);
    ctx->saved_data["scale"] = o.scale.conj();
    return out;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const Saved saved(ctx);
    const Tensor grad = saved[2].defined() ? kept(grads[0], saved[2]) : grads[0];
    const at::Scalar scale = ctx->saved_data["scale"].toScalar();
    // The strided results are usually much smaller than the values, so they take the scale.
    const auto scaled = [&](const Tensor& product) {
      return scale.equal(1) ? product : product * scale;
    };
    variable_list out(3);
    if (ctx->needs_input_grad(0)) {
      out[0] = scaled(
          call::spmm(grad, saved.indices(), saved.code, saved[1].mH(), is_column_major(saved[0])));
    }
    if (ctx->needs_input_grad(1)) {
      out[1] = scaled(adjoint_product(grad, saved, saved[0], is_column_major(saved[1].mT())).mH());
    }
    return out;
  }
};

struct RowSoftmax : Function<RowSoftmax> {
  static Tensor compute(const Tensor& values, const Tensor& compressed) {
    const Below below;
    return call::row_softmax(values, compressed);
  }

  static Tensor forward(AutogradContext* ctx, const Tensor& values, const Tensor& compressed) {
    Tensor out = compute(values, compressed);
    save(ctx, {out, compressed});
    return out;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const Saved saved(ctx);
    return {call::row_softmax_backward(grads[0], saved[0], saved[1]), {}};
  }
};

struct RowSoftmaxBackward : Function<RowSoftmaxBackward> {
  static Tensor compute(const Tensor& grad, const Tensor& output, const Tensor& compressed) {
    const Below below;
    return call::row_softmax_backward(grad, output, compressed);
  }

  static Tensor forward(AutogradContext* ctx, const Tensor& grad, const Tensor& output,
                        const Tensor& compressed) {
    save(ctx, {grad, output, compressed});
    return compute(grad, output, compressed);
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const Saved saved(ctx);
    const Tensor& outer = grads[0];
    const Tensor& grad = saved[0];
    const Tensor& output = saved[1];
    const auto weighted_sum = [&](const Tensor& t) { return call::row_sum(t * output, saved[2]); };
    return {call::row_softmax_backward(outer, output, saved[2]),
            outer * (grad - weighted_sum(grad)) - grad * weighted_sum(outer),
            {}};
  }
};

struct RowSum : Function<RowSum> {
  static Tensor compute(const Tensor& values, const Tensor& compressed) {
    const Below below;
    return call::row_sum(values, compressed);
  }

  static Tensor forward(AutogradContext* ctx, const Tensor& values, const Tensor& compressed) {
    save(ctx, {compressed});
    return compute(values, compressed);
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    return {call::row_sum(grads[0], Saved(ctx)[0]), {}};
  }
};

Tensor spmm(const Tensor& values, at::TensorList indices, IntArrayRef format, const Tensor& dense,
            bool column_major_out) {
  return apply_if<Spmm>(is_tracked(values) || is_tracked(dense), values, dense,
                        PatternArgument{indices, format}, column_major_out);
}

Tensor sddmm(const Tensor& x, const Tensor& y, at::TensorList indices, IntArrayRef format,
             const ops::OptionalTensor& keep, const at::Scalar& scale, const at::Scalar& fill) {
  return apply_if<Sddmm>(is_tracked(x) || is_tracked(y), x, y,
                         Sddmm::Options{{indices, format}, keep, scale, fill});
}

template <class F>
Tensor over_rows(const Tensor& values, const Tensor& compressed) {
  return apply_if<F>(is_tracked(values), values, compressed);
}

Tensor row_softmax_backward(const Tensor& grad, const Tensor& output, const Tensor& compressed) {
  return apply_if<RowSoftmaxBackward>(is_tracked(grad) || is_tracked(output), grad, output,
                                      compressed);
}

}  // namespace

TORCH_LIBRARY_IMPL(sparse_ext, Autograd, m) {
  m.impl("_spmm", spmm);
  m.impl("_sddmm", sddmm);
  m.impl("_row_softmax", over_rows<RowSoftmax>);
  m.impl("_row_softmax_backward", row_softmax_backward);
  m.impl("_row_sum", over_rows<RowSum>);
}

}  // namespace sparse_ext
