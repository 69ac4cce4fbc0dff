// Runs a grid one block at a time, and a block's threads as fibers that switch where they wait.
// The order of both changes from launch to launch, so that code which relies on one gets caught.
#include <cuda_runtime.h>

#include <algorithm>
#include <array>
#include <mutex>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "fiber.h"

constexpr size_t kSharedBytes = size_t{48} * 1024;
constexpr unsigned kMostThreads = 1024;

dim3 threadIdx, blockIdx, blockDim, gridDim;
alignas(128) unsigned char sparse_ext_shared[kSharedBytes];

namespace emulation {
namespace {

struct Thread {
  Fiber fiber;
  bool is_midway = true;  // Its fiber cannot just be resumed for a new block.
  unsigned mask = 0;      // Of the warp operation that it waits at.
  int site = 0;
  unsigned offer = 0;
  std::array<unsigned, 32> received{};
};

struct Machine {
  std::mutex mutex;
  Fiber scheduler;
  std::array<Thread, kMostThreads> threads;
  std::array<unsigned, kMostThreads / 32> waiting_lanes{};
  std::vector<unsigned> ready;
  std::vector<unsigned> at_barrier;
  const std::function<void()>* body = nullptr;
  const char* failure = nullptr;
  std::minstd_rand random;
  int64_t launches = 0;
} machine;

thread_local const char* last_failure = "";
thread_local bool is_in_kernel = false;

void wait() {
  machine.threads[threadIdx.x].fiber.switch_to(machine.scheduler);
}

[[noreturn]] void thread_entry() {
  Fiber::arrive();
  while (true) {
    machine.threads[threadIdx.x].is_midway = true;
    (*machine.body)();
    machine.threads[threadIdx.x].is_midway = false;
    wait();
  }
}

void reorder(std::vector<unsigned>& items) {
  switch (machine.launches % 3) {
    case 0:
      return std::sort(items.begin(), items.end());
    case 1:
      return std::sort(items.rbegin(), items.rend());
    default:
      return std::shuffle(items.begin(), items.end(), machine.random);
  }
}

std::vector<unsigned> in_some_order(unsigned count) {
  std::vector<unsigned> items(count);
  std::iota(items.begin(), items.end(), 0);
  reorder(items);
  return items;
}

// The last thread to become ready runs first, so one warp gets as far ahead of the rest as it can.
void run_block(const std::vector<unsigned>& order) {
  machine.waiting_lanes = {};
  machine.at_barrier.clear();
  machine.ready = order;
  for (const unsigned index : order) {
    if (machine.threads[index].is_midway) {
      machine.threads[index].fiber.reset(thread_entry);
    }
  }
  while (!machine.ready.empty() && machine.failure == nullptr) {
    threadIdx.x = machine.ready.back();
    machine.ready.pop_back();
    machine.scheduler.switch_to(machine.threads[threadIdx.x].fiber);
  }
  if (machine.failure == nullptr && !machine.at_barrier.empty()) {
    machine.failure = "a barrier was not reached by all of its threads";
  } else if (machine.failure == nullptr &&
             machine.waiting_lanes != decltype(machine.waiting_lanes){}) {
    machine.failure = "a shuffle or ballot was not reached by all of its threads";
  }
}

const char* refusal(const cudaLaunchConfig_t& config) {
  const dim3& grid = config.gridDim;
  const dim3& block = config.blockDim;
  if (grid.x == 0 || grid.x > INT32_MAX || block.x == 0 || block.x > kMostThreads ||
      config.dynamicSmemBytes > kSharedBytes) {
    return "a launch is empty, or exceeds the limits on blocks, threads or shared memory";
  }
  if (grid.y * grid.z * block.y * block.z != 1) {
    return "only one-dimensional launches are emulated";
  }
  return config.stream == current_stream() ? nullptr : "a launch is not on the current stream";
}

}  // namespace

cudaStream_t current_stream() {
  return reinterpret_cast<cudaStream_t>(&machine);
}

int64_t launch_count() {
  return machine.launches;
}

cudaError_t run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& thread) {
  const std::lock_guard lock(machine.mutex);
  ++machine.launches;
  machine.failure = refusal(config);
  if (machine.failure == nullptr) {
    machine.body = &thread;
    gridDim = config.gridDim;
    blockDim = config.blockDim;
    const size_t shared = config.dynamicSmemBytes;
    ASAN_POISON_MEMORY_REGION(sparse_ext_shared, kSharedBytes);
    ASAN_UNPOISON_MEMORY_REGION(sparse_ext_shared, shared);
    const std::vector<unsigned> threads = in_some_order(blockDim.x);
    is_in_kernel = true;
    for (const unsigned block : in_some_order(gridDim.x)) {
      blockIdx.x = block;
      std::memset(sparse_ext_shared, 0xff, shared);
      run_block(threads);
      if (machine.failure != nullptr) {
        break;
      }
    }
    is_in_kernel = false;
  }
  last_failure = machine.failure;
  return machine.failure == nullptr ? cudaSuccess : cudaErrorLaunchFailure;
}

void fail(const char* reason) {
  if (is_in_kernel) {
    machine.failure = reason;
    wait();
  }
  std::fprintf(stderr, "emulation, outside a kernel: %s\n", reason);
  std::abort();
}

const unsigned* meet_warp(unsigned mask, unsigned value, int site) {
  const unsigned lane = threadIdx.x % 32;
  const unsigned first = threadIdx.x - lane;
  Thread* warp = &machine.threads[first];
  unsigned& waiting = machine.waiting_lanes[first / 32];
  if ((mask >> lane & 1) == 0) {
    fail("a shuffle or ballot leaves its own lane out of its mask");
  }
  warp[lane].mask = mask;
  warp[lane].site = site;
  warp[lane].offer = value;
  waiting |= 1U << lane;
  if ((waiting & mask) != mask) {
    wait();
    return warp[lane].received.data();
  }
  std::array<unsigned, 32> offers{};
  for (unsigned rest = mask; rest != 0; rest &= rest - 1) {
    const Thread& other = warp[__builtin_ctz(rest)];
    if (other.mask != mask || other.site != site) {
      fail("a shuffle or ballot was not reached by all of its threads");
    }
    offers[__builtin_ctz(rest)] = other.offer;
  }
  for (unsigned rest = mask; rest != 0; rest &= rest - 1) {
    const unsigned other = __builtin_ctz(rest);
    warp[other].received = offers;
    if (other != lane) {
      machine.ready.push_back(first + other);
    }
  }
  waiting &= ~mask;
  return warp[lane].received.data();
}

void meet_block(int site) {
  machine.threads[threadIdx.x].site = site;
  machine.at_barrier.push_back(threadIdx.x);
  if (machine.threads[machine.at_barrier[0]].site != site) {
    fail("a barrier was not reached by all of its threads");
  }
  if (machine.at_barrier.size() == blockDim.x) {
    reorder(machine.at_barrier);
    machine.ready.swap(machine.at_barrier);
  }
  wait();
}

}  // namespace emulation

const char* cudaGetErrorString(cudaError_t) {
  return emulation::last_failure;
}

cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t stream) {
  if (stream != emulation::current_stream()) {
    emulation::last_failure = "a memset is not on the current stream";
    return cudaErrorLaunchFailure;
  }
  std::memset(data, value, bytes);
  return cudaSuccess;
}

// Kernels are compiled with -fsanitize=alignment, and this takes the place of its run-time library.
extern "C" void __ubsan_handle_type_mismatch_v1(void*, void*) {
  emulation::fail("misaligned or null address");
}

extern "C" void __ubsan_handle_type_mismatch_v1_abort(void* data, void* pointer) {
  __ubsan_handle_type_mismatch_v1(data, pointer);
}
