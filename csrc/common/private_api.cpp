#include "common/private_api.h"

#include <ATen/EmptyTensor.h>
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
#include <c10/core/impl/COW.h>
#include <torch/csrc/autograd/variable.h>

// After torch.func's header, whose functions have the same names.
#include <ATen/LegacyBatchedTensorImpl.h>

#include "common/errors.h"

namespace sparse_ext::internals {
namespace {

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
    torch::autograd::impl::set_version_counter(tensor,
                                               torch::autograd::impl::version_counter(owner));
  }
}

// torch calls a storage's materializer before it first gives out a mutable pointer, and drops it.
template <class Storage>
concept Sealable = requires(Storage storage) {
  storage.has_materializer();
};

template <class Storage>
void seal_storage(Storage& storage) {
  if constexpr (Sealable<Storage>) {
    if (!storage.has_materializer()) {
      storage.set_materializer([](auto) {});
    }
  }
}

template <class Storage>
bool has_seal(const Storage& storage) {
  if constexpr (Sealable<Storage>) {
    return storage.has_materializer() && !c10::impl::cow::is_cow_data_ptr(storage.data_ptr());
  }
  return false;
}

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

void seal(const Tensor& tensor) {
  if (tensor.storage().use_count() == 1) {
    seal_storage(*tensor.storage().unsafeGetStorageImpl());
  }
}

bool is_sealed(const Tensor& tensor) {
  return has_seal(*tensor.storage().unsafeGetStorageImpl());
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
