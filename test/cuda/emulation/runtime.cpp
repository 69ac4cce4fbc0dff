#include "runtime.h"

#include <cuda_runtime_api.h>

namespace emulation {

Runtime& runtime() {
  static Runtime one;
  return one;
}

void Runtime::reject(const std::string& reason) {
  violations += reason + "\n";
  throw Violation(reason);
}

void Runtime::launch(Function& function, const Grid& grid, void** arguments) {
  constexpr size_t kWithoutOptIn = size_t{48} * 1024;
  const std::lock_guard lock(mutex_);
  try {
    Kernel& kernel = function.module->kernel(function.name);
    const size_t shared_bytes = grid.shared_bytes + kernel.static_shared_bytes;
    if (grid.blocks == 0 || grid.blocks > INT32_MAX || grid.threads == 0 ||
        grid.threads % kLanes != 0 || grid.threads > kernel.most_threads ||
        shared_bytes > kMostSharedBytes ||
        (shared_bytes > kWithoutOptIn && grid.shared_bytes > function.most_dynamic_bytes)) {
      throw Violation(
          "a launch is empty, or exceeds the limits on blocks, threads or shared memory");
    }
    for (size_t i = 0; i < kernel.parameters.size(); ++i) {
      std::memcpy(&kernel.arguments[kernel.parameters[i].offset], arguments[i],
                  kernel.parameters[i].bytes);
    }
    ++function.launches;
    const Work work = run_grid(kernel, grid, ++launches);
    if (loads) {
      *loads += function.name + " " + std::to_string(grid.blocks) + " " +
                std::to_string(work.total) + " " + std::to_string(work.of_busiest_block) + "\n";
    }
    if (is_capturing) {
      std::vector<char> copy(kernel.arguments.begin(), kernel.arguments.end());
      captured.emplace_back([this, &function, &kernel, grid, copy]() mutable {
        std::vector<void*> places;
        places.reserve(kernel.parameters.size());
        for (const Kernel::Parameter& parameter : kernel.parameters) {
          places.push_back(&copy[parameter.offset]);
        }
        launch(function, grid, places.data());
      });
    }
  } catch (const Violation& violation) {
    reject(violation.what() + (" in " + function.name));
  }
}

void Runtime::enqueue(const std::function<void()>& work) {
  work();
  if (is_capturing) {
    captured.push_back(work);
  }
}

}  // namespace emulation

using emulation::runtime;

namespace {

void check_stream(cudaStream_t stream) {
  if (stream != runtime().stream()) {
    runtime().reject("work is not on the current stream");
  }
}

}  // namespace

extern "C" {

// The binary was built with PTX alone, and not compressed.
void** __cudaRegisterFatBinary(void* wrapper) {
  const char* binary = static_cast<const char**>(wrapper)[1];
  const std::string_view bytes(binary + 16, reinterpret_cast<const uint64_t*>(binary)[1]);
  return reinterpret_cast<void**>(new emulation::Module(&bytes.at(bytes.find(".version"))));
}

void __cudaRegisterFunction(void** module, const char* stub, char*, const char* name, int, uint3*,
                            uint3*, dim3*, dim3*, int*) {
  runtime().functions[stub] = {reinterpret_cast<emulation::Module*>(module), name};
}

void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}

// Only <<< >>> comes to these.
cudaError_t __cudaPopCallConfiguration(dim3*, dim3*, size_t*, void*) {
  runtime().reject("a launch does not go through cuda::launch");
}
cudaError_t __cudaGetKernel(cudaKernel_t*, const void*) {
  return cudaErrorNotSupported;
}
cudaError_t __cudaLaunchKernel(cudaKernel_t, dim3, dim3, void**, size_t, cudaStream_t) {
  return cudaErrorNotSupported;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* func, void** args) {
  const dim3& grid = config->gridDim;
  const dim3& block = config->blockDim;
  check_stream(config->stream);
  if (grid.y * grid.z * block.y * block.z != 1) {
    runtime().reject("only launches of one dimension are modelled");
  }
  runtime().launch(runtime().functions.at(func), {grid.x, block.x, config->dynamicSmemBytes}, args);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* devPtr, int value, size_t count, cudaStream_t stream) {
  check_stream(stream);
  runtime().enqueue([=] { std::memset(devPtr, value, count); });
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* func, cudaFuncAttribute attr, int value) {
  if (attr != cudaFuncAttributeMaxDynamicSharedMemorySize) {
    return cudaErrorNotSupported;
  }
  runtime().functions.at(func).most_dynamic_bytes = value;
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attr, const void*) {
  *attr = {};
  attr->ptxVersion = runtime().architecture;
  return cudaSuccess;
}

// Each architecture is a GPU of its own.
cudaError_t cudaGetDevice(int* device) {
  *device = runtime().architecture;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attr, int) {
  const bool is_of_memory = attr == cudaDevAttrMaxSharedMemoryPerBlockOptin;
  *value = is_of_memory ? static_cast<int>(emulation::kMostSharedBytes) : runtime().processors;
  return is_of_memory || attr == cudaDevAttrMultiProcessorCount ? cudaSuccess
                                                                : cudaErrorNotSupported;
}

cudaError_t cudaGetLastError() {
  return cudaSuccess;
}

const char* cudaGetErrorString(cudaError_t) {
  return "the emulated runtime does not support this call";
}
}
