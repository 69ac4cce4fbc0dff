#include "ops/operands.h"

#include "ops/values.h"

namespace sparse_ext {

Tensor without_repeats(const Tensor& tensor, int64_t dims) {
  Tensor result = tensor;
  for (int64_t dim = 0; dim < dims; ++dim) {
    if (tensor.size(dim) > 1 && tensor.stride(dim) == 0) {
      result = result.narrow(dim, 0, 1);
    }
  }
  return result;
}

Tensor resolved(const Tensor& tensor) {
  return aligned(tensor.is_conj() || tensor.is_neg() ? tensor.resolve_conj().resolve_neg()
                                                     : tensor);
}

IndexMap starts_of(const Tensor& tensor, IntArrayRef batch) {
  Axes axes;
  for (int64_t dim = 0; dim < std::ssize(batch); ++dim) {
    axes.add(batch[dim], tensor.size(dim) > 1 ? tensor.stride(dim) : 0);
  }
  return axes.map();
}

Matrices matrices_of(const Tensor& operand, IntArrayRef batch) {
  return {const_cast<void*>(operand.const_data_ptr()), starts_of(operand, batch),
          operand.size(-2) > 1 ? operand.stride(-2) : 0,
          operand.size(-1) > 1 ? operand.stride(-1) : 1};
}

bool is_read_in_place(const Tensor& operand) {
  const bool has_contiguous_rows = operand.size(-1) <= 1 || operand.stride(-1) == 1;
  return has_contiguous_rows && operand.element_size() >= 4 && !operand.is_conj() &&
         !operand.is_neg();
}

Contiguous wanted_order(const Device& device, const Format& format, const Tensor& operand) {
  return device.kernels().compute.wanted_order(
      element_of(operand.scalar_type()), format.block_rows, format.block_columns,
      matrices_of(operand, operand.sizes().slice(0, operand.dim() - 2)), operand.size(-1));
}

Tensor as_kernels_want(const Device& device, const Format& format, const Tensor& operand) {
  const Contiguous order = wanted_order(device, format, operand);
  if (order == Contiguous::AsItIs) {
    return resolved(operand);
  }
  const auto copy = [](const Tensor& t) { return resolved(t.clone(at::MemoryFormat::Contiguous)); };
  return order == Contiguous::Rows ? copy(operand) : copy(operand.mT()).mT();
}

ColumnOperand::ColumnOperand(const Tensor& operand, const Format& format)
    : operand_(operand), entries_{compressed_layout(false, format.is_column_major())} {
  const auto add = [&](int64_t size, int64_t stride) {
    entries_.shape.push_back(size);
    strides_.push_back(stride);
  };
  const int64_t rank = operand.dim() - 2;
  const int64_t copy_dims = rank - format.batch_dim();
  for (int64_t dim = copy_dims; dim < rank; ++dim) {
    add(format.shape[dim - copy_dims], operand.size(dim) > 1 ? operand.stride(dim) : 0);
  }
  add(format.grid_rows(), 0);
  add(format.grid_columns(),
      format.grid_columns() > 1 ? format.block_columns * operand.stride(-2) : 0);
  add(format.block_columns, operand.stride(-2));
  for (int64_t dim = 0; dim < rank; ++dim) {
    const bool is_patterns = dim >= copy_dims && format.shape[dim - copy_dims] != 1;
    add(is_patterns ? 1 : operand.size(dim), operand.stride(dim));
  }
  add(operand.size(-1), operand.stride(-1));
  entries_.dense_dim = rank + 2;
}

bool ColumnOperand::is_mostly_unread(const Tensor& operand, const Format& format, int64_t nse) {
  constexpr int64_t kFewElements = 4096;  // Copying these costs less than choosing among them.
  if (operand.numel() <= kFewElements) {
    return false;
  }
  int64_t choices = operand.size(-2) / format.block_columns;  // Of what an entry may need.
  for (int64_t dim = 0; dim < format.batch_dim(); ++dim) {
    choices *= format.shape[dim] != 1 ? operand.size(dim - format.batch_dim() - 2) : 1;
  }
  return choices / 2 > nse;
}

Tensor ColumnOperand::as_operand(const Tensor& values) const {
  return values.flatten(0, 1).movedim(0, -2);
}

Tensor ColumnOperand::at_entries(const Device& device, const Pattern& pattern) const {
  const Tensor bits = as_operand(gathered(device, pattern, entries_, operand_, strides_));
  const Tensor conjugated = operand_.is_conj() ? bits.conj_physical() : bits;
  return operand_.is_neg() ? conjugated.neg() : conjugated;
}

Tensor ColumnOperand::empty_at_entries(const Device& device, int64_t nse) const {
  return as_operand(device.empty(entries_.values_shape(nse), operand_.scalar_type()));
}

void ColumnOperand::assign(const Device& device, const Tensor& entry_rows,
                           const Tensor& lines) const {
  // A line counts through the matrices that the operand has, and then its rows of blocks.
  Format by_line = entries_;
  by_line.layout = Layout::SparseCsc;
  for (int64_t dim = 0; dim < by_line.batch_dim(); ++dim) {
    by_line.shape[dim] = strides_[dim] == 0 ? 1 : by_line.shape[dim];
  }
  const Addressing bytes(by_line, strides_, operand_.element_size());
  const int word =
      widest_word(address_of(bytes_of(operand_)) | address_of(bytes_of(entry_rows)) | bytes.unit());
  device.run(device.kernels().values.scatter_rows,
             KeyedRows{lines.const_data_ptr<int64_t>(), lines.size(0), bytes.line.map(),
                       bytes.inner.in_units(word).map()},
             word, bytes_of(entry_rows), mutable_bytes_of(operand_));
}

}  // namespace sparse_ext
