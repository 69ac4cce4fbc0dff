// What the two products check alike.
#pragma once

#include "ops/operands.h"

namespace sparse_ext {

inline Element product_element(const Tensor& a, const Tensor& b) {
  SPARSE_CHECK(a.scalar_type() == b.scalar_type(), "expected operands of one dtype, got ",
               a.scalar_type(), " and ", b.scalar_type());
  const Element element = element_of(a.scalar_type());
  SPARSE_CHECK(element < Element::Bool,
               "expected operands of float16, bfloat16, float32, float64, complex64, complex128 or "
               "an integer dtype, got ",
               a.scalar_type());
  return element;
}

inline Format matrix_format(SymIntArrayRef code) {
  Format format = Format::decode(code);
  SPARSE_CHECK(!format.is_coo() && format.coalesced && format.dense_dim == 0,
               "expected a sorted, compressed format with no dense dimensions, got ", code);
  return format;
}

inline Constant constant_of(const char* argument, const at::Scalar& scalar, ScalarType dtype) {
  const auto value = scalar.toComplexDouble();
  SPARSE_CHECK(value.imag() == 0 || c10::isComplexType(dtype), "expected a real ", argument,
               " for ", dtype, " operands, got ", value);
  if (!c10::isIntegralType(dtype, /*includeBool=*/false)) {
    return {value.real(), value.imag(), 0};
  }
  if (scalar.isIntegral(/*includeBool=*/true)) {
    return {value.real(), 0, scalar.toLong()};
  }
  SPARSE_CHECK(std::abs(value.real()) < 0x1p63 && value.real() == std::trunc(value.real()),
               "expected an integer ", argument, " for ", dtype, " operands, got ", value.real());
  return {value.real(), 0, static_cast<int64_t>(value.real())};
}

// ExpertTokens::bounds, or undefined without `offs`.
inline Tensor expert_bounds(const Device& device, const Tensor& offs, const Format& format,
                            int64_t tokens) {
  if (!offs.defined()) {
    return {};
  }
  device.check("offs", offs);
  check_index_dtype("offs", offs.scalar_type());
  SPARSE_CHECK(format.batch_dim() == 1 && offs.sizes() == format.batch_shape(),
               "expected offs with one element for each matrix of shape ", format.sizes(),
               ", got shape ", offs.sizes());
  const Tensor ends = contiguous(offs);
  Tensor bounds = device.empty({offs.size(0) + 2});
  device.run(device.kernels().patterns.write_expert_bounds, index_array(ends), offs.size(0), tokens,
             bounds.mutable_data_ptr<int64_t>());
  return bounds;
}

// Refuses negative sizes, and too many elements.
inline DimVector checked_shape(const DimVector& shape) {
  return Format{Layout::Sparse, shape, std::ssize(shape)}.check().shape;
}

// Whether the first sizes of `tensor` are those of `batch`, or 1.
inline bool broadcasts_to(const Tensor& tensor, IntArrayRef batch) {
  return tensor.dim() >= std::ssize(batch) &&
         std::equal(batch.begin(), batch.end(), tensor.sizes().begin(),
                    [](int64_t full, int64_t own) { return own == full || own == 1; });
}

// Checks values of shape (*copies, nse, *block), where `copies` may broadcast.
inline void check_copies(const char* argument, const Device& device, const Tensor& values,
                         IntArrayRef copies, const Format& format, int64_t nse) {
  device.check(argument, values);
  const DimVector one = format.values_shape(nse);
  SPARSE_CHECK(
      broadcasts_to(values, copies) && values.sizes().slice(copies.size()) == IntArrayRef(one),
      "expected ", argument, " of shape ", IntArrayRef(joined(copies, one)), ", got ",
      values.sizes());
}

}  // namespace sparse_ext
