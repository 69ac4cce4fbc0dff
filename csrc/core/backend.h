// A device as operators see it: its kernels and its runtime.
#pragma once

#include <cstddef>

#include "core/kernels.h"

namespace sparse_ext {

// How a device differs from the host, as far as operators care.
struct DeviceTraits {
  bool is_asynchronous = false;   // The host has to wait to read a result, such as a size.
  bool faults_are_fatal = false;  // A failed check is a device-side assert, which nothing catches.
  bool has_tf32 = false;          // Products can round float32 operands to TF32.
};

constexpr DeviceTraits kGpuTraits{
    .is_asynchronous = true, .faults_are_fatal = true, .has_tf32 = true};

// Any function may be null.
struct Backend {
  const Kernels* kernels = nullptr;
  DeviceTraits traits = {};
  Stream (*current_stream)(int device) = nullptr;
  bool (*is_capturing)(Stream) = nullptr;
  void (*on_host_wait)() = nullptr;
  void (*on_allocate)(void* data, size_t bytes) = nullptr;
  size_t (*memory_bytes)() = nullptr;  // Of the current device. Null for the host's.
};

// Serves CPU tensors with another backend, or again with the built-in one if null. This is how
// tests run the CUDA kernels under emulation, and kernels built with sanitizers.
extern "C" SPARSE_API void sparse_ext_substitute_cpu_backend(const Backend* backend);

}  // namespace sparse_ext
