#include "ops/owner.h"

#include <ATen/record_function.h>

#include "ops/pattern.h"

namespace sparse_ext {
namespace {

std::optional<ChecksumTask> checksum_task(at::TensorList indices) {
  std::array<ChecksumTask::Bytes, 2> arrays;
  for (size_t i = 0; i < arrays.size(); ++i) {
    arrays[i] = {data_of<unsigned char>(indices[i]), static_cast<int64_t>(indices[i].nbytes())};
    if (!indices[i].is_contiguous() || address_of(arrays[i].data) % sizeof(uint64_t) != 0) {
      return std::nullopt;
    }
  }
  return ChecksumTask{arrays[0], arrays[1]};
}

}  // namespace

PatternOwner::Stamp::Stamp(const Tensor& index)
    : storage_(index), place_(place_of(index)), version_(index) {}

std::array<int64_t, 3> PatternOwner::Stamp::place_of(const Tensor& index) {
  return {index.storage_offset(), index.numel(), index.stride(0) * index.element_size()};
}

bool PatternOwner::Stamp::fits(const Tensor& index) const {
  // torch fixes the size of a storage that it has lent to NumPy, where no counter sees a write.
  return version_.is_unchanged() && is_of(index) && index.storage().resizable();
}

PatternOwner::PatternOwner(at::TensorList trusted) {
  if (!trusted.empty()) {
    stamps_ = {Stamp(trusted[0]), Stamp(trusted[1])};
    for (const Tensor& index : trusted) {
      if (internals::attachment_of(index) == nullptr) {  // Another may have been lent by now.
        internals::seal(index);
      }
    }
  }
}

bool PatternOwner::fits(at::TensorList indices) const {
  return stamps_[0].fits(indices[0]) && stamps_[1].fits(indices[1]);
}

void PatternOwner::drop_arrays() {
  kept_.clear();
  cache_.reset();
  checksums_.reset();
}

void PatternOwner::doubt() {
  checksums_.reset();
  valid_width_.reset();
  cache_.reset();
  for (Kept& kept : kept_) {
    kept.is_certain = false;
  }
}

void PatternOwner::adopt(at::TensorList given, Origin origin) {
  const std::array indices{internals::unwrapped(given[0]), internals::unwrapped(given[1])};
  for (const Tensor& index : indices) {
    if (internals::is_traced(index) || index.is_meta() || index.layout() != at::kStrided ||
        index.dim() == 0) {
      return;
    }
  }
  const auto [stream, has_graphs, is_capturing] = current_stream(indices[1].device());
  const bool are_ours = origin != Origin::Unknown && !is_capturing;
  const auto owner =
      std::dynamic_pointer_cast<PatternOwner>(internals::attachment_of(indices[1], [&] {
        return std::make_shared<PatternOwner>(are_ours ? at::TensorList(indices)
                                                       : at::TensorList());
      }));
  // This marks the offsets as seen, and has their aliases counted.
  internals::attachment_of(indices[0], [] { return std::make_shared<internals::Attachment>(); });
  if (owner == nullptr) {
    return;
  }
  const std::lock_guard lock(owner->mutex_);
  if (!is_capturing && std::exchange(owner->stream_, stream) != stream) {
    owner->drop_arrays();
  }
  // Beside other arrays, which anyone may have made, ours are only checked as they are read.
  const bool is_own_pair =
      owner->stamps_[0].is_of(indices[0]) && owner->stamps_[1].is_of(indices[1]);
  if (is_own_pair && !owner->fits(indices)) {
    owner->doubt();
    owner->stamps_ = {};
    if (!has_graphs || (are_ours && origin == Origin::Copy)) {
      owner->stamps_ = {Stamp(indices[0]), Stamp(indices[1])};
    } else {
      owner->drop_arrays();
    }
  }
}

std::shared_ptr<const Analyses> PatternOwner::analyses_of(const Tensor& index) {
  const auto owner = std::dynamic_pointer_cast<PatternOwner>(internals::attachment_of(index));
  if (owner == nullptr) {
    return nullptr;
  }
  const std::lock_guard lock(owner->mutex_);
  return owner->analyses_;
}

void PatternOwner::keep_analyses(const Tensor& index, std::shared_ptr<const Analyses> analyses) {
  const auto owner = std::dynamic_pointer_cast<PatternOwner>(internals::attachment_of(
      index, [] { return std::make_shared<PatternOwner>(at::TensorList()); }));
  if (owner != nullptr) {
    const std::lock_guard lock(owner->mutex_);
    owner->analyses_ = std::move(analyses);
  }
}

PatternOwner::Visit::Visit(const Device& device, at::TensorList indices) : device_(&device) {
  // A CUDA graph is replayed on new contents of the same memory.
  if (!device.is_capturing()) {
    owner_ = std::dynamic_pointer_cast<PatternOwner>(internals::attachment_of(indices[1]));
  }
  if (owner_ == nullptr) {
    return;
  }
  std::unique_lock lock(owner_->mutex_);
  const std::array aliases{internals::aliases_made_of(indices[0]),
                           internals::aliases_made_of(indices[1])};
  is_certain_ = aliases[0] && aliases[1] && owner_->fits(indices);
  if (std::exchange(owner_->aliases_, aliases) != aliases) {
    owner_->doubt();
    if (is_certain_) {  // These may be the aliases, with counters of their own.
      owner_->stamps_ = {Stamp(indices[0]), Stamp(indices[1])};
    }
  }
  if (is_certain_) {
    const bool is_sealed = std::ranges::all_of(indices, internals::is_sealed);
    if (std::exchange(owner_->is_sealed_, is_sealed) != is_sealed) {
      owner_->doubt();
    }
    uncompared_ = is_sealed ? std::nullopt : checksum_task(indices);
    is_certain_ = is_sealed || uncompared_;
  }
  // Another stream could read what is not yet written. It is also where mode="reduce-overhead"
  // warms up, in a pool of which nothing may be kept.
  may_keep_ = owner_->stream_ == device.stream() && (is_certain_ || !device.faults_are_fatal());
  lock.unlock();
  // On a GPU that is one more launch, which only the use of a kept order repays.
  if (uncompared_ && !device.faults_are_fatal()) {
    compare_checksums();
    uncompared_.reset();
  }
}

void PatternOwner::Visit::compare_checksums() const {
  RECORD_FUNCTION("sparse_ext::checksum", c10::ArrayRef<const c10::IValue>{});
  const auto checksum = device_->kernels().patterns.checksum;
  std::unique_lock lock(owner_->mutex_);
  const Tensor known = owner_->checksums_;
  lock.unlock();  // ATen may call into Python.
  ChecksumTask task = *uncompared_;
  if (known.defined()) {
    task.sums = data_of<uint64_t>(known);
    task.compares = true;
    if (device_->faults_are_fatal()) {
      return device_->run(checksum, task);
    }
    if (device_->confirms(checksum, task)) {
      return;
    }
  }
  const Tensor sums = device_->empty({task.pieces()});
  task.sums = data_of<uint64_t>(sums);
  task.compares = false;
  device_->run(checksum, task);
  lock.lock();
  if (known.defined()) {
    owner_->doubt();
  }
  owner_->checksums_ = sums;
}

Check PatternOwner::Visit::needed_check(int64_t width) const {
  if (!is_certain_) {
    return Check::All;
  }
  const std::lock_guard lock(owner_->mutex_);
  if (!owner_->valid_width_ || *owner_->valid_width_ > width) {
    return Check::All;
  }
  return uncompared_ ? Check::AllIfOrderMatters : Check::Bounds;
}

void PatternOwner::Visit::note_valid(int64_t width) const {
  if (is_certain_) {
    const std::lock_guard lock(owner_->mutex_);
    owner_->valid_width_ = width;
  }
}

std::shared_ptr<ProductCache> PatternOwner::Visit::cache() const {
  if (!may_keep_ || !is_certain_) {
    return nullptr;
  }
  const std::lock_guard lock(owner_->mutex_);
  if (owner_->cache_ == nullptr) {
    owner_->cache_ = std::make_shared<ProductCache>(/*keeps_arrays=*/!uncompared_);
  }
  return owner_->cache_;
}

Regrouped PatternOwner::Visit::regrouped(
    IntArrayRef key, c10::function_ref<Regrouped()> compute,
    c10::function_ref<bool(const Regrouped&)> still_holds) const {
  constexpr size_t kMostKept = 4;  // A pattern is used in one or two ways, unless its uses vary.
  if (!may_keep_) {
    return compute();
  }
  if (uncompared_) {
    compare_checksums();
  }
  const auto has_key = [&](const Kept& kept) { return IntArrayRef(kept.key) == key; };
  std::optional<Kept> found;
  {
    const std::lock_guard lock(owner_->mutex_);
    const auto place = std::find_if(owner_->kept_.begin(), owner_->kept_.end(), has_key);
    if (place != owner_->kept_.end()) {
      found = *place;
    }
  }
  if (found && found->is_certain && is_certain_) {
    return found->regrouped;
  }
  Regrouped result = found && still_holds(found->regrouped) ? found->regrouped : compute();
  result.cache = std::make_shared<ProductCache>(/*keeps_arrays=*/true);
  const std::lock_guard lock(owner_->mutex_);
  std::erase_if(owner_->kept_, has_key);
  if (owner_->kept_.size() == kMostKept) {
    owner_->kept_.erase(owner_->kept_.begin());
  }
  owner_->kept_.push_back({DimVector(key), result, is_certain_});
  return result;
}

}  // namespace sparse_ext
