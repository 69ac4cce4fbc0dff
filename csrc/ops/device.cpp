#include "ops/device.h"

#include <ATen/Context.h>
#include <ATen/ops/empty.h>

#include <unistd.h>

#include <atomic>
#include <fstream>

#include "common/sizes.h"
#include "cpu/kernels.h"
#include "ops/allocator.h"

namespace sparse_ext {
namespace {

std::atomic<const Backend*> cpu_substitute = nullptr;

thread_local int64_t host_waits = 0;

const Backend& backend_for(c10::Device device) {
  if (device.is_cuda()) {
    SPARSE_CHECK(
        cuda_backend() != nullptr,
        "got a CUDA tensor, but this build has no CUDA kernels (build_info() says why). "
        "With an nvcc that matches torch, rebuild by running, in the source folder: "
        "SPARSE_EXT_CUDA=1 pip install --no-build-isolation --force-reinstall --no-deps .");
    return *cuda_backend();
  }
  SPARSE_CHECK(device.is_cpu(), "expected CPU or CUDA tensors, got one on ", device);
  static const Backend cpu{.kernels = &cpu::kernels()};
  const Backend* substitute = cpu_substitute.load();
  return substitute == nullptr ? cpu : *substitute;
}

Stream stream_of(const Backend& backend, c10::Device device) {
  return backend.current_stream == nullptr ? nullptr : backend.current_stream(device.index());
}

}  // namespace

void sparse_ext_substitute_cpu_backend(const Backend* backend) {
  cpu_substitute = backend;
}

Element element_of(ScalarType dtype) {
  switch (dtype) {
    case at::kFloat:
      return Element::Float;
    case at::kDouble:
      return Element::Double;
    case at::kHalf:
      return Element::Half;
    case at::kBFloat16:
      return Element::BFloat16;
    case at::kComplexHalf:
      return Element::ComplexHalf;
    case at::kComplexFloat:
      return Element::ComplexFloat;
    case at::kComplexDouble:
      return Element::ComplexDouble;
    case at::kByte:
    case at::kChar:
      return Element::Int8;
    case at::kShort:
    case at::kUInt16:
      return Element::Int16;
    case at::kInt:
    case at::kUInt32:
      return Element::Int32;
    case at::kLong:
    case at::kUInt64:
      return Element::Int64;
    case at::kBool:
      return Element::Bool;
    case at::kFloat8_e4m3fn:
      return Element::Float8E4M3;
    case at::kFloat8_e5m2:
      return Element::Float8E5M2;
    case at::kFloat8_e4m3fnuz:
      return Element::Float8E4M3Fnuz;
    case at::kFloat8_e5m2fnuz:
      return Element::Float8E5M2Fnuz;
    default:
      return Element::Opaque;
  }
}

bool Device::allows_tf32(Element element) const {
  return element == Element::Float && backend_.traits.has_tf32 &&
         at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL) ==
             at::Float32Precision::TF32;
}

StreamState current_stream(c10::Device device) {
  if (!device.is_cpu() && !(device.is_cuda() && cuda_backend() != nullptr)) {
    return {};
  }
  const Backend& backend = backend_for(device);
  const Stream stream = stream_of(backend, device);
  if (backend.is_capturing == nullptr) {
    return {stream};
  }
  const c10::DeviceGuard guard(device);  // The default stream is that of the current device.
  return {stream, true, backend.is_capturing(stream)};
}

bool is_asynchronous(c10::Device device) {
  return !device.is_cpu() || backend_for(device).traits.is_asynchronous;
}

Device::Device(const char* operator_name, const Tensor& input)
    : name_(operator_name),
      device_(input.device()),
      backend_(backend_for(device_)),
      guard_(device_),
      stream_(stream_of(backend_, device_)) {}

size_t Device::memory_bytes() const {
  static const size_t of_host = [] {
    const size_t installed = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    size_t of_container = 0;
    std::ifstream("/sys/fs/cgroup/memory.max") >> of_container;
    return of_container > 0 ? std::min(installed, of_container) : installed;
  }();
  return backend_.memory_bytes != nullptr ? backend_.memory_bytes() : of_host;
}

void Device::check(const char* argument, const Tensor& tensor) const {
  SPARSE_CHECK(tensor.defined() && tensor.layout() == at::kStrided, "expected ", argument,
               " to be a strided tensor");
  SPARSE_CHECK(tensor.device() == device_, "expected ", argument, " on ", device_, ", got it on ",
               tensor.device());
}

Tensor Device::empty(at::IntArrayRef sizes, ScalarType dtype) const {
  Tensor tensor = is_asynchronous() ? at::empty(sizes, at::TensorOptions(device_).dtype(dtype))
                                    : empty_on_cpu(sizes, dtype);
  if (backend_.on_allocate != nullptr) {
    backend_.on_allocate(tensor.mutable_data_ptr(), tensor.nbytes());
  }
  return tensor;
}

Tensor Device::zeros(at::IntArrayRef sizes, ScalarType dtype) const {
  Tensor tensor = empty(sizes, dtype);
  fill_with_zeros(tensor);
  return tensor;
}

void Device::fill_with_zeros(const Tensor& without_gaps) const {
  run(kernels().values.zero, without_gaps.mutable_data_ptr(),
      static_cast<int64_t>(without_gaps.nbytes()));
}

void Device::inclusive_scan(const Tensor& counts) const {
  if (kernels().optional.inclusive_scan != nullptr) {
    run(kernels().optional.inclusive_scan, counts.mutable_data_ptr<int64_t>(), counts.numel());
  } else {
    counts.cumsum_(0);
  }
}

Tensor Device::sort(Tensor& keys, int64_t bound) const {
  if (kernels().optional.sort != nullptr) {
    Tensor order = empty(keys.sizes());
    run(kernels().optional.sort, keys.mutable_data_ptr<int64_t>(),
        order.mutable_data_ptr<int64_t>(), keys.numel(), bound);
    return order;
  }
  // ATen's radix sort makes a pass for every byte of the dtype.
  auto [sorted, order] =
      keys.to(fits_int32(bound, 0) ? at::kInt : at::kLong).sort(/*stable=*/true, 0, false);
  keys = sorted.to(at::kLong);
  return order;
}

int64_t Device::waits_of_this_thread() {
  return host_waits;
}

Tensor Device::read_on_host(const Tensor& tensor) const {
  ++host_waits;
  if (backend_.on_host_wait != nullptr) {
    backend_.on_host_wait();
  }
  return device_.is_cpu() ? tensor : tensor.cpu();
}

}  // namespace sparse_ext
