// What the autograd functions share.
#pragma once

#include <torch/csrc/autograd/custom_function.h>

#include "ops/dispatch.h"
#include "ops/format.h"
#include "ops/value_rows.h"

namespace sparse_ext {

using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::Function;
using torch::autograd::variable_list;
using Below = at::AutoDispatchBelowADInplaceOrView;

// Forward-mode tangents count, so that Function::apply refuses them instead of dropping them.
inline bool is_tracked(const Tensor& tensor) {
  return (tensor.requires_grad() && at::GradMode::is_enabled()) ||
         tensor._fw_grad(/*level=*/0).defined();
}

// Calls F::compute below autograd if no input is tracked: a graph node costs a few microseconds.
template <class F, class... Arguments>
auto apply_if(bool tracked, const Arguments&... arguments) {
  return tracked ? F::apply(arguments...) : F::compute(arguments...);
}

// A pattern as one argument, which autograd does not look into.
struct PatternArgument {
  at::TensorList indices;
  IntArrayRef format;
};

// Saves `tensors`, then the pattern's indices. Inference tensors cannot be saved, so copies are.
inline void save(AutogradContext* ctx, variable_list tensors, const PatternArgument& pattern = {}) {
  tensors.insert(tensors.end(), pattern.indices.begin(), pattern.indices.end());
  for (Tensor& tensor : tensors) {
    if (tensor.defined() && tensor.is_inference()) {
      tensor = tensor.clone();
    }
  }
  ctx->save_for_backward(std::move(tensors));
  ctx->saved_data["format"] = pattern.format;
  ctx->saved_data["indices"] = static_cast<int64_t>(pattern.indices.size());
}

class Saved {
 public:
  explicit Saved(AutogradContext* ctx)
      : code(ctx->saved_data["format"].toDimVector()),
        tensors_(ctx->get_saved_variables()),
        index_count_(ctx->saved_data["indices"].toInt()) {}

  const Tensor& operator[](size_t i) const { return tensors_[i]; }
  std::optional<Tensor> optional(size_t i) const {
    return tensors_[i].defined() ? std::optional(tensors_[i]) : std::nullopt;
  }
  at::TensorList indices() const {
    return at::TensorList(tensors_).slice(tensors_.size() - index_count_);
  }
  Format format() const { return Format::decode(code); }

  DimVector code;

 private:
  variable_list tensors_;
  size_t index_count_;
};

}  // namespace sparse_ext
