// Kernels with planted faults, which show that the emulation can fail. `planted NAME` runs one.
#include <cstdio>
#include <map>
#include <numeric>
#include <string>
#include <vector>

#include "cuda/tile/ptx.cuh"
#include "runtime.h"

namespace {

using namespace sparse_ext::cuda;

constexpr int kCount = 64;

// The first kernels reverse each warp's values through shared memory, if they are sound.
__device__ unsigned mirror() {
  return threadIdx.x ^ 31;
}

enum class Wait { Never, Block, Warp, HalfWarp };

template <Wait kWait>
__global__ void reverse(int* data) {
  __shared__ int values[kCount];
  values[threadIdx.x] = data[threadIdx.x];
  if (kWait == Wait::Block) {
    __syncthreads();
  } else if (kWait != Wait::Never) {
    __syncwarp(kWait == Wait::Warp ? 0xffffffffU : 0xffffU << (threadIdx.x & 16));
  }
  data[threadIdx.x] = values[mirror()];
}

template <int kGroupsLeft, bool kWaitsForBlock>
__global__ void reverse_async(int* data) {
  if (threadIdx.x < kCount / 4) {
    copy_async(shared_address(shared_memory<int>() + 4 * threadIdx.x), data + 4 * threadIdx.x,
               true);
  }
  commit_copies();
  wait_for_copies<kGroupsLeft>();
  if (kWaitsForBlock) {
    __syncthreads();
  }
  const int value = shared_memory<int>()[mirror()];
  __syncthreads();
  data[threadIdx.x] = value;
}

__global__ void unwritten_read(int* data) {
  data[threadIdx.x] = shared_memory<int>()[threadIdx.x];
}

__global__ void overwrite_while_read(int* data) {
  shared_memory<int>()[threadIdx.x] = 0;
  __syncthreads();
  data[threadIdx.x] = shared_memory<int>()[threadIdx.x ^ 1];
  shared_memory<int>()[threadIdx.x] = 1;
}

// One thread of each block sets a bit.
template <bool kIsAtomic>
__global__ void mark(int* data) {
  auto* bits = reinterpret_cast<unsigned*>(data);
  if (threadIdx.x == 0 && (kIsAtomic || blockIdx.x == 0)) {
    atomicOr(bits, 1U << blockIdx.x);
  } else if (threadIdx.x == 0) {
    *bits |= 1U << blockIdx.x;
  }
}

__global__ void global_overrun(int* data) {
  data[threadIdx.x + 1] = 0;
}

__global__ void shared_overrun(int*) {
  shared_memory<int>()[threadIdx.x + 1] = 0;
}

__global__ void misaligned_load(int* data) {
  store_bundle(shared_memory<int>(), load_bundle<4>(data + threadIdx.x % 2));
}

__global__ void divergent_barrier(int*) {
  if (threadIdx.x != 5) {
    __syncthreads();
  }
}

__global__ void divergent_shuffle(int* data) {
  if (threadIdx.x != 5) {
    data[threadIdx.x] = static_cast<int>(__shfl_sync(0xffffffff, threadIdx.x, 0));
  }
}

__global__ void unknown_instruction(int*) {
  SPARSE_PTX("nanosleep.u32 1;");
}

__global__ void failed_assert(int* data) {
  SPARSE_REQUIRE(data[threadIdx.x] < 9, "values must be digits", "");
}

}  // namespace

int main(int, char** arguments) try {
  const std::string name = arguments[1];
  const std::map<std::string, void (*)(int*)> kernels{
      {"block_barrier", reverse<Wait::Block>},
      {"warp_barrier", reverse<Wait::Warp>},
      {"async_copy", reverse_async<0, true>},
      {"atomic_or", mark<true>},
      {"too_many_threads", reverse<Wait::Block>},
      {"wrong_stream", reverse<Wait::Block>},
      {"missing_barrier", reverse<Wait::Never>},
      {"half_warp_barrier", reverse<Wait::HalfWarp>},
      {"early_read", reverse_async<1, true>},
      {"wait_without_barrier", reverse_async<0, false>},
      {"unwritten_read", unwritten_read},
      {"overwrite_while_read", overwrite_while_read},
      {"plain_or", mark<false>},
      {"global_overrun", global_overrun},
      {"shared_overrun", shared_overrun},
      {"misaligned_load", misaligned_load},
      {"divergent_barrier", divergent_barrier},
      {"divergent_shuffle", divergent_shuffle},
      {"unknown_instruction", unknown_instruction},
      {"failed_assert", failed_assert}};
  std::vector<int> data(kCount);
  std::iota(data.begin(), data.end(), 0);
  try {
    launch({name == "wrong_stream" ? nullptr : emulation::runtime().stream(),
            name.ends_with("_or") ? 2 : 1, name == "too_many_threads" ? 2048 : kCount,
            kCount * sizeof(int)},
           kernels.at(name), data.data());
  } catch (const sparse_ext::Fault&) {
    std::puts("caught as the library would");
    return 0;
  }
  std::printf("%d %d\n", data[0], data[kCount - 1]);
  return 0;
} catch (const std::exception& error) {
  std::puts(error.what());
  return 1;
}
