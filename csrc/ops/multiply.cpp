// Sparse @ strided. The kernel knows row-major patterns only, and sums nothing over the batch.
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/record_function.h>

#include "ops/dispatch.h"
#include "ops/products.h"
#include "ops/regroup.h"
#include "ops/spmm.h"

namespace sparse_ext {
namespace {

// For a result that is mostly, or all, zeros.
void add_bias(const Tensor& out, const Tensor& bias, const Tensor& offs = {}) {
  if (bias.defined()) {
    out.add_(bias_by_column(bias, offs, out.size(-1)));
  }
}

Tensor checked_bias(const Device& device, const ops::OptionalTensor& bias, const Format& format,
                    const Tensor& dense, bool sums) {
  if (!bias || !bias->defined()) {
    return {};
  }
  device.check("bias", *bias);
  const IntArrayRef rows = format.sizes().slice(0, format.batch_dim() + 1);
  SPARSE_CHECK(!sums && bias->scalar_type() == dense.scalar_type() && bias->dim() > 0 &&
                   bias->dim() <= std::ssize(rows) &&
                   bias->sizes() == rows.slice(rows.size() - bias->dim()) &&
                   bias->numel() == product(rows),
               "expected a bias of ", dense.scalar_type(), " and shape ", rows,
               ", and no sum over the batch, got ", bias->scalar_type(), " and ", bias->sizes());
  return resolved(*bias).contiguous();
}

class Multiplication {
 public:
  Multiplication(const Device& device, Pattern& pattern, const Format& format, const Tensor& values,
                 const Tensor& dense, const Tensor& bias, const Tensor& bounds, const Tensor& out)
      : device_(device),
        pattern_(pattern),
        format_(format),
        rank_(out.dim() - 2),
        copy_dims_(rank_ - format.batch_dim()),
        regrouping_(format, bounds.defined() ? format.batch_shape() : out.sizes().slice(copy_dims_),
                    /*may_list_lines=*/!bounds.defined()),
        values_(resolved(without_repeats(values, copy_dims_))),
        dense_(without_repeats(dense, rank_)),
        bias_(bias),
        bounds_(bounds),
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
                  .allows_tf32 = device_.allows_tf32(element),
                  .bias = bias_.defined() ? bias_.const_data_ptr() : nullptr,
                  .experts = {data_of<int64_t>(bounds_)}};
    if (!multiply_with_no_transpose(task)) {
      multiply_by_lines(task);
    }
    if (task.check == Check::All) {
      pattern_.note_valid();
    }
  }

 private:
  void multiply_by_lines(SpmmTask& task) {
    const bool is_mostly_unread =
        !task.experts && ColumnOperand::is_mostly_unread(dense_, format_, pattern_.nse());
    const bool gathers =
        is_mostly_unread && (regrouping_.summed() > 1 || !is_read_in_place(dense_));
    // With one column, a separate pass over the indices would be a third of the time.
    const bool needs_a_pass = out_.size(-1) > 1 || task.experts || pattern_.is_packed();
    // Packed indices were valid when they were packed. On a GPU, a pass that nobody remembers, as
    // under graph capture, would be two more launches at every call.
    const bool checks_as_it_reads =
        pattern_.is_packed() && device_.faults_are_fatal() && !pattern_.owner().remembers();
    if (pattern_.pending_check() == Check::All &&
        (regrouping_.is_needed() || gathers || (needs_a_pass && !checks_as_it_reads))) {
      pattern_.validate();
    }
    const Regrouped regrouped =
        regrouping_.is_needed() ? regrouping_.apply(device_, pattern_) : Regrouped{};
    cache_ = regrouping_.is_needed() ? regrouped.cache : pattern_.owner().cache();
    if (gathers || regrouped.lines.defined()) {
      pattern_.unpack();
      dense_ = ColumnOperand(dense_, format_).at_entries(device_, pattern_);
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
    if (!task.experts && (gathers || !is_mostly_unread)) {
      take_batch_as_columns();
    }
    if (!gathers && regrouping_.summed() == 1 && multiply_by_bitmap(task, regrouped.order)) {
      return;
    }
    launch(task, /*may_stay_packed=*/pattern_.is_packed() && !regrouping_.is_needed() && !gathers);
  }

  // Unless the device prefers its other kernels. `order` is defined for a transposed pattern.
  bool multiply_by_bitmap(SpmmTask& given, const Tensor& order) {
    const ComputeKernels& kernels = device_.kernels().compute;
    if (kernels.prefers_bitmap == nullptr) {
      return false;
    }
    SpmmTask task = given;
    task.bitmap = order.defined() ? nullptr : pattern_.bitmap();
    task.columns = out_.size(-1);
    if (!kernels.prefers_bitmap(task)) {
      return false;
    }
    Tensor bitmap;
    if (task.bitmap == nullptr) {
      if (!order.defined()) {
        pattern_.validate();
        pattern_.unpack();
        task.pattern = pattern_.compressed();
      }
      const bool may_keep = cache_ != nullptr && !pattern_.is_packed();
      bitmap = may_keep ? cache_->bitmap(device_, task.pattern) : bitmap;
      bitmap = bitmap.defined() ? bitmap : bitmap_of(device_, task.pattern);
      task.bitmap = data_of<uint64_t>(bitmap);
    }
    const auto in_vectors = [](const Tensor& t) {
      const bool is_fine = t.is_contiguous() && address_of(bytes_of(t)) % sizeof(Word16) == 0;
      return is_fine ? t : t.clone(at::MemoryFormat::Contiguous);
    };
    values_ = in_vectors(order.defined() ? values_.index_select(-1, order) : values_);
    task.order = {};
    const Tensor operand = in_vectors(resolved(dense_).mT()).mT();
    address(task, operand, out_);
    device_.run(kernels.spmm_by_bitmap, task);
    given.check = Check::Bounds;
    return true;
  }

  int64_t pattern_size(int64_t dim) const {
    return dim < copy_dims_ ? 1 : format_.shape[dim - copy_dims_];
  }

  // A product against the layout, where the transpose would cost more to read than it saves.
  bool multiply_with_no_transpose(SpmmTask& task) {
    const OptionalKernels& kernels = device_.kernels().optional;
    const auto kernel = kernels.multiply_transposed;
    const int64_t rows = format_.matrices() * format_.rows();
    task.columns = out_.size(-1);
    if (kernel == nullptr || task.experts || !format_.is_column_major() ||
        format_.block_rows * format_.block_columns > 1 || regrouping_.summed() > 1 ||
        task.element > Element::BFloat16 || dense_.is_neg() ||
        out_.numel() != rows * task.columns || is_hypersparse(rows, pattern_.nse()) ||
        !kernels.needs_no_transpose(task)) {
      return false;
    }
    if (task.columns > 1) {
      pattern_.validate();
    }
    RECORD_FUNCTION("sparse_ext::product with no transpose", c10::ArrayRef<const c10::IValue>{});
    const Tensor operand = aligned(dense_);
    pattern_.unpack();
    task.pattern = pattern_.compressed();
    task.check = pattern_.pending_check();
    address(task, operand, out_);
    device_.run(kernel, task);
    return true;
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
    task.order = index_array(regrouped.order);
    if (is_gathered) {
      use_indices(task, regrouped.offsets, regrouped.order);
    } else if (regrouping_.summed() > 1) {
      use_indices(task, regrouped.offsets, stack_summed_matrices(regrouped.plain));
    }
  }

  // `plain` indexes the operand as it is now. A kernel takes the two arrays in one dtype.
  void use_indices(SpmmTask& task, const Tensor& offsets, const Tensor& plain) {
    indices_ = {offsets.to(plain.dtype()), plain};
    task.has_sorted_lines = false;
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
    task.order = index_array(regrouped.order);
    task.has_sorted_lines = false;
    out_ = rows.empty_at_entries(device_, nse);
    task.bias = nullptr;
    launch(task);
    device_.fill_with_zeros(whole);
    rows.assign(device_, out_, regrouped.lines);
    add_bias(whole, bias_);
  }

  void launch(SpmmTask& task, bool may_stay_packed = false) {
    const Tensor operand = as_kernels_want(device_, format_, dense_);
    const Tensor result = wanted_order(device_, format_, out_) == Contiguous::Rows
                              ? device_.empty(out_.sizes(), out_.scalar_type())
                              : out_;
    address(task, operand, result);
    run_spmm(device_, pattern_, cache_.get(), task, may_stay_packed);
    if (!result.is_same(out_)) {
      out_.copy_(result);
    }
  }

  // Tells the task where each item of the batch finds its matrices.
  void address(SpmmTask& task, const Tensor& operand, const Tensor& result) const {
    DimVector batch(out_.sizes().slice(0, rank_));
    if (task.experts) {
      batch.back() = format_.matrices();
    }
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
  }

  const Device& device_;
  Pattern& pattern_;
  const Format& format_;
  int64_t rank_;  // Of the batch.
  int64_t copy_dims_;
  Regrouping regrouping_;
  Tensor values_;
  Tensor dense_;
  Tensor bias_;  // These two may be undefined.
  Tensor bounds_;
  Tensor out_;
  std::array<Tensor, 2> indices_;        // Made for this call.
  std::shared_ptr<ProductCache> cache_;  // For the task's offsets. May be null.
};

}  // namespace

Tensor ops::multiply(const Tensor& values, at::TensorList indices, SymIntArrayRef code,
                     const Tensor& dense, SymIntArrayRef given_batch, const at::Scalar& scale,
                     bool column_major_out, const OptionalTensor& given_bias) {
  const Device device("matmul", values);
  const Format format = matrix_format(code);
  const int64_t entry_dim = values.dim() - (format.is_blocked() ? 3 : 1);
  Pattern pattern(device, without_offs(indices), format,
                  entry_dim < 0 ? 0 : values.size(entry_dim));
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
  const Tensor offs = offs_in(indices);
  const Tensor bounds = expert_bounds(device, offs, format, columns);
  SPARSE_CHECK(!offs.defined() || (batch.back() == 1 && dense.size(-3) == 1),
               "expected one strided matrix for all of offs, got shape ", dense.sizes());
  const Tensor bias =
      checked_bias(device, given_bias, format, dense, /*sums=*/terms != batch && !offs.defined());

  const DimVector shape = column_major_out ? joined(batch, {columns, format.rows()})
                                           : joined(batch, {format.rows(), columns});
  Tensor out = device.empty(checked_shape(shape), dense.scalar_type());
  if (column_major_out) {
    out.transpose_(-2, -1);
  }
  if (out.numel() == 0 || pattern.nse() == 0 || dense.numel() == 0) {
    pattern.validate();
    device.fill_with_zeros(out);
    add_bias(out, bias, offs);
  } else {
    Multiplication(device, pattern, format, values, dense, bias, bounds, out).run(element, factor);
  }
  return out;
}

}  // namespace sparse_ext
