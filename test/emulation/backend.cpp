// The emulated GPU as a backend, for the tests to install through ctypes.
#include "core/backend.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "cuda/kernels.h"
#include "memory.h"
#include "runtime.h"

namespace {

using emulation::runtime;

std::atomic<int64_t> host_waits = 0;

// Valid until the next call.
const char* for_python(std::string text) {
  static std::string kept;
  kept = std::move(text);
  return kept.c_str();
}

}  // namespace

extern "C" {

SPARSE_API const sparse_ext::Backend* emulation_backend() {
  static const sparse_ext::Backend backend{.kernels = &sparse_ext::cuda::kernels(),
                                           .faults_are_fatal = true,
                                           .current_stream = [](int) { return runtime().stream(); },
                                           .is_capturing = nullptr,
                                           .on_host_wait = [] { ++host_waits; },
                                           // Fresh memory holds NaN as a value, and -1 as an index.
                                           .on_allocate =
                                               [](void* data, size_t bytes) {
                                                 std::fill_n(static_cast<unsigned char*>(data),
                                                             bytes, 0xff);
                                               }};
  return &backend;
}

SPARSE_API int64_t emulation_host_waits() {
  return host_waits;
}

SPARSE_API int64_t emulation_launches() {
  return runtime().launches;
}

SPARSE_API void emulation_set_architecture(int architecture) {
  runtime().architecture = architecture;
}

// These two give what there was since their last call.
SPARSE_API emulation::Traffic emulation_traffic() {
  return std::exchange(emulation::memory.traffic, {});
}

SPARSE_API const char* emulation_violations() {
  return for_python(std::exchange(runtime().violations, ""));
}

// A line for each kernel, with its name and its number of launches.
SPARSE_API const char* emulation_kernels() {
  std::string lines;
  for (const auto& [stub, function] : runtime().functions) {
    lines += function.name + " " + std::to_string(function.launches) + "\n";
  }
  return for_python(lines);
}

// Runs one block of a kernel from any PTX. If that fails, emulation_violations says why.
SPARSE_API void emulation_run(const char* ptx, const char* name, unsigned threads,
                              size_t shared_bytes, void** arguments) {
  emulation::Module module(ptx);
  emulation::Runtime::Function function{&module, name, shared_bytes};
  try {
    runtime().launch(function, {1, threads, shared_bytes}, arguments);
  } catch (const emulation::Violation&) {
    return;
  }
}
}
