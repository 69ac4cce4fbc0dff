// Into, between and out of the sparse layouts.
#include "common/value_rows.h"
#include "native/entries.h"
#include "native/front.h"

namespace sparse_ext {
namespace {

using OptionalTensor = std::optional<Tensor>;

Tensor to_sparse(const char* name, const Tensor& x, const Request& request, OptionalInt nse) {
  const OperatorName scope(name);
  if (!is_sparse(x)) {
    return to_torch(from_strided(x, request, /*pads=*/true, nse), {});
  }
  // Padding that stays in a torch batch is still padding, but in COO it would become data.
  const Zeros zeros = request.layout == Layout::Sparse ? Zeros::Matter : Zeros::Harmless;
  return on_operand(Operand("x", x, zeros, Order::Any), [&](const Sparse& input) {
    return padded(converted(input, request), nse, request.index_dtype);
  });
}

Tensor ragged_to_torch(const Sparse& input, Layout layout, OptionalSizes blocksize,
                       OptionalInt dense_dim, OptionalInt nse, OptionalDtype index_dtype) {
  return to_torch(
      padded(converted(input, {layout, blocksize, dense_dim, index_dtype}), nse, index_dtype),
      input);
}

Sparse sparse_to_ragged(const Sparse& input, Layout layout, OptionalSizes blocksize,
                        OptionalInt dense_dim, const OptionalTensor& mask,
                        OptionalDtype index_dtype) {
  check_ragged_layout(layout);
  const Request request{layout, blocksize, dense_dim, index_dtype};
  return mask ? masked(input, *mask, request) : converted(input, request);
}

RaggedResult tensor_to_ragged(const Tensor& x, Layout layout, OptionalSizes blocksize,
                              OptionalInt dense_dim, const OptionalTensor& mask,
                              OptionalDtype index_dtype, bool keeps_zeros) {
  const OperatorName scope("to_ragged");
  if (is_sparse(x)) {
    const Operand input("x", x, keeps_zeros || mask ? Zeros::Harmless : Zeros::Matter, Order::Any);
    const Sparse result = on_entries(input, [&](Inputs entries) {
      return sparse_to_ragged(entries[0], layout, blocksize, dense_dim, mask, index_dtype);
    });
    return to_python(unshared(result, input.stored()), x.sym_sizes());
  }
  check_ragged_layout(layout);
  const Request request{layout, blocksize, dense_dim, index_dtype};
  return to_python(mask ? masked(x, *mask, request) : from_strided(x, request, /*pads=*/false),
                   x.sym_sizes());
}

// The inputs are the mask and, unless it is `strided`, the source.
Sparse at_sparse_mask(Inputs inputs, const OptionalTensor& strided, Layout layout,
                      OptionalSizes blocksize, OptionalInt dense_dim, OptionalDtype index_dtype) {
  check_ragged_layout(layout);
  check_count(inputs, strided ? 1 : 2);
  return masked(strided ? nullptr : &inputs[1], strided.value_or(Tensor()), inputs[0],
                {layout, blocksize, dense_dim, index_dtype});
}

Sparse triplets(const Tensor& values, at::TensorList indices, SymIntArrayRef size) {
  check_strided("values", values);
  SPARSE_CHECK(values.dim() > 0 && values.dim() - 1 <= std::ssize(size),
               "expected values of shape (n, *dense dimensions) for size ", size, ", got ",
               values.sym_sizes());
  const SymFormat format{Layout::Sparse, SymDimVector(size), values.dim() - 1};
  return Sparse{values, internals::Tensors(indices), format.with_coalesced(false).check()}.check();
}

RaggedResult triplets_to_ragged(const Tensor& values, at::TensorList indices, SymIntArrayRef size,
                                Layout layout, OptionalSizes blocksize) {
  const OperatorName scope("RaggedSparse.from_triplets");
  check_ragged_layout(layout);
  return to_python(converted(triplets(values, indices, size), {layout, blocksize}));
}

// (compressed, plain, offsets, order): the last two list the triplets of each cell. Without
// `has_offsets`, the third is the cell of each of those instead. `size` has no dense dimensions.
std::tuple<Tensor, Tensor, Tensor, Tensor> plan_triplets(at::TensorList indices,
                                                         SymIntArrayRef size, Layout layout,
                                                         OptionalSizes blocksize,
                                                         bool has_offsets) {
  const OperatorName scope("TripletPlan");
  check_ragged_layout(layout);
  SPARSE_CHECK(!indices.empty() && indices[0].dim() > 0, "expected at least one vector of indices");
  const SymInt count = indices[0].sym_size(-1);
  const Sparse input = triplets(indices[0].new_empty_symint({count}, at::kByte), indices, size);
  const SymFormat to = requested_format(size, {layout, blocksize}, nullptr);
  const Grouping grouping = grouped(indices, input.format, to);
  const auto [compressed, plain, values, shape] = to_python(grouping.pattern, size);
  if (!has_offsets) {
    return {compressed, plain, grouping.target, grouping.order};
  }
  const SymInt cells = grouping.pattern.nse() * to.entry_size();
  const bool is_narrow = fits_int32(0, count);
  const Tensor offsets =
      at::searchsorted(grouping.target, multiples_of(1, cells + 1, grouping.target), is_narrow);
  return {compressed, plain, offsets, grouping.order.to(offsets.scalar_type())};
}

Tensor from_index_matrix(const Tensor& values, const Tensor& indices, IntArrayRef size,
                         std::optional<Layout> layout, OptionalSizes blocksize) {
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
  return strided_from("to_dense", "s", s, Order::Any, to_strided);
}

Tensor from_triplets(const Tensor& values, at::TensorList indices, IntArrayRef size,
                     std::optional<Layout> layout, OptionalSizes blocksize) {
  const OperatorName scope("from_triplets");
  const Sparse input = triplets(values, indices, symbolic(size));
  const Request request{layout.value_or(Layout::Sparse), blocksize};
  const bool keeps_order = request.layout == Layout::Sparse && !blocksize;
  return to_torch(keeps_order ? rearranged(input, input.format) : converted(input, request), input);
}

TORCH_LIBRARY_FRAGMENT(sparse_ext, m) {
#define SPARSE_OPTIONS \
  "*, int? dense_dim=None, int? nse=None, ScalarType? index_dtype=None) -> Tensor"
  define(m, "to_sparse_csr(Tensor x, " SPARSE_OPTIONS, to_sparse_csr);
  define(m, "to_sparse_csc(Tensor x, " SPARSE_OPTIONS, to_sparse_csc);
  define(m, "to_sparse_bsr(Tensor x, int[2] blocksize, " SPARSE_OPTIONS, to_sparse_bsr);
  define(m, "to_sparse_bsc(Tensor x, int[2] blocksize, " SPARSE_OPTIONS, to_sparse_bsc);
  define(m, "to_sparse_coo(Tensor x, *, int? dense_dim=None) -> Tensor", to_sparse_coo);
  define(m, "to_dense(Tensor s) -> Tensor", to_dense);
#define SPARSE_TRIPLETS \
  "indices, int[] size, *, Layout? layout=None, int[2]? blocksize=None) -> Tensor"
  define(m, "from_triplets(Tensor values, Tensor " SPARSE_TRIPLETS, from_index_matrix);
  define(m, "from_triplets.sequence(Tensor values, Tensor[] " SPARSE_TRIPLETS, from_triplets);

#define SPARSE_FORMAT "Layout layout, int[2]? blocksize, int? dense_dim"
#define SPARSE_MASKED SPARSE_FORMAT ", Tensor? mask, ScalarType? index_dtype"
  define_ragged(m, "to_dense", "", to_strided);
  define_ragged(m, "to_torch", SPARSE_FORMAT ", int? nse, ScalarType? index_dtype",
                ragged_to_torch);
  define_ragged(m, "to_ragged", SPARSE_MASKED, sparse_to_ragged);
  define_for_several(m, "at_mask", "Tensor? strided, " SPARSE_FORMAT ", ScalarType? index_dtype",
                     at_sparse_mask);
  define(m,
         "_ragged.plan_triplets(Tensor[] indices, SymInt[] size, Layout layout, int[2]? blocksize, "
         "bool has_offsets=True) -> (Tensor, Tensor, Tensor, Tensor)",
         plan_triplets, {at::Tag::pt2_compliant_tag});
  define(m,
         "_ragged.from_tensor(Tensor x, " SPARSE_MASKED
         ", bool keeps_zeros=False) -> " SPARSE_RAGGED_RESULT,
         tensor_to_ragged, {at::Tag::pt2_compliant_tag});
  define(m,
         "_ragged.from_triplets(Tensor values, Tensor[] indices, SymInt[] size, Layout layout, "
         "int[2]? blocksize) -> " SPARSE_RAGGED_RESULT,
         triplets_to_ragged, {at::Tag::pt2_compliant_tag});
}

}  // namespace sparse_ext
