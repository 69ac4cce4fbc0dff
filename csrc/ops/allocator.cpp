#include "ops/allocator.h"

#include <c10/core/CPUAllocator.h>

#include "common/errors.h"
#include "common/private_api.h"
#include "cpu/runtime/parallel.h"

namespace sparse_ext {
namespace {

// Large CPU results go on huge pages.
struct LargeAllocator final : c10::Allocator {
  static void release(void* data) {
    c10::profiledCPUMemoryReporter().Delete(data);
    cpu::release_aligned(data);
  }

  c10::DataPtr allocate(size_t bytes) override {
    void* data = cpu::allocate_aligned(bytes);
    SPARSE_CHECK(data != nullptr, "not enough memory to allocate ", bytes, " bytes");
    c10::profiledCPUMemoryReporter().New(data, bytes);
    return {data, data, release, c10::kCPU};
  }

  c10::DeleterFnPtr raw_deleter() const override { return release; }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

}  // namespace

at::Tensor empty_on_cpu(at::IntArrayRef sizes, at::ScalarType dtype) {
  static LargeAllocator large;
  auto bytes = static_cast<double>(c10::elementSize(dtype));
  for (const int64_t size : sizes) {
    bytes *= static_cast<double>(size);
  }
  return internals::empty_on_cpu(sizes, dtype,
                                 bytes >= cpu::kLargeAllocation ? &large : c10::GetCPUAllocator());
}

}  // namespace sparse_ext
