#include "common/private_api.h"

#include <ATen/EmptyTensor.h>
#include <ATen/SavedTensorHooks.h>
#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/autocast_mode.h>
#include <ATen/functorch/BatchedTensorImpl.h>
#include <ATen/functorch/DynamicLayer.h>
#include <ATen/functorch/TensorWrapper.h>
#include <ATen/ops/_assert_async.h>
#include <ATen/ops/_sparse_compressed_tensor_unsafe.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/anomaly_mode.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

// After torch.func's header, whose functions have the same names.
#include <ATen/LegacyBatchedTensorImpl.h>

#include "common/errors.h"

namespace sparse_ext::internals {
namespace {

namespace autograd = torch::autograd;
namespace compiled = torch::dynamo::autograd;
using autograd::Node;
using autograd::SavedVariable;
using autograd::variable_list;

// Undefined below the last wrapper.
Tensor wrapped_by(const Tensor& tensor) {
  if (!tensor.key_set().has_any(c10::functorch_transforms_ks)) {
    return {};
  }
  if (const auto* wrapper = at::functorch::maybeGetTensorWrapper(tensor)) {
    return wrapper->value();
  }
  const auto* batched = at::functorch::maybeGetBatchedImpl(tensor);
  return batched != nullptr ? batched->value() : Tensor();
}

template <class Predicate>
bool at_any_level(const Tensor& tensor, const Predicate& holds) {
  return tensor.defined() && (holds(tensor) || at_any_level(wrapped_by(tensor), holds));
}

bool is_mapped(const Tensor& tensor) {
  return at_any_level(tensor, [](const Tensor& level) {
    return at::functorch::isBatchedTensor(level) || at::isBatchedTensor(level);
  });
}

const Tensor& tangent_of(const Tensor& tensor) {
  return tensor._fw_grad(/*level=*/0);
}

bool has_tangent(const Tensor& tensor) {
  return tensor.defined() && tangent_of(tensor).defined();
}

bool needs_gradient(const Tensor& tensor) {
  return tensor.defined() && tensor.requires_grad() && at::GradMode::is_enabled();
}

struct AttachmentSlot final : c10::BackendMeta {
  explicit AttachmentSlot(std::shared_ptr<Attachment> held) : attachment(std::move(held)) {}

  c10::intrusive_ptr<BackendMeta> clone(
      const c10::intrusive_ptr<BackendMeta>& self) const override {
    ++aliases;
    // `detach` gets here through the dispatcher, which then shares the version counter.
    if (!c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::ADInplaceOrView)) {
      has_unwatched_alias = true;
    }
    return self;
  }

  const std::shared_ptr<Attachment> attachment;
  mutable std::atomic<int64_t> aliases = 0;
  mutable std::atomic<bool> has_unwatched_alias = false;
};

AttachmentSlot* slot_of(const Tensor& tensor) {
  return dynamic_cast<AttachmentSlot*>(tensor.unsafeGetTensorImpl()->get_backend_meta());
}

void share_version(const Tensor& tensor, const Tensor& owner) {
  if (!tensor.is_inference() && !owner.is_inference()) {
    autograd::impl::set_version_counter(tensor, autograd::impl::version_counter(owner));
  }
}

// torch holds nodes by shared_ptr at first, and by intrusive_ptr in later releases.
template <class Pointer = decltype(autograd::Edge::function)>
struct Nodes {
  using Weak = c10::weak_intrusive_ptr<Node>;
  template <class Derived>
  static Pointer make() {
    return c10::make_intrusive<Derived>();
  }
};

template <class Base>
struct Nodes<std::shared_ptr<Base>> {
  using Weak = std::weak_ptr<Base>;
  template <class Derived>
  static std::shared_ptr<Base> make() {
    // deleteNode frees a long chain without recursion.
    return std::shared_ptr<Derived>(new Derived, [](Base* node) { deleteNode(node); });
  }
};

// Runs just before the node that accumulates, and leaves it nothing to do but store the sum.
class AccumulationHook final : public autograd::FunctionPreHook {
 public:
  AccumulationHook(autograd::AccumulateGrad& node, GradientSum sum) : node_(node), sum_(sum) {}

  variable_list operator()(const variable_list& grads) override {
    // A later hook of the node has to see the new gradient alone.
    const bool is_last = node_.pre_hooks().back().get() == this && node_.post_hooks().empty();
    Tensor& old = node_.variable.mutable_grad();
    if (!is_last || !old.defined() || !grads[0].defined() || !node_.variable.requires_grad()) {
      return grads;
    }
    const Tensor sum = sum_(old, grads[0]);
    if (!sum.defined()) {
      return grads;
    }
    old.reset();
    return {sum};
  }

 private:
  autograd::AccumulateGrad& node_;  // It owns this hook.
  GradientSum sum_;
};

bool is_accumulation_hook(const std::unique_ptr<autograd::FunctionPreHook>& hook) {
  return dynamic_cast<const AccumulationHook*>(hook.get()) != nullptr;
}

bool has_foreign_pre_hooks(const Node& node) {
  return !std::ranges::all_of(node.pre_hooks(), is_accumulation_hook);
}

class Step final : public Node {
 public:
  void fill(Backward backward, const Tensor& out) {
    const auto save = [&](const Tensors& tensors, std::vector<SavedVariable>& saved) {
      for (const Tensor& tensor : tensors) {
        // An inference tensor cannot be saved, but a copy can.
        saved.emplace_back(tensor.defined() && tensor.is_inference() ? tensor.clone() : tensor,
                           /*is_output=*/tensor.is_same(out) ||
                               (tensor.defined() && tensor.is_same(backward.second_result)));
      }
    };
    name_ = backward.name;
    vjp_ = backward.vjp;
    is_reusable_ = backward.is_reusable;
    constants_ = std::move(backward.constants);
    save(backward.tensors, tensors_);
    const auto restore =
        c10::make_scope_exit([was = at::SavedTensorDefaultHooks::set_tracing(true)] {
          at::SavedTensorDefaultHooks::set_tracing(was);
        });
    save(backward.indices, indices_);
  }

  std::string name() const override { return name_; }

  void release_variables() override {
    const std::lock_guard lock(mutex_);
    for (auto* variables : {&tensors_, &indices_}) {
      for (size_t i = 0; i < variables->size() && !is_reusable_; ++i) {
        (*variables)[i].reset_data();
      }
    }
  }

  variable_list apply(variable_list&& grads) override { return run(vjp_, grads, restored()); }

  void compiled_args(compiled::CompiledNodeArgs& arguments) const override {
    arguments.collect(name());
    arguments.collect(tensors_, /*is_output=*/true);
    arguments.collect(indices_, /*is_output=*/false);
    arguments.collect(constants_);
  }

  variable_list apply_with_saved(const variable_list& grads,
                                 compiled::SwapSavedVariables& proxies) override {
    proxies.before(tensors_);
    proxies.before(indices_);
    proxies.before(constants_);
    const Saved saved = restored();
    compiled::PackedArgs flat;
    flat.pack(saved.tensors);
    flat.pack(saved.indices);
    flat.pack(saved.needs);
    std::vector<c10::IValue> arguments = flat.vec();
    arguments.insert(arguments.end(), saved.constants.begin(), saved.constants.end());
    std::vector<at::TypePtr> schema;
    for (const c10::IValue& argument : arguments) {
      schema.push_back(argument.type());
    }
    const auto replay = [vjp = vjp_](const variable_list& given,
                                     const std::vector<c10::IValue>& all) {
      compiled::PackedArgs lists(all);
      Saved again;
      again.tensors = lists.unpack<variable_list>();
      again.indices = lists.unpack<variable_list>();
      again.needs = lists.unpack<std::vector<bool>>();
      again.constants.assign(all.begin() + 3, all.end());
      return run(vjp, given, again);
    };
    const auto& python = compiled::getPyCompilerInterface();
    const std::string function =
        python->bind_function(proxies.get_py_compiler(), name(), replay, schema,
                              /*is_custom_function=*/true, /*is_traceable=*/false);
    const auto outputs = compiled::get_input_metadata(next_edges());
    variable_list results = python->call_function(
        proxies.get_py_compiler(), "apply_functional", function, grads, arguments,
        compiled::IValuePacker<std::remove_const_t<decltype(outputs)>>::pack(outputs));
    proxies.after(tensors_);
    proxies.after(indices_);
    proxies.after(constants_);
    return results;
  }

 private:
  using Vjp = decltype(Backward::vjp);

  static variable_list run(Vjp vjp, const variable_list& grads, Saved saved) {
    saved.tensors.insert(saved.tensors.end(), grads.begin() + 1, grads.end());
    return std::ranges::any_of(grads, &Tensor::defined) ? vjp(grads[0], saved)
                                                        : variable_list(saved.needs.size());
  }

  Saved restored() {
    const std::lock_guard lock(mutex_);
    Saved saved{.constants = constants_};
    for (const SavedVariable& variable : tensors_) {
      saved.tensors.push_back(variable.unpack(getptr()));
    }
    for (const SavedVariable& variable : indices_) {
      saved.indices.push_back(variable.unpack());
    }
    for (size_t input = 0; input < num_outputs(); ++input) {
      saved.needs.push_back(task_should_compute_output(input));
    }
    return saved;
  }

  const char* name_ = "";
  Vjp vjp_ = nullptr;
  bool is_reusable_ = false;
  std::vector<SavedVariable> tensors_;
  std::vector<SavedVariable> indices_;
  std::vector<c10::IValue> constants_;
};

}  // namespace

Tensor unwrapped(const Tensor& tensor) {
  const Tensor inner = wrapped_by(tensor);
  return inner.defined() ? unwrapped(inner) : tensor;
}

bool is_traced(const Tensor& tensor) {
  constexpr auto kWrappers = c10::python_ks | c10::functorch_transforms_ks |
                             c10::DispatchKeySet(c10::DispatchKey::Functionalize);
  return tensor.key_set().has_any(kWrappers);
}

void check_not_mapped(TensorList indices) {
  SPARSE_CHECK(std::none_of(indices.begin(), indices.end(), is_mapped),
               "vmap can map only over the strided operands and the values, not over indices");
}

bool is_transformed(const Tensor& tensor) {
  return is_mapped(tensor) || at_any_level(tensor, [](const Tensor& level) {
           const auto* wrapper = at::functorch::maybeGetTensorWrapper(level);
           return has_tangent(level) ||
                  (wrapper != nullptr && wrapper->is_alive() && needs_gradient(level));
         });
}

Tensor empty_on_cpu(IntArrayRef sizes, at::ScalarType dtype, c10::Allocator* allocator) {
  return at::detail::empty_generic(sizes, allocator, c10::DispatchKeySet(c10::DispatchKey::CPU),
                                   dtype, std::nullopt);
}

StorageWatch::StorageWatch(const Tensor& tensor)
    : storage_(tensor.storage().getWeakStorageImpl()) {}

bool StorageWatch::is_of(const Tensor& tensor) const {
  return storage_ && storage_->_unsafe_get_target() == tensor.storage().unsafeGetStorageImpl();
}

void assert_on_device(const Tensor& condition, const std::string& message) {
  constexpr size_t kLongest = 254;  // That the kernel takes.
  at::_assert_async(condition, message.substr(0, kLongest));
}

Tensor base_of(const Tensor& tensor) {
  return tensor.is_view() ? Tensor(tensor._base()) : Tensor();
}

c10::DispatchKey autocast_key(c10::DeviceType device) {
  return at::autocast::get_autocast_dispatch_key_from_device_type(device);
}

bool is_autocast_on(c10::DeviceType device) {
  return at::autocast::is_autocast_enabled(device);
}

Tensor autocast_lowered(const Tensor& tensor, c10::DeviceType device) {
  return at::autocast::cached_cast(at::autocast::get_autocast_dtype(device), tensor, device);
}

std::shared_ptr<Attachment> attachment_of(const Tensor& tensor) {
  const AttachmentSlot* slot = slot_of(tensor);
  return slot != nullptr ? slot->attachment : nullptr;
}

std::shared_ptr<Attachment> attachment_of(const Tensor& tensor,
                                          c10::function_ref<std::shared_ptr<Attachment>()> make) {
  c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  if (impl.get_backend_meta() == nullptr) {
    auto slot = c10::make_intrusive<AttachmentSlot>(make());
    static std::mutex filling;
    const std::lock_guard lock(filling);
    if (impl.get_backend_meta() == nullptr) {
      impl.set_backend_meta(std::move(slot));
    }
  }
  return attachment_of(tensor);
}

std::optional<int64_t> aliases_made_of(const Tensor& tensor) {
  AttachmentSlot* slot = slot_of(tensor);
  if (slot == nullptr) {
    return 0;
  }
  if (slot->has_unwatched_alias) {
    if (c10::raw::intrusive_ptr::use_count(slot) > 1) {
      return std::nullopt;
    }
    slot->has_unwatched_alias = false;
  }
  return slot->aliases.load();
}

VersionWatch::VersionWatch(const Tensor& tensor)
    : counter_(tensor.unsafeGetTensorImpl()->version_counter()),
      start_(is_watching() ? now() : 0) {}

SparseArrays arrays_of(const Tensor& sparse) {
  if (sparse.is_sparse()) {
    const auto& coo = *static_cast<const at::SparseTensorImpl*>(sparse.unsafeGetTensorImpl());
    return {coo.values(), {coo.indices()}, coo.coalesced()};
  }
  const auto& impl = *static_cast<const at::SparseCsrTensorImpl*>(sparse.unsafeGetTensorImpl());
  return {impl.values(), {impl.compressed_indices(), impl.plain_indices()}};
}

Tensor sparse_tensor(const SparseArrays& arrays, IntArrayRef shape, c10::Layout layout,
                     const Tensor& owner) {
  const BelowAutograd below;
  const Tensor values = arrays.values.tensor_data();
  const auto options = values.options().layout(layout);
  Tensor result = layout == c10::kSparse
                      ? at::_sparse_coo_tensor_unsafe(arrays.indices[0], values, shape, options,
                                                      arrays.is_coalesced)
                      : at::_sparse_compressed_tensor_unsafe(arrays.indices[0], arrays.indices[1],
                                                             values, shape, options);
  share_version(result, owner);
  return result;
}

Tensor alias(const Tensor& data, const Tensor& owner) {
  Tensor result = data.tensor_data();
  share_version(result, owner);
  return result;
}

bool has_derivative(const Tensor& input) {
  return needs_gradient(input) || has_tangent(input);
}

bool is_constant(const Tensor& input) {
  return input.defined() && !at::isTensorSubclassLike(input) && !has_derivative(input);
}

bool are_plain(TensorList tensors) {
  constexpr c10::DispatchKeySet kUsual{
      c10::DispatchKey::CPU, c10::DispatchKey::AutogradCPU, c10::DispatchKey::AutocastCPU,
      c10::DispatchKey::BackendSelect, c10::DispatchKey::ADInplaceOrView};
  return kUsual.isSupersetOf(c10::impl::tls_local_dispatch_key_set().included_) &&
         !is_autocast_on(c10::kCPU) && std::ranges::all_of(tensors, [&](const Tensor& each) {
           return !each.defined() || (kUsual.isSupersetOf(each.key_set()) && !has_derivative(each));
         });
}

void differentiate(const Tensor& out, TensorList inputs, c10::function_ref<Backward()> backward,
                   Jvp jvp) {
  // This order lets either mode differentiate the other.
  Step* step = nullptr;
  if (std::any_of(inputs.begin(), inputs.end(), needs_gradient)) {
    const auto node = Nodes<>::make<Step>();
    node->set_next_edges(autograd::collect_next_edges(inputs));
    autograd::set_history(out, node);
    step = static_cast<Step*>(node.get());
  }
  if (std::any_of(inputs.begin(), inputs.end(), has_tangent)) {
    Tensors primals;
    Tensors tangents;
    for (const Tensor& input : inputs) {
      tangents.push_back(tangent_of(input));
      primals.push_back(has_tangent(input) ? input._fw_primal(/*level=*/0) : input);
    }
    out._set_fw_grad(jvp(primals, tangents), /*level=*/0, /*is_inplace_op=*/false);
  }
  if (step != nullptr) {
    Backward rule = backward();
    if (rule.second_result.defined()) {
      autograd::set_history(rule.second_result, out.grad_fn());
    }
    step->fill(std::move(rule), out);
  }
}

StepWatch::StepWatch(const Tensor& out)
    : attach_([weak = Nodes<>::Weak(out.grad_fn())](const Tensor& other, const Tensor& input) {
        const auto node = weak.lock();
        const bool fits = node && node->next_edge(0) == autograd::impl::gradient_edge(input);
        if (fits) {
          autograd::impl::set_gradient_edge(other, {node, 0});
        }
        return fits;
      }) {}

bool StepWatch::attach(const Tensor& out, const Tensor& input) const {
  return attach_(out, input);
}

Tensor input_of_step(const Tensor& tensor, std::string_view name, const Tensor& data) {
  const auto* step = dynamic_cast<const Step*>(tensor.grad_fn().get());
  if (step == nullptr || step->name() != name) {
    return {};
  }
  const autograd::Edge& edge = step->next_edge(0);
  if (edge.function->input_metadata(edge.input_nr).shape_as_dim_vector() != data.sym_sizes()) {
    return {};
  }
  Tensor input = data.tensor_data();
  autograd::impl::set_gradient_edge(input, edge);
  return input;
}

Receiver receiver() {
  const auto current = autograd::get_current_node();
  if (dynamic_cast<const Step*>(current.get()) == nullptr) {  // Compiled autograd has no nodes.
    return {};
  }
  Node& next = *current->next_edge(0).function;
  const auto* plan = autograd::get_current_graph_task_exec_info();
  const bool is_planned = plan != nullptr && plan->contains(&next);
  const bool is_captured = is_planned && plan->at(&next).captures_ != nullptr;
  Receiver result;
  result.retains_grad = !next.retains_grad_hooks().empty();
  result.checks_nan =
      autograd::AnomalyMode::is_enabled() && autograd::AnomalyMode::should_check_nan();
  result.is_observed = is_captured || result.retains_grad || !next.tensor_pre_hooks().empty() ||
                       has_foreign_pre_hooks(next) || !next.post_hooks().empty() ||
                       next.tensor_post_acc_grad_hooks() != nullptr;
  const auto* leaf = dynamic_cast<const autograd::AccumulateGrad*>(&next);
  if (leaf != nullptr && !is_captured && (plan == nullptr || plan->empty() || is_planned)) {
    result.leaf = leaf->variable;
  }
  return result;
}

void accumulate_by(const Tensor& leaf, GradientSum sum) {
  const auto held = autograd::impl::try_get_grad_accumulator(leaf);
  auto* node = dynamic_cast<autograd::AccumulateGrad*>(held.get());
  if (node != nullptr && std::ranges::none_of(node->pre_hooks(), is_accumulation_hook)) {
    node->add_pre_hook(std::make_unique<AccumulationHook>(*node, sum));
  }
}

Mapping::Mapping(TensorList tensors, TensorList indices) {
  check_not_mapped(indices);
  constexpr auto kKey = c10::DispatchKey::FuncTorchBatched;
  is_legacy_ = c10::impl::tls_is_dispatch_key_excluded(kKey) ||
               std::none_of(tensors.begin(), tensors.end(), at::functorch::isBatchedTensor);
  if (is_legacy_) {
    for (const Tensor& tensor : tensors) {
      if (const auto* batched = at::maybeGetBatchedImpl(tensor)) {
        level_ = std::max(level_, batched->bdims().back().level());
      }
    }
  } else {
    const auto layer = at::functorch::maybeCurrentDynamicLayer();
    TORCH_CHECK(layer.has_value(), "a tensor has escaped from the function that vmap was given");
    level_ = layer->layerId();
    guard_.emplace(kKey);
  }
  for (const Tensor& tensor : tensors) {
    if (const Tensor inner = peeled(tensor); inner.defined()) {
      size_ = inner.sym_size(0);
      is_empty_ = TORCH_GUARD_OR_FALSE(size_->sym_eq(0));
      break;
    }
  }
}

Tensor Mapping::peeled(const Tensor& tensor) const {
  if (!is_legacy_) {
    const auto* batched = at::functorch::maybeGetBatchedImpl(tensor);
    return batched != nullptr && batched->level() == level_
               ? batched->value().movedim(batched->bdim(), 0)
               : Tensor();
  }
  const auto* batched = at::maybeGetBatchedImpl(tensor);
  if (batched == nullptr || batched->bdims().back().level() != level_) {
    return {};
  }
  const at::BatchDims outer(batched->bdims().begin(), batched->bdims().end() - 1);
  const int64_t dim = batched->bdims().back().dim();
  const auto hidden = std::count_if(outer.begin(), outer.end(),
                                    [&](const at::BatchDim& other) { return other.dim() < dim; });
  return (outer.empty() ? batched->value() : at::makeBatched(batched->value(), outer))
      .movedim(dim - hidden, 0);
}

Tensor Mapping::first(const Tensor& tensor) const {
  const Tensor inner = peeled(tensor);
  if (!inner.defined()) {
    return tensor.unsqueeze(0);
  }
  return is_empty_ ? inner.sum(0, /*keepdim=*/true).to(inner.scalar_type()) : inner;
}

Tensor Mapping::wrap(const Tensor& result, int64_t dim) const {
  const Tensor items = is_empty_ ? result.narrow(dim, 0, 0) : result;
  dim = c10::maybe_wrap_dim(dim, result.dim());
  if (!is_legacy_) {
    return at::functorch::makeBatched(items, dim, level_);
  }
  // Its rule for as_strided, which forward mode uses, needs the mapped dimension first in memory.
  return at::addBatchDim(dim == 0 ? items : items.movedim(dim, 0).contiguous(), level_, 0);
}

}  // namespace sparse_ext::internals
