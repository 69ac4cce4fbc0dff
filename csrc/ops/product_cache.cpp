#include "ops/product_cache.h"

#include "ops/new_pattern.h"

namespace sparse_ext {

Tensor ProductCache::get(Entry& entry, int64_t width, c10::function_ref<Tensor()> make) {
  {
    const std::lock_guard lock(mutex_);
    if (!keeps_arrays_ || entry.asked_width != width) {
      entry = {width, {}};
      return {};
    }
    if (entry.tensor.defined()) {
      return entry.tensor;
    }
  }
  Tensor made = make();
  const std::lock_guard lock(mutex_);
  entry = {width, made};
  return made;
}

int64_t ProductCache::longest_line(const Device& device, const SpmmTask& task) {
  std::unique_lock lock(mutex_);
  if (++requests_for_longest_ == 2) {
    lock.unlock();  // ATen may call into Python.
    auto sent = std::make_unique<Mailbox>(
        sizes_on_device(device, task.pattern.offsets, task.pattern.all_lines(), 1).slice(0, 1));
    lock.lock();
    longest_line_ = std::move(sent);
  }
  return longest_line_ ? longest_line_->number().value_or(task.longest_line) : task.longest_line;
}

Tensor ProductCache::short_plain(const Device& device, const Compressed& pattern) {
  return get(short_plain_, pattern.width, [&] {
    Tensor plain = device.empty({pattern.nse}, at::kUInt16);
    device.run(device.kernels().packing.shorten_plain, pattern, plain.mutable_data_ptr<uint16_t>());
    return plain;
  });
}

Tensor ProductCache::bitmap(const Device& device, const Compressed& pattern) {
  return get(bitmap_, pattern.width, [&] { return bitmap_of(device, pattern); });
}

Tensor bitmap_of(const Device& device, const Compressed& pattern) {
  Tensor bits = device.empty({pattern.all_lines(), words_of_a_line(pattern)}, at::kUInt64);
  device.run(device.kernels().packing.write_bitmap, pattern, bits.mutable_data_ptr<uint64_t>());
  return bits;
}

}  // namespace sparse_ext
