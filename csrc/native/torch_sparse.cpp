#include "native/torch_sparse.h"

#include <mutex>

#include "autograd/rules.h"
#include "ops/device.h"
#include "ops/owner.h"
#include "sparse_ext/sparse_ext.h"

namespace sparse_ext {
namespace {

using internals::alias;

constexpr const char* kBuildStep = "SparseBuildBackward";

// What we know of one of torch's sparse tensors.
struct TensorRecord final : internals::Attachment {
  internals::VersionWatch made;    // If by us, and so sorted.
  std::optional<Padding> padding;  // Likewise.
  internals::Tensors unpadded;     // Its indices without the padding, as last needed.

  // An inference tensor shows no change, so find_padding looks whether its padding is still zero.
  bool is_as_made() const { return padding && (made.is_unchanged() || !made.is_watching()); }

  // The step that reads its values. All uses share one, so that their gradients add up while they
  // are strided: torch's sum of two CSR tensors leaks memory, and fails beyond 32-bit sizes.
  struct Reading {
    internals::VersionWatch version;
    bool is_coalesced;
    internals::StepWatch step;
  };
  std::mutex mutex;
  std::optional<Reading> reading;
};

std::shared_ptr<TensorRecord> record_of(const Tensor& tensor) {
  const auto make = [] { return std::make_shared<TensorRecord>(); };
  const auto record =
      std::dynamic_pointer_cast<TensorRecord>(internals::attachment_of(tensor, make));
  return record != nullptr ? record : make();
}

Sparse coo_arrays(const Tensor& tensor) {
  const auto [values, indices, is_coalesced] = internals::arrays_of(tensor);
  const SymFormat format{Layout::Sparse, SymDimVector(tensor.sym_sizes()), values.dim() - 1};
  return {alias(values, tensor),
          {alias(indices[0], tensor)},
          format.with_coalesced(is_coalesced).check()};
}

Sparse compressed_arrays(const Tensor& tensor) {
  const auto [values, indices, is_coalesced] = internals::arrays_of(tensor);
  const Tensor& plain = indices[1];
  const int64_t batch_dims = plain.dim() - 1;
  const int64_t block_dims = is_blocked(tensor.layout()) ? 2 : 0;
  SymFormat format{tensor.layout(), SymDimVector(tensor.sym_sizes()),
                   tensor.dim() - batch_dims - 2};
  SPARSE_CHECK(batch_dims >= 0 && format.dense_dim >= 0 &&
                   values.dim() == plain.dim() + block_dims + format.dense_dim &&
                   values.sizes().slice(0, plain.dim()) == plain.sizes() &&
                   plain.sym_sizes().slice(0, batch_dims) == format.batch_shape(),
               "expected plain_indices of shape (*batch, nse) and values of shape (*batch, nse, "
               "...) for shape ",
               tensor.sizes(), ", got ", plain.sizes(), " and ", values.sizes());
  if (block_dims > 0) {
    format.block_rows = values.size(plain.dim());
    format.block_columns = values.size(plain.dim() + 1);
  }
  format.check();
  PatternOwner::adopt(indices, PatternOwner::Origin::Unknown);
  const int64_t nse = plain.size(-1);
  if (batch_dims == 0) {
    return {alias(values, tensor), {alias(indices[0], tensor), alias(plain, tensor)}, format, nse};
  }
  const auto flat = [&](const Tensor& array) {
    const internals::BelowAutograd below;
    return alias(array.flatten(0, batch_dims), tensor);
  };
  Sparse sparse{flat(values),
                {call::stack_offsets(indices[0], format.encode(), nse), flat(plain)},
                format,
                nse};
  if (const auto owner = internals::attachment_of(plain)) {
    internals::attachment_of(sparse.indices[1], [&] { return owner; });
  }
  return sparse;
}

// Its matrices have one NSE.
Tensor assemble(const Sparse& sparse) {
  const SymFormat& format = sparse.format;
  const internals::BelowAutograd below;
  internals::SparseArrays arrays{sparse.values, sparse.indices, format.coalesced};
  const Padding padding{sparse.is_padding, sparse.unpadded_nse};
  if (!format.is_coo()) {
    arrays.values = arrays.values.contiguous();
    if (padding.flags.defined() || format.batch_dim() > 0) {
      arrays.values = arrays.values.resolve_conj().resolve_neg();
    }
    mark_padding(sparse.with_values(arrays.values), padding);
  }
  if (!format.is_coo() && format.batch_dim() > 0) {
    const SymDimVector slots = joined(format.batch_shape(), {*sparse.largest});
    arrays.values = arrays.values.view_symint(joined(slots, format.entry_shape()));
    arrays.indices = {call::split_offsets(sparse.indices[0], format.encode(), *sparse.largest),
                      sparse.indices[1].view_symint(slots)};
  }
  Tensor result =
      internals::sparse_tensor(arrays, concrete(format.shape), format.layout, sparse.values);
  if (!format.is_coo()) {
    const auto record = record_of(result);
    record->made = internals::VersionWatch(result);
    record->padding = padding;
  }
  return result;
}

Sparse saved_pattern(const Saved& saved, Tensor values) {
  return {std::move(values), Tensors(saved.indices), format_of(saved)};
}

// `equal` compares two index arrays of one shape and dtype.
template <class Equal>
bool has_one_pattern(const Sparse& a, const Sparse& b, Equal equal) {
  return a.format == b.format && a.format.coalesced &&
         std::equal(a.indices.begin(), a.indices.end(), b.indices.begin(), b.indices.end(),
                    [&](const Tensor& x, const Tensor& y) {
                      return x.sizes() == y.sizes() && x.dtype() == y.dtype() && equal(x, y);
                    });
}

// The gradient of a sparse tensor may come in any layout, with any pattern.
Gradients build_vjp(const Tensor& given, const Saved& saved) {
  if (!is_sparse(given)) {
    return {call::gather_dense(given, saved.indices, format_of(saved).encode())};
  }
  const Sparse grad = from_torch("the gradient", given, Order::Any);
  const Sparse pattern = saved_pattern(saved, {});
  const auto is_same_memory = [](const Tensor& x, const Tensor& y) {
    return x.const_data_ptr() == y.const_data_ptr() && x.strides() == y.strides();
  };
  // A leaf would keep these values as its .grad, so they are copied.
  return {has_one_pattern(grad, pattern, is_same_memory) ? grad.values.clone()
                                                         : values_at(grad, pattern)};
}

// torch adds COO tensors of most dtypes, but CSR ones only where its BLAS library does.
bool accumulates_as_csr(const Sparse& grad) {
  return grad.format.layout == Layout::SparseCsr && grad.format.dim() == 2 &&
         !c10::isReducedFloatingType(c10::toRealValueType(grad.values.scalar_type()));
}

bool is_csr_on_cpu(const Tensor& tensor) {
  return tensor.layout() == Layout::SparseCsr && tensor.is_cpu();
}

// A GradientSum for a CSR `.grad` on the CPU, where torch's own sum leaks memory.
Tensor added_to_csr(const Tensor& old, const Tensor& grad) {
  if (!is_csr_on_cpu(old) || at::GradMode::is_enabled()) {
    return {};
  }
  if (grad.layout() == Layout::SparseCsr) {
    const Sparse sum = compressed_arrays(old);
    const Sparse added = compressed_arrays(grad);
    if (has_one_pattern(sum, added, [](const Tensor& x, const Tensor& y) { return x.equal(y); })) {
      sum.values.add_(added.values);
      return old;
    }
  }
  return sparse_ext::add(sparse_ext::to_sparse_csr(old),
                         is_sparse(grad) ? sparse_ext::to_sparse_csr(grad) : grad);
}

// Gives a gradient that nobody observes straight to a CSR leaf, and says whether it did. The engine
// then does not add it, by torch's sum, to the gradient from one of torch's own operators.
bool hand_to_leaf(const Tensor& grad, const internals::Receiver& receiver) {
  if (!receiver.leaf.defined() || receiver.is_observed || at::GradMode::is_enabled()) {
    return false;
  }
  Tensor& old = receiver.leaf.mutable_grad();
  const Tensor sum = old.defined()         ? added_to_csr(old, grad)
                     : is_csr_on_cpu(grad) ? grad
                                           : Tensor();
  if (sum.defined()) {
    old = sum;
  }
  return sum.defined();
}

// If we made the tensor, its gradient goes straight to the values that it was made of, the second
// input: that needs no sparse tensor, and strided gradients always add up.
Gradients read_vjp(const Tensor& values, const Saved& saved) {
  const internals::Receiver receiver = internals::receiver();
  if (saved.constants[1].toBool() && !receiver.is_observed) {
    return {{}, values};
  }
  SPARSE_CHECK(!internals::is_transformed(values),
               "a torch sparse tensor cannot hold a batch of gradients; use a RaggedSparse");
  const Sparse given = saved_pattern(saved, values);
  // Repeats of a position each have its whole gradient, which a sparse tensor would add up.
  Sparse grad = with_repeats_zeroed(given);
  grad = grad.format.is_coo() ? grad : coalesced(grad);
  const Tensor leaf_grad = receiver.leaf.defined() ? receiver.leaf.grad() : Tensor();
  // retain_grad() and anomaly mode fail on a CSR gradient, and so does adding one to COO.
  const bool stays_csr = accumulates_as_csr(grad) && !receiver.retains_grad &&
                         !receiver.checks_nan && !(leaf_grad.defined() && leaf_grad.is_sparse());
  if (!grad.format.is_coo() && !stays_csr) {
    grad = converted(grad, {.layout = Layout::Sparse});
  }
  const Tensor result = to_torch(unshared(grad, given), {});
  return {hand_to_leaf(result, receiver) ? Tensor() : result, {}};
}

Tensor no_tangent(TensorList, TensorList) {
  SPARSE_CHECK(false, "a torch sparse tensor cannot hold a tangent; use a RaggedSparse");
}

void record_reading(const Tensor& tensor, const Sparse& sparse) {
  const auto record = record_of(tensor);
  const std::lock_guard lock(record->mutex);
  auto& last = record->reading;
  if (last && last->version.is_unchanged() && last->is_coalesced == sparse.format.coalesced &&
      last->step.attach(sparse.values, tensor)) {
    return;
  }
  const Tensor origin = internals::input_of_step(tensor, kBuildStep, sparse.values);
  const auto backward = [&] {
    return Backward{"SparseReadBackward",
                    read_vjp,
                    {},
                    sparse.indices,
                    {SymIntArrayRef(sparse.format.encode()), origin.defined()},
                    /*is_reusable=*/true};
  };
  differentiate(sparse.values, {tensor, origin}, backward, no_tangent);
  if (tensor.is_leaf() && is_csr_on_cpu(tensor)) {
    internals::accumulate_by(tensor, added_to_csr);
  }
  last = {internals::VersionWatch(tensor), sparse.format.coalesced,
          internals::StepWatch(sparse.values)};
}

bool shares_memory(const Tensor& array, const Sparse& input) {
  const auto is_alias = [memory = internals::unwrapped(array)](const Tensor& other) {
    return other.defined() && memory.is_alias_of(internals::unwrapped(other));
  };
  return is_alias(input.values) ||
         std::any_of(input.indices.begin(), input.indices.end(), is_alias);
}

}  // namespace

Sparse from_torch(const char* argument, const Tensor& given, Order order) {
  SPARSE_CHECK(given.defined(), "expected ", argument, " to be a sparse tensor, got None");
  SPARSE_CHECK(is_sparse(given), "expected ", argument, " to be a sparse tensor, got layout ",
               given.layout());
  const Tensor tensor = internals::unwrapped(given);
  SPARSE_CHECK(!internals::is_transformed(given) && !internals::is_traced(tensor), "expected ",
               argument,
               " to be a plain sparse tensor, got a traced or transformed one; use a RaggedSparse");
  const internals::WithoutTransforms plain;
  Sparse sparse = tensor.is_sparse() ? coo_arrays(tensor) : compressed_arrays(tensor);
  sparse.check();
  if (order == Order::Any && !sparse.format.is_coo() && !tensor.is_meta() &&
      !record_of(tensor)->made.is_unchanged()) {
    sparse.format.coalesced = ops::is_confirmed_sorted(sparse.indices, sparse.format.encode());
    sparse.largest = sparse.format.coalesced ? sparse.largest : std::nullopt;
  }
  if (internals::has_derivative(tensor)) {
    record_reading(tensor, sparse);
  }
  return sparse;
}

Padding padding_of(const Tensor& tensor, const Sparse& stored, bool matters) {
  const auto known_of = [](const Tensor& made) -> std::optional<Padding> {
    const auto record = std::dynamic_pointer_cast<TensorRecord>(internals::attachment_of(made));
    return record && record->is_as_made() ? record->padding : std::nullopt;
  };
  const std::optional<Padding> known = known_of(tensor);
  if (stored.format.is_coo()) {
    return known.value_or(Padding{});
  }
  if (known && (!known->flags.defined() || known->flags.size(0) == stored.values.size(0))) {
    return find_padding(stored, Origin::Ours, *known);
  }
  const Tensor base = internals::base_of(tensor);
  if (is_sparse(base) && !base.is_sparse()) {
    if (const std::optional<Padding> whole = known_of(base)) {
      return find_padding(stored, whole->flags.defined() ? Origin::PartOfOurs : Origin::Ours,
                          *whole);
    }
    if (base.dim() > tensor.dim()) {
      return find_padding(stored, Origin::PartOfOther, {});
    }
  }
  return matters || stored.format.batch_dim() > 0 ? find_padding(stored, Origin::Other, {})
                                                  : Padding{};
}

bool is_known_to_be_padded(const Tensor& tensor) {
  const auto record = std::dynamic_pointer_cast<TensorRecord>(internals::attachment_of(tensor));
  return record && record->is_as_made() && record->padding->flags.defined();
}

void add_doubt(const Tensor& tensor, const Tensor& doubt) {
  const auto record = record_of(tensor);
  if (!record->padding) {
    record->made = internals::VersionWatch(tensor);
    record->padding = Padding{};
  }
  Tensor& own = record->padding->doubt;
  own = own.defined() ? own.logical_or(doubt) : doubt;
}

internals::Tensors with_known_owner(const Tensor& tensor, const internals::Tensors& indices) {
  if (is_asynchronous(tensor.device())) {  // It would have to wait to compare them.
    return indices;
  }
  const auto record = record_of(tensor);
  std::unique_lock lock(record->mutex);
  const internals::Tensors last = record->unpadded;
  lock.unlock();  // ATen may call into Python.
  const bool is_same = !last.empty() && last[0].equal(indices[0]) && last[1].equal(indices[1]);
  const internals::Tensors& used = is_same ? last : indices;
  PatternOwner::adopt(used, PatternOwner::Origin::Result);
  lock.lock();
  return record->unpadded = used;
}

Sparse unshared(Sparse result, const Sparse& input) {
  const auto own = [&](Tensor& array) {
    if (shares_memory(array, input)) {
      array = array.clone(at::MemoryFormat::Contiguous);
    }
  };
  own(result.values);
  std::for_each(result.indices.begin(), result.indices.end(), own);
  return result;
}

Tensor to_torch(const Sparse& result, const Sparse& input) {
  SPARSE_CHECK(
      !internals::is_transformed(result.values),
      "a torch sparse tensor cannot be the result under vmap, forward mode or torch.func's "
      "gradients; use a RaggedSparse");
  const internals::WithoutTransforms plain;
  Sparse constant = result;
  constant.values = internals::unwrapped(result.values);
  if (result.is_padding.defined()) {
    constant.is_padding = internals::unwrapped(result.is_padding);
  }
  std::transform(constant.indices.begin(), constant.indices.end(), constant.indices.begin(),
                 internals::unwrapped);
  const bool shares_values = result.format.is_coo() && input.format.is_coo();
  const Sparse even = unshared(padded(constant), shares_values ? input.with_values({}) : input);
  Tensor tensor = assemble(even);
  const auto backward = [&] {
    return Backward{
        kBuildStep, build_vjp, {}, even.indices, {SymIntArrayRef(even.format.encode())}};
  };
  differentiate(tensor, even.values, backward, no_tangent);
  return tensor;
}

void watch_values(const Tensor& result, const Tensor& given) {
  if (!result.requires_grad()) {
    return;
  }
  const Tensor sparse = internals::unwrapped(given);
  for (const Tensor& watched : {sparse, internals::arrays_of(sparse).values}) {
    if (const internals::VersionWatch version(watched); version.is_watching()) {
      result.register_hook([version](const Tensor&) {
        TORCH_CHECK(
            version.is_unchanged(),
            "one of the variables needed for gradient computation has been modified by an inplace "
            "operation: the values of a sparse operand are at version ",
            version.now(), "; expected version ", version.start(), " instead.");
      });
    }
  }
}

}  // namespace sparse_ext
