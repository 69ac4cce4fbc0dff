// Kernels with planted faults, which show that the emulation can fail. `planted NAME` runs one.
#include <cstdio>
#include <map>
#include <string>
#include <vector>

#include "cuda/launch.cuh"

alignas(128) extern __shared__ unsigned char sparse_ext_shared[];

namespace {

using sparse_ext::cuda::Pack;

constexpr int kCount = 64;

int* shared() {
  return reinterpret_cast<int*>(sparse_ext_shared);
}

// Reverses through shared memory.
template <bool kWaits>
__global__ void reverse(int* data) {
  shared()[threadIdx.x] = data[threadIdx.x];
  if (kWaits) {
    __syncthreads();
  }
  data[threadIdx.x] = shared()[kCount - 1 - threadIdx.x];
}

__global__ void global_overrun(int* data) {
  data[threadIdx.x + 1] = 0;
}

__global__ void shared_overrun(int*) {
  shared()[threadIdx.x + 1] = 0;
}

__global__ void misaligned_load(int* data) {
  const auto pack = *reinterpret_cast<const Pack<int, 4>*>(data + threadIdx.x % 2);
  shared()[threadIdx.x] = pack.at[3];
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

}  // namespace

int main(int, char** arguments) {
  const std::string name = arguments[1];
  const std::map<std::string, void (*)(int*)> kernels{{"sound", reverse<true>},
                                                      {"too_many_threads", reverse<true>},
                                                      {"wrong_stream", reverse<true>},
                                                      {"missing_barrier", reverse<false>},
                                                      {"global_overrun", global_overrun},
                                                      {"shared_overrun", shared_overrun},
                                                      {"misaligned_load", misaligned_load},
                                                      {"divergent_barrier", divergent_barrier},
                                                      {"divergent_shuffle", divergent_shuffle}};
  std::vector<int> data(kCount, 7);
  try {
    sparse_ext::cuda::launch({name == "wrong_stream" ? nullptr : emulation::current_stream(), 1,
                              name == "too_many_threads" ? 2048 : kCount, kCount * sizeof(int)},
                             kernels.at(name), data.data());
  } catch (const sparse_ext::Fault& fault) {
    std::fprintf(stderr, "%s\n", fault.what());
    return 1;
  }
  if (data != std::vector<int>(kCount, 7)) {
    std::fprintf(stderr, "poisoned memory reached the result\n");
    return 1;
  }
  return 0;
}
