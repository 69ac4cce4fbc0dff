// Sparse @ strided. The kernel knows row-major patterns only, and sums nothing over the batch.
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>

#include "ops/components.h"
#include "ops/products.h"
#include "ops/regroup.h"

namespace sparse_ext {
namespace {

class Multiplication {
 public:
  Multiplication(const Device& device, Pattern& pattern, const Format& format, const Tensor& values,
                 const Tensor& dense, const Tensor& out)
      : device_(device),
        pattern_(pattern),
        format_(format),
        rank_(out.dim() - 2),
        copy_dims_(rank_ - format.batch_dim()),
        regrouping_(format, out.sizes().slice(copy_dims_)),
        values_(resolved(without_repeats(values, copy_dims_))),
        dense_(without_repeats(dense, rank_)),
        out_(out) {
    if (!format.is_blocked() || !values_.mT().is_contiguous()) {
      values_ = values_.contiguous();
    }
  }

  void run(Element element, const Constant& scale) {
    SpmmTask task{.element = element,
                  .pattern = pattern_.compressed(),
                  .longest_line = regrouping_.summed() * format_.grid_columns(),
                  .block_rows = format_.block_rows,
                  .block_columns = format_.block_columns,
                  .scale = scale,
                  .allows_tf32 = element == Element::Float && allows_tf32()};
    const Tensor operand = dense_;
    const ColumnOperand columns(operand, format_);
    const bool is_mostly_unread = columns.is_mostly_unread(pattern_.nse());
    const bool gathers =
        is_mostly_unread && (regrouping_.summed() > 1 || !is_read_in_place(dense_));
    // With one column, a separate pass over the indices would be a third of the time.
    if (regrouping_.is_needed() || gathers || out_.size(-1) > 1) {
      pattern_.validate();
    }
    const Regrouped regrouped =
        regrouping_.is_needed() ? regrouping_.apply(device_, pattern_) : Regrouped{};
    longest_regrouped_line_ = regrouped.longest_line;
    if (gathers || regrouped.lines.defined()) {
      dense_ = columns.at_entries(device_, pattern_);
    }
    if (regrouped.lines.defined()) {
      multiply_listed_lines(task, regrouped);
      return;
    }
    if (regrouping_.is_needed()) {
      use_regrouped_lines(task, regrouped, gathers);
    } else {
      use_own_lines(task, gathers);
    }
    if (gathers || !is_mostly_unread) {
      take_batch_as_columns();
    }
    launch(task);
    if (task.check == Check::All) {
      pattern_.note_valid();
    }
  }

 private:
  int64_t pattern_size(int64_t dim) const {
    return dim < copy_dims_ ? 1 : format_.shape[dim - copy_dims_];
  }

  // In these two, `is_gathered` says that the operand has rows for each entry.
  void use_own_lines(SpmmTask& task, bool is_gathered) {
    task.check = pattern_.pending_check();
    if (is_gathered) {
      const Tensor& offsets = pattern_.tensors()[0];
      use_indices(task, offsets, at::arange(pattern_.nse(), offsets.options()));
    }
  }

  void use_regrouped_lines(SpmmTask& task, const Regrouped& regrouped, bool is_gathered) {
    task.pattern = regrouping_.view(regrouped);
    task.order = regrouped.order.const_data_ptr<int64_t>();
    if (is_gathered) {
      use_indices(task, regrouped.offsets, regrouped.order);
    } else if (regrouping_.summed() > 1) {
      use_indices(task, regrouped.offsets, stack_summed_matrices(regrouped.plain));
    }
  }

  // `plain` indexes the operand as it is now. A kernel takes the two arrays in one dtype.
  void use_indices(SpmmTask& task, const Tensor& offsets, const Tensor& plain) {
    indices_ = {offsets.to(plain.dtype()), plain};
    task.pattern.offsets = index_array(indices_[0]);
    task.pattern.plain = index_array(indices_[1]);
    task.pattern.width = dense_.size(-2) / format_.block_columns;
  }

  // Puts the operand's matrices for each sum one below the other, and returns `plain` for that. It
  // counts through all summed matrices at first, and the operand may share one among several.
  Tensor stack_summed_matrices(Tensor plain) {
    DimVector summed;
    DimVector shape(dense_.sizes());
    int64_t inner = format_.grid_columns();
    for (int64_t dim = rank_ - 1; dim >= copy_dims_; --dim) {
      if (!regrouping_.sums(dim - copy_dims_)) {
        continue;
      }
      if (dense_.size(dim) == 1) {
        plain =
            plain.div(inner * pattern_size(dim), "trunc").mul_(inner).add_(plain.remainder(inner));
      }
      summed.insert(summed.begin(), dim);
      inner *= std::exchange(shape[dim], 1);
    }
    shape[rank_] = inner * format_.block_columns;
    const DimVector before_rows(IntArrayRef(identity_order(rank_)).slice(rank_ - summed.size()));
    dense_ = dense_.movedim(summed, before_rows).reshape(shape);
    return plain;
  }

  // Where only the operand varies, its matrices become one wide one if the result's can.
  void take_batch_as_columns() {
    for (int64_t dim = rank_ - 1; dim >= 0; --dim) {
      const int64_t columns = out_.size(-1);
      const auto adjoins = [&](const Tensor& t) {
        return columns == 1 || t.stride(dim) == columns * t.stride(-1);
      };
      const auto widened = [&](const Tensor& t) {
        DimVector sizes(t.sizes());
        DimVector strides(t.strides());
        sizes.back() *= std::exchange(sizes[dim], 1);
        strides.back() = strides[columns == 1 ? dim : rank_ + 1];
        return adjoins(t) ? t.as_strided(sizes, strides) : t.movedim(dim, -2).reshape(sizes);
      };
      if (dense_.size(dim) > 1 && pattern_size(dim) == 1 &&
          (dim >= copy_dims_ || values_.size(dim) == 1) && adjoins(out_)) {
        dense_ = widened(dense_);
        out_ = widened(out_);
      }
    }
  }

  // Only the lines with entries are computed, and then put in their places among zeros.
  void multiply_listed_lines(SpmmTask& task, const Regrouped& regrouped) {
    const int64_t nse = pattern_.nse();
    const Tensor whole = out_;
    const ColumnOperand rows(whole, format_.transposed());
    task.pattern = {index_array(regrouped.offsets), index_array(regrouped.order), 1, nse, nse, nse};
    task.order = regrouped.order.const_data_ptr<int64_t>();
    out_ = rows.empty_at_entries(device_, nse);
    launch(task);
    device_.fill_with_zeros(whole);
    rows.assign(device_, out_, regrouped.lines);
  }

  void launch(SpmmTask& task) const {
    const ComputeKernels& kernels = device_.kernels().compute;
    const Tensor operand = as_kernels_want(device_, format_, dense_);
    const Tensor result = wanted_order(device_, format_, out_) == Contiguous::Rows
                              ? device_.empty(out_.sizes(), out_.scalar_type())
                              : out_;
    const IntArrayRef batch = out_.sizes().slice(0, rank_);
    Axes matrices;
    Axes values;
    int64_t matrices_after = task.pattern.matrices;
    for (int64_t dim = 0; dim < rank_; ++dim) {
      const bool varies = pattern_size(dim) != 1 && batch[dim] != 1;
      matrices_after /= varies ? batch[dim] : 1;
      matrices.add(batch[dim], varies ? matrices_after : 0);
      values.add(batch[dim], dim < copy_dims_ && values_.size(dim) > 1 ? values_.stride(dim) : 0);
    }
    task.matrix = matrices.map();
    task.values = format_.is_blocked() ? matrices_of(values_, {})
                                       : Matrices{const_cast<char*>(bytes_of(values_)), {}, 0, 1};
    task.values.start = values.map();
    task.dense = matrices_of(operand, batch);
    task.out = matrices_of(result, batch);
    task.columns = out_.size(-1);
    if (kernels.spmm_scratch_bytes(task) > 0) {  // For lines that may turn out to be short.
      if (const auto longest =
              task.order != nullptr ? longest_regrouped_line_ : pattern_.owner().longest_line()) {
        task.longest_line = longest->at_most(task.longest_line, device_, task.pattern);
      }
    }
    Tensor scratch;
    if (const int64_t bytes = kernels.spmm_scratch_bytes(task); bytes > 0) {
      scratch = device_.empty({bytes}, at::kByte);
      task.scratch = scratch.mutable_data_ptr();
    }
    device_.run(kernels.spmm, task);
    if (!result.is_same(out_)) {
      out_.copy_(result);
    }
  }

  const Device& device_;
  Pattern& pattern_;
  const Format& format_;
  int64_t rank_;  // Of the batch.
  int64_t copy_dims_;
  Regrouping regrouping_;
  Tensor values_;
  Tensor dense_;
  Tensor out_;
  std::array<Tensor, 2> indices_;  // Made for this call.
  std::shared_ptr<LongestLine> longest_regrouped_line_;
};

}  // namespace

Tensor ops::multiply(const Tensor& values, at::TensorList indices, SymIntArrayRef code,
                     const Tensor& dense, SymIntArrayRef given_batch, const at::Scalar& scale,
                     bool column_major_out) {
  const Device device("matmul", values);
  const Format format = matrix_format(code);
  Pattern pattern(device, indices, format);
  const DimVector batch = concrete(given_batch);
  const int64_t copy_dims = std::ssize(batch) - format.batch_dim();
  DimVector terms(batch);  // The batch before any sum.
  for (int64_t dim = 0; copy_dims >= 0 && dim < format.batch_dim(); ++dim) {
    int64_t& size = terms[copy_dims + dim];
    size = size == 1 ? format.shape[dim] : size;
    SPARSE_CHECK(format.shape[dim] == 1 || format.shape[dim] == size, "expected a batch that fits ",
                 format.sizes(), ", got ", given_batch);
  }
  device.check("the strided operand", dense);
  SPARSE_CHECK(copy_dims >= 0 && dense.dim() == std::ssize(batch) + 2 &&
                   broadcasts_to(dense, terms) && dense.size(-2) == format.columns(),
               "expected dense of shape (*", IntArrayRef(terms), ", ", format.columns(),
               ", n), got ", dense.sizes());
  check_copies("values", device, values, IntArrayRef(batch).slice(0, copy_dims), format,
               pattern.nse());
  const Element element = product_element(values, dense);
  const Constant factor = constant_of("scale", scale, dense.scalar_type());

  const int64_t columns = dense.size(-1);
  const DimVector shape = column_major_out ? joined(batch, {columns, format.rows()})
                                           : joined(batch, {format.rows(), columns});
  Tensor out = device.empty(checked_shape(shape), dense.scalar_type());
  if (column_major_out) {
    out.transpose_(-2, -1);
  }
  if (out.numel() == 0 || pattern.nse() == 0 || dense.numel() == 0) {
    pattern.validate();
    device.fill_with_zeros(out);
  } else {
    Multiplication(device, pattern, format, values, dense, out).run(element, factor);
  }
  return out;
}

}  // namespace sparse_ext
