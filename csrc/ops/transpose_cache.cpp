#include "ops/transpose_cache.h"

#include <pthread.h>

#include <array>
#include <map>
#include <mutex>

#include "ops/components.h"

namespace sparse_ext {
namespace {

using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

// A weak reference keeps a storage's address from being reused, so addresses can be keys.
using Key = std::array<int64_t, 9>;

struct Kept {
  WeakStorage compressed;
  WeakStorage plain;
  std::array<int64_t, 2> versions;
  TransposedPattern transposed;
};

class Cache {
 public:
  static Cache& instance() {
    // Never destroyed, since the CUDA allocator may go first; and not locked in a forked child.
    static Cache* const cache = [] {
      const auto unlock = [] { instance().mutex_.unlock(); };
      pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
      return new Cache;
    }();
    return *cache;
  }

  std::optional<TransposedPattern> find(const Key& key, const std::array<int64_t, 2>& versions) {
    const std::lock_guard lock(mutex_);
    const auto found = kept_.find(key);
    if (found == kept_.end() || found->second.versions != versions) {
      return std::nullopt;
    }
    return found->second.transposed;
  }

  void keep(const Key& key, Kept kept) {
    constexpr size_t kMostPatterns = 1024;
    const std::lock_guard lock(mutex_);
    std::erase_if(kept_, [](const auto& item) {
      return item.second.compressed.expired() || item.second.plain.expired();
    });
    if (kept_.size() < kMostPatterns || kept_.contains(key)) {
      kept_.insert_or_assign(key, std::move(kept));
    }
  }

 private:
  std::mutex mutex_;
  std::map<Key, Kept> kept_;
};

TransposedPattern compute(const Device& device, at::TensorList indices, const Compressed& pattern) {
  const Format rows{Layout::SparseCsr, {pattern.matrices, pattern.lines, pattern.width}};
  const Format columns{Layout::SparseCsc, rows.shape};
  const ScalarType dtype =
      pattern.lines <= INT32_MAX && pattern.nse <= INT32_MAX ? at::kInt : at::kLong;
  if (device.kernels().shortcuts == nullptr) {
    const auto result =
        ops::rearrange(device.zeros({pattern.nse}, at::kByte), indices, rows.encode(),
                       columns.encode(), {}, 1, /*merge=*/false, /*with_maps=*/true, dtype);
    return {std::get<1>(result), std::get<2>(result), std::get<3>(result)};
  }
  NewPattern out(device, columns, dtype);
  out.allocate(pattern.nse);
  const Tensor order = device.empty({pattern.nse});
  device.run(device.kernels().shortcuts->transpose,
             TransposeTask{pattern, out.view(), order.mutable_data_ptr<int64_t>()});
  return {out.compressed, out.plain, order};
}

// On a GPU a mismatch is a device-side assert, since the host must not wait for the answer.
bool still_holds(const Device& device, const Compressed& pattern, const TransposedPattern& kept) {
  try {
    device.kernels().patterns.check_transpose(
        device.stream(), {pattern, kept.view(pattern), kept.order.mutable_data_ptr<int64_t>()});
    return true;
  } catch (const Fault&) {
    return false;
  }
}

}  // namespace

TransposedPattern transposed_pattern(const Device& device, at::TensorList indices,
                                     const Compressed& pattern) {
  const Tensor& compressed = indices[0];
  const Tensor& plain = indices[1];
  const bool has_versions = !compressed.is_inference() && !plain.is_inference();
  // A CUDA graph is replayed on new contents of the same memory.
  if (device.is_capturing() || (!has_versions && !plain.is_cpu())) {
    return compute(device, indices, pattern);
  }
  const auto id = [](const void* address) { return static_cast<int64_t>(address_of(address)); };
  const Key key{id(compressed.storage().unsafeGetStorageImpl()),
                compressed.storage_offset(),
                id(plain.storage().unsafeGetStorageImpl()),
                plain.storage_offset(),
                id(device.stream()),
                pattern.matrices,
                pattern.lines,
                pattern.width,
                pattern.nse};
  const auto versions =
      has_versions ? std::array{compressed._version(), plain._version()} : std::array<int64_t, 2>{};
  if (const auto kept = Cache::instance().find(key, versions);
      kept && still_holds(device, pattern, *kept)) {
    return *kept;
  }
  TransposedPattern transposed = compute(device, indices, pattern);
  Cache::instance().keep(key, {compressed.storage().getWeakStorageImpl(),
                               plain.storage().getWeakStorageImpl(), versions, transposed});
  return transposed;
}

}  // namespace sparse_ext
