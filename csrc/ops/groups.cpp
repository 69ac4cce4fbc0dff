// Positions of entries, and values that go to and come from groups.
#include "common/value_rows.h"
#include "ops/components.h"
#include "ops/values.h"

namespace sparse_ext {
namespace {

Tensor copied_indices(const Device& device, const Tensor& index, int64_t size,
                      Negatives negatives) {
  SPARSE_CHECK(size >= 0, "expected a size that is not negative, got ", size);
  Tensor copy = device.empty(index.sizes());
  device.run(device.kernels().entries.copy_indices, index_array(index), index.numel(), size,
             negatives, copy.mutable_data_ptr<int64_t>());
  return copy;
}

// The rows of `values`, and a place for the sums of their groups.
struct RowSums {
  RowSums(const Device& device, const Tensor& values, int64_t groups) {
    SPARSE_CHECK(values.dim() > 0 && groups >= 0,
                 "expected values with a dimension, and a size that is not negative, got shape ",
                 values.sizes(), " and ", groups);
    in = contiguous(values);
    out = device.empty(joined({groups}, values.sizes().slice(1)), values.scalar_type());
    task = {element_of(in.scalar_type()), in.const_data_ptr(),    in.size(0),
            product(in.sizes().slice(1)), out.mutable_data_ptr(), groups};
    has_kernel = task.element <= Element::BFloat16 && out.numel() > 0;
  }

  void merge(const Device& device, const Tensor& source, const Tensor& target) const {
    if (task.row_size > 0) {
      device.run(device.kernels().values.merge, move_task(in, out, source, target, task.row_size));
    }
  }

  Tensor in;
  Tensor out;
  GroupSums task;
  bool has_kernel;  // Or else they go by a merge.
};

}  // namespace

Tensor ops::positions(TensorList indices, SymIntArrayRef code, SymIntArrayRef given_strides) {
  const Device device("indexing", first_index(indices));
  const Format format = Format::decode(code);
  const DimVector strides = concrete(given_strides);
  SPARSE_CHECK(format.dense_dim == 0 && std::ssize(strides) == format.dim(),
               "expected a stride for each of ", format.dim(), " sparse dimensions, got ",
               given_strides);
  double extent = 0;
  for (int64_t dim = 0; dim < format.dim(); ++dim) {
    extent += std::abs(static_cast<double>(strides[dim])) *
              static_cast<double>(std::max<int64_t>(format.shape[dim] - 1, 0));
  }
  SPARSE_CHECK(extent < 0x1p63, "expected positions below 2^63, got shape ", format.sizes(),
               " and strides ", given_strides);
  Pattern pattern(device, indices, format);
  pattern.validate();
  const Placement at = pattern.placement({format, strides}, 1);
  Tensor positions = device.empty({at.items()});
  device.run(device.kernels().keys.write_keys, at, KeyMap{Axes().add(2, 1).map(), Divisor(1)},
             positions.mutable_data_ptr<int64_t>());
  return positions;
}

Tensor ops::checked_index(const Tensor& index, SymInt size, bool wraps) {
  const Device device("index_select", index);
  const Tensor given = index_vector(device, "index", index);
  const int64_t bound = concrete(size);
  SPARSE_CHECK(bound >= 0, "expected a size that is not negative, got ", bound);
  Tensor copy = device.empty(given.sizes());
  try {
    device.kernels().entries.copy_indices(device.stream(), index_array(given), given.numel(), bound,
                                          wraps ? Negatives::CountFromTheEnd : Negatives::Refused,
                                          copy.mutable_data_ptr<int64_t>());
  } catch (const Fault& fault) {
    TORCH_CHECK_INDEX(false, "sparse_ext::", OperatorName::current(), ": ", fault.what());
  }
  return copy;
}

Tensor ops::take(const Tensor& values, const Tensor& index) {
  const Device device("indexing", values);
  const Tensor source = index_vector(device, "index", index).to(at::kLong);
  return merge_values(values, source, std::nullopt, source.size(0));
}

Tensor ops::add_at(const Tensor& values, const Tensor& given_index, SymInt given_size) {
  const Device device("sum", values);
  const int64_t size = concrete(given_size);
  const Tensor index = index_vector(device, "index", given_index);
  SPARSE_CHECK(values.dim() > 0 && values.size(0) == index.size(0) && size < INT64_MAX,
               "expected a row of values for each of ", index.size(0), " indices, got shape ",
               values.sizes());
  constexpr int64_t kGroupsPerRow = 4;  // Beyond that, wide sums for all would be the main cost.
  if (device.kernels().optional.add_at != nullptr && size / kGroupsPerRow <= index.size(0)) {
    if (const RowSums sums(device, values, size); sums.has_kernel) {
      device.run(device.kernels().optional.add_at, sums.task, index_array(index));
      return sums.out;
    }
  }
  // Rows with a negative index go to one more group.
  Tensor target = copied_indices(device, index, size, Negatives::BecomeTheSize);
  const RowSums sums(device, values, size + 1);
  const Tensor source = device.sort(target, size + 1);
  sums.merge(device, source, target);
  return sums.out.resize_(joined({size}, values.sizes().slice(1)));
}

Tensor ops::sum_lines(const Tensor& values, const Tensor& compressed, const OptionalTensor& order) {
  const Device device("sum", values);
  const Tensor offsets = index_vector(device, "compressed_indices", compressed);
  const RowSums sums(device, values, offsets.size(0) - 1);
  const int64_t count = sums.task.count;
  Tensor source;
  if (order && order->defined()) {
    source = index_vector(device, "order", *order);
    SPARSE_CHECK(source.size(0) == count && source.scalar_type() == offsets.scalar_type(),
                 "expected an order of ", offsets.scalar_type(), " for ", count, " rows, got ",
                 source.scalar_type(), " of shape ", source.sizes());
  }
  Compressed lines{index_array(offsets), {}, 1, sums.task.groups, count, count};
  if (sums.has_kernel) {
    lines.plain = source.defined() ? index_array(source) : IndexArray{};
    device.run(device.kernels().compute.sum_lines, sums.task, lines);
    return sums.out;
  }
  device.run(device.kernels().patterns.check_compressed, lines, /*sorted=*/false);
  sums.merge(device,
             source.defined() ? copied_indices(device, source, count, Negatives::Refused) : source,
             line_of_each(offsets, count));
  return sums.out;
}

}  // namespace sparse_ext
