#include "native/composed_attention.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/constant_pad_nd.h>

#include "common/value_rows.h"
#include "native/entries.h"
#include "native/front.h"
#include "ops/dispatch.h"

namespace sparse_ext {
namespace {

// All is widened, and the operands are filled up to whole blocks.
class ComposedAttention {
 public:
  ComposedAttention(at::TensorList operands, const Sparse& mask, const AttentionOptions& options,
                    bool wants_log_sums)
      : operands_(operands), scale_(options.scale), batch_(mask.format.batch_shape()) {
    for (const Tensor& operand : operands) {
      batch_ = *broadcast(batch_, batch_of(operand.sym_sizes()));
    }
    pattern_ = expanded(mask, batch_);
    q_ = filled_up(operands[0], mask.format.rows());
    const Tensor keys = filled_up(operands[1], mask.format.columns());
    const Tensor values = filled_up(operands[2], mask.format.columns());
    // A hidden key's weight of 0 times its NaN would be NaN. So such a key is zeroed, and instead
    // makes NaN of the scores that see it.
    k_ = keys.masked_fill(~keys.isfinite(), 0);
    v_ = values.masked_fill(~values.isfinite(), 0);
    const Tensor is_spoiled = ~(keys.isfinite().all(-1) & values.isfinite().all(-1));

    const SymDimVector none(batch_.size(), 0);
    const SymDimVector pairs = joined(batch_, {operands[0].sym_size(-2), operands[1].sym_size(-2)});
    const Tensor query = positions(joined(none, {1, 0}));
    const Tensor key = positions(joined(none, {0, 1}));
    Tensor is_visible = pattern_.values & query.lt(at::Scalar(pairs[batch_.size()])) &
                        key.lt(at::Scalar(pairs.back()));
    is_visible = options.is_causal ? is_visible & key.le(query) : is_visible;
    Tensor scores = sample(q_, k_, scale_);
    if (options.softcap != 0) {
      const Tensor tanh = (scores / options.softcap).tanh();
      slopes_ = 1 - tanh.square();
      scores = tanh * options.softcap;
    }
    if (operands.size() > 3) {
      bias_places_ = positions(broadcast_strides(operands[3].sym_sizes()))
                         .masked_fill(~is_visible, -1)
                         .flatten();
      scores = scores + call::take(operands[3].flatten(), bias_places_).reshape_as(scores);
    }
    scores = scores.masked_fill(beside(pattern_, is_spoiled.unsqueeze(-2)).second, NAN);
    is_hidden_ = ~is_visible;
    scores = scores.masked_fill(is_hidden_, -INFINITY);
    probabilities_ =
        (wants_log_sums || options.sinks ? normalized(scores, options.sinks)
                                         : softmaxed(pattern_.with_values(scores), -1).values)
            .masked_fill(is_hidden_, 0);
    weights_ = probabilities_;
    if (options.seed) {
      const double p = options.dropout_p;
      factors_ = call::dropout_keep(positions(broadcast_strides(pairs)), p, *options.seed)
                     .to(scores.dtype()) *
                 (p == 1 ? 0 : 1 / (1 - p));
      weights_ = weights_ * factors_;
    }
  }

  Tensor output() const { return like(multiply(weights_, v_, false), 0); }

  Tensor log_sums() const {
    return log_sums_.defined()
               ? log_sums_.squeeze(-1).narrow_symint(-1, 0, operands_[0].sym_size(-2))
               : Tensor();
  }

  // Those of the operands, and then of any sinks.
  std::vector<Tensor> gradients(const Tensor& given,
                                const std::optional<Tensor>& of_log_sums) const {
    const Tensor grad = filled_up(given, pattern_.format.rows());
    const Tensor of_weights = sample(grad, v_, 1);
    Tensor deltas = (grad * multiply(weights_, v_, false)).sum(-1, /*keepdim=*/true);
    if (of_log_sums) {
      deltas = deltas - filled_up(of_log_sums->unsqueeze(-1), pattern_.format.rows())
                            .masked_fill(log_sums_.isposinf(), 0);
    }
    const Tensor of_scores =
        (probabilities_ * ((factors_.defined() ? of_weights * factors_ : of_weights) -
                           beside(pattern_, deltas).second))
            .masked_fill(is_hidden_, 0);
    const Tensor of_products = slopes_.defined() ? of_scores * slopes_ : of_scores;
    std::vector<Tensor> grads{like(multiply(of_products, k_, false) * scale_, 0),
                              like(multiply(of_products, q_, true) * scale_, 1),
                              like(multiply(weights_, grad, true), 2)};
    if (bias_places_.defined()) {
      grads.push_back(call::add_at(of_scores.reshape({-1}), bias_places_, operands_[3].sym_numel())
                          .reshape_symint(operands_[3].sym_sizes()));
    }
    if (sink_shares_.defined()) {
      grads.push_back(-(sink_shares_ * deltas).sum({-2, -1}));
    }
    return grads;
  }

 private:
  // A softmax that also sets log_sums_ and sink_shares_.
  Tensor normalized(const Tensor& scores, const std::optional<Tensor>& given_sinks) {
    const auto by_row = [&](const Tensor& values, Reduction kind) {
      return std::get<Tensor>(reduced(pattern_.with_values(values), IntArrayRef{-1},
                                      /*keepdim=*/true,
                                      /*stored_only=*/true, kind, Layout::Strided));
    };
    const auto at_entries = [&](const Tensor& rows) { return beside(pattern_, rows).second; };
    const Tensor sinks = given_sinks ? given_sinks->unsqueeze(-1).unsqueeze(-1) : Tensor();
    const Tensor is_empty = by_row((~is_hidden_).to(at::kFloat), Reduction::Sum) == 0;
    Tensor shifts = by_row(scores.detach(), Reduction::Amax).masked_fill(is_empty, -INFINITY);
    shifts = sinks.defined() ? shifts.maximum(sinks.detach()) : shifts;
    const Tensor has_no_sum = shifts.isneginf();
    shifts = shifts.masked_fill(has_no_sum, 0);
    const Tensor powers = (scores - at_entries(shifts)).exp();
    Tensor totals = by_row(powers, Reduction::Sum).masked_fill(has_no_sum, 1);
    if (sinks.defined()) {
      const Tensor of_sinks = (sinks - shifts).exp();
      totals = totals + of_sinks;
      sink_shares_ = of_sinks / totals;
    }
    log_sums_ = (totals.log() + shifts).masked_fill(has_no_sum, INFINITY);
    return powers / at_entries(totals);
  }

  static Tensor filled_up(const Tensor& rows, const SymInt& count) {
    const Tensor wide = rows.to(widened(rows.scalar_type()));
    return count == rows.sym_size(-2)
               ? wide
               : at::constant_pad_nd_symint(wide, {0, 0, 0, count - rows.sym_size(-2)});
  }

  // With the rows and the dtype of an operand.
  Tensor like(const Tensor& rows, size_t operand) const {
    const SymInt count = operands_[operand].sym_size(-2);
    return (count == rows.sym_size(-2) ? rows : rows.narrow_symint(-2, 0, count))
        .to(operands_[0].dtype());
  }

  Tensor positions(SymIntArrayRef strides) const {
    return cell_positions(pattern_, strides).view_symint(pattern_.values.sym_sizes());
  }

  Tensor sample(const Tensor& by_query, const Tensor& by_key, double scale) const {
    return call::sample(by_query, by_key.mT(), pattern_.indices, pattern_.format.encode(), {},
                        std::nullopt, scale, 0);
  }

  Tensor multiply(const Tensor& values, const Tensor& rows, bool transposes) const {
    const Sparse left =
        transposes ? pattern_.with_values(values).transposed() : pattern_.with_values(values);
    return call::multiply(left.values, left.indices, left.format.encode(), rows, batch_, 1, false,
                          std::nullopt);
  }

  at::TensorList operands_;
  double scale_;
  SymDimVector batch_;
  Sparse pattern_;
  Tensor q_;
  Tensor k_;
  Tensor v_;
  Tensor bias_places_;
  Tensor is_hidden_;
  Tensor slopes_;  // Of the cap.
  Tensor log_sums_;
  Tensor sink_shares_;
  Tensor probabilities_;
  Tensor factors_;  // Of dropout.
  Tensor weights_;
};

std::vector<Tensor> composed_backward(const Tensor& grad, at::TensorList operands,
                                      const Tensor& keep, at::TensorList indices,
                                      SymIntArrayRef code, double scale, bool is_causal,
                                      double dropout_p, const std::optional<Tensor>& seed,
                                      double softcap, const std::optional<Tensor>& sinks,
                                      const std::optional<Tensor>& grad_of_log_sums) {
  const Sparse mask{keep, internals::Tensors(indices), SymFormat::decode(code)};
  return ComposedAttention(operands, mask, {scale, is_causal, dropout_p, seed, softcap, sinks},
                           grad_of_log_sums.has_value())
      .gradients(grad, grad_of_log_sums);
}

}  // namespace

std::tuple<Tensor, Tensor> composed_attention(at::TensorList operands, const Sparse& mask,
                                              const AttentionOptions& options,
                                              bool wants_log_sums) {
  const ComposedAttention attention(operands, mask, options, wants_log_sums);
  return {attention.output(), attention.log_sums()};
}

TORCH_LIBRARY_FRAGMENT(sparse_ext, m) {
  define(m,
         "_composed_attention_backward(Tensor grad, " SPARSE_ATTENTION
         ", float softcap=0.0, Tensor? sinks=None, Tensor? grad_of_log_sums=None) -> Tensor[]",
         composed_backward);
}

}  // namespace sparse_ext
