#include "ops/regroup.h"

#include <ATen/record_function.h>

#include "common/value_rows.h"
#include "ops/dispatch.h"
#include "ops/new_pattern.h"

namespace sparse_ext {

Regrouping::Regrouping(const Format& format, IntArrayRef batch, bool may_list_lines)
    : format_(format), may_list_lines_(may_list_lines) {
  for (int64_t dim = 0; dim < format.batch_dim(); ++dim) {
    sums_.push_back(batch[dim] == 1 && format.shape[dim] != 1);
    (sums_.back() ? summed_ : kept_) *= format.shape[dim];
  }
}

bool Regrouping::lists_lines(const Pattern& pattern) const {
  return may_list_lines_ && is_hypersparse(kept_ * format_.grid_rows(), pattern.nse());
}

bool Regrouping::is_transposition() const {
  bool has_summed = false;
  for (int64_t dim = 0; dim < format_.batch_dim(); ++dim) {
    if (has_summed && !sums(dim) && format_.shape[dim] != 1) {
      return false;
    }
    has_summed = has_summed || sums(dim);
  }
  return format_.is_column_major();
}

Compressed Regrouping::stacked(const Pattern& pattern) const {
  Compressed result = pattern.compressed();
  result.matrices = kept_;
  result.lines *= summed_;
  return result;
}

Compressed Regrouping::view(const Regrouped& regrouped) const {
  return {
      index_array(regrouped.offsets),   index_array(regrouped.plain), kept_, format_.grid_rows(),
      summed_ * format_.grid_columns(), regrouped.order.size(0)};
}

Regrouped Regrouping::apply(const Device& device, Pattern& pattern) const {
  // Dimensions of size 1 change nothing, so callers of any rank share a result.
  DimVector key{format_.is_column_major() ? 1 : 0, lists_lines(pattern) ? 1 : 0, format_.lines(),
                format_.width(), pattern.nse()};
  for (int64_t dim = 0; dim < format_.batch_dim(); ++dim) {
    if (format_.shape[dim] != 1) {
      key.push_back(sums(dim) ? -format_.shape[dim] : format_.shape[dim]);
    }
  }
  const auto still_holds = [&](const Regrouped& kept) {
    pattern.validate_now();
    return is_transposition() && !kept.lines.defined() &&
           device.confirms(device.kernels().patterns.check_transpose,
                           TransposeTask{stacked(pattern), view(kept)}, index_array(kept.order));
  };
  return pattern.owner().regrouped(
      key, [&] { return compute(device, pattern); }, still_holds);
}

Regrouped Regrouping::compute(const Device& device, Pattern& pattern) const {
  pattern.validate_now();
  const int64_t nse = pattern.nse();
  const int64_t depth = summed_ * format_.grid_columns();
  const bool lists_lines = this->lists_lines(pattern);
  const Format to = lists_lines ? Format{Layout::Sparse, {kept_ * format_.grid_rows(), depth}}
                                : Format{Layout::SparseCsr, {kept_, format_.grid_rows(), depth}};
  const ScalarType dtype = !lists_lines && fits_int32(depth, nse) ? at::kInt : at::kLong;
  if (const auto transpose = device.kernels().optional.transpose;
      transpose != nullptr && is_transposition() && !lists_lines) {
    RECORD_FUNCTION("sparse_ext::sort", c10::ArrayRef<const c10::IValue>{});
    NewPattern out(device, to, dtype);
    out.allocate(nse);
    const Tensor order = device.empty({nse});
    device.run(transpose,
               TransposeTask{stacked(pattern), out.view(), order.mutable_data_ptr<int64_t>()});
    return {out.compressed, out.plain, order.to(dtype)};
  }

  Rearrangement move{{compressed_layout(false, format_.is_column_major()),
                      joined(format_.batch_shape(), {format_.grid_rows(), format_.grid_columns()})},
                     to};
  for (const bool is_summed : {false, true}) {
    for (int64_t dim = 0; dim < format_.batch_dim(); ++dim) {
      if (sums(dim) == is_summed) {
        move.dims.push_back(dim);
      }
    }
    move.dims.push_back(format_.batch_dim() + (is_summed ? 1 : 0));
  }
  const Rearranged sorted =
      rearrange(device.zeros({nse}, at::kByte), pattern.tensors(), move,
                {.unit = 1, .with_maps = true, .index_dtype = dtype}, ops::rearrange);
  if (!lists_lines) {
    return {sorted.compressed, sorted.plain, sorted.source.to(dtype)};
  }
  const Tensor lines = sorted.plain[0].clone();
  return {.offsets = offsets_of_runs(lines), .order = sorted.source, .lines = lines};
}

}  // namespace sparse_ext
