// Reductions over the rows that a vector of offsets marks out.
#include "ops/components.h"
#include "ops/pattern.h"

namespace sparse_ext::ops {
namespace {

Tensor reduce_rows(RowOperation operation, const Tensor& a, const Tensor& b,
                   const Tensor& compressed) {
  const Device device("softmax", a);
  device.check("compressed_indices", compressed);
  device.check("output", b);
  check_index_dtype("compressed_indices", compressed.scalar_type());
  const Element element = element_of(a.scalar_type());
  SPARSE_CHECK(element <= Element::BFloat16,
               "expected values of float16, bfloat16, float32 or float64, got ", a.scalar_type());
  SPARSE_CHECK(a.dim() == 4, "expected values of shape (nse, outer, reduced, inner), got ",
               a.sizes());
  SPARSE_CHECK(b.sizes() == a.sizes() && b.scalar_type() == a.scalar_type(),
               "expected an output of ", a.scalar_type(), " and shape ", a.sizes(), ", got ",
               b.scalar_type(), " and ", b.sizes());
  SPARSE_CHECK(compressed.dim() == 1 && compressed.size(0) > 0,
               "expected compressed_indices to be a vector with elements, got shape ",
               compressed.sizes());
  const Tensor offsets = contiguous(compressed);
  const Compressed pattern{index_array(offsets), {}, 1, offsets.size(0) - 1, 0, a.size(0)};
  device.run(device.kernels().patterns.check_compressed, pattern, /*sorted=*/false);

  const Tensor first = contiguous(a);
  const Tensor second = operation == RowOperation::SoftmaxBackward ? contiguous(b) : Tensor();
  Tensor out = device.empty(a.sizes(), a.scalar_type());
  if (out.numel() > 0) {
    device.run(device.kernels().compute.reduce_rows,
               RowTask{operation, element, pattern, a.size(1), a.size(2), a.size(3),
                       first.const_data_ptr(), second.defined() ? second.const_data_ptr() : nullptr,
                       out.mutable_data_ptr()});
  }
  return out;
}

}  // namespace

Tensor row_softmax(const Tensor& values, const Tensor& compressed) {
  return reduce_rows(RowOperation::Softmax, values, values, compressed);
}

Tensor row_softmax_backward(const Tensor& grad, const Tensor& output, const Tensor& compressed) {
  return reduce_rows(RowOperation::SoftmaxBackward, grad, output, compressed);
}

Tensor row_sum(const Tensor& values, const Tensor& compressed) {
  return reduce_rows(RowOperation::Sum, values, values, compressed);
}

}  // namespace sparse_ext::ops
