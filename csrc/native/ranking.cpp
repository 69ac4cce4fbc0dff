// The largest or smallest entries of each line: top-k of the stored ones, and argmax of all.
#include <ATen/TensorOperators.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/where.h>

#include "common/value_rows.h"
#include "native/entries.h"
#include "native/front.h"
#include "ops/dispatch.h"

namespace sparse_ext {
namespace {

// In a dtype that call::top takes.
Tensor comparable(const Tensor& values) {
  check_arithmetic(values.scalar_type());
  SPARSE_CHECK(!values.is_complex(), "expected real values, got ", values.scalar_type());
  return values.detach().to(widened(values.scalar_type()));
}

Sparse top_entries(const Sparse& original, int64_t k, int64_t dim, bool largest) {
  SPARSE_CHECK(k >= 0, "expected k of at least 0, got ", k);
  const Sparse input = as_elements(original);
  const auto keep = [&](const Tensor& rows, const Tensor& offsets) {
    return call::top(rows.flatten(), offsets, k, largest, /*as_entries=*/false)
        .reshape_symint(rows.sym_sizes());
  };
  return filtered(input,
                  along_dim(input.with_values(comparable(input.values)), dim, keep).flatten());
}

// One CSR matrix with a line for each place of the other dimensions, or one line for all.
Sparse with_dim_along_lines(const Sparse& input, OptionalInt dim) {
  const SymFormat& format = input.format;
  const SymInt width = dim && format.dim() > 0 ? format.shape[*dim] : format.numel();
  SPARSE_CHECK(width != 0, "expected dim to have elements, got shape ", format.sizes());
  DimVector order = identity_order(format.dim());
  if (dim && format.dim() > 0) {
    std::rotate(order.begin() + *dim, order.begin() + *dim + 1, order.end());
  }
  const Sparse cells = std::ranges::is_sorted(order) ? input : as_elements(input, Layout::Sparse);
  return rearranged(cells, {Layout::SparseCsr, {format.numel() / width, width}}, order);
}

// Each line's first place with no entry, or the width.
Tensor first_gaps(const Sparse& lines, const Tensor& offsets) {
  const SymInt width = lines.format.width();
  // It never falls, and is the same for all entries of a line up to its first gap.
  const Tensor gaps_before =
      entry_positions(lines, {width, 1}) - multiples_of(1, lines.nse(), offsets);
  const Tensor starts = offsets.slice(0, 0, -1);
  const Tensor at_start = multiples_of(width, lines.format.rows(), offsets) - starts;
  return at::searchsorted(gaps_before, at_start, /*out_int32=*/false, /*right=*/true)
             .minimum(offsets.slice(0, 1)) -
         starts;
}

}  // namespace

std::tuple<Tensor, Tensor> extremes_with_places(const Sparse& input, OptionalInt given_dim,
                                                bool keepdim, bool largest) {
  const int64_t rank = input.format.dim();
  const OptionalInt dim =
      given_dim ? OptionalInt(wrapped_dim("dim", *given_dim, std::max<int64_t>(rank, 1)))
                : std::nullopt;
  const Sparse lines = with_dim_along_lines(input, dim);
  lines.check_contents();
  const Tensor offsets = lines.indices[0].to(at::kLong);
  const Tensor best = call::top(comparable(lines.values), offsets, 1, largest, /*as_entries=*/true);
  const Tensor value = comparable(call::take(lines.values, best));
  const Tensor place = call::take(lines.indices[1], best).to(at::kLong);
  // A missing entry is a 0, and of equal ones the first counts.
  const Tensor gap = first_gaps(lines, offsets);
  const Tensor gap_wins =
      best.lt(0) | (gap.lt(at::Scalar(lines.format.width())) &
                    ((largest ? value.lt(0) : value.gt(0)) | (value.eq(0) & gap.lt(place))));
  SymDimVector shape;
  for (int64_t each = 0; each < rank; ++each) {
    const bool is_reduced = !dim || each == *dim;
    shape.append(!is_reduced || keepdim ? 1 : 0, is_reduced ? 1 : input.format.shape[each]);
  }
  return {call::take(lines.values, best.masked_fill(gap_wins, -1)).reshape_symint(shape),
          at::where(gap_wins, gap, place).reshape_symint(shape)};
}

Tensor topk(const Tensor& s, int64_t k, int64_t dim, bool largest) {
  const OperatorName scope("topk");
  return on_operand(Operand("s", s, Zeros::Matter), top_entries, k, dim, largest);
}

TORCH_LIBRARY_FRAGMENT(sparse_ext, m) {
  define(m, "topk(Tensor s, int k, int dim=-1, *, bool largest=True) -> Tensor", topk);
  define_ragged(m, "topk", "int k, int dim, bool largest", top_entries);
  define_ragged(m, "extreme", "int? dim, bool keepdim, bool largest", extremes_with_places);
}

}  // namespace sparse_ext
