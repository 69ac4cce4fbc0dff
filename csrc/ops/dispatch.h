// call::name(...) is the component operator `name`, through the dispatcher.
#pragma once

#include "common/private_api.h"
#include "common/rearrangement.h"
#include "common/value_rows.h"
#include "ops/components.h"

namespace sparse_ext::call {

// Pointers, so that the dispatcher's templates are compiled in one file only.
#define SPARSE_DECLARE_CALL(name, schema) extern decltype(ops::name)* const name;
SPARSE_COMPONENTS(SPARSE_DECLARE_CALL)
#undef SPARSE_DECLARE_CALL

}  // namespace sparse_ext::call

namespace sparse_ext {

struct RearrangeOptions {
  SymInt unit;  // Values move in rows of this many elements, as by merge_values with the maps.
  // Whether rows at one position add up. If not, each becomes an entry, and the host does not wait.
  bool merge = false;
  bool with_maps = false;
  at::ScalarType index_dtype = at::kLong;
};

struct Rearranged {
  at::Tensor values;
  at::Tensor compressed;  // Empty for COO.
  at::Tensor plain;
  at::Tensor source;   // Empty without `with_maps`.
  at::Tensor target;   // Empty without `with_maps` and `merge`.
  at::Tensor largest;  // With `merge`, the largest NSE of a matrix, as one element on the CPU.

  auto tuple() const { return std::tuple(values, compressed, plain, source, target, largest); }
};

// `run` is call::rearrange, or ops::rearrange within another component operator.
template <class Int>
Rearranged rearrange(const at::Tensor& values, at::TensorList indices,
                     const BasicRearrangement<Int>& move, const RearrangeOptions& options,
                     decltype(ops::rearrange)* run = call::rearrange) {
  return std::make_from_tuple<Rearranged>(run(values, indices, move.from.encode(), move.to.encode(),
                                              move.dims, options.unit, options.merge,
                                              options.with_maps, options.index_dtype));
}

// A product's bias as it adds to `columns` columns of the result.
inline at::Tensor bias_by_column(const at::Tensor& bias, const at::Tensor& offs,
                                 const SymInt& columns) {
  if (!offs.defined()) {
    return bias.unsqueeze(-1);
  }
  const at::Tensor group = line_of_each(at::cat({offs.new_zeros({1}), offs}), columns);
  const at::Tensor rows = bias.dim() == 1 ? bias.unsqueeze(0) : bias;
  return call::take(rows, group.masked_fill(group.eq(at::Scalar(offs.sym_size(0))), -1)).mT();
}

// An operator's two results as its `indices` argument takes them.
inline internals::Tensors indices_for(Layout layout, const at::Tensor& compressed,
                                      const at::Tensor& plain) {
  return layout == Layout::Sparse ? internals::Tensors{plain}
                                  : internals::Tensors{compressed, plain};
}

}  // namespace sparse_ext
