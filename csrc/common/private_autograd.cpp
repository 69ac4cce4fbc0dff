// The part of private_api.h that records derivatives, as nodes of torch's own graph.
#include <ATen/SavedTensorHooks.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/anomaly_mode.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

#include "common/private_api.h"

namespace sparse_ext::internals {
namespace {

namespace autograd = torch::autograd;
namespace compiled = torch::dynamo::autograd;
using autograd::Node;
using autograd::SavedVariable;
using autograd::variable_list;

const Tensor& tangent_of(const Tensor& tensor) {
  return tensor._fw_grad(/*level=*/0);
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

bool has_tangent(const Tensor& tensor) {
  return tensor.defined() && tangent_of(tensor).defined();
}

bool needs_gradient(const Tensor& tensor) {
  return tensor.defined() && tensor.requires_grad() && at::GradMode::is_enabled();
}

bool has_derivative(const Tensor& input) {
  return needs_gradient(input) || has_tangent(input);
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

}  // namespace sparse_ext::internals
