#include "common/private_dispatch.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/PyInterpreter.h>
#include <c10/core/impl/PythonDispatcherTLS.h>
#include <torch/library.h>

#include "common/private_api.h"

namespace sparse_ext::internals {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;
using torch::jit::Stack;

constexpr DispatchKeySet kSparseKeys{DispatchKey::Sparse, DispatchKey::SparseCsr};

// The kernel that is running torch's own, whose redispatch to the back end must go through.
thread_local const void* deferring = nullptr;

// The dispatcher's rule for an autograd key. A derivative for other back ends, as `matmul` has for
// nested tensors, makes no difference.
bool runs_its_composite(const c10::OperatorHandle& op, DispatchKey key) {
  return op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd) &&
         !op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutograd) &&
         !op.hasKernelForDispatchKey(key == DispatchKey::AutogradCPU ? DispatchKey::CPU
                                                                     : DispatchKey::CUDA);
}

class Interceptor final : public c10::OperatorKernel {
 public:
  Interceptor(const c10::OperatorHandle& op, DispatchKey key, bool takes_strided,
              std::shared_ptr<Interception::Handler> handle)
      : stock_(op.hasComputedKernelForDispatchKey(key)
                   ? std::optional(op.getComputedKernelForDispatchKey(key))
                   : std::nullopt),
        handle_(std::move(handle)),
        count_(op.schema().arguments().size()),
        takes_strided_(takes_strided),
        is_autograd_(key == DispatchKey::AutogradCPU || key == DispatchKey::AutogradCUDA),
        is_composite_(is_autograd_ && runs_its_composite(op, key)) {}

  void operator()(const c10::OperatorHandle& op, DispatchKeySet keys, Stack* stack) const {
    if ((takes_strided_ || keys.has_any(kSparseKeys)) && is_ours(*stack)) {
      return intercept(op, keys, *stack);
    }
    // Tracing may have a decomposition in Python, which this kernel would hide. An autograd key
    // that has none finds it.
    if (const auto* python = c10::impl::PythonDispatcherTLS::get_state();
        python != nullptr && is_composite_) {
      return (*python)->python_dispatcher(op, DispatchKeySet(DispatchKey::AutogradPrivateUse3),
                                          stack);
    }
    call_stock(op, keys, *stack);
  }

 private:
  void call_stock(const c10::OperatorHandle& op, DispatchKeySet keys, Stack& stack) const {
    TORCH_CHECK_NOT_IMPLEMENTED(stock_, op.operator_name(), " has no kernel for ",
                                keys.highestPriorityTypeId());
    stock_->callBoxed(op, keys, &stack);
  }

  bool is_ours(const Stack& stack) const {
    bool is_plain = is_autograd_ || deferring != handle_.get();
    for_each_tensor(torch::jit::last(stack, count_), [&](const Tensor& tensor) {
      is_plain = is_plain && !is_traced(unwrapped(tensor)) && !tensor.is_meta();
    });
    return is_plain;
  }

  void intercept(const c10::OperatorHandle& op, DispatchKeySet keys, Stack& stack) const {
    const Stack arguments = torch::jit::pop(stack, count_);
    // In inference mode torch gives a view its base's version counter, which an inference tensor
    // cannot take. These views are new tensors, so they are made outside that mode.
    std::optional<c10::InferenceMode> outside;
    std::optional<BelowAutograd> below;
    if (!is_autograd_ && c10::InferenceMode::is_enabled() &&
        op.hasKernelForDispatchKey(DispatchKey::ADInplaceOrView) &&
        !arguments[0].toTensor().is_inference()) {
      outside.emplace(false);
      below.emplace();
    }
    const auto run_stock = [&] {
      struct Deferral {
        const void* outer;
        ~Deferral() { deferring = outer; }
      } const deferral{std::exchange(deferring, handle_.get())};
      Stack own = arguments;
      call_stock(op, keys, own);
      return own;
    };
    const auto run_with = [&](Stack own) {
      op.callBoxed(&own);
      return own;
    };
    for (c10::IValue& result : (*handle_)({arguments, !is_autograd_, run_stock, run_with})) {
      stack.push_back(std::move(result));
    }
  }

  std::optional<c10::SafeKernelFunction> stock_;
  std::shared_ptr<Interception::Handler> handle_;
  size_t count_;
  bool takes_strided_;
  bool is_autograd_;
  bool is_composite_;
};

// torch warns of each kernel that is replaced.
struct NoWarnings final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

struct Interception::State {
  torch::Library library{torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__};
};

Interception::Interception(const std::string& name, bool takes_strided, Handler handle)
    : state_(std::make_unique<State>()) {
  const size_t dot = std::min(name.find('.'), name.size());
  const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow(
      ("aten::" + name.substr(0, dot)).c_str(),
      name.substr(std::min(dot + 1, name.size())).c_str());
  // A sparse tensor's autograd key is that of its device. Inference mode skips it.
  std::vector keys{DispatchKey::AutogradCPU, DispatchKey::AutogradCUDA, DispatchKey::SparseCPU,
                   DispatchKey::SparseCUDA,  DispatchKey::SparseCsrCPU, DispatchKey::SparseCsrCUDA};
  if (takes_strided) {
    keys.insert(keys.end(), {DispatchKey::CPU, DispatchKey::CUDA});
  }
  const auto shared = std::make_shared<Handler>(std::move(handle));
  std::vector<std::unique_ptr<Interceptor>>
      kernels;  // All see torch's table before any changes it.
  for (const DispatchKey key : keys) {
    kernels.push_back(std::make_unique<Interceptor>(op, key, takes_strided, shared));
  }
  NoWarnings silence;
  const c10::WarningUtils::WarningHandlerGuard guard(&silence);
  for (size_t i = 0; i < keys.size(); ++i) {
    state_->library.impl(
        name.c_str(),
        torch::dispatch(keys[i], torch::CppFunction::makeFromBoxedFunctor(std::move(kernels[i]))));
  }
}

Interception::Interception(Interception&&) noexcept = default;
Interception::~Interception() = default;

bool is_number(const Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->is_wrapped_number();
}

void for_each_tensor(c10::ArrayRef<c10::IValue> arguments,
                     c10::function_ref<void(const Tensor&)> f) {
  for (const c10::IValue& argument : arguments) {
    if (argument.isTensor() && argument.toTensor().defined()) {
      f(argument.toTensor());
    } else if (argument.isList()) {
      for_each_tensor(argument.toListRef(), f);
    }
  }
}

}  // namespace sparse_ext::internals
