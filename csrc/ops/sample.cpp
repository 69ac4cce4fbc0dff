// Strided @ strided at a pattern. The kernel knows row-major patterns only, and sums only the
// depth.
#include <ATen/ops/arange.h>

#include "ops/components.h"
#include "ops/products.h"

namespace sparse_ext {
namespace {

// The two operands, each with a row for one side of a row-major pattern, and the depth as columns.
class Sampling {
 public:
  Sampling(const Device& device, const Tensor& left, const Tensor& right, const Tensor& bounds)
      : device_(device), rank_(left.dim() - 2), left_(left), right_(right), bounds_(bounds) {}

  // `batch` has a 1 where `terms` is summed.
  Tensor run(const Pattern& pattern, const Format& format, DimVector batch, IntArrayRef terms,
             SddmmTask& task) {
    const ScalarType dtype = left_.scalar_type();
    const IntArrayRef copies = IntArrayRef(batch).slice(0, rank_ - format.batch_dim());
    const DimVector shape = joined(copies, format.values_shape(pattern.nse()));
    if (left_.numel() == 0 || right_.numel() == 0) {  // An empty sum is a sum of one zero.
      const Tensor zero = device_.zeros(DimVector(rank_ + 2, 1), dtype);
      left_ = right_ = zero;
      terms = batch;
      bounds_.reset();
    } else {
      left_ = without_repeats(left_, rank_);
      right_ = without_repeats(right_, rank_);
      if (!bounds_.defined() &&
          keep_what_is_read(pattern, format, /*sums=*/IntArrayRef(batch) != terms, task)) {
        std::fill(batch.begin() + std::ssize(copies), batch.end(), 1);
      }
    }
    for (int64_t dim = 0; dim < rank_; ++dim) {
      if (batch[dim] == 1 && terms[dim] != 1 && !is_patterns(format, dim)) {
        take_into_depth(dim, terms[dim]);
      }
    }

    const Tensor out = device_.empty(shape, left_.scalar_type());
    task.element = element_of(left_.scalar_type());
    task.copies = product(copies);
    task.block_rows = format.block_rows;
    task.block_columns = format.block_columns;
    Format read_as = format;
    if (const auto in_tiles = device_.kernels().compute.samples_whole_tiles;
        in_tiles != nullptr && in_tiles(task)) {
      read_as.block_rows = read_as.block_columns = 16;
    }
    left_ = as_kernels_want(device_, read_as, left_);
    right_ = as_kernels_want(device_, read_as, right_);
    task.x = matrices_of(left_, batch);
    task.y_transposed = matrices_of(right_, batch);
    task.depth = left_.size(-1);
    task.experts = {data_of<int64_t>(bounds_)};
    task.out = out.mutable_data_ptr();
    device_.run(device_.kernels().compute.sddmm, task);
    return out.scalar_type() == dtype ? out : out.to(dtype);
  }

 private:
  bool is_patterns(const Format& format, int64_t dim) const {
    const int64_t own = dim - (rank_ - format.batch_dim());
    return own >= 0 && format.shape[own] != 1;
  }

  // An operand that would be copied gives each entry its rows instead, if that is less. Returns
  // whether the left one did, which makes the pattern one diagonal matrix.
  bool keep_what_is_read(const Pattern& pattern, const Format& format, bool sums, SddmmTask& task) {
    const int64_t nse = pattern.nse();
    const Tensor left = left_;
    const Tensor right = right_;
    const Format flipped = format.transposed();
    const bool gathers_both =
        (sums || !is_read_in_place(left)) && ColumnOperand::is_mostly_unread(left, flipped, nse);
    if (!gathers_both && !((sums || format.is_blocked() || !is_read_in_place(right)) &&
                           ColumnOperand::is_mostly_unread(right, format, nse))) {
      return false;
    }
    counting_ = at::arange(nse + 1, pattern.tensors()[0].options());
    right_ = ColumnOperand(right, format).at_entries(device_, pattern);
    task.pattern.plain = index_array(counting_);
    task.pattern.width = nse;
    if (gathers_both) {
      left_ = ColumnOperand(left, flipped).at_entries(device_, pattern);
      task.pattern = {index_array(counting_), index_array(counting_), 1, nse, nse, nse};
    }
    return gathers_both;
  }

  // Makes the depth take in a dimension of `size` matrices. If one operand has the same matrix for
  // all, the other's are added up first.
  void take_into_depth(int64_t dim, int64_t size) {
    if (left_.size(dim) == size && right_.size(dim) == size) {
      for (Tensor* operand : {&left_, &right_}) {
        // A group has to stay in one piece.
        *operand = operand->movedim(dim, bounds_.defined() ? -1 : -2).flatten(-2).unsqueeze(dim);
      }
      bounds_ = bounds_.defined() ? bounds_.mul(size) : bounds_;
      return;
    }
    if (left_.element_size() == 2 && left_.is_floating_point()) {
      left_ = left_.to(at::kFloat);
      right_ = right_.to(at::kFloat);
    }
    Tensor& other = left_.size(dim) == size ? left_ : right_;
    other = other.size(dim) == 1 ? other.mul(size)
                                 : ops::merge_values(resolved(other).movedim(dim, 0), std::nullopt,
                                                     device_.zeros({size}), 1)
                                       .movedim(0, dim);
  }

  const Device& device_;
  int64_t rank_;  // Of the batch.
  Tensor left_;
  Tensor right_;
  Tensor bounds_;  // May be undefined.
  Tensor counting_;
};

}  // namespace

Tensor ops::sample(const Tensor& x, const Tensor& y, at::TensorList indices, SymIntArrayRef code,
                   SymIntArrayRef given_copies, const OptionalTensor& keep, const at::Scalar& scale,
                   const at::Scalar& fill) {
  const Device device("masked_matmul", x);
  const Format format = matrix_format(code);
  Pattern pattern(device, without_offs(indices), format);
  pattern.validate();
  device.check("y", y);
  product_element(x, y);
  const DimVector copies = concrete(given_copies);
  const DimVector batch = joined(copies, format.batch_shape());
  const bool has_rank = x.dim() == std::ssize(batch) + 2 && y.dim() == x.dim();
  DimVector terms(batch);
  for (int64_t dim = 0; has_rank && dim < std::ssize(batch); ++dim) {
    terms[dim] = batch[dim] != 1 ? batch[dim] : x.size(dim) != 1 ? x.size(dim) : y.size(dim);
  }
  SPARSE_CHECK(
      has_rank && broadcasts_to(x, terms) && broadcasts_to(y, terms) &&
          x.size(-2) == format.rows() && y.size(-1) == format.columns() && x.size(-1) == y.size(-2),
      "expected x and y of shapes (*", IntArrayRef(batch), ", ", format.rows(), ", k) and (*",
      IntArrayRef(batch), ", k, ", format.columns(), "), got ", x.sizes(), " and ", y.sizes());

  // A column-major pattern samples the transposed product.
  const bool flips = format.is_column_major();
  const bool flips_blocks = flips && format.is_blocked();
  const Format rows = flips ? format.transposed() : format;
  const DimVector shape = checked_shape(joined(copies, rows.values_shape(pattern.nse())));
  SddmmTask task{.pattern = pattern.compressed(),
                 .check = pattern.pending_check(),
                 .scale = constant_of("scale", scale, x.scalar_type()),
                 .fill = constant_of("fill", fill, x.scalar_type()),
                 .allows_tf32 = device.allows_tf32(element_of(x.scalar_type()))};
  const Tensor bounds = expert_bounds(device, offs_in(indices), format, x.size(-1));
  SPARSE_CHECK(!bounds.defined() || (x.size(-3) == 1 && y.size(-3) == 1 && !keep),
               "expected one x, one y and no keep with offs, got shapes ", x.sizes(), " and ",
               y.sizes());
  Tensor kept;
  if (keep && keep->defined()) {
    check_copies("keep", device, *keep, copies, format, pattern.nse());
    SPARSE_CHECK(keep->scalar_type() == at::kBool, "expected keep to be bool, got ",
                 keep->scalar_type());
    kept = flips_blocks ? keep->mT() : *keep;
    kept = (copies.empty() ? kept : kept.expand(shape)).contiguous();
    task.keep = kept.const_data_ptr<bool>();
  }
  Tensor out = product(shape) == 0
                   ? device.empty(shape, x.scalar_type())
                   : Sampling(device, flips ? y.mT() : x, flips ? x : y.mT(), bounds)
                         .run(pattern, rows, batch, terms, task);
  return flips_blocks ? out.transpose_(-2, -1) : out;
}

}  // namespace sparse_ext
