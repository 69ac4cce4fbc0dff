// extend_torch(): chooses between torch's kernel and ours, so that what worked before stays as it
// was.
#include "native/torch_syntax.h"

#include <mutex>

namespace sparse_ext {
namespace {

unsigned kind_of(const Tensor& tensor) {
  const Layout layout = tensor.layout();
  const unsigned kind = kCsr << ((is_blocked(layout) ? 2 : 0) + (is_column_major(layout) ? 1 : 0));
  if (is_known_to_be_padded(tensor)) {
    return kPadded;
  }
  return layout == Layout::Sparse ? kCoo : tensor.dim() == 2 ? kind : kind * (kCsrBatch / kCsr);
}

bool tries_stock_first(const AtenRow& row, const internals::InterceptedCall& call) {
  unsigned kinds = kNoKind;
  bool needs_gradient = false;
  internals::for_each_tensor(call.arguments, [&](const Tensor& tensor) {
    const bool counts = is_sparse(tensor) || row.takes_strided;
    kinds |= is_sparse(tensor) ? kind_of(tensor) : counts ? kOnlyStrided : kNoKind;
    needs_gradient |= counts && internals::has_derivative(tensor);
  });
  if (row.prefers_ours != nullptr && row.prefers_ours(AtenCall(call))) {
    return false;
  }
  return (kinds & ~(needs_gradient ? row.stock_with_gradients : row.stock)) == 0;
}

// Puts sorted copies in place of unsorted CSR arguments on the CPU, and says if there were any.
bool sort_indices(std::vector<c10::IValue>& arguments) {
  bool has_changed = false;
  for (c10::IValue& argument : arguments) {
    if (argument.isTensorList()) {
      std::vector<c10::IValue> items = argument.toListRef().vec();
      has_changed |= sort_indices(items);
      c10::List<Tensor> list;
      for (const c10::IValue& item : items) {
        list.push_back(item.toTensor());
      }
      argument = list;
    } else if (argument.isTensor() && argument.toTensor().layout() == Layout::SparseCsr &&
               argument.toTensor().is_cpu() &&
               !from_torch("the input", argument.toTensor(), Order::Any).format.coalesced) {
      argument = to_sparse_csr(argument.toTensor());
      has_changed = true;
    }
  }
  return has_changed;
}

std::vector<c10::IValue> results_of(const AtenRow& row, const char* name,
                                    const internals::InterceptedCall& call) {
  const c10::AutoGradMode mode(at::GradMode::is_enabled() && !call.is_below_autograd);
  const auto run_on = [&](c10::ArrayRef<c10::IValue> arguments) -> std::vector<c10::IValue> {
    const OperatorName scope(name);
    const c10::IValue result =
        row.ours(AtenCall({arguments, call.is_below_autograd, call.run_stock, call.run_with}));
    return result.isTuple() ? result.toTupleRef().elements().vec() : std::vector{result};
  };
  const auto run_ours = [&] {
    try {
      return run_on(call.arguments);
    } catch (const c10::Error&) {  // torch's own products leave their indices unsorted.
      std::vector<c10::IValue> sorted = call.arguments.vec();
      if (!sort_indices(sorted)) {
        throw;
      }
      return run_on(sorted);
    }
  };
  if (tries_stock_first(row, call)) {
    try {
      return call.run_stock();
    } catch (const c10::Error&) {
      return run_ours();
    }
  }
  try {
    return run_ours();
  } catch (const c10::Error&) {
    const std::exception_ptr our_error = std::current_exception();
    try {
      return call.run_stock();
    } catch (const c10::Error&) {
      std::rethrow_exception(our_error);
    }
  }
}

class Registry {
 public:
  // It is never destroyed, since the dispatcher may be gone by then.
  static Registry& get() {
    static auto* const registry = new Registry;
    return *registry;
  }

  void add_user() {
    const std::lock_guard lock(mutex_);
    if (users_ == 0) {
      std::vector<internals::Interception> all;
      for (const AtenRow& row : rows_) {
        for (const std::string name : row.names) {
          all.emplace_back(name, row.takes_strided,
                           [&row, bare = name.substr(0, name.find('.'))](const auto& call) {
                             return results_of(row, bare.c_str(), call);
                           });
        }
      }
      interceptions_ = std::move(all);
    }
    ++users_;
  }

  void remove_user() {
    const std::lock_guard lock(mutex_);
    if (users_ > 0 && --users_ == 0) {
      interceptions_.clear();
    }
  }

  std::vector<std::string> names() const {
    std::vector<std::string> all;
    for (const AtenRow& row : rows_) {
      all.insert(all.end(), row.names.begin(), row.names.end());
    }
    return all;
  }

 private:
  const std::vector<AtenRow> rows_ = aten_rows();
  std::mutex mutex_;
  int64_t users_ = 0;
  std::vector<internals::Interception> interceptions_;
};

}  // namespace

TorchExtension::TorchExtension() {
  Registry::get().add_user();
}

void TorchExtension::remove() {
  if (std::exchange(is_active_, false)) {
    Registry::get().remove_user();
  }
}

TORCH_LIBRARY_FRAGMENT(sparse_ext, m) {
  // Adds or removes a user, and gives the operators' names.
  m.def("_extend_torch(bool adds) -> str[]", [](bool adds) {
    adds ? Registry::get().add_user() : Registry::get().remove_user();
    return Registry::get().names();
  });
}

}  // namespace sparse_ext
