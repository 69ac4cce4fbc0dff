// The emulated GPU as a backend, for the tests to install through ctypes.
#include "core/backend.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <utility>

#include "cuda/kernels.h"
#include "cuda/scratch.h"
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

// Fresh memory holds NaN as a value, and -1 as an index.
void poison(void* data, size_t bytes) {
  runtime().enqueue([=] { std::fill_n(static_cast<unsigned char*>(data), bytes, 0xff); });
}

void wait_on_host() {
  ++host_waits;
  if (runtime().is_capturing) {
    runtime().reject("the host waits under capture");
  }
}

}  // namespace

void* sparse_ext::cuda::allocate_scratch(Stream, size_t bytes) {
  void* data = ::operator new(bytes);
  poison(data, bytes);
  return data;
}

// A graph keeps its memory.
void sparse_ext::cuda::release_scratch(void* data) noexcept {
  const std::shared_ptr<void> memory(data, [](void* own) { ::operator delete(own); });
  runtime().enqueue([memory] {});
}

extern "C" {

SPARSE_API const sparse_ext::Backend* emulation_backend() {
  static const sparse_ext::Backend backend{
      .kernels = &sparse_ext::cuda::kernels(),
      .traits = sparse_ext::kGpuTraits,
      .current_stream = [](int) { return runtime().stream(); },
      .is_capturing = [](sparse_ext::Stream) { return runtime().is_capturing; },
      .on_host_wait = wait_on_host,
      .on_allocate = poison};
  return &backend;
}

// There is one graph, and a capture replaces it. Unlike a GPU's, it also does the work.
SPARSE_API void emulation_set_capturing(bool is_capturing) {
  if (is_capturing) {
    runtime().captured.clear();
  }
  runtime().is_capturing = is_capturing;
}

SPARSE_API int emulation_captured() {
  return static_cast<int>(runtime().captured.size());
}

// Some of the graph's steps. If one fails, emulation_violations says why.
SPARSE_API void emulation_replay(int begin, int end) {
  try {
    std::for_each(runtime().captured.begin() + begin, runtime().captured.begin() + end,
                  [](const auto& work) { work(); });
  } catch (const emulation::DeviceAssert& failure) {
    runtime().violations += failure.what();
  } catch (const emulation::Violation&) {
    return;
  }
}

// Launches are as on a GPU with so many processors, and are listed until emulation_loads.
SPARSE_API void emulation_start_loads(int processors) {
  runtime().processors = processors;
  runtime().loads = "";
}

SPARSE_API const char* emulation_loads() {
  runtime().processors = 1;
  return for_python(std::exchange(runtime().loads, std::nullopt).value_or(""));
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
