// One call of a component operator on its inputs' device: memory, kernels and host waits.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>

#include "common/errors.h"
#include "core/backend.h"

namespace sparse_ext {

using at::ScalarType;
using at::Tensor;

// The CUDA backend, or null in a build without it.
const Backend* cuda_backend();

Element element_of(ScalarType dtype);

struct StreamState {
  Stream stream = nullptr;  // Null where there are no streams, or no kernels.
  bool has_graphs = false;
  bool is_capturing = false;
};

StreamState current_stream(c10::Device device);

// Whether the host has to wait to learn a size.
bool is_asynchronous(c10::Device device);

class Device {
 public:
  // `operator_name` is for errors in a compiled graph or a backward pass, where no caller gave one.
  Device(const char* operator_name, const Tensor& input);

  const Kernels& kernels() const { return *backend_.kernels; }
  bool faults_are_fatal() const { return backend_.traits.faults_are_fatal; }
  bool is_asynchronous() const { return backend_.traits.is_asynchronous; }
  // Whether torch's setting lets products round such operands to TF32.
  bool allows_tf32(Element element) const;
  size_t memory_bytes() const;
  Stream stream() const { return stream_; }
  bool is_capturing() const {
    return backend_.is_capturing != nullptr && backend_.is_capturing(stream_);
  }

  template <class... Parameters, class... Arguments>
  void run(void (*kernel)(Stream, Parameters...), Arguments&&... arguments) const {
    try {
      kernel(stream_, std::forward<Arguments>(arguments)...);
    } catch (const Fault& fault) {
      SPARSE_CHECK(false, fault.what());
    }
  }

  // Whether a kernel that only checks is content. It is not run, and the answer is no, on a device
  // where its failure would be fatal.
  template <class... Parameters, class... Arguments>
  bool confirms(void (*check)(Stream, Parameters...), Arguments&&... arguments) const {
    if (faults_are_fatal()) {
      return false;
    }
    try {
      check(stream_, std::forward<Arguments>(arguments)...);
      return true;
    } catch (const Fault&) {
      return false;
    }
  }

  // Checks that `tensor` is a strided one on this device.
  void check(const char* argument, const Tensor& tensor) const;

  Tensor empty(at::IntArrayRef sizes, ScalarType dtype = at::kLong) const;
  Tensor zeros(at::IntArrayRef sizes, ScalarType dtype = at::kLong) const;
  void fill_with_zeros(const Tensor& without_gaps) const;

  // In place, on int64 vectors. sort() is stable and returns each key's former place.
  void inclusive_scan(const Tensor& counts) const;
  Tensor sort(Tensor& keys, int64_t bound) const;

  // The only way in which the host waits for a device.
  Tensor read_on_host(const Tensor& tensor) const;
  static int64_t waits_of_this_thread();

 private:
  OperatorName name_;
  c10::Device device_;
  const Backend& backend_;
  c10::DeviceGuard guard_;
  Stream stream_;
};

// A tensor's one element. The host waits for it.
template <class T>
T number_on_host(const Tensor& tensor) {
  constexpr ScalarType kDtype = c10::CppTypeToScalarType<T>::value;
  const Tensor number = tensor.scalar_type() == kDtype ? tensor : tensor.to(kDtype);
  return *Device("conversion", number).read_on_host(number).template const_data_ptr<T>();
}

}  // namespace sparse_ext
