#include "native/torch_sparse.h"

#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <ATen/ops/_sparse_compressed_tensor_unsafe.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <torch/csrc/autograd/graph_task.h>

#include "autograd/support.h"

namespace sparse_ext {
namespace {

using torch::autograd::Node;
namespace variable = torch::autograd::impl;

const at::SparseTensorImpl& coo_impl(const Tensor& tensor) {
  return *static_cast<const at::SparseTensorImpl*>(tensor.unsafeGetTensorImpl());
}

const at::SparseCsrTensorImpl& compressed_impl(const Tensor& tensor) {
  return *static_cast<const at::SparseCsrTensorImpl*>(tensor.unsafeGetTensorImpl());
}

Tensor raw_values(const Tensor& tensor) {
  return tensor.is_sparse() ? coo_impl(tensor).values() : compressed_impl(tensor).values();
}

// `data` outside any graph, and with the version counter of `owner`.
Tensor alias(const Tensor& data, const Tensor& owner) {
  Tensor result = data.tensor_data();
  if (!result.is_inference() && !owner.is_inference()) {
    variable::set_version_counter(result, variable::version_counter(owner));
  }
  return result;
}

Sparse coo_arrays(const Tensor& tensor) {
  const at::SparseTensorImpl& impl = coo_impl(tensor);
  const Format format{Layout::Sparse,  DimVector(tensor.sizes()), impl.dense_dim(), 1, 1,
                      impl.coalesced()};
  return {alias(impl.values(), tensor), {alias(impl.indices(), tensor)}, format.check()};
}

Sparse compressed_arrays(const Tensor& tensor) {
  const at::SparseCsrTensorImpl& impl = compressed_impl(tensor);
  const Tensor& plain = impl.plain_indices();
  const Tensor& values = impl.values();
  const int64_t batch_dims = plain.dim() - 1;
  const int64_t block_dims = is_blocked(tensor.layout()) ? 2 : 0;
  Format format{tensor.layout(), DimVector(tensor.sizes()), tensor.dim() - batch_dims - 2};
  SPARSE_CHECK(batch_dims >= 0 && format.dense_dim >= 0 &&
                   values.dim() == plain.dim() + block_dims + format.dense_dim &&
                   values.sizes().slice(0, plain.dim()) == plain.sizes() &&
                   plain.sizes().slice(0, batch_dims) == format.batch_shape(),
               "expected plain_indices of shape (*batch, nse) and values of shape (*batch, nse, "
               "...) for shape ",
               tensor.sizes(), ", got ", plain.sizes(), " and ", values.sizes());
  if (block_dims > 0) {
    format.block_rows = values.size(plain.dim());
    format.block_columns = values.size(plain.dim() + 1);
  }
  format.check();
  const int64_t nse = plain.size(-1);
  if (batch_dims == 0) {
    return {alias(values, tensor),
            {alias(impl.compressed_indices(), tensor), alias(plain, tensor)},
            format,
            nse};
  }
  const auto flat = [&](const Tensor& array) {
    return alias(array.tensor_data().flatten(0, batch_dims), tensor);
  };
  return {flat(values),
          {call::stack_offsets(impl.compressed_indices(), format.encode(), nse), flat(plain)},
          format,
          nse};
}

// torch changes a sparse tensor's indices in place (zero_, add_, copy_), so they are never shared.
Tensor assemble(const Sparse& sparse) {
  const Format& format = sparse.format;
  const auto own = [&](const Tensor& index) {
    return sparse.owns_indices ? index : index.clone(at::MemoryFormat::Contiguous);
  };
  const Tensor values = sparse.values.tensor_data();
  const auto options = values.options().layout(format.layout);
  const Below below;
  Tensor result;
  if (format.is_coo()) {
    result = at::_sparse_coo_tensor_unsafe(own(sparse.indices[0]), values, format.shape, options,
                                           format.coalesced);
  } else if (format.batch_shape().empty()) {
    result = at::_sparse_compressed_tensor_unsafe(own(sparse.indices[0]), own(sparse.indices[1]),
                                                  values.contiguous(), format.shape, options);
  } else {
    const DimVector slots = joined(format.batch_shape(), {*sparse.largest});
    result = at::_sparse_compressed_tensor_unsafe(
        call::split_offsets(sparse.indices[0], format.encode(), *sparse.largest),
        own(sparse.indices[1]).view(slots),
        values.contiguous().view(joined(slots, format.entry_shape())), format.shape, options);
  }
  if (!result.is_inference() && !values.is_inference()) {
    variable::set_version_counter(result, variable::version_counter(values));
  }
  return result;
}

Sparse saved_pattern(const Saved& saved, Tensor values) {
  return {std::move(values), {saved.indices().begin(), saved.indices().end()}, saved.format()};
}

bool shares_pattern(const Sparse& a, const Sparse& b) {
  return a.format == b.format && a.format.coalesced &&
         std::equal(a.indices.begin(), a.indices.end(), b.indices.begin(), b.indices.end(),
                    [](const Tensor& x, const Tensor& y) {
                      return x.const_data_ptr() == y.const_data_ptr() && x.sizes() == y.sizes() &&
                             x.strides() == y.strides() && x.dtype() == y.dtype();
                    });
}

// Values to a sparse tensor. Its gradient may come in any layout, with any pattern.
struct Pack : Function<Pack> {
  static Tensor compute(const Tensor&, const Sparse& sparse) { return assemble(sparse); }

  static Tensor forward(AutogradContext* ctx, const Tensor&, const Sparse& sparse) {
    save(ctx, {}, {sparse.indices, sparse.format.encode()});
    ctx->set_materialize_grads(false);
    return assemble(sparse);
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    if (!grads[0].defined()) {
      return {{}, {}};
    }
    const Saved saved(ctx);
    if (!is_sparse(grads[0])) {
      return {call::gather_dense(grads[0], saved.indices(), saved.code), {}};
    }
    const Sparse grad = unpacked("the gradient", grads[0]);
    const Sparse pattern = saved_pattern(saved, {});
    return {shares_pattern(grad, pattern) ? grad.values : values_at(grad, pattern), {}};
  }
};

// Whether a hook, retain_grad() or autograd.grad() wants the gradient that reaches this node.
bool is_observed(Node& node) {
  if (!node.tensor_pre_hooks().empty() || !node.retains_grad_hooks().empty() ||
      !node.pre_hooks().empty() || !node.post_hooks().empty()) {
    return true;
  }
  const auto* plan = torch::autograd::get_current_graph_task_exec_info();
  return plan != nullptr && plan->contains(&node) && plan->at(&node).captures_ != nullptr;
}

// torch adds COO tensors of most dtypes, but CSR ones only where its BLAS library does.
bool accumulates_as_csr(const Format& format, const Tensor& values) {
  return format.layout == Layout::SparseCsr && format.dim() == 2 &&
         !c10::isReducedFloatingType(c10::toRealValueType(values.scalar_type()));
}

// A sparse tensor to its values. If Pack made it, the gradient goes straight to the values that it
// was made of (`origin`): that needs no sparse tensor, and strided gradients always add up.
struct Unpack : Function<Unpack> {
  static Tensor forward(AutogradContext* ctx, const Tensor&, const std::optional<Tensor>& origin,
                        const Sparse& arrays) {
    save(ctx, {}, {arrays.indices, arrays.format.encode()});
    ctx->saved_data["has_origin"] = origin.has_value();
    ctx->set_materialize_grads(false);
    return arrays.values.tensor_data();
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const Saved saved(ctx);
    if (!grads[0].defined()) {
      return {{}, {}, {}};
    }
    Node& producer = *torch::autograd::get_current_node()->next_edge(0).function;
    if (ctx->saved_data["has_origin"].toBool() && !is_observed(producer)) {
      return {{}, grads[0], {}};
    }
    // Repeats of a position each have its whole gradient, which a sparse tensor would add up.
    const Sparse grad = without_repeats(saved_pattern(saved, grads[0]));
    // retain_grad() fails on a CSR gradient.
    const bool keeps_layout =
        grad.format.is_coo() ||
        (accumulates_as_csr(grad.format, grad.values) && producer.retains_grad_hooks().empty());
    return {packed(keeps_layout ? grad : converted(grad, {.layout = Layout::Sparse})), {}, {}};
  }
};

// A stand-in for the values that Pack made `tensor` of, at their place in the graph.
std::optional<Tensor> origin_of(const Tensor& tensor, const Tensor& values) {
  const auto* node = dynamic_cast<const torch::autograd::CppNode<Pack>*>(tensor.grad_fn().get());
  if (node == nullptr || c10::SymIntArrayRef(node->input_info_[0].size) != values.sym_sizes()) {
    return std::nullopt;
  }
  Tensor origin = values.tensor_data();
  variable::set_gradient_edge(origin, node->next_edge(0));
  return origin;
}

}  // namespace

Sparse unpacked(const char* argument, const Tensor& tensor) {
  SPARSE_CHECK(tensor.defined(), "expected ", argument, " to be a sparse tensor, got None");
  SPARSE_CHECK(is_sparse(tensor), "expected ", argument, " to be a sparse tensor, got layout ",
               tensor.layout());
  SPARSE_CHECK(tensor.key_set().has_any(
                   c10::DispatchKeySet({c10::DispatchKey::Sparse, c10::DispatchKey::SparseCsr})) &&
                   !tensor.key_set().has_any(c10::python_ks | c10::functorch_transforms_ks),
               "expected ", argument,
               " to be a plain sparse tensor, got a traced or wrapped one; use RaggedSparse");
  Sparse sparse = tensor.is_sparse() ? coo_arrays(tensor) : compressed_arrays(tensor);
  sparse.check();
  if (is_tracked(tensor)) {
    sparse.values = Unpack::apply(tensor, origin_of(tensor, sparse.values), sparse);
  }
  return sparse;
}

Tensor packed(const Sparse& sparse) {
  const Sparse even = padded(sparse);
  return apply_if<Pack>(is_tracked(even.values), even.values, even);
}

void watch_values(const Tensor& result, const Tensor& sparse) {
  if (!result.requires_grad()) {
    return;
  }
  for (const Tensor& watched : {sparse, raw_values(sparse)}) {
    if (watched.is_inference()) {
      continue;
    }
    const c10::VariableVersion counter = variable::version_counter(watched);
    result.register_hook([counter, expected = counter.current_version()](const Tensor&) {
      TORCH_CHECK(
          counter.current_version() == expected,
          "one of the variables needed for gradient computation has been modified by an inplace "
          "operation: the values of a sparse operand are at version ",
          counter.current_version(), "; expected version ", expected, " instead.");
    });
  }
}

}  // namespace sparse_ext
