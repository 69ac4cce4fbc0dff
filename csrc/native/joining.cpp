// stack, cat and block_diag: the inputs side by side along one dimension, or along both of a
// matrix.
#include <ATen/ops/constant_pad_nd.h>

#include "common/value_rows.h"
#include "native/entries.h"
#include "native/front.h"
#include "ops/dispatch.h"

namespace sparse_ext {
namespace {

// The inputs have one rank, and the same sizes but in `dims`.
class Joiner {
 public:
  Joiner(Inputs inputs, DimVector dims, Request request = {})
      : inputs_(inputs), dims_(std::move(dims)), dtype_(inputs[0].values.scalar_type()) {
    const SymFormat& first = inputs[0].format;
    SymDimVector shape = first.shape;
    int64_t dense_dim = first.dense_dim;
    for (const Sparse& input : inputs.slice(1)) {
      check_strided("every input", input.values, inputs[0].values);
      dtype_ = c10::promoteTypes(dtype_, input.values.scalar_type());
      dense_dim = std::min(dense_dim, input.format.dense_dim);
      for (const int64_t dim : dims_) {
        SPARSE_CHECK(input.format.shape[dim] <= INT64_MAX - shape[dim].maybe_as_int().value_or(0),
                     "the result is too large to allocate");
        shape[dim] += input.format.shape[dim];
      }
    }
    request.dense_dim = request.dense_dim.value_or(dense_dim);
    to_ = requested_format(shape, request, &first);
    shared_dense_dim_ = std::min(dense_dim, to_.dense_dim);
    for (const Sparse& input : to_.is_blocked() ? inputs : Inputs()) {
      to_.block_rows = concrete(gcd(to_.block_rows, input.format.shape[to_.batch_dim()]));
      to_.block_columns = concrete(gcd(to_.block_columns, input.format.shape[to_.batch_dim() + 1]));
    }
  }

  Sparse run() const {
    const bool is_along_dense = dims_.back() >= to_.sparse_dim();
    const auto is_like_first = [&](const Sparse& input) {
      return input.format.dense_dim == to_.dense_dim && shares_pattern(input, inputs_[0]);
    };
    if (is_along_dense && inputs_[0].format.layout == to_.layout &&
        std::all_of(inputs_.begin(), inputs_.end(), is_like_first)) {
      inputs_[0].check_contents();
      return {values_of(inputs_, dims_[0] - to_.dim()), inputs_[0].indices, to_,
              inputs_[0].largest};
    }
    const auto counts = std::count_if(inputs_.begin(), inputs_.end(), [&](const Sparse& input) {
      return !is_along_dense && has_to_count(input.format, format_for(input));
    });
    return to_.is_coo() || is_along_dense || counts > 1 || to_.numel() == 0 ? as_triplets()
                                                                            : line_by_line();
  }

 private:
  static constexpr int64_t kLinesPerEntry = 2;

  SymFormat format_for(const Sparse& input) const { return to_.with_shape(input.format.shape); }

  Tensor values_of(Inputs parts, int64_t dim = 0) const {
    std::vector<Tensor> values;
    for (const Sparse& part : parts) {
      values.push_back(part.values.scalar_type() == dtype_ ? part.values : part.values.to(dtype_));
    }
    return at::cat(values, dim);
  }

  ScalarType index_dtype(const SymInt& nse) const {
    const auto is_narrow = [](const Sparse& s) { return s.indices[0].scalar_type() == at::kInt; };
    return std::all_of(inputs_.begin(), inputs_.end(), is_narrow)
               ? index_dtype_for(inputs_[0], to_, nse)
               : at::kLong;
  }

  // The host waits once, however many inputs need new blocks or have repeats.
  Sparse as_triplets() const {
    SymFormat triplets{Layout::Sparse, to_.shape, shared_dense_dim_};
    const SymDimVector strides = broadcast_strides(triplets.sparse_shape());
    SymDimVector corner(to_.dim(), 0);
    std::vector<Sparse> parts;
    std::vector<Tensor> positions;
    bool are_sorted = dims_[0] == 0 && to_.sparse_dim() > 0;
    for (const Sparse& given : inputs_) {
      const Sparse input = given.values.scalar_type() == dtype_ ? given : coalesced(given);
      are_sorted = are_sorted && input.format.is_in_row_major_order();
      Sparse part =
          rearranged(input, triplets.with_shape(input.format.shape).with_coalesced(false));
      SymInt start = 0;
      for (const int64_t dim : dims_) {
        const SymInt& size = input.format.shape[dim];
        if (dim < triplets.sparse_dim()) {
          start += corner[dim] * strides[dim];
        } else {
          const SymDimVector padding = joined(SymDimVector(2 * (to_.dim() - 1 - dim), 0),
                                              {corner[dim], to_.shape[dim] - corner[dim] - size});
          part.values = at::constant_pad_nd_symint(part.values, padding);
        }
        corner[dim] += size;
      }
      positions.push_back(cell_positions(part, strides).add_(at::Scalar(start)));
      parts.push_back(part);
    }
    triplets.coalesced = are_sorted;
    const Sparse all =
        from_positions(values_of(parts), at::cat(positions), are_sorted, triplets, at::kLong);
    return to_.is_coo() ? all : rearranged(all, to_, {}, index_dtype(all.nse()));
  }

  // The inputs' lines are laid end to end, and then take turns where the result has several runs.
  Sparse line_by_line() const {
    const int64_t line_dim = to_.batch_dim() + (to_.is_column_major() ? 1 : 0);
    const int64_t plain_dim = 2 * to_.batch_dim() + 1 - line_dim;
    const bool shifts = std::count(dims_.begin(), dims_.end(), plain_dim) > 0;
    const bool shares_lines = shifts && dims_.size() == 1;
    const SymInt runs = shares_lines
                            ? to_.matrices() * to_.lines()
                            : product(to_.sizes().slice(0, std::min(dims_[0], to_.batch_dim())));
    std::vector<Sparse> parts;
    std::vector<Tensor> indices;
    std::vector<SymInt> widths;
    SymInt nse = 0;
    for (const Sparse& input : inputs_) {
      const SymFormat format = format_for(input);
      const Sparse& part =
          parts.emplace_back(input.format == format ? input : rearranged(input, format));
      indices.insert(indices.end(), part.indices.begin(), part.indices.end());
      widths.push_back(format.width());
      nse += part.nse();
    }
    const ScalarType dtype = index_dtype(nse);
    if (runs != 1 &&
        TORCH_GUARD_OR_FALSE(nse.sym_lt(to_.matrices() * to_.lines() / kLinesPerEntry))) {
      return entry_by_entry(parts, dtype);
    }
    const auto [all_offsets, all_plain] = call::join(indices, widths, shifts, dtype);
    Sparse result{values_of(parts), {all_offsets, all_plain}, to_, largest_of(parts)};
    if (runs != 1) {
      const Tensor like = all_plain.new_empty({0}, at::kLong);
      const SymInt lines = all_offsets.sym_size(0) - 1;
      std::vector<SymInt> counts;
      for (const Sparse& part : parts) {
        counts.push_back(part.indices[0].sym_size(0) - 1);
      }
      std::vector<Tensor> turns = multiples_of(1, lines, like).split_with_sizes_symint(counts);
      for (Tensor& own : turns) {
        own = own.view_symint({runs, own.sym_size(0) / runs});
      }
      const FormatCode tall = SymFormat{Layout::SparseCsr, {lines, to_.width()}}.encode();
      const auto [compressed, plain, source, largest] = call::select_lines(
          result.indices, tall, at::cat(turns, 1).flatten(), tall, std::nullopt, nse, dtype);
      result.values = rows_at(result.values, source);
      result.indices = {compressed, plain};
    }
    if (shares_lines) {
      result.indices[0] =
          result.indices[0].slice(0, 0, std::nullopt, std::ssize(parts)).contiguous();
    }
    return result;
  }

  // For parts in the result's format, whose offsets would cost more to move than their entries.
  Sparse entry_by_entry(Inputs parts, ScalarType dtype) const {
    const SymFormat grid = to_.grid();
    const SymDimVector strides = broadcast_strides(grid.sparse_shape());
    std::vector<Tensor> positions;
    SymInt start = 0;
    for (const Sparse& part : parts) {
      positions.push_back(entry_positions(part, strides).add_(at::Scalar(start)));
      for (const int64_t dim : dims_) {
        start += part.format.grid().shape[dim] * strides[dim];
      }
    }
    const Sparse all = from_positions(values_of(parts), at::cat(positions), false, grid, dtype);
    return {all.values, all.indices, to_, largest_of(parts)};
  }

  // Known if every input's matrices have one NSE.
  OptionalInt largest_of(Inputs parts) const {
    int64_t largest = 0;
    for (const Sparse& part : parts) {
      if (!part.largest ||
          (part.format.matrices() * *part.largest).maybe_as_int() != part.nse().maybe_as_int()) {
        return std::nullopt;
      }
      const int64_t own = part.format.matrices() == 0 ? 0 : *part.largest;
      largest = dims_[0] < to_.batch_dim() ? std::max(largest, own) : largest + own;
    }
    return largest;
  }

  Inputs inputs_;
  DimVector dims_;
  ScalarType dtype_;
  SymFormat to_;
  int64_t shared_dense_dim_;
};

void check_some(Inputs inputs) {
  SPARSE_CHECK(!inputs.empty(), "expected at least one matrix, got none");
}

Sparse along_the_diagonal(Inputs given) {
  check_some(given);
  const int64_t dense_dim =
      std::min(given[0].format.dense_dim, std::max<int64_t>(given[0].format.dim() - 2, 0));
  const auto split = [&](const Sparse& input) {
    const SymDimVector shape = with_rank(input.format.shape, dense_dim + 2);
    return std::pair(shape, shape.size() - dense_dim - 2);
  };
  SymDimVector batch;
  const SymIntArrayRef dense = given[0].format.sizes().slice(given[0].format.dim() - dense_dim);
  for (const Sparse& input : given) {
    const auto [shape, row] = split(input);
    const auto both = broadcast(batch, SymIntArrayRef(shape).slice(0, row));
    SPARSE_CHECK(both && SymIntArrayRef(shape).slice(row + 2) == dense,
                 "expected matrices whose batches broadcast and whose dense dimensions are equal, "
                 "got shapes ",
                 given[0].format.sizes(), " and ", input.format.sizes());
    batch = *both;
  }
  std::vector<Sparse> inputs;
  for (const Sparse& input : given) {
    const auto [shape, row] = split(input);
    inputs.push_back(expanded_to(input, joined(batch, SymIntArrayRef(shape).slice(row))));
  }
  return Joiner(inputs, {std::ssize(batch), std::ssize(batch) + 1}).run();
}

// The inputs have one shape. Vectors become the rows of a matrix.
Sparse stacked(std::vector<Sparse> inputs, SymIntArrayRef shape) {
  check_some(inputs);
  const Sparse first = inputs[0];
  const Layout layout = first.format.is_coo() ? Layout::SparseCsr : first.format.layout;
  requested_format(with_rank(shape, shape.size() == 1 ? 2 : 0), {layout}, &first.format);
  for (Sparse& input : inputs) {
    SPARSE_CHECK(input.values.dtype() == first.values.dtype() &&
                     input.values.device() == first.values.device(),
                 "expected matrices of one dtype and device, got ", first.values.dtype(), " on ",
                 first.values.device(), " and ", input.values.dtype(), " on ",
                 input.values.device());
    SPARSE_CHECK(input.format.sizes() == shape, "expected matrices of shape ", shape, ", got ",
                 input.format.sizes());
    input = expanded_to(input, joined({1}, shape));
  }
  const int64_t rank = std::ssize(shape);
  return Joiner(inputs, {0},
                {layout, std::nullopt,
                 std::min(first.format.dense_dim, std::max<int64_t>(rank - 2, 0))})
      .run();
}

RaggedResult stack(at::TensorList arrays, IntArrayRef layouts, SymIntArrayRef shape) {
  const OperatorName scope("stack");
  std::vector<SymInt> shapes;
  for (auto left = std::ssize(layouts) - std::count(layouts.begin(), layouts.end(), 0); left > 0;
       --left) {
    shapes.emplace_back(std::ssize(shape));
    shapes.insert(shapes.end(), shape.begin(), shape.end());
  }
  return to_python(
      on_entries(operands("matrices", arrays, layouts, shapes, Zeros::Matter, Order::Any),
                 [&](Inputs entries) { return stacked(entries.vec(), shape); }));
}

}  // namespace

Sparse concatenated(Inputs inputs, int64_t requested_dim) {
  check_some(inputs);
  const SymFormat& first = inputs[0].format;
  const int64_t dim = wrapped_dim("dim", requested_dim, first.dim());
  for (const Sparse& input : inputs) {
    SymDimVector shape = input.format.shape;
    if (input.format.dim() == first.dim()) {
      shape[dim] = first.shape[dim];
    }
    SPARSE_CHECK(shape == first.shape, "expected shapes that differ only in dimension ", dim,
                 ", got ", first.sizes(), " and ", input.format.sizes());
  }
  return Joiner(inputs, {dim}).run();
}

Sparse with_margins(const Sparse& input, SymIntArrayRef margins) {
  const int64_t rank = input.format.dim();
  SPARSE_CHECK(margins.size() % 2 == 0 && std::ssize(margins) <= 2 * rank,
               "expected two margins for each of up to ", rank, " dimensions, got ", margins);
  const auto margin = [&](int64_t dim, int64_t side) {
    const int64_t place = 2 * (rank - 1 - dim) + side;
    return place < std::ssize(margins) ? margins[place] : SymInt(0);
  };
  SymDimVector slices;
  for (int64_t dim = 0; dim < rank; ++dim) {
    const SymInt size = input.format.shape[dim] + margin(dim, 0).min(0) + margin(dim, 1).min(0);
    SPARSE_CHECK(size >= 0, "expected margins that leave shape ", input.format.sizes(),
                 " some size, got ", margins);
    slices.append({size == 0 ? SymInt(0) : -margin(dim, 0).min(0), 1, size});
  }
  Sparse result = subscripted(coalesced(input), slices, 0, std::nullopt);
  for (int64_t dim = 0; dim < rank; ++dim) {
    const SymInt before = margin(dim, 0).max(0);
    const SymInt after = margin(dim, 1).max(0);
    if (before + after == 0) {
      continue;
    }
    SymFormat format = result.format;
    const int64_t axis = format.is_blocked() ? dim - format.batch_dim() : -1;
    if (axis == 0 || axis == 1) {
      int64_t& side = axis == 0 ? format.block_rows : format.block_columns;
      side = concrete(gcd(gcd(side, before), after));
    }
    const auto empty = [&](const SymInt& size) {
      format.shape[dim] = size;
      return without_entries(no_values(result), format.check(), index_dtype_for(result, format, 0));
    };
    result = concatenated({empty(before), result, empty(after)}, dim);
  }
  return result;
}

Tensor cat(at::TensorList tensors, int64_t dim) {
  return on_torch_tensors("cat", "tensors", tensors, concatenated, dim);
}

Tensor block_diag(at::TensorList matrices) {
  return on_torch_tensors("block_diag", "matrices", matrices, along_the_diagonal);
}

TORCH_LIBRARY_FRAGMENT(sparse_ext, m) {
  define(m, "cat(Tensor[] tensors, int dim=0) -> Tensor", cat);
  define(m, "block_diag(Tensor[] matrices) -> Tensor", block_diag);
  define_ragged(m, "pad", "SymInt[] margins", with_margins);
  define_for_several(m, "cat", "int dim", concatenated);
  define_for_several(m, "block_diag", "", along_the_diagonal);
  define(m,
         "_ragged.stack(Tensor[] arrays, int[] layouts, SymInt[] shape) -> " SPARSE_RAGGED_RESULT,
         stack, {at::Tag::pt2_compliant_tag});
}

}  // namespace sparse_ext
