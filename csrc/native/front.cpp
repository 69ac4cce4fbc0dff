#include "native/front.h"

#include <ATen/ops/empty_strided.h>

#include "ops/components.h"
#include "ops/owner.h"

namespace sparse_ext {

void check_ragged_layout(Layout layout) {
  SPARSE_CHECK(is_compressed(layout),
               "expected the layout of a RaggedSparse to be CSR, CSC, BSR or BSC, got ", layout);
}

Sparse in_whole_blocks(const Tensor& compressed, const Tensor& plain, const Tensor& values,
                       SymIntArrayRef shape, Layout layout, bool may_be_packed) {
  check_ragged_layout(layout);
  check_strided("values", values);
  const int64_t leading = is_blocked(layout) ? 3 : 1;
  SPARSE_CHECK(values.dim() >= leading, "expected values of shape (nse, ",
               leading == 3 ? "*blocksize, " : "", "*dense_shape), got ", values.sym_sizes());
  Sparse sparse{values, {compressed, plain}, {layout, SymDimVector(shape), values.dim() - leading}};
  if (is_blocked(layout)) {
    sparse.format.block_rows = concrete(values.sym_size(1));
    sparse.format.block_columns = concrete(values.sym_size(2));
    if (values.dtype() == at::kBool && sparse.format.dense_dim == 0 && shape.size() >= 2) {
      const std::array sides{sparse.format.block_rows, sparse.format.block_columns};
      for (size_t axis = 0; axis < 2; ++axis) {
        SymInt& size = sparse.format.shape[shape.size() - 2 + axis];
        const bool overhangs = sides[axis] > 1 && size > 0 && size < INT64_MAX - sides[axis] &&
                               size % sides[axis] != 0;
        size = overhangs ? (size / sides[axis] + 1) * sides[axis] : size;
      }
    }
  }
  sparse.format.check();
  if (may_be_packed && sparse.format.dense_dim == 0 && has_packed_plain(sparse.indices)) {
    check_strided("indices", compressed, values);
    check_strided("indices", plain, values);
  } else {
    sparse.check();
  }
  PatternOwner::adopt(sparse.indices, PatternOwner::Origin::Unknown);
  return sparse;
}

Sparse ragged(const Tensor& compressed, const Tensor& plain, const Tensor& values,
              SymIntArrayRef shape, Layout layout, bool may_be_packed) {
  Sparse sparse = in_whole_blocks(compressed, plain, values, shape, layout, may_be_packed);
  if (values.dtype() == at::kBool && sparse.format.sizes() != shape) {
    sparse = cropped(sparse, shape);
  }
  return sparse;
}

RaggedResult to_python(const Sparse& result, SymIntArrayRef input_shape) {
  check_ragged_layout(result.format.layout);
  PatternOwner::adopt(result.indices, PatternOwner::Origin::Result);
  const SymDimVector& shape = result.format.shape;
  RaggedResult arrays{result.indices[0], result.indices[1], result.values, std::nullopt};
  if (!std::equal(shape.begin(), shape.end(), input_shape.begin(), input_shape.end(),
                  [](const SymInt& a, const SymInt& b) { return a.is_same(b); })) {
    std::get<3>(arrays) =
        at::empty_strided_symint(shape, SymDimVector(shape.size(), 0), at::dtype(at::kBool));
  }
  return arrays;
}

std::vector<Tensor> to_python(const Array& result, SymIntArrayRef) {
  if (const Tensor* strided = std::get_if<Tensor>(&result)) {
    return {*strided};
  }
  const auto [compressed, plain, values, shape] = to_python(std::get<Sparse>(result));
  return {compressed, plain, values, *shape};
}

Tensor to_torch(const Array& result, const Sparse& input) {
  return std::visit([&](const auto& array) { return to_torch(array, input); }, result);
}

std::vector<Operand> operands(const char* argument, at::TensorList arrays, IntArrayRef layouts,
                              SymIntArrayRef shapes, Zeros zeros, Order order) {
  std::vector<Operand> inputs;
  inputs.reserve(layouts.size());
  for (const int64_t code : layouts) {
    const size_t count = code == 0 ? 1 : 3;
    const int64_t rank = code == 0 || shapes.empty() ? -1 : concrete(shapes[0]);
    SPARSE_CHECK(arrays.size() >= count && (code == 0 || (rank >= 0 && rank < std::ssize(shapes))),
                 "expected arrays and shapes for ", layouts.size(), " matrices");
    inputs.push_back(code == 0
                         ? Operand(argument, arrays[0], zeros, order)
                         : Operand(ragged(arrays[0], arrays[1], arrays[2], shapes.slice(1, rank),
                                          SymFormat::decode({code, 1, 1, 1, 0, 0, 0}).layout)));
    arrays = arrays.slice(count);
    shapes = shapes.slice(rank + 1);
  }
  return inputs;
}

Sparse as_ragged_result(Sparse result, Operands inputs, IntArrayRef layouts) {
  if (result.format.is_coo()) {
    result = converted(result, {Layout::SparseCsr});
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (layouts[i] == 0) {
      result = unshared(std::move(result), inputs[i].stored());
    }
  }
  return result;
}

Array as_ragged_result(const Array& result, Operands inputs, IntArrayRef layouts) {
  const Sparse* sparse = std::get_if<Sparse>(&result);
  if (sparse != nullptr && sparse->format.dim() < 2) {
    return to_torch(*sparse, inputs[0].stored());
  }
  return sparse != nullptr ? Array(as_ragged_result(*sparse, inputs, layouts)) : result;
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
  define_ragged(m, "check", "bool contents", checked, in_whole_blocks);
  // For copies that Python makes.
  define(m, "_own_pattern(Tensor compressed, Tensor plain) -> ()",
         [](const Tensor& compressed, const Tensor& plain) {
           PatternOwner::adopt({compressed, plain}, PatternOwner::Origin::Copy);
         });
}

}  // namespace sparse_ext
