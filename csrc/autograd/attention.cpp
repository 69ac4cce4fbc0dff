// Fused attention has a first derivative of its own. For any other, the composed operators serve.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/zeros_like.h>

#include "autograd/rules.h"

namespace sparse_ext {
namespace {

// What is added to all scores of a row acts only through the log sum, and against the sink. So its
// gradient and the sink's follow from the results.
struct RowGradients {
  RowGradients(const Tensor& grad, const Tensor& of_log_sums, const Tensor& out,
               const Tensor& log_sums, const Tensor& sinks) {
    of_shifts = of_log_sums.defined() ? of_log_sums.masked_fill(log_sums.isposinf(), 0)
                                      : at::zeros_like(log_sums);
    if (sinks.defined()) {
      const Tensor deltas = (grad.to(log_sums.dtype()) * out).sum(-1) - of_shifts;
      const Tensor terms = (sinks.unsqueeze(-1) - log_sums).exp() * deltas;
      of_shifts = of_shifts + terms;
      of_sinks = -terms.sum(-1);
    }
  }

  Tensor of_shifts;
  Tensor of_sinks;
};

// The inputs are the operands, and then the sinks.
Gradients attention_vjp(const Tensor& given, const Saved& saved) {
  enum { kOut, kLogSums, kKeep, kSeed, kSinks, kOperands };
  enum { kFormat, kScale, kIsCausal, kDropout, kSoftcap };
  const auto& [tensors, indices, constants, needs] = saved;
  const TensorList operands = TensorList(tensors).slice(kOperands, needs.size() - 1);
  const Tensor& of_log_sums = tensors.back();
  const Tensor grad = given.defined() ? given : at::zeros_like(tensors[kOut]);
  const std::vector<SymInt> format = constants[kFormat].toSymIntVector();
  const double scale = constants[kScale].toDouble();
  const double dropout_p = constants[kDropout].toDouble();
  const double softcap = constants[kSoftcap].toDouble();
  const bool is_causal = constants[kIsCausal].toBool();
  if (at::GradMode::is_enabled() || internals::is_transformed(grad) ||
      (of_log_sums.defined() && internals::is_transformed(of_log_sums))) {
    static const auto composed =
        c10::Dispatcher::singleton()
            .findSchemaOrThrow("sparse_ext::_composed_attention_backward", "")
            .typed<Gradients(const Tensor&, TensorList, const Tensor&, TensorList, SymIntArrayRef,
                             double, bool, double, const OptionalTensor&, double,
                             const OptionalTensor&, const OptionalTensor&)>();
    Gradients grads = composed.call(grad, operands, tensors[kKeep], indices, format, scale,
                                    is_causal, dropout_p, if_defined(tensors[kSeed]), softcap,
                                    if_defined(tensors[kSinks]), if_defined(of_log_sums));
    grads.resize(needs.size());
    return grads;
  }
  int64_t wanted = 0;
  for (size_t i = 0; i < operands.size(); ++i) {
    wanted |= needs[i] ? 1 << i : 0;
  }
  const auto [of_q, of_k, of_v, of_bias] = call::attention_backward(
      grad, tensors[kOut], tensors[kLogSums], operands, tensors[kKeep], indices, format, scale,
      is_causal, dropout_p, if_defined(tensors[kSeed]), wanted, softcap, if_defined(of_log_sums));
  Gradients grads{of_q, of_k, of_v, of_bias};
  grads.resize(needs.size());
  const bool shifts_rows = operands.size() > 3 && needs[3] && operands[3].sym_size(-1) == 1;
  if (shifts_rows || needs.back()) {
    const RowGradients rows(grad, of_log_sums, tensors[kOut], tensors[kLogSums], tensors[kSinks]);
    grads[3] = shifts_rows ? rows.of_shifts.unsqueeze(-1) : grads[3];
    grads.back() = rows.of_sinks;
  }
  for (size_t i = 0; i < needs.size(); ++i) {
    grads[i] = needs[i] ? grads[i] : Tensor();
  }
  return grads;
}

std::tuple<Tensor, Tensor> attention(TensorList operands, const Tensor& keep, TensorList indices,
                                     SymIntArrayRef code, double scale, bool is_causal,
                                     double dropout_p, const OptionalTensor& seed, double softcap,
                                     const OptionalTensor& sinks) {
  const auto results = below_autograd(call::attention, operands, keep, indices, code, scale,
                                      is_causal, dropout_p, seed, softcap, sinks);
  const auto backward = [&] {
    Tensors saved{std::get<0>(results), std::get<1>(results), keep, seed.value_or(Tensor()),
                  sinks.value_or(Tensor())};
    saved.append(operands.begin(), operands.end());
    return Backward{.name = "SparseAttentionBackward",
                    .vjp = attention_vjp,
                    .tensors = saved,
                    .indices = Tensors(indices),
                    .constants = {code, scale, is_causal, dropout_p, softcap},
                    .second_result = std::get<1>(results)};
  };
  Tensors inputs(operands);
  inputs.push_back(sinks.value_or(Tensor()));
  differentiate(std::get<0>(results), inputs, backward, [](TensorList, TensorList) -> Tensor {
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
