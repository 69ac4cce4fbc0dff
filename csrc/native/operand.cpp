#include "native/operand.h"

#include <ATen/TensorOperators.h>

#include "common/value_rows.h"
#include "native/entries.h"
#include "ops/device.h"
#include "ops/mailbox.h"

namespace sparse_ext {
namespace {

// Counts the padding that the host does not know of. The count rides on any wait in between.
class UnknownPadding {
 public:
  explicit UnknownPadding(Operands operands) : waits_(Device::waits_of_this_thread()) {
    const internals::WithoutTransforms plain;
    for (const Operand& operand : operands) {
      if (operand.needs_a_wait()) {
        const Tensor own = operand.padding().flags.sum().view({1});
        count_ = count_.defined() ? count_ + own.to(count_.device()) : own;
      }
    }
    mailbox_.emplace(count_);
  }

  int64_t amount() const {
    const internals::WithoutTransforms plain;
    const bool has_waited = Device::waits_of_this_thread() > waits_;
    const OptionalInt arrived = has_waited ? mailbox_->number() : std::nullopt;
    return arrived ? *arrived : number_on_host<int64_t>(count_);
  }

 private:
  int64_t waits_;
  Tensor count_;
  std::optional<Mailbox> mailbox_;
};

}  // namespace

Operand::Operand(const char* argument, const Tensor& tensor, Zeros zeros, Order order)
    : tensor_(internals::unwrapped(tensor)), stored_(from_torch(argument, tensor, order)) {
  const bool matter = zeros == Zeros::Matter ||
                      (zeros == Zeros::MatterUnlessBool && stored_.values.dtype() != at::kBool);
  const internals::WithoutTransforms plain;
  padding_ = padding_of(tensor_, stored_, matter);
  if (matter) {
    require_no_doubt(argument, std::exchange(padding_.doubt, {}));
  }
}

Sparse Operand::entries(bool is_read_only) const {
  if (!padding_.flags.defined()) {
    return stored_;
  }
  const internals::WithoutTransforms plain;
  Sparse result =
      filtered(stored_, ~padding_.flags,
               padding_.entries ? std::optional<SymInt>(*padding_.entries) : std::nullopt);
  result.largest = stored_.largest;  // A result on this pattern is then padded as the operand is.
  if (is_read_only) {
    result.indices = with_known_owner(tensor_, result.indices);
  }
  return result;
}

Sparse Operand::with_padding_as(const at::Scalar& value) const {
  if (!padding_.flags.defined()) {
    return stored_;
  }
  const Tensor& values = stored_.values;
  DimVector shape(values.dim(), 1);
  shape[0] = values.size(0);
  const Tensor flags = padding_.flags.view(shape);
  return stored_.with_values(value.equal(0) ? kept(values, ~padding_.flags)
                                            : values.masked_fill(flags, value));
}

Sparse Operand::with_idle_padding() const {
  return internals::is_constant(stored_.values) ? stored_ : with_padding_as(0);
}

Sparse Operand::with_padding_apart(int64_t rank) const {
  const SymFormat& format = stored_.format;
  const SymDimVector batch = with_rank(format.batch_shape(), rank - 3 - format.dense_dim);
  return filtered(expanded(with_padding_as(0), joined({2}, batch)),
                  at::cat({~padding_.flags, padding_.flags}), stored_.nse());
}

Tensor Operand::padded_alike(const Sparse& result) const {
  const SymFormat& own = stored_.format;
  const SymFormat& format = result.format;
  if (format.is_coo() || format.dense_dim != own.dense_dim ||
      format.cells() != own.cells().with_batch(format.batch_shape())) {
    return {};
  }
  const Sparse flags{padding_.flags, stored_.indices, own.entries(), stored_.largest};
  return with_padding_at(result, expanded(flags, format.batch_shape()).values);
}

Tensor Operand::with_padding_at(const Sparse& result, const Tensor& is_padding) const {
  const Tensor& values = result.values;
  const bool is_all_overwritten =
      values.dim() == 1 && !values.is_complex() && internals::is_constant(values);
  Sparse even = result.with_values(is_all_overwritten ? values : kept(values, ~is_padding));
  even.largest = stored_.largest;
  if (padding_.entries && stored_.values.size(0) > 0) {
    even.unpadded_nse = values.size(0) / stored_.values.size(0) * *padding_.entries;
  }
  even.is_padding = is_padding;
  return with_doubts_of(*this, to_torch(even, stored_));
}

void with_entries(Operands operands, c10::function_ref<void(Inputs)> run) {
  const auto run_on = [&](bool keeps_unknown_padding) {
    c10::SmallVector<Sparse, 2> inputs;
    for (const Operand& operand : operands) {
      inputs.push_back(keeps_unknown_padding && operand.needs_a_wait() ? operand.stored()
                                                                       : operand.entries());
    }
    run(inputs);
  };
  if (std::ranges::none_of(operands, &Operand::needs_a_wait)) {
    return run_on(false);
  }
  // Most batches from elsewhere have no padding, and for them this first run is the only one.
  const UnknownPadding padding(operands);
  run_on(true);
  if (padding.amount() > 0) {
    run_on(false);
  }
}

Tensor with_doubts_of(Operands operands, const Tensor& result) {
  for (const Operand& operand : operands) {
    if (operand.padding().doubt.defined() && is_sparse(result)) {
      add_doubt(result, operand.padding().doubt);
    }
  }
  return result;
}

}  // namespace sparse_ext
