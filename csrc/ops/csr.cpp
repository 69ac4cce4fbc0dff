#include "ops/csr.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>

#include "ops/new_pattern.h"
#include "ops/regroup.h"

namespace sparse_ext {
namespace {

// Products then validate the pattern once, and may keep shorter indices.
Csr with_owner(Csr matrix) {
  PatternOwner::adopt({matrix.offsets, matrix.plain}, PatternOwner::Origin::Result);
  return matrix;
}

}  // namespace

Csr Csr::in_new_arrays(const Tensor& offsets, const Tensor& plain, const Tensor& values,
                       int64_t width) {
  const ScalarType dtype = fits_int32(width, plain.size(0)) ? at::kInt : at::kLong;
  return with_owner({offsets.to(dtype, false, /*copy=*/true), plain.to(dtype, false, /*copy=*/true),
                     values, width});
}

Csr Csr::block_diagonal(const SquareBatch& batch) {
  const at::TensorList indices = batch.pattern.tensors();
  const int64_t size = batch.size();
  const Format flat{Layout::SparseCsr, {batch.count(), size, size}};
  const Tensor plain =
      batch.count() == 1 ? indices[1] : ops::positions(indices, flat.encode(), {size, 0, 1});
  return in_new_arrays(indices[0], plain, batch.values, batch.count() * size);
}

Csr Csr::checked(const Device& device, at::TensorList arrays, int64_t width, ScalarType dtype) {
  Pattern pattern(device, arrays.slice(0, 2), one_matrix(arrays, width));
  pattern.check_values(arrays[2]);
  SPARSE_CHECK(arrays[2].scalar_type() == dtype, "expected a preconditioner of A's dtype, ", dtype,
               ", got ", arrays[2].scalar_type());
  pattern.validate_now();
  return {pattern.tensors()[0], pattern.tensors()[1], contiguous(arrays[2]), width};
}

CsrMatrices Csr::view() const {
  return {element_of(values.scalar_type()),
          {index_array(offsets), index_array(plain), 1, rows(), width, plain.size(0)},
          values.const_data_ptr()};
}

Tensor Csr::times_vectors(const Tensor& vectors) const {
  return ops::multiply(values, {offsets, plain}, format().encode(), vectors.t(), {}, 1,
                       /*column_major_out=*/true, {})
      .t();
}

Tensor Csr::times_matrix(const Tensor& matrix) const {
  return ops::multiply(values, {offsets, plain}, format().encode(), matrix, {}, 1,
                       /*column_major_out=*/false, {});
}

Csr Csr::times(const Device& device, const Csr& other) const {
  const Format to{Layout::SparseCsr, {rows(), other.width}};
  if (const auto kernel = solvers_of(device).multiply_whole;
      kernel != nullptr && plain.dtype() == at::kInt && other.plain.dtype() == at::kInt) {
    NewPattern out(device, to, at::kInt);
    const Tensor starts = device.zeros({rows() + 1});
    Tensor sums;
    const auto allocate = [&] {
      device.inclusive_scan(starts);
      out.allocate_from(starts);
      sums = device.empty(out.plain.sizes(), values.scalar_type());
      return AssemblyTask::Arrays{index_array(out.plain), sums.mutable_data_ptr()};
    };
    device.run(kernel, WholeProduct{view(), other.view(), data_of<int64_t>(starts), allocate});
    return with_owner({out.compressed, out.plain, sums, other.width});
  }
  const auto [new_offsets, new_plain, largest] = ops::product_pattern(
      {offsets, plain}, {other.offsets, other.plain}, to.encode(), values.element_size(),
      c10::promoteTypes(plain.scalar_type(), other.plain.scalar_type()));
  const Csr pattern = with_owner({new_offsets, new_plain, {}, other.width});
  return pattern.with_values(
      ops::product_at(values.view({-1, 1, 1}), other.values.view({-1, 1, 1}),
                      {offsets, plain, other.offsets, other.plain, new_offsets, new_plain},
                      other.width, /*transposes=*/false)
          .flatten());
}

Csr Csr::adjoint(const Device& device) const {
  if (plain.size(0) == 0) {
    return {device.zeros({width + 1}, plain.scalar_type()), plain, values, rows()};
  }
  const Format flipped = format().transposed();
  Pattern pattern(device, {offsets, plain}, flipped);
  const Regrouped sorted = Regrouping(flipped, {}, /*may_list_lines=*/false).apply(device, pattern);
  return with_owner(
      {sorted.offsets, sorted.plain, ops::take(values, sorted.order).conj_physical(), rows()});
}

Csr Csr::filtered(const Tensor& keep) const {
  const auto [new_offsets, new_plain, source, largest] =
      ops::filter({offsets, plain}, format().encode(), keep, std::nullopt);
  return with_owner({new_offsets, new_plain, ops::take(values, source), width});
}

Tensor Csr::diagonal() const {
  const Tensor places = at::arange(rows(), offsets.options().dtype(at::kLong)).mul_(width + 1);
  return ops::take(values, ops::find({offsets, plain}, format().encode(), places));
}

Tensor Csr::mirrored_values() const {
  const Tensor mirrors = ops::find({offsets, plain}, format().encode(),
                                   ops::positions({offsets, plain}, format().encode(), {1, width}));
  return ops::take(values, mirrors).conj_physical();
}

double asymmetry_of(const Tensor& values, const Tensor& mirrored_values) {
  if (values.numel() == 0) {
    return 0;
  }
  const Tensor gap = (values - mirrored_values).abs().max();
  return number_on_host<double>(gap.where(gap == 0, gap / values.abs().max()));
}

bool is_rounding(double asymmetry, ScalarType dtype) {
  return asymmetry <= 16 * epsilon_of(dtype);
}

Tensor scrambled(int64_t rows, int64_t columns, int64_t seed, const at::TensorOptions& options) {
  const Tensor steps = at::arange(rows * columns, options.dtype(at::kDouble));
  return steps.add(0.618 * static_cast<double>(seed + 1))
      .sin_()
      .mul_(1e7)
      .frac_()
      .view({rows, columns})
      .to(options.dtype());
}

MeasuredRows::MeasuredRows(const Device& device, const Csr& matrix)
    : diagonal(device.empty({matrix.rows()}, matrix.values.scalar_type())),
      others(device.empty({matrix.rows()}, at::kDouble)),
      strongest(device.empty({matrix.rows()}, at::kDouble)) {
  device.run(solvers_of(device).measure_rows, matrix.view(), view());
}

RowSizes MeasuredRows::view() const {
  return {data_of<void>(diagonal), data_of<double>(others), data_of<double>(strongest)};
}

}  // namespace sparse_ext
