// Fused attention has a first derivative of its own. For any other, the composed operators serve.
#include <ATen/core/dispatch/Dispatcher.h>

#include "autograd/rules.h"

namespace sparse_ext {
namespace {

Gradients attention_vjp(const Tensor& grad, const Saved& saved) {
  enum { kOut, kLogSums, kKeep, kSeed, kOperands };
  enum { kFormat, kScale, kIsCausal, kDropout };
  const auto& [tensors, indices, constants, needs] = saved;
  const TensorList operands = TensorList(tensors).slice(kOperands);
  const std::vector<SymInt> format = constants[kFormat].toSymIntVector();
  const double scale = constants[kScale].toDouble();
  const double dropout_p = constants[kDropout].toDouble();
  const bool is_causal = constants[kIsCausal].toBool();
  if (at::GradMode::is_enabled() || internals::is_transformed(grad)) {
    static const auto composed =
        c10::Dispatcher::singleton()
            .findSchemaOrThrow("sparse_ext::_composed_attention_backward", "")
            .typed<Gradients(const Tensor&, TensorList, const Tensor&, TensorList, SymIntArrayRef,
                             double, bool, double, const OptionalTensor&)>();
    return composed.call(grad, operands, tensors[kKeep], indices, format, scale, is_causal,
                         dropout_p, if_defined(tensors[kSeed]));
  }
  int64_t wanted = 0;
  for (size_t i = 0; i < operands.size(); ++i) {
    wanted |= needs[i] ? 1 << i : 0;
  }
  const auto [of_q, of_k, of_v, of_bias] = call::attention_backward(
      grad, tensors[kOut], tensors[kLogSums], operands, tensors[kKeep], indices, format, scale,
      is_causal, dropout_p, if_defined(tensors[kSeed]), wanted);
  Gradients grads{of_q, of_k, of_v, of_bias};
  grads.resize(operands.size());
  for (size_t i = 0; i < operands.size(); ++i) {
    grads[i] = needs[i] ? grads[i] : Tensor();
  }
  return grads;
}

std::tuple<Tensor, Tensor> attention(TensorList operands, const Tensor& keep, TensorList indices,
                                     SymIntArrayRef code, double scale, bool is_causal,
                                     double dropout_p, const OptionalTensor& seed) {
  const auto results = below_autograd(call::attention, operands, keep, indices, code, scale,
                                      is_causal, dropout_p, seed);
  const auto backward = [&] {
    Tensors saved{std::get<0>(results), std::get<1>(results), keep, seed.value_or(Tensor())};
    saved.append(operands.begin(), operands.end());
    return Backward{"SparseAttentionBackward",
                    attention_vjp,
                    saved,
                    Tensors(indices),
                    {code, scale, is_causal, dropout_p}};
  };
  differentiate(std::get<0>(results), operands, backward, [](TensorList, TensorList) -> Tensor {
    SPARSE_CHECK(false, "a traced attention has no forward mode");
  });
  return results;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(sparse_ext, m) {
  m.impl("_attention", c10::DispatchKey::Autograd, attention);
  define_as_constant(m, {"_attention_backward", "_dropout_keep"});
}

}  // namespace sparse_ext
