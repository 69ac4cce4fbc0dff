// The two products. Their kernels know row-major patterns only.
#include "ops/components.h"
#include "ops/transpose_cache.h"

namespace sparse_ext::ops {
namespace {

Element product_element(const Tensor& a, const Tensor& b) {
  SPARSE_CHECK(a.scalar_type() == b.scalar_type(), "expected operands of one dtype, got ",
               a.scalar_type(), " and ", b.scalar_type());
  const Element element = element_of(a.scalar_type());
  SPARSE_CHECK(element < Element::Bool,
               "expected operands of float16, bfloat16, float32, float64, complex64, complex128 or "
               "an integer dtype, got ",
               a.scalar_type());
  return element;
}

Format matrix_format(IntArrayRef code) {
  Format format = Format::decode(code);
  SPARSE_CHECK(!format.is_coo() && format.dense_dim == 0,
               "expected a compressed format with no dense dimensions, got ", code);
  return format;
}

Matrices matrices_of(const Tensor& tensor) {
  const auto stride = [&](int64_t dim) {
    return tensor.size(dim) > 1 ? tensor.stride(dim) : dim / 2;
  };
  return {const_cast<void*>(tensor.const_data_ptr()), stride(0), stride(1), stride(2)};
}

// A batch that repeats one matrix stays one matrix.
Tensor with_contiguous_rows(const Tensor& tensor) {
  if (tensor.size(2) <= 1 || tensor.stride(2) == 1) {
    return tensor;
  }
  return (tensor.stride(0) == 0 ? tensor.narrow(0, 0, 1) : tensor)
      .contiguous()
      .expand(tensor.sizes());
}

Constant constant_of(const char* argument, const at::Scalar& scalar, ScalarType dtype) {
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

}  // namespace

Tensor spmm(const Tensor& values, TensorList indices, IntArrayRef code, const Tensor& dense,
            bool column_major_out) {
  const Device device("_spmm", values);
  const Format format = matrix_format(code);
  // With one column, a separate pass over the indices would be a third of the time.
  const bool kernel_checks = dense.dim() == 3 && dense.size(2) == 1 &&
                             dense.size(0) == format.matrices() && !format.is_column_major();
  const Pattern pattern(device, indices, format, /*checks_plain=*/!kernel_checks);
  pattern.check_values(values);
  device.check("the strided operand", dense);
  const Element element = product_element(values, dense);
  SPARSE_CHECK(
      dense.dim() == 3 && dense.size(1) == format.columns() &&
          (dense.size(0) == 0 || (format.matrices() > 0 && dense.size(0) % format.matrices() == 0)),
      "expected dense of shape (a multiple of ", format.matrices(), ", ", format.columns(),
      ", n), got ", dense.sizes());
  const int64_t batch = dense.size(0);
  const int64_t columns = dense.size(2);
  Tensor out =
      column_major_out
          ? device.empty({batch, columns, format.rows()}, dense.scalar_type()).transpose_(1, 2)
          : device.empty({batch, format.rows(), columns}, dense.scalar_type());
  if (out.numel() == 0 || pattern.nse() == 0) {
    device.run(device.kernels().values.zero, out.mutable_data_ptr(),
               static_cast<int64_t>(out.nbytes()));
    return out;
  }

  const ComputeKernels& kernels = device.kernels().compute;
  const bool wants_rows = kernels.wants_contiguous_rows(format.block_rows, format.block_columns);
  const Tensor operand = aligned(wants_rows ? with_contiguous_rows(dense) : dense);
  const Tensor result =
      wants_rows && !out.is_contiguous() ? device.empty(out.sizes(), out.scalar_type()) : out;
  const Tensor blocks =
      format.is_blocked() && values.mT().is_contiguous() ? aligned(values) : contiguous(values);
  const TransposedPattern transposed =
      format.is_column_major() ? transposed_pattern(device, indices, pattern.compressed())
                               : TransposedPattern{};
  device.run(
      kernels.spmm,
      SpmmTask{
          .element = element,
          .pattern = format.is_column_major() ? transposed.view(pattern.compressed())
                                              : pattern.compressed(),
          .block_rows = format.block_rows,
          .block_columns = format.block_columns,
          .values = format.is_blocked() ? matrices_of(blocks)
                                        : Matrices{const_cast<char*>(bytes_of(blocks)), 1, 0, 1},
          .order = format.is_column_major() ? transposed.order.const_data_ptr<int64_t>() : nullptr,
          .dense = matrices_of(operand),
          .out = matrices_of(result),
          .batch = batch,
          .columns = columns,
          .checks_plain = kernel_checks});
  return result.is_same(out) ? out : out.copy_(result);
}

Tensor sddmm(const Tensor& x, const Tensor& y, TensorList indices, IntArrayRef code,
             const OptionalTensor& keep, const at::Scalar& scale, const at::Scalar& fill) {
  const Device device("_sddmm", x);
  const Format format = matrix_format(code);
  const Pattern pattern(device, indices, format);
  device.check("y", y);
  const Element element = product_element(x, y);
  SPARSE_CHECK(x.dim() == 3 && y.dim() == 3 && x.size(0) == format.matrices() &&
                   y.size(0) == format.matrices() && x.size(1) == format.rows() &&
                   y.size(2) == format.columns() && x.size(2) == y.size(1),
               "expected x and y of shapes (", format.matrices(), ", ", format.rows(), ", k) and (",
               format.matrices(), ", k, ", format.columns(), "), got ", x.sizes(), " and ",
               y.sizes());

  // A column-major pattern samples the transposed product.
  const bool flips = format.is_column_major();
  const Format rows = flips ? format.transposed() : format;
  const auto flipped = [&](const Tensor& blocks) {
    return flips && format.is_blocked() ? blocks.mT() : blocks;
  };
  Tensor kept;
  if (keep && keep->defined()) {
    pattern.check_values(*keep);
    SPARSE_CHECK(keep->scalar_type() == at::kBool, "expected keep to be bool, got ",
                 keep->scalar_type());
    kept = flipped(*keep).contiguous();
  }
  Tensor out = device.empty(rows.values_shape(pattern.nse()), x.scalar_type());
  SddmmTask task;
  task.scale = constant_of("scale", scale, x.scalar_type());
  task.fill = constant_of("fill", fill, x.scalar_type());
  if (pattern.nse() > 0) {
    const ComputeKernels& kernels = device.kernels().compute;
    const auto prepared = [&](const Tensor& operand) {
      if (operand.size(2) == 0) {  // An empty sum is a sum of one zero.
        return device.zeros({1}, operand.scalar_type())
            .expand({operand.size(0), operand.size(1), 1});
      }
      return aligned(kernels.wants_contiguous_rows(rows.block_rows, rows.block_columns)
                         ? with_contiguous_rows(operand)
                         : operand);
    };
    const Tensor left = prepared(flips ? y.mT() : x);
    const Tensor right = prepared(flips ? x : y.mT());
    task.element = element;
    task.pattern = pattern.compressed();
    task.block_rows = rows.block_rows;
    task.block_columns = rows.block_columns;
    task.x = matrices_of(left);
    task.y_transposed = matrices_of(right);
    task.depth = left.size(2);
    task.keep = kept.defined() ? kept.const_data_ptr<bool>() : nullptr;
    task.out = out.mutable_data_ptr();
    device.run(kernels.sddmm, task);
  }
  return flips && format.is_blocked() ? out.transpose_(1, 2) : out;
}

}  // namespace sparse_ext::ops
