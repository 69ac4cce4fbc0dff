// Softmax over rows, and the two operators that its derivatives need.
#include "autograd/rules.h"

namespace sparse_ext {
namespace {

// Half types are widened, so that a sum of several terms is rounded once.
class Rows {
 public:
  Rows(const Tensor& output, const Tensor& compressed)
      : dtype_(output.scalar_type()), compressed_(compressed), output(wide(output)) {}

  Tensor wide(const Tensor& values) const {
    return values.to(c10::promoteTypes(dtype_, at::kFloat));
  }
  Tensor rounded(const Tensor& values) const { return values.to(dtype_); }
  Tensor dot(const Tensor& a, const Tensor& b) const { return call::row_sum(a * b, compressed_); }

 private:
  at::ScalarType dtype_;
  const Tensor& compressed_;

 public:
  const Tensor output;
};

// Its Jacobian is symmetric, so one operator is both the vjp and the jvp.
Tensor row_softmax(const Tensor& values, const Tensor& compressed) {
  const Tensor out = below_autograd(call::row_softmax, values, compressed);
  const auto vjp = [](const Tensor& grad, const Saved& saved) -> Gradients {
    return {call::row_softmax_backward(grad, saved.tensors[0], saved.indices[0])};
  };
  differentiate(
      out, values,
      [&] {
        return Backward{"SparseSoftmaxBackward", vjp, {out}, {compressed}};
      },
      [&](TensorList, TensorList tangents) {
        return call::row_softmax_backward(tangents[0], out, compressed);
      });
  return out;
}

Tensor row_softmax_backward(const Tensor& grad, const Tensor& output, const Tensor& compressed) {
  const Tensor out = below_autograd(call::row_softmax_backward, grad, output, compressed);
  const auto vjp = [](const Tensor& given, const Saved& saved) -> Gradients {
    const Rows rows(saved.tensors[1], saved.indices[0]);
    const Tensor outer = rows.wide(given);
    const Tensor inner = rows.wide(saved.tensors[0]);
    return {call::row_softmax_backward(given, saved.tensors[1], saved.indices[0]),
            rows.rounded(outer * (inner - rows.dot(inner, rows.output)) -
                         inner * rows.dot(outer, rows.output))};
  };
  const auto jvp = [&](TensorList primals, TensorList tangents) {
    if (!tangents[1].defined()) {
      return call::row_softmax_backward(tangents[0], primals[1], compressed);
    }
    const Rows rows(primals[1], compressed);
    const Tensor inner = rows.wide(primals[0]);
    const Tensor step = rows.wide(tangents[1]);
    const Tensor sum =
        step * (inner - rows.dot(inner, rows.output)) - rows.output * rows.dot(inner, step);
    return rows.rounded(
        tangents[0].defined()
            ? sum + call::row_softmax_backward(rows.wide(tangents[0]), rows.output, compressed)
            : sum);
  };
  differentiate(
      out, {grad, output},
      [&] {
        return Backward{"SparseSoftmaxBackwardBackward", vjp, {grad, output}, {compressed}};
      },
      jvp);
  return out;
}

Tensor row_sum(const Tensor& values, const Tensor& compressed) {
  const Tensor out = below_autograd(call::row_sum, values, compressed);
  const auto vjp = [](const Tensor& grad, const Saved& saved) -> Gradients {
    return {call::row_sum(grad, saved.indices[0])};
  };
  differentiate(
      out, values,
      [&] {
        return Backward{"RowSumBackward", vjp, {}, {compressed}};
      },
      [&](TensorList, TensorList tangents) { return call::row_sum(tangents[0], compressed); });
  return out;
}

// The mapped dimension joins `outer`.
template <class Operator>
Tensor mapped_rows(const Tensor& a, const Tensor& b, const Tensor& compressed, Operator run) {
  const Mapping mapping({a, b}, compressed);
  if (!mapping) {
    return run(a, b);
  }
  SymDimVector shape = joined({mapping.size()}, a.sym_sizes());
  const auto flat = [&](const Tensor& values) {
    return mapping.first(values).expand_symint(shape).movedim(0, 1).flatten(1, 2);
  };
  const Tensor first = flat(a);
  const Tensor out = run(first, b.is_same(a) ? first : flat(b));
  std::swap(shape[0], shape[1]);
  return mapping.wrap(out.reshape_symint(shape), 1);
}

template <auto& kOperator>
Tensor mapped_unary(const Tensor& values, const Tensor& compressed) {
  return mapped_rows(values, values, compressed,
                     [&](const Tensor& a, const Tensor&) { return kOperator(a, compressed); });
}

Tensor mapped_backward(const Tensor& grad, const Tensor& output, const Tensor& compressed) {
  return mapped_rows(grad, output, compressed, [&](const Tensor& a, const Tensor& b) {
    return call::row_softmax_backward(a, b, compressed);
  });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(sparse_ext, m) {
  define_rules(m, "_row_softmax", row_softmax, mapped_unary<call::row_softmax>);
  define_rules(m, "_row_softmax_backward", row_softmax_backward, mapped_backward);
  define_rules(m, "_row_sum", row_sum, mapped_unary<call::row_sum>);
}

}  // namespace sparse_ext
