// The public operators, on torch's own tensors.
#include <torch/library.h>

#include "native/torch_sparse.h"
#include "sparse_ext/sparse_ext.h"

namespace sparse_ext {
namespace {

Tensor to_sparse(const char* name, const Tensor& x, const Request& request, OptionalInt nse) {
  const OperatorName scope(name);
  return packed(is_sparse(x)
                    ? padded(converted(unpacked("x", x), request), nse, request.index_dtype)
                    : from_strided(x, request, /*pads=*/true, nse));
}

Tensor from_index_matrix(const Tensor& values, const Tensor& indices, IntArrayRef size,
                         std::optional<Layout> layout, at::OptionalIntArrayRef blocksize) {
  return from_triplets(values, at::TensorList(indices), size, layout, blocksize);
}

}  // namespace

Tensor to_sparse_csr(const Tensor& x, OptionalInt dense_dim, OptionalInt nse,
                     OptionalDtype index_dtype) {
  return to_sparse("to_sparse_csr", x, {Layout::SparseCsr, std::nullopt, dense_dim, index_dtype},
                   nse);
}

Tensor to_sparse_csc(const Tensor& x, OptionalInt dense_dim, OptionalInt nse,
                     OptionalDtype index_dtype) {
  return to_sparse("to_sparse_csc", x, {Layout::SparseCsc, std::nullopt, dense_dim, index_dtype},
                   nse);
}

Tensor to_sparse_bsr(const Tensor& x, IntArrayRef blocksize, OptionalInt dense_dim, OptionalInt nse,
                     OptionalDtype index_dtype) {
  return to_sparse("to_sparse_bsr", x, {Layout::SparseBsr, blocksize, dense_dim, index_dtype}, nse);
}

Tensor to_sparse_bsc(const Tensor& x, IntArrayRef blocksize, OptionalInt dense_dim, OptionalInt nse,
                     OptionalDtype index_dtype) {
  return to_sparse("to_sparse_bsc", x, {Layout::SparseBsc, blocksize, dense_dim, index_dtype}, nse);
}

Tensor to_sparse_coo(const Tensor& x, OptionalInt dense_dim) {
  return to_sparse("to_sparse_coo", x, {Layout::Sparse, std::nullopt, dense_dim}, std::nullopt);
}

Tensor to_dense(const Tensor& s) {
  const OperatorName scope("to_dense");
  return to_strided(unpacked("s", s));
}

Tensor reshape(const Tensor& s, IntArrayRef shape, std::optional<Layout> layout,
               at::OptionalIntArrayRef blocksize, OptionalInt dense_dim) {
  const OperatorName scope("reshape");
  return packed(reshaped(unpacked("s", s), shape, {layout, blocksize, dense_dim}));
}

Tensor permute(const Tensor& s, IntArrayRef dims) {
  const OperatorName scope("permute");
  return packed(permuted(unpacked("s", s), dims));
}

Tensor from_triplets(const Tensor& values, at::TensorList indices, IntArrayRef size,
                     std::optional<Layout> layout, at::OptionalIntArrayRef blocksize) {
  const OperatorName scope("from_triplets");
  return packed(
      summed_triplets(values, indices, size, {layout.value_or(Layout::Sparse), blocksize}));
}

Tensor matmul(const Tensor& a, const Tensor& b) {
  const OperatorName scope("matmul");
  SPARSE_CHECK(a.defined() && b.defined(), "expected a and b to be tensors, got None");
  SPARSE_CHECK(is_sparse(a) != is_sparse(b),
               "expected one sparse and one strided operand, got layouts ", a.layout(), " and ",
               b.layout());
  Tensor result =
      is_sparse(a) ? multiplied(unpacked("a", a), b, true) : multiplied(unpacked("b", b), a, false);
  watch_values(result, is_sparse(a) ? a : b);
  return result;
}

Tensor masked_matmul(const Tensor& x, const Tensor& y, const Tensor& mask, const at::Scalar& scale,
                     const at::Scalar& fill) {
  const OperatorName scope("masked_matmul");
  return packed(sampled_product(x, y, unpacked("mask", mask), scale, fill));
}

Tensor softmax(const Tensor& s, int64_t dim) {
  const OperatorName scope("softmax");
  return packed(softmaxed(unpacked("s", s), dim));
}

TORCH_LIBRARY_FRAGMENT(sparse_ext, m) {
#define SPARSE_OPTIONS \
  "*, int? dense_dim=None, int? nse=None, ScalarType? index_dtype=None) -> Tensor"
  m.def("to_sparse_csr(Tensor x, " SPARSE_OPTIONS, to_sparse_csr);
  m.def("to_sparse_csc(Tensor x, " SPARSE_OPTIONS, to_sparse_csc);
  m.def("to_sparse_bsr(Tensor x, int[2] blocksize, " SPARSE_OPTIONS, to_sparse_bsr);
  m.def("to_sparse_bsc(Tensor x, int[2] blocksize, " SPARSE_OPTIONS, to_sparse_bsc);
  m.def("to_sparse_coo(Tensor x, *, int? dense_dim=None) -> Tensor", to_sparse_coo);
  m.def("to_dense(Tensor s) -> Tensor", to_dense);
  m.def(
      "reshape(Tensor s, int[] shape, *, Layout? layout=None, int[2]? blocksize=None, int? "
      "dense_dim=None) -> Tensor",
      reshape);
  m.def("permute(Tensor s, int[] dims) -> Tensor", permute);
#define SPARSE_TRIPLETS \
  "indices, int[] size, *, Layout? layout=None, int[2]? blocksize=None) -> Tensor"
  m.def("from_triplets(Tensor values, Tensor " SPARSE_TRIPLETS, from_index_matrix);
  m.def("from_triplets.sequence(Tensor values, Tensor[] " SPARSE_TRIPLETS, from_triplets);
  m.def("matmul(Tensor a, Tensor b) -> Tensor", matmul);
  m.def(
      "masked_matmul(Tensor x, Tensor y, Tensor mask, *, Scalar scale=1.0, Scalar fill=0.0) -> "
      "Tensor",
      masked_matmul);
  m.def("softmax(Tensor s, int dim=-1) -> Tensor", softmax);
}

}  // namespace sparse_ext
