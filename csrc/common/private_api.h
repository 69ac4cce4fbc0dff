// Every use of torch's internals, behind types of our own. Each says why nothing public will do,
// and test/integration/test_private_api.py fails if torch changes what it relies on.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <c10/util/FunctionRef.h>

#include <memory>

#include "common/sizes.h"

namespace sparse_ext::internals {

using at::Tensor;
using at::TensorList;
using Tensors = c10::SmallVector<Tensor, 3>;

// ---- Wrappers. torch.func hides a tensor in one for each transform, and C++ has no way to ask.

Tensor unwrapped(const Tensor& tensor);
// Whether it is fake, functionalized or a subclass that sees every operator.
bool is_traced(const Tensor& tensor);
// Refuses indices that vmap maps over: all its items share one pattern.
void check_not_mapped(TensorList indices);
// Whether vmap, forward mode or a gradient of torch.func applies to it.
bool is_transformed(const Tensor& tensor);

// While it lives, operators go straight to plain autograd.
class WithoutTransforms {
  c10::impl::ExcludeDispatchKeyGuard guard_{c10::DispatchKeySet(
      {c10::DispatchKey::FuncTorchDynamicLayerFrontMode,
       c10::DispatchKey::FuncTorchDynamicLayerBackMode, c10::DispatchKey::FuncTorchBatched})};
};

// ---- Memory. at::empty takes no allocator.

Tensor empty_on_cpu(IntArrayRef sizes, at::ScalarType dtype, c10::Allocator* allocator);

// Knows a tensor's storage again without keeping its memory. No other can get that storage's
// address.
class StorageWatch {
 public:
  StorageWatch() = default;
  explicit StorageWatch(const Tensor& tensor);

  bool is_of(const Tensor& tensor) const;

 private:
  std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> storage_;
};

// A seal on a storage breaks for good when anyone asks torch for a pointer to write through, as
// DLPack, NumPy, `data_ptr()` and operators in place do. It is set only on a storage that no other
// tensor shares, and never with torch 2.11, which lacks the hook.
void seal(const Tensor& tensor);
bool is_sealed(const Tensor& tensor);

// ---- Checks. On a GPU this one is a device-side assert, for which the host does not wait.

void assert_on_device(const Tensor& condition, const std::string& message);

// ---- Autocast. Only Python has a public way to give an operator a rule, and to a fixed dtype.

c10::DispatchKey autocast_key(c10::DeviceType device);
bool is_autocast_on(c10::DeviceType device);
// In autocast's dtype, if it is a tensor that autocast would cast. A leaf's cast is cached.
Tensor autocast_lowered(const Tensor& tensor, c10::DeviceType device);

class WithoutAutocast {
  c10::impl::ExcludeDispatchKeyGuard guard_{c10::autocast_dispatch_keyset};
};

// ---- Attachments. State that lives as long as a tensor, and reaches compiled graphs and backward
// passes with it. It sits in the slot that torch keeps for other back ends' metadata, and is never
// saved.

struct Attachment {
  virtual ~Attachment() = default;
};

// The slot is filled once. It stays empty if another library uses it.
std::shared_ptr<Attachment> attachment_of(const Tensor& tensor);
std::shared_ptr<Attachment> attachment_of(const Tensor& tensor,
                                          c10::function_ref<std::shared_ptr<Attachment>()> make);

// How many aliases `.data` and `.detach()` have made of a tensor since it got an attachment, which
// they share. Nothing while one from `.data` may be alive, since no counter sees its writes.
std::optional<int64_t> aliases_made_of(const Tensor& tensor);

// Follows a tensor's version counter without keeping its memory. Inference tensors have none.
class VersionWatch {
 public:
  VersionWatch() = default;
  explicit VersionWatch(const Tensor& tensor);

  bool is_watching() const { return counter_.enabled(); }
  bool is_unchanged() const { return is_watching() && now() == start_; }
  int64_t start() const { return start_; }
  int64_t now() const { return counter_.current_version(); }

 private:
  c10::VariableVersion counter_{c10::VariableVersion::DISABLED};
  int64_t start_ = 0;
};

// ---- torch's sparse tensors. Their accessors record gradients that fail or go dense, and their
// constructors check and wait.

struct SparseArrays {
  Tensor values;
  Tensors indices;
  bool is_coalesced = true;
};

// The tensor that it is a view of, or an undefined one.
Tensor base_of(const Tensor& tensor);
// Outside any graph, and with version counters of their own.
SparseArrays arrays_of(const Tensor& sparse);
// Unchecked, and with the version counter of `owner`.
Tensor sparse_tensor(const SparseArrays& arrays, IntArrayRef shape, c10::Layout layout,
                     const Tensor& owner);
// `data` outside any graph, and with the version counter of `owner`.
Tensor alias(const Tensor& data, const Tensor& owner);

// ---- Derivatives, as ATen records its own. autograd::Function refuses torch.func and forward
// mode.

using BelowAutograd = at::AutoDispatchBelowADInplaceOrView;

// Within a kernel, for calling code that is not ours.
class AboveAutograd {
  c10::impl::ForceDispatchKeyGuard guard_{
      c10::impl::tls_local_dispatch_key_set().included_ |
          c10::DispatchKeySet(c10::DispatchKey::ADInplaceOrView),
      c10::impl::tls_local_dispatch_key_set().excluded_ -
          c10::autograd_dispatch_keyset_with_ADInplaceOrView};
};

struct Saved {
  std::vector<Tensor> tensors;
  std::vector<Tensor> indices;
  std::vector<c10::IValue> constants;
  std::vector<bool> needs;  // For each input, whether its gradient is wanted.
};

struct Backward {
  const char* name;
  // One gradient for each input. It captures nothing, so that compiled autograd can replay it.
  std::vector<Tensor> (*vjp)(const Tensor& grad, const Saved& saved);
  Tensors tensors = {};
  Tensors indices =
      {};  // Hooks on saved tensors leave these alone, so they keep their attachments.
  std::vector<c10::IValue> constants = {};
  bool is_reusable = false;  // Whether several graphs may hold it, so that nothing is released.
  // Another result of the step. Its gradient follows the saved `tensors`, and either gradient may
  // then be undefined.
  Tensor second_result = {};
};

// An input without a tangent has an undefined one.
using Jvp = c10::function_ref<Tensor(TensorList primals, TensorList tangents)>;

bool needs_gradient(const Tensor& tensor);
bool has_tangent(const Tensor& tensor);
bool has_derivative(const Tensor& input);  // Either of those.
// Whether no derivative, transform, tracer or mode follows what is computed from it.
bool is_constant(const Tensor& input);
// Whether these are constant, strided CPU tensors with no lazy sign, whose operators would go
// straight to their kernels: no autocast, mode or transform is on. Undefined ones are skipped.
bool are_plain(TensorList tensors);
// Makes `out` a function of `inputs`. Each callback runs only if its mode is in use.
void differentiate(const Tensor& out, TensorList inputs, c10::function_ref<Backward()> backward,
                   Jvp jvp);

// The step that made a tensor, without keeping it alive.
class StepWatch {
 public:
  explicit StepWatch(const Tensor& out);
  // Makes `out` that step's result too, if the step lives and its first input is `input`.
  bool attach(const Tensor& out, const Tensor& input) const;

 private:
  std::function<bool(const Tensor&, const Tensor&)> attach_;
};

// If a step called `name` made `tensor` of an input shaped like `data`: `data` in that input's
// place.
Tensor input_of_step(const Tensor& tensor, std::string_view name, const Tensor& data);

// Within a vjp: where the first input's gradient goes next.
struct Receiver {
  bool is_observed = true;    // By a hook, retain_grad() or autograd.grad().
  bool retains_grad = false;  // By retain_grad().
  bool checks_nan = false;    // By anomaly mode.
  Tensor leaf;                // If the gradient is to be added to a leaf's `.grad`.
};
Receiver receiver();

// The sum of a leaf's `.grad` and a new gradient, or undefined to leave it to torch.
using GradientSum = Tensor (*)(const Tensor& old, const Tensor& grad);
// Puts `sum` in place of torch's own, after the leaf's hooks, in the graphs that use `leaf` now.
void accumulate_by(const Tensor& leaf, GradientSum sum);

// ---- vmap. One level of torch.func's, or of the older one behind vectorize=True and gradcheck.
// Only Python has a public way to register a rule, and only for the first.

class Mapping {
 public:
  // For the whole of a rule, whose operators then see the outer levels only.
  Mapping(TensorList tensors, TensorList indices);

  // False if this level maps over none of the tensors.
  explicit operator bool() const { return size_.has_value(); }
  // An empty level is run with one item of zeros, which wrap() drops.
  SymInt size() const { return is_empty_ ? 1 : *size_; }

  // With the mapped dimension first. It has size 1 if the tensor is not mapped.
  Tensor first(const Tensor& tensor) const;
  Tensor last(const Tensor& tensor) const { return first(tensor).movedim(0, tensor.dim()); }
  Tensor wrap(const Tensor& result, int64_t dim) const;

 private:
  Tensor peeled(const Tensor& tensor) const;  // Undefined if not mapped.

  bool is_legacy_ = false;
  bool is_empty_ = false;
  int64_t level_ = 0;
  std::optional<SymInt> size_;
  std::optional<c10::impl::ExcludeDispatchKeyGuard> guard_;
};

// Where a vmap rule is registered, and where a composite is taken apart before any transform.
inline constexpr std::array kMappingKeys{c10::DispatchKey::FuncTorchBatched,
                                         c10::DispatchKey::Batched};
inline constexpr std::array kCompositeKeys{c10::DispatchKey::CompositeImplicitAutograd,
                                           c10::DispatchKey::FuncTorchDynamicLayerFrontMode,
                                           c10::DispatchKey::Batched};

}  // namespace sparse_ext::internals
