// Kernels in front of torch's own. Like private_api.h, this holds uses of torch's internals: a
// library can replace a kernel, but no public function then calls the old one.
#pragma once

#include <ATen/core/ivalue.h>
#include <c10/util/FunctionRef.h>

#include <memory>
#include <vector>

namespace sparse_ext::internals {

// One call of an ATen operator.
struct InterceptedCall {
  c10::ArrayRef<c10::IValue> arguments;
  bool is_below_autograd;
  // Runs what torch would have run.
  c10::function_ref<std::vector<c10::IValue>()> run_stock;
  // Calls the operator anew, with other arguments.
  c10::function_ref<std::vector<c10::IValue>(std::vector<c10::IValue>)> run_with;
};

// While it lives, `handle` gets those calls of an operator on the CPU or CUDA that have a sparse
// tensor, or with `takes_strided` all of them, and gives their results. Traced calls are left
// alone.
class Interception {
 public:
  using Handler = std::function<std::vector<c10::IValue>(const InterceptedCall&)>;

  // `name` is like "sum.dim_IntList".
  Interception(const std::string& name, bool takes_strided, Handler handle);
  Interception(Interception&&) noexcept;
  ~Interception();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// Whether it stands for a Python number.
bool is_number(const at::Tensor& tensor);

// For each tensor among the arguments, also in lists.
void for_each_tensor(c10::ArrayRef<c10::IValue> arguments,
                     c10::function_ref<void(const at::Tensor&)> f);

}  // namespace sparse_ext::internals
