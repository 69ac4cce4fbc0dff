// What SparseLinear computes. Its plain indices may be packed.
#include "native/front.h"
#include "ops/dispatch.h"

namespace sparse_ext {
namespace {

using Optional = std::optional<Tensor>;

Tensor by_experts(const Sparse& weight, const Tensor& x, const Optional& bias, const Tensor& offs) {
  check_strided("x", x, weight.values);
  check_strided("offs", offs, weight.values);
  const SymIntArrayRef shape = weight.format.sizes();
  SPARSE_CHECK(shape.size() == 3 && weight.format.dense_dim == 0 && x.dim() == 2 &&
                   offs.dim() == 1 && x.sym_size(1) == shape[2] && offs.sym_size(0) == shape[0],
               "expected a weight, x and offs of shapes (experts, out, in), (tokens, in) and "
               "(experts,), got ",
               shape, ", ", x.sym_sizes(), " and ", offs.sym_sizes());
  return call::multiply(weight.values, {weight.indices[0], weight.indices[1], offs},
                        weight.format.encode(), x.mT().unsqueeze(0), {1}, 1,
                        /*column_major_out=*/true, bias)
      .squeeze(0)
      .mT();
}

Tensor linear(const Sparse& weight, const Tensor& x, const Optional& bias, const Optional& offs) {
  if (Tensor out = offs ? Tensor() : plain_product(weight, x, bias.value_or(Tensor()));
      out.defined()) {
    return out;
  }
  // The views on the way would be much of a small call's time if autograd tracked them.
  std::optional<internals::BelowAutograd> untracked;
  if (internals::is_constant(x) && internals::is_constant(weight.values) &&
      (!bias || internals::is_constant(*bias))) {
    untracked.emplace();
  }
  const auto product = [&](const Optional& fused) {
    return offs ? by_experts(weight, x, fused, *offs)
                : product_with_bias(weight.transposed(), x, false, fused);
  };
  if (!bias || (bias->sym_sizes() == weight.format.sizes().slice(0, weight.format.dim() - 1) &&
                bias->scalar_type() == weight.values.scalar_type())) {
    return product(bias);
  }
  const Tensor out = product(std::nullopt);  // The caller has put in another bias.
  const Tensor shift = bias->dim() < 2 || x.dim() < 2 ? *bias
                       : offs ? bias_by_column(*bias, *offs, x.sym_size(0)).mT()
                              : bias->unsqueeze(-2);
  return out.add(shift.to(out.scalar_type()));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(sparse_ext, m) {
  define(
      m,
      ragged_schema<Tensor>("linear", kRaggedArguments,
                            "Tensor x, Tensor? bias, Tensor? offs=None"),
      [](const Tensor& compressed, const Tensor& plain, const Tensor& values, SymIntArrayRef shape,
         Layout layout, const Tensor& x, const Optional& bias, const Optional& offs) {
        const OperatorName scope("linear");
        return linear(ragged(compressed, plain, values, shape, layout, /*may_be_packed=*/true), x,
                      bias, offs);
      },
      {at::Tag::pt2_compliant_tag});
}

}  // namespace sparse_ext
