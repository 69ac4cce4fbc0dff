// Under autocast the products run in the lower precision, as torch.matmul does.
#include <ATen/autocast_mode.h>
#include <torch/library.h>

#include "ops/dispatch.h"

namespace sparse_ext {
namespace {

using at::Tensor;

template <c10::DeviceType kDevice>
struct Autocast {
  static Tensor lowered(const Tensor& operand) {
    return at::autocast::cached_cast(at::autocast::get_autocast_dtype(kDevice), operand, kDevice);
  }

  static c10::DispatchKey key() {
    return at::autocast::get_autocast_dispatch_key_from_device_type(kDevice);
  }

  static Tensor spmm(const Tensor& values, at::TensorList indices, at::IntArrayRef format,
                     const Tensor& dense, bool column_major_out) {
    const c10::impl::ExcludeDispatchKeyGuard guard(key());
    return call::spmm(lowered(values), indices, format, lowered(dense), column_major_out);
  }

  static Tensor sddmm(const Tensor& x, const Tensor& y, at::TensorList indices,
                      at::IntArrayRef format, const ops::OptionalTensor& keep,
                      const at::Scalar& scale, const at::Scalar& fill) {
    const c10::impl::ExcludeDispatchKeyGuard guard(key());
    return call::sddmm(lowered(x), lowered(y), indices, format, keep, scale, fill);
  }

  static void install(torch::Library& m) {
    m.impl("_spmm", key(), spmm);
    m.impl("_sddmm", key(), sddmm);
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(sparse_ext, m) {
  Autocast<c10::kCPU>::install(m);
  Autocast<c10::kCUDA>::install(m);
}

}  // namespace sparse_ext
