#include "ops/aids.h"

#include "ops/new_pattern.h"

namespace sparse_ext {

Tensor Aids::get(Aid& aid, int64_t width, c10::function_ref<Tensor()> make) {
  {
    const std::lock_guard lock(mutex_);
    if (aid.asked_width != width) {
      aid = {width, {}};
      return {};
    }
    if (aid.tensor.defined()) {
      return aid.tensor;
    }
  }
  Tensor made = make();
  const std::lock_guard lock(mutex_);
  aid = {width, made};
  return made;
}

int64_t Aids::longest_line(const Device& device, const SpmmTask& task) {
  const Tensor sizes = get(sizes_, 0, [&] {
    return device.send_to_host(
        sizes_on_device(device, task.pattern.offsets, task.pattern.all_lines(), 1));
  });
  const int64_t longest =
      sizes.defined() ? __atomic_load_n(sizes.const_data_ptr<int64_t>() + 1, __ATOMIC_RELAXED) : -1;
  return longest < 0 ? task.longest_line : longest;
}

Tensor Aids::short_plain(const Device& device, const Compressed& pattern) {
  return get(short_plain_, pattern.width, [&] {
    Tensor plain = device.empty({pattern.nse}, at::kUInt16);
    device.run(device.kernels().packing.shorten_plain, pattern, plain.mutable_data_ptr<uint16_t>());
    return plain;
  });
}

Tensor Aids::bitmap(const Device& device, const Compressed& pattern, int64_t words) {
  return get(bitmap_, pattern.width, [&] {
    Tensor bits = device.empty({pattern.all_lines(), words}, at::kUInt64);
    device.run(device.kernels().packing.write_bitmap, pattern, bits.mutable_data_ptr<uint64_t>());
    return bits;
  });
}

}  // namespace sparse_ext
