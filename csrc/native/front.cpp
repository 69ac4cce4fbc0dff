#include "native/front.h"

#include <ATen/ops/empty_strided.h>

#include "ops/owner.h"

namespace sparse_ext {

void check_ragged_layout(Layout layout) {
  SPARSE_CHECK(is_compressed(layout),
               "expected the layout of a RaggedSparse to be CSR, CSC, BSR or BSC, got ", layout);
}

Sparse ragged(const Tensor& compressed, const Tensor& plain, const Tensor& values,
              SymIntArrayRef shape, Layout layout) {
  check_ragged_layout(layout);
  check_strided("values", values);
  const int64_t leading = is_blocked(layout) ? 3 : 1;
  SPARSE_CHECK(values.dim() >= leading, "expected values of shape (nse, ",
               leading == 3 ? "*blocksize, " : "", "*dense_shape), got ", values.sym_sizes());
  Sparse sparse{values, {compressed, plain}, {layout, SymDimVector(shape), values.dim() - leading}};
  if (is_blocked(layout)) {
    sparse.format.block_rows = concrete(values.sym_size(1));
    sparse.format.block_columns = concrete(values.sym_size(2));
  }
  sparse.format.check();
  sparse.check();
  PatternOwner::adopt(sparse.indices, /*are_ours=*/false);
  return sparse;
}

RaggedResult to_python(const Sparse& result, SymIntArrayRef input_shape) {
  check_ragged_layout(result.format.layout);
  PatternOwner::adopt(result.indices, /*are_ours=*/true);
  const SymDimVector& shape = result.format.shape;
  RaggedResult arrays{result.indices[0], result.indices[1], result.values, std::nullopt};
  if (!std::equal(shape.begin(), shape.end(), input_shape.begin(), input_shape.end(),
                  [](const SymInt& a, const SymInt& b) { return a.is_same(b); })) {
    std::get<3>(arrays) =
        at::empty_strided_symint(shape, SymDimVector(shape.size(), 0), at::dtype(at::kBool));
  }
  return arrays;
}

namespace {

// For the constructor and with_values.
Tensor checked(const Sparse& input, bool contents) {
  if (contents) {
    input.check_contents();
  }
  return input.values;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(sparse_ext, m) {
  define_ragged(m, "check", "bool contents", checked);
  // For copies that Python makes.
  define(m, "_own_pattern(Tensor compressed, Tensor plain) -> ()",
         [](const Tensor& compressed, const Tensor& plain) {
           PatternOwner::adopt({compressed, plain}, /*are_ours=*/true);
         });
}

}  // namespace sparse_ext
