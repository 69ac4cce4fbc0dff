#include "ops/owner.h"

namespace sparse_ext {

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
    // Aliases are counted only for a tensor that has an attachment.
    internals::attachment_of(trusted[0], [] { return std::make_shared<internals::Attachment>(); });
  }
}

bool PatternOwner::fits(at::TensorList indices) const {
  return stamps_[0].fits(indices[0]) && stamps_[1].fits(indices[1]);
}

void PatternOwner::doubt() {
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
  if (owner == nullptr) {
    return;
  }
  const std::lock_guard lock(owner->mutex_);
  if (!is_capturing && std::exchange(owner->stream_, stream) != stream) {
    owner->kept_.clear();
    owner->cache_.reset();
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
      owner->kept_.clear();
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

PatternOwner::Visit::Visit(const Device& device, at::TensorList indices) {
  // A CUDA graph is replayed on new contents of the same memory.
  if (!device.is_capturing()) {
    owner_ = std::dynamic_pointer_cast<PatternOwner>(internals::attachment_of(indices[1]));
  }
  if (owner_ == nullptr) {
    return;
  }
  const std::lock_guard lock(owner_->mutex_);
  const std::array aliases{internals::aliases_made_of(indices[0]),
                           internals::aliases_made_of(indices[1])};
  is_certain_ = aliases[0] && aliases[1] && owner_->fits(indices);
  if (std::exchange(owner_->aliases_, aliases) != aliases) {
    owner_->doubt();
    if (is_certain_) {  // These may be the aliases, with counters of their own.
      owner_->stamps_ = {Stamp(indices[0]), Stamp(indices[1])};
    }
  }
  // Another stream could read what is not yet written. It is also where mode="reduce-overhead"
  // warms up, in a pool of which nothing may be kept.
  may_keep_ = owner_->stream_ == device.stream() && (is_certain_ || !device.faults_are_fatal());
}

bool PatternOwner::Visit::is_valid(int64_t width) const {
  if (!is_certain_) {
    return false;
  }
  const std::lock_guard lock(owner_->mutex_);
  return owner_->valid_width_ && *owner_->valid_width_ <= width;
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
    owner_->cache_ = std::make_shared<ProductCache>();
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
  result.cache = std::make_shared<ProductCache>();
  const std::lock_guard lock(owner_->mutex_);
  std::erase_if(owner_->kept_, has_key);
  if (owner_->kept_.size() == kMostKept) {
    owner_->kept_.erase(owner_->kept_.begin());
  }
  owner_->kept_.push_back({DimVector(key), result, is_certain_});
  return result;
}

}  // namespace sparse_ext
