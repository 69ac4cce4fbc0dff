// sum, mean, amax and amin over any dimensions. Each cell belongs to a group, which is a place in a
// strided result or an entry of a sparse one.
#include <ATen/ops/where.h>

#include "common/value_rows.h"
#include "native/entries.h"
#include "native/front.h"
#include "ops/device.h"
#include "ops/dispatch.h"

namespace sparse_ext {
namespace {

// In one of three forms: runs of rows, a group for each row, or rows listed by group.
struct Groups {
  SymInt count;
  Tensor offsets;
  Tensor index;
  Tensor order;

  Tensor sum(const Tensor& rows) const {
    return offsets.defined() ? call::sum_lines(rows, offsets, std::nullopt)
           : order.defined() ? call::merge_values(rows, order, index, count)
                             : call::add_at(rows, index, count);
  }

  // As a column of float64.
  Tensor sizes() const {
    return (offsets.defined() ? offsets.diff().to(at::kDouble)
                              : sum(index.new_ones_symint(index.sym_sizes(), at::kDouble)))
        .unsqueeze(1);
  }
};

// `rows` is (cells, reduced, kept). A group has `size` places, of which the missing ones are 0.
Tensor extremes_of_groups(Tensor rows, const Groups& groups, const std::optional<SymInt>& size,
                          bool smallest) {
  if (const SymInt cells = rows.sym_size(0);
      TORCH_GUARD_OR_FALSE(groups.count.sym_gt(cells * 2 + 1))) {
    // Most groups are empty, and give 0. Each other one is numbered by its first cell.
    const Tensor index = groups.index.to(at::kLong).contiguous();
    const Tensor sorted = std::get<0>(index.sort());
    const Groups used{cells, {}, at::searchsorted(sorted, index), groups.order};
    return call::merge_values(extremes_of_groups(rows, used, size, smallest), std::nullopt, sorted,
                              groups.count);
  }
  rows = groups.order.defined() ? rows_at(rows, groups.order) : rows;
  const Tensor index = groups.index.to(at::kLong).unsqueeze(1);
  const Tensor stored = groups.sizes().mul(at::Scalar(rows.sym_size(1)));
  const Tensor zeros = size ? stored.neg().add(at::Scalar(*size)) : stored.eq(0).to(at::kDouble);
  const at::Scalar never = rows.is_floating_point() ? at::Scalar(smallest ? INFINITY : -INFINITY)
                                                    : at::Scalar(smallest ? INT64_MAX : INT64_MIN);
  const Tensor start = rows.new_zeros_symint(zeros.sym_sizes()).masked_fill(zeros.eq(0), never);
  const Tensor flat_index = index.expand_symint(rows.sym_sizes().slice(0, 2)).flatten();
  const Tensor terms = rows.flatten(0, 1);
  // On a GPU, the atomics of scatter_reduce would queue up at each result.
  if (groups.offsets.defined() && is_asynchronous(rows.device()) && internals::is_constant(rows)) {
    const Tensor offsets = groups.offsets.to(at::kLong).mul(at::Scalar(rows.sym_size(1)));
    const Tensor best = std::get<0>(
        call::extremes(terms.new_ones_symint({terms.sym_size(0)}), terms,
                       {offsets, multiples_of(1, terms.sym_size(0), offsets)}, smallest, false));
    return (smallest ? best.minimum(start) : best.maximum(start)).add(0);
  }
  Tensor result = start.expand_symint({groups.count, rows.sym_size(2)})
                      .scatter_reduce(0, flat_index.unsqueeze(1).expand_symint(terms.sym_sizes()),
                                      terms, smallest ? "amin" : "amax");
  if (!rows.is_floating_point()) {
    return result;
  }
  // ATen shares the gradient among the terms that tie and `start`, which stands for all the zeros,
  // or for nothing. A factor corrects that, and leaves 0 and infinity as they are.
  if (!internals::is_constant(rows)) {
    const Tensor ties = call::add_at(terms.eq(call::take(start, flat_index)).to(at::kDouble),
                                     flat_index, groups.count);
    const Tensor share = ties.add(1).div(ties.add(zeros).clamp_min(1));
    result = result.mul(at::where(result.eq(start), share, 1).to(result.scalar_type()));
  }
  return result.add(0);  // Which of 0 and -0 wins would depend on the order.
}

class Reducer {
 public:
  Reducer(const Sparse& input, OptionalSizes dims, bool keepdim, bool stored_only, Reduction kind,
          std::optional<Layout> layout)
      : kind_(kind), stored_only_(stored_only), dtype_(input.values.scalar_type()) {
    const SymFormat& format = input.format;
    const bool takes_all = !dims || dims->empty();
    reduces_.assign(std::max<int64_t>(format.dim(), 1), takes_all);
    for (const int64_t dim : takes_all ? IntArrayRef() : *dims) {
      SPARSE_CHECK(!std::exchange(reduces_[wrapped_dim("dim", dim, std::ssize(reduces_))], true),
                   "expected dim without repeats, got ", *dims);
    }
    for (int64_t dim = 0; dim < format.dim(); ++dim) {
      size_ = reduces_[dim] ? size_ * format.shape[dim] : size_;
      if (!reduces_[dim] || keepdim) {
        (dim < format.sparse_dim() ? sparse_shape_ : dense_shape_)
            .push_back(reduces_[dim] ? 1 : format.shape[dim]);
      }
    }
    const int64_t column = std::max<int64_t>(format.sparse_dim(), 2) - 1;
    stays_sparse_ = layout ? layout != Layout::Strided
                           : column < format.dim() && !reduces_[column - 1] && !reduces_[column];
    check_dtype();
    SPARSE_CHECK(
        size_ != 0 || stored_only || kind == Reduction::Sum || !(is_extreme() || stays_sparse_),
        "expected dim to have elements, got shape ", format.sizes(), "; stored_only=True gives 0");
    const bool is_linear =
        !is_extreme() && dtype_ == work_dtype() && (kind == Reduction::Sum || !stored_only);
    input_ = is_linear ? input : coalesced(input);
    input_.check_contents();
  }

  bool stays_sparse() const { return stays_sparse_; }

  SymFormat coo_format(bool is_coalesced) const {
    return SymFormat{Layout::Sparse, joined(sparse_shape_, dense_shape_), std::ssize(dense_shape_)}
        .with_coalesced(is_coalesced);
  }

  Tensor counts() const {
    const SymInt kept = product(dense_shape_);
    const SymInt each = kept == 0 ? 0 : input_.format.dense_size() / kept;
    return places()
        .sizes()
        .mul(at::Scalar(each))
        .expand_symint({-1, kept})
        .reshape_symint(joined(sparse_shape_, dense_shape_));
  }

  Array run() const {
    if (!stays_sparse_) {
      const Tensor rows = reduce(cell_rows(input_), places());
      return rows.reshape_symint(joined(sparse_shape_, dense_shape_));
    }
    const SymFormat& from = input_.format;
    SymFormat to = from.with_shape(joined(sparse_shape_, dense_shape_));
    to.dense_dim = std::ssize(dense_shape_);
    Sparse result = input_;
    std::optional<Groups> groups;
    if (std::count(reduces_.begin(), reduces_.begin() + from.sparse_dim(), true) > 0) {
      to.coalesced = true;
      const SymFormat entries = to.entries();
      const Tensor positions = entry_positions(input_, kept_strides(from.entries()));
      const Grouping grouping = grouped(positions, {Layout::Sparse, {entries.numel()}}, entries);
      result = rearranged(grouping.pattern, entries, {}, index_dtype_for(input_, to, input_.nse()));
      groups = Groups{result.nse(), {}, grouping.target, grouping.order};
    }
    const Tensor rows = reduce(input_.values, groups);
    return Sparse{as_rows(rows, result.nse(), to.entry_shape()), result.indices, to,
                  result.largest};
  }

 private:
  bool is_extreme() const { return kind_ == Reduction::Amax || kind_ == Reduction::Amin; }
  bool is_integral() const { return c10::isIntegralType(dtype_, /*includeBool=*/true); }
  ScalarType work_dtype() const { return widened(dtype_); }

  void check_dtype() const {
    check_arithmetic(dtype_);
    SPARSE_CHECK(kind_ != Reduction::Mean || !is_integral(),
                 "expected floating-point or complex values, got ", dtype_);
    SPARSE_CHECK(!is_extreme() || !c10::isComplexType(dtype_), "expected real values, got ",
                 dtype_);
  }

  SymDimVector kept_strides(const SymFormat& format) const {
    SymDimVector shape(format.sparse_shape());
    for (size_t dim = 0; dim < shape.size(); ++dim) {
      shape[dim] = reduces_[dim] ? 1 : shape[dim];
    }
    return broadcast_strides(shape);
  }

  // The groups of a strided result.
  Groups places() const {
    const SymFormat& format = input_.format;
    const SymInt count = product(sparse_shape_);
    const auto sparse_end = reduces_.begin() + format.sparse_dim();
    const bool may_be_runs = format.numel() != 0;
    const auto runs = [&](const Tensor& offsets) {
      return Groups{count, offsets,
                    is_extreme() ? cell_positions(input_, kept_strides(format)) : Tensor()};
    };
    if (may_be_runs && std::count(reduces_.begin(), sparse_end, false) == 0) {
      const Tensor like = input_.indices[0].new_empty({0}, at::kLong);
      return runs(multiples_of(cell_rows(input_).sym_size(0), 2, like));
    }
    if (!format.is_coo() && !format.is_blocked()) {
      c10::SmallVector<bool, 8> as_stored(reduces_.begin(), sparse_end);
      if (format.is_column_major()) {
        std::swap(as_stored.back(), as_stored[format.batch_dim()]);
      }
      if (may_be_runs && std::is_sorted(as_stored.begin(), as_stored.end()) && as_stored.back()) {
        const SymInt step = format.matrices() * format.lines() / count;
        return runs(input_.indices[0].slice_symint(0, 0, std::nullopt, step));
      }
      if (!as_stored.back() && count == format.width()) {
        return {count, {}, input_.indices[1]};
      }
    }
    return {count, {}, cell_positions(input_, kept_strides(format))};
  }

  // From rows that end in the dense dimensions to (groups, kept). No groups stand for one each.
  Tensor reduce(const Tensor& values, const std::optional<Groups>& groups) const {
    const SymFormat& format = input_.format;
    const auto is_reduced = [&](int64_t dim) {
      const int64_t own = dim - values.dim() + format.dim();
      return own >= format.sparse_dim() && reduces_[own];
    };
    DimVector order = identity_order(values.dim());
    const auto first_kept = std::stable_partition(order.begin() + 1, order.end(), is_reduced);
    const Tensor moved = values.to(work_dtype()).permute(order);
    const SymIntArrayRef sizes = moved.sym_sizes();
    const size_t split = first_kept - order.begin();
    const SymInt within = product(sizes.slice(1, split - 1));
    const Tensor rows = as_rows(moved, sizes[0], {within, product(sizes.slice(split))});
    if (is_extreme() && within != 0) {
      const bool smallest = kind_ == Reduction::Amin;
      return (groups
                  ? extremes_of_groups(rows, *groups,
                                       stored_only_ ? std::nullopt : std::optional(size_), smallest)
              : smallest ? rows.amin(1)
                         : rows.amax(1))
          .to(dtype_);
    }
    // As the groups' sums are, these are taken in double precision, and rounded only at the end.
    const ScalarType widest = is_integral() ? at::kLong : c10::promoteTypes(dtype_, at::kDouble);
    Tensor sums = within == 1 ? rows.squeeze(1) : rows.sum(1, /*keepdim=*/false, widest);
    sums = groups ? groups->sum(sums) : sums;
    if (kind_ == Reduction::Mean && stored_only_ && groups) {
      sums = sums.div(groups->sizes()
                          .mul(at::Scalar(within))
                          .clamp_min(1)
                          .to(c10::toRealValueType(work_dtype())));
    } else if (kind_ == Reduction::Mean) {
      sums = sums.div(at::Scalar(stored_only_ ? within.max(1) : size_));
    }
    return kind_ == Reduction::Sum && is_integral() ? sums : sums.to(dtype_);
  }

  Reduction kind_;
  bool stored_only_;
  ScalarType dtype_;
  c10::SmallVector<bool, 8> reduces_;
  SymInt size_ = 1;  // The places in a group.
  SymDimVector sparse_shape_;
  SymDimVector dense_shape_;
  bool stays_sparse_ = false;
  Sparse input_;
};

void check_result_layout(std::optional<Layout> layout) {
  SPARSE_CHECK(!layout || layout == Layout::Sparse,
               "expected layout to be torch.sparse_coo or None, got ", *layout);
}

Array reduced_by_name(const Sparse& input, OptionalSizes dims, bool keepdim, bool stored_only,
                      std::string_view kind, std::optional<Layout> layout) {
  check_result_layout(layout);
  const Array result = reduced(input, dims, keepdim, stored_only, reduction_named(kind), layout);
  return layout ? to_torch(result, input) : result;
}

Tensor reduced_tensor(const char* name, const Tensor& s, OptionalSizes dims, bool keepdim,
                      bool stored_only, std::optional<Layout> layout) {
  const OperatorName scope(name);
  check_result_layout(layout);
  const Reduction kind = reduction_named(name);
  const bool counts = stored_only && kind != Reduction::Sum;
  const Operand input("s", s, counts ? Zeros::Matter : Zeros::Harmless);
  const bool reads_values = kind == Reduction::Amax || kind == Reduction::Amin;
  const auto reduce =
      watching(reads_values ? internals::Tensors{s} : internals::Tensors{}, reduced);
  if (!input.is_padded() ||
      Reducer(input.stored(), dims, keepdim, stored_only, kind, layout).stays_sparse()) {
    return on_operand(input, reduce, dims, keepdim, stored_only, kind, layout);
  }
  if (!counts) {
    return std::get<Tensor>(
        reduce(reads_values ? input.with_padding_as(0) : input.with_idle_padding(), dims, keepdim,
               stored_only, kind, layout));
  }
  if (!input.needs_a_wait()) {
    return on_operand(input, reduce, dims, keepdim, stored_only, kind, layout);
  }
  DimVector shifted = dims && !dims->empty() ? DimVector(*dims) : identity_order(s.dim());
  for (int64_t& dim : shifted) {
    dim += dim >= 0 ? 1 : 0;
  }
  return std::get<Tensor>(reduce(input.with_padding_apart(s.dim() + 1),
                                 OptionalSizes(IntArrayRef(shifted)), keepdim, true, kind,
                                 layout))[0];
}

}  // namespace

Reduction reduction_named(std::string_view name) {
  constexpr std::array<std::string_view, 4> kNames{"sum", "mean", "amax", "amin"};
  const auto found = std::find(kNames.begin(), kNames.end(), name);
  SPARSE_CHECK(found != kNames.end(),
               "expected reduce to be 'sum', 'mean', 'amax' or 'amin', got '", name, "'");
  return static_cast<Reduction>(found - kNames.begin());
}

Array reduced(const Sparse& input, OptionalSizes dims, bool keepdim, bool stored_only,
              Reduction kind, std::optional<Layout> layout) {
  if (layout != Layout::Sparse) {
    return Reducer(input, dims, keepdim, stored_only, kind, layout).run();
  }
  const Sparse coo = input.format.is_coo() ? input : converted(input, {.layout = Layout::Sparse});
  const Sparse kept = std::get<Sparse>(Reducer(coo, dims, true, stored_only, kind, layout).run());
  return rearranged(kept, Reducer(coo, dims, keepdim, stored_only, Reduction::Sum, layout)
                              .coo_format(kept.format.coalesced));
}

Tensor stored_counts(const Sparse& input, OptionalSizes dims) {
  return Reducer(input, dims, true, false, Reduction::Sum, Layout::Strided).counts();
}

Tensor sum(const Tensor& s, OptionalSizes dim, bool keepdim, bool stored_only,
           std::optional<Layout> layout) {
  return reduced_tensor("sum", s, dim, keepdim, stored_only, layout);
}

Tensor mean(const Tensor& s, OptionalSizes dim, bool keepdim, bool stored_only,
            std::optional<Layout> layout) {
  return reduced_tensor("mean", s, dim, keepdim, stored_only, layout);
}

Tensor amax(const Tensor& s, OptionalSizes dim, bool keepdim, bool stored_only,
            std::optional<Layout> layout) {
  return reduced_tensor("amax", s, dim, keepdim, stored_only, layout);
}

Tensor amin(const Tensor& s, OptionalSizes dim, bool keepdim, bool stored_only,
            std::optional<Layout> layout) {
  return reduced_tensor("amin", s, dim, keepdim, stored_only, layout);
}

TORCH_LIBRARY_FRAGMENT(sparse_ext, m) {
  const std::string rest =
      "(Tensor s, int[1]? dim=None, bool keepdim=False, *, bool stored_only=False, Layout? "
      "layout=None) -> Tensor";
  define(m, "sum" + rest, sum);
  define(m, "mean" + rest, mean);
  define(m, "amax" + rest, amax);
  define(m, "amin" + rest, amin);
  define_ragged(m, "reduce",
                "int[]? dim, bool keepdim, bool stored_only, str kind, Layout? layout=None",
                reduced_by_name);
}

}  // namespace sparse_ext
