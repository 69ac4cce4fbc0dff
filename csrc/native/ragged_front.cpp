// The operators behind RaggedSparse, which arrives as its five attributes and leaves as three.
#include <torch/library.h>

#include "native/torch_sparse.h"
#include "ops/dispatch.h"
#include "ops/value_rows.h"

#define SPARSE_RAGGED_SCHEMA \
  "Tensor compressed, Tensor plain, Tensor values, int[] shape, Layout layout"
#define SPARSE_RAGGED_PARAMETERS                                                          \
  const Tensor &compressed, const Tensor &plain, const Tensor &values, IntArrayRef shape, \
      Layout layout
#define SPARSE_RAGGED ragged(compressed, plain, values, shape, layout)

namespace sparse_ext {
namespace {

using Arrays = std::tuple<Tensor, Tensor, Tensor>;
using OptionalSizes = at::OptionalIntArrayRef;

void check_ragged_layout(Layout layout) {
  SPARSE_CHECK(is_compressed(layout),
               "expected the layout of a RaggedSparse to be CSR, CSC, BSR or BSC, got ", layout);
}

Sparse ragged(SPARSE_RAGGED_PARAMETERS) {
  check_ragged_layout(layout);
  check_strided("values", values);
  const int64_t leading = is_blocked(layout) ? 3 : 1;
  SPARSE_CHECK(values.dim() >= leading, "expected values of shape (nse, ",
               leading == 3 ? "*blocksize, " : "", "*dense_shape), got ", values.sym_sizes());
  Format format{layout, DimVector(shape), values.dim() - leading};
  if (is_blocked(layout)) {
    format.block_rows = values.sym_size(1).guard_int(__FILE__, __LINE__);
    format.block_columns = values.sym_size(2).guard_int(__FILE__, __LINE__);
  }
  return Sparse{values, {compressed, plain}, format.check()}.check();
}

Arrays arrays(const Sparse& sparse) {
  return {sparse.indices[0], sparse.indices[1], sparse.values};
}

void check(SPARSE_RAGGED_PARAMETERS, bool contents) {
  const OperatorName scope("RaggedSparse");
  const Sparse sparse = SPARSE_RAGGED;
  if (contents) {
    sparse.check_contents();
  }
}

// The pattern of `mask`, with the values that `source` has there and zeros where it is false.
template <class Source>
Sparse masked(const Source& source, IntArrayRef shape, const Tensor& mask, const Request& request,
              const Format* input) {
  Request complete = request;
  complete.dense_dim =
      request.dense_dim.value_or(std::max<int64_t>(std::ssize(shape) - mask.dim(), 0));
  const Format format = requested_format(shape, complete, input);
  SPARSE_CHECK(mask.scalar_type() == at::kBool &&
                   IntArrayRef(concrete(mask.sym_sizes())) == format.sparse_shape(),
               "expected mask to be bool with shape ", format.sparse_shape(), ", got ",
               mask.scalar_type(), " with shape ", mask.sym_sizes());
  const std::array<int64_t, 2> block{format.block_rows, format.block_columns};
  Sparse pattern = from_strided(
      mask,
      {format.layout, format.is_blocked() ? OptionalSizes(IntArrayRef(block)) : std::nullopt, 0,
       request.index_dtype},
      /*pads=*/false);
  pattern.format = format;
  const Tensor values = source(pattern);
  return pattern.with_values(format.is_blocked() ? kept(values, pattern.values) : values);
}

Arrays sparse_to_ragged(const Sparse& x, const Request& request,
                        const std::optional<Tensor>& mask) {
  if (!mask) {
    return arrays(converted(x, request));
  }
  check_strided("mask", *mask, x.values);
  return arrays(masked([&](const Sparse& pattern) { return values_at(x, pattern); }, x.format.shape,
                       *mask, request, &x.format));
}

Arrays from_tensor(const Tensor& x, Layout layout, OptionalSizes blocksize, OptionalInt dense_dim,
                   const std::optional<Tensor>& mask, OptionalDtype index_dtype) {
  const OperatorName scope("to_ragged");
  check_ragged_layout(layout);
  const Request request{layout, blocksize, dense_dim, index_dtype};
  if (is_sparse(x)) {
    return sparse_to_ragged(unpacked("x", x), request, mask);
  }
  if (!mask) {
    return arrays(from_strided(x, request, /*pads=*/false));
  }
  check_strided("x", x);
  check_strided("mask", *mask, x);
  const auto gather = [&](const Sparse& pattern) {
    return call::gather_dense(x, pattern.indices, pattern.format.encode());
  };
  return arrays(masked(gather, concrete(x.sym_sizes()), *mask, request, nullptr));
}

Arrays convert(SPARSE_RAGGED_PARAMETERS, Layout new_layout, OptionalSizes blocksize,
               OptionalInt dense_dim, const std::optional<Tensor>& mask,
               OptionalDtype index_dtype) {
  const OperatorName scope("to_ragged");
  check_ragged_layout(new_layout);
  return sparse_to_ragged(SPARSE_RAGGED, {new_layout, blocksize, dense_dim, index_dtype}, mask);
}

Arrays from_triplets(const Tensor& values, at::TensorList indices, IntArrayRef size, Layout layout,
                     OptionalSizes blocksize) {
  const OperatorName scope("RaggedSparse.from_triplets");
  check_ragged_layout(layout);
  return arrays(summed_triplets(values, indices, size, {layout, blocksize}));
}

// `name` is the function that the user called.
Tensor to_torch(SPARSE_RAGGED_PARAMETERS, const std::string& name, IntArrayRef new_shape,
                Layout new_layout, OptionalSizes blocksize, OptionalInt dense_dim, OptionalInt nse,
                OptionalDtype index_dtype) {
  const OperatorName scope(name.c_str());
  const Request request{new_layout, blocksize, dense_dim, index_dtype};
  const Sparse result = new_shape == shape ? converted(SPARSE_RAGGED, request)
                                           : reshaped(SPARSE_RAGGED, new_shape, request);
  return packed(padded(result, nse, index_dtype));
}

Tensor to_dense(SPARSE_RAGGED_PARAMETERS) {
  const OperatorName scope("to_dense");
  return to_strided(SPARSE_RAGGED);
}

Arrays reshape(SPARSE_RAGGED_PARAMETERS, IntArrayRef new_shape, Layout new_layout,
               OptionalSizes blocksize, OptionalInt dense_dim) {
  const OperatorName scope("reshape");
  check_ragged_layout(new_layout);
  return arrays(reshaped(SPARSE_RAGGED, new_shape, {new_layout, blocksize, dense_dim}));
}

Arrays permute(SPARSE_RAGGED_PARAMETERS, IntArrayRef dims) {
  const OperatorName scope("permute");
  return arrays(permuted(SPARSE_RAGGED, dims));
}

// The matrices have one shape and layout, but any block sizes, dense dimensions and index dtypes.
Arrays stack(at::TensorList compressed, at::TensorList plain, at::TensorList values,
             IntArrayRef shape, Layout layout) {
  const OperatorName scope("stack");
  SPARSE_CHECK(compressed.size() == values.size() && plain.size() == values.size(),
               "expected lists of one length");
  std::vector<Sparse> inputs;
  for (size_t i = 0; i < values.size(); ++i) {
    inputs.push_back(ragged(compressed[i], plain[i], values[i], shape, layout));
  }
  return arrays(stacked(inputs));
}

Tensor matmul(SPARSE_RAGGED_PARAMETERS, const Tensor& dense, bool sparse_is_left) {
  const OperatorName scope("matmul");
  SPARSE_CHECK(!is_sparse(dense),
               "expected one sparse and one strided operand, got two sparse ones");
  return multiplied(SPARSE_RAGGED, dense, sparse_is_left);
}

Arrays masked_matmul(SPARSE_RAGGED_PARAMETERS, const Tensor& x, const Tensor& y,
                     const at::Scalar& scale, const at::Scalar& fill) {
  const OperatorName scope("masked_matmul");
  return arrays(sampled_product(x, y, SPARSE_RAGGED, scale, fill));
}

Tensor softmax(SPARSE_RAGGED_PARAMETERS, int64_t dim) {
  const OperatorName scope("softmax");
  return softmaxed(SPARSE_RAGGED, dim).values;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(sparse_ext, m) {
#define SPARSE_ARRAYS ") -> (Tensor, Tensor, Tensor)"
#define SPARSE_FORMAT "Layout new_layout, int[2]? blocksize, int? dense_dim"
  const auto def = [&](const char* schema, auto* function) {
    m.def(torch::schema(schema), function, {at::Tag::pt2_compliant_tag});
  };
  def("_ragged_check(" SPARSE_RAGGED_SCHEMA ", bool contents) -> ()", check);
  def("_ragged_from_tensor(Tensor x, " SPARSE_FORMAT
      ", Tensor? mask, ScalarType? index_dtype" SPARSE_ARRAYS,
      from_tensor);
  def("_ragged_convert(" SPARSE_RAGGED_SCHEMA ", " SPARSE_FORMAT
      ", Tensor? mask, ScalarType? index_dtype" SPARSE_ARRAYS,
      convert);
  def("_ragged_from_triplets(Tensor values, Tensor[] indices, int[] size, Layout layout, int[2]? "
      "blocksize" SPARSE_ARRAYS,
      from_triplets);
  def("_ragged_to_torch(" SPARSE_RAGGED_SCHEMA ", str name, int[] new_shape, " SPARSE_FORMAT
      ", int? nse, ScalarType? index_dtype) -> Tensor",
      to_torch);
  def("_ragged_to_dense(" SPARSE_RAGGED_SCHEMA ") -> Tensor", to_dense);
  def("_ragged_reshape(" SPARSE_RAGGED_SCHEMA ", int[] new_shape, " SPARSE_FORMAT SPARSE_ARRAYS,
      reshape);
  def("_ragged_permute(" SPARSE_RAGGED_SCHEMA ", int[] dims" SPARSE_ARRAYS, permute);
  def("_ragged_stack(Tensor[] compressed, Tensor[] plain, Tensor[] values, int[] shape, Layout "
      "layout" SPARSE_ARRAYS,
      stack);
  def("_ragged_matmul(" SPARSE_RAGGED_SCHEMA ", Tensor dense, bool sparse_is_left) -> Tensor",
      matmul);
  def("_ragged_masked_matmul(" SPARSE_RAGGED_SCHEMA
      ", Tensor x, Tensor y, Scalar scale, Scalar fill" SPARSE_ARRAYS,
      masked_matmul);
  def("_ragged_softmax(" SPARSE_RAGGED_SCHEMA ", int dim) -> Tensor", softmax);
}

}  // namespace sparse_ext
