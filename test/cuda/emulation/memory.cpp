#include "memory.h"

// Null, unless the process runs under AddressSanitizer, which knows where allocations end.
extern "C" __attribute__((weak)) void* __asan_region_is_poisoned(void* begin, size_t bytes);

namespace emulation {

Memory memory;

void Memory::start_grid(const Kernel& kernel, const Grid& grid) {
  kernel_ = &kernel;
  dynamic_bytes_ = grid.shared_bytes;
  local_stride_ = (kernel.local_bytes + 15) / 16 * 16;
  local_.resize(local_stride_ * grid.threads);
  copies_.resize(grid.threads);
  bytes_read_.resize(grid.threads);
  global_history_.clear();
  clock.start_grid();
  race.clear();
}

void Memory::start_block() {
  std::fill_n(&shared_[kStaticShared], kernel_->static_shared_bytes, -1);
  std::fill_n(&shared_[kDynamicShared], dynamic_bytes_, -1);
  std::fill(local_.begin(), local_.end(), -1);
  std::fill(bytes_read_.begin(), bytes_read_.end(), 0);
  for (Copies& copies : copies_) {
    copies.pending.clear();
  }
  shared_history_.clear();
  clock.start_block();
}

uint64_t Memory::local_of(int thread) const {
  return reinterpret_cast<uintptr_t>(local_.data()) + thread * local_stride_;
}

char* Memory::resolve(Space space, uint64_t address, int bytes, int thread, Access access) {
  const auto is_within = [&](uint64_t begin, size_t size) {
    return address - begin < size && address - begin + bytes <= size;
  };
  const auto arguments = reinterpret_cast<uintptr_t>(kernel_->arguments.data());
  if (space == Space::Shared) {
    address = shared_window() + static_cast<uint32_t>(address);
  }
  const Space found = is_within(arguments, kernel_->arguments.size()) ? Space::Parameter
                      : is_within(shared_window(), shared_.size())    ? Space::Shared
                      : is_within(local_of(0), local_.size())         ? Space::Local
                                                                      : Space::Global;
  auto* place = reinterpret_cast<char*>(address);  // NOLINT(performance-no-int-to-ptr)
  if (address % bytes != 0) {
    throw Violation("a misaligned address");
  }
  bool is_inside = space == found || space == Space::Generic;
  if (found == Space::Parameter) {
    is_inside = is_inside && access == Access::Read;
  } else if (found == Space::Local) {
    is_inside = is_inside && is_within(local_of(thread), kernel_->local_bytes);
  } else if (found == Space::Shared) {
    is_inside =
        is_inside && (is_within(shared_window() + kDynamicShared, dynamic_bytes_) ||
                      is_within(shared_window() + kStaticShared, kernel_->static_shared_bytes));
  } else {
    constexpr uint64_t kFirstMapped = 1 << 16;
    constexpr uint64_t kAddresses = uint64_t{1} << 48;
    is_inside = is_inside && is_within(kFirstMapped, kAddresses) &&
                (__asan_region_is_poisoned == nullptr ||
                 __asan_region_is_poisoned(place, bytes) == nullptr);
  }
  if (!is_inside) {
    throw Violation("an address is out of bounds");
  }
  if (found == Space::Shared || found == Space::Global) {
    (found == Space::Shared ? shared_history_ : global_history_)
        .record(address, bytes, thread, access);
  }
  if (found == Space::Global && access == Access::Read) {
    traffic.total += bytes;
    traffic.in_vectors += bytes == 16 ? bytes : 0;
    traffic.most_of_a_thread = std::max(traffic.most_of_a_thread, bytes_read_[thread] += bytes);
  }
  return place;
}

void Memory::copy_async(int thread, uint64_t target, uint64_t source, int bytes, int source_bytes) {
  if (source_bytes < 0 || source_bytes > bytes) {
    throw Violation("a cp.async reads more than it writes");
  }
  Copy copy{static_cast<uint32_t>(target), bytes, copies_[thread].groups, {}};
  if (source_bytes != 0 && source % bytes != 0) {
    throw Violation("a misaligned address");
  }
  const int step = source_bytes == bytes ? bytes : 1;
  for (int i = 0; i < source_bytes; i += step) {
    std::memcpy(&copy.data[i], resolve(Space::Global, source + i, step, thread, Access::Read),
                step);
  }
  resolve(Space::Shared, target, bytes, thread, Access::PendingWrite);
  copies_[thread].pending.push_back(copy);
}

void Memory::commit_copies(int thread) {
  ++copies_[thread].groups;
}

void Memory::wait_for_copies(int thread, uint64_t groups_left) {
  Copies& copies = copies_[thread];
  auto copy = copies.pending.begin();
  for (; copy != copies.pending.end() && copy->group + groups_left < copies.groups; ++copy) {
    std::memcpy(&shared_[copy->target], copy->data.data(), copy->bytes);
    shared_history_.complete_write(shared_window() + copy->target, copy->bytes, thread);
  }
  copies.pending.erase(copies.pending.begin(), copy);
}

}  // namespace emulation
