// The component operators: strided tensors in and out, and one body for every device.
//
// `indices` and `format` are as Pattern and Format describe them. Code outside this folder calls
// these through the dispatcher, with ops/dispatch.h.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <tuple>

namespace sparse_ext::ops {

using at::IntArrayRef;
using at::ScalarType;
using at::Tensor;
using at::TensorList;
using OptionalTensor = std::optional<Tensor>;

// Checks a pattern's contents, and that a coalesced COO one is sorted.
void check_pattern(TensorList indices, IntArrayRef format);

// Strided to (values, compressed, plain, is_stored). With `padded`, every matrix gets `nse`
// entries, or else the largest NSE, and is_stored is false for the fillers; without, is_stored is
// empty.
std::tuple<Tensor, Tensor, Tensor, Tensor> compress(const Tensor& dense, IntArrayRef format,
                                                    bool padded, std::optional<int64_t> nse,
                                                    ScalarType index_dtype);

// Adjoint to each other. scatter_dense needs a coalesced pattern.
Tensor scatter_dense(const Tensor& values, TensorList indices, IntArrayRef format);
Tensor gather_dense(const Tensor& dense, TensorList indices, IntArrayRef format);

// The (compressed, plain) of a Rearrangement that keeps_order().
std::tuple<Tensor, Tensor> reindex(TensorList indices, IntArrayRef format, IntArrayRef new_format,
                                   IntArrayRef dims, ScalarType index_dtype);

// Any Rearrangement, as (values, compressed, plain, source, target, largest NSE).
// Values move in rows of `unit` elements, as by merge_values with the two maps. The maps are empty
// without `with_maps`. Without `merge`, every row becomes an entry: the target is empty, the host
// does not wait, and the largest NSE (otherwise a CPU tensor of one element) is empty too.
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor> rearrange(
    const Tensor& values, TensorList indices, IntArrayRef format, IntArrayRef new_format,
    IntArrayRef dims, int64_t unit, bool merge, bool with_maps, ScalarType index_dtype);

// Over rows, into `size` rows of zeros: out[target[i]] += values[source[i]], and its adjoint
// out[source[i]] = values[target[i]]. A missing map is 0, 1, 2, ... and a negative source is
// skipped. merge_values needs targets that never fall; spread_values, sources that never repeat.
Tensor merge_values(const Tensor& values, const OptionalTensor& source,
                    const OptionalTensor& target, c10::SymInt size);
Tensor spread_values(const Tensor& values, const OptionalTensor& source,
                     const OptionalTensor& target, c10::SymInt size);

// The (compressed, plain) with `nse`, or the largest NSE, in every matrix, and each entry's place.
std::tuple<Tensor, Tensor, Tensor> pad(TensorList indices, IntArrayRef format,
                                       std::optional<int64_t> nse, ScalarType index_dtype);

// Between torch's (*batch, lines + 1) offsets and stacked ones, for `nse` entries in each matrix.
Tensor stack_offsets(const Tensor& batched, IntArrayRef format, int64_t nse);
Tensor split_offsets(const Tensor& stacked, IntArrayRef format, int64_t nse);

// Two offsets as a CPU tensor. The host waits.
Tensor read_offsets(const Tensor& compressed, int64_t first, int64_t last);

// out[b] = A[b % matrices] @ dense[b], column-major in memory if asked.
Tensor spmm(const Tensor& values, TensorList indices, IntArrayRef format, const Tensor& dense,
            bool column_major_out);

// The values of scale * (x[b] @ y[b]) at matrix b's entries, and `fill` where `keep` is false.
// BSC blocks come out column-major.
Tensor sddmm(const Tensor& x, const Tensor& y, TensorList indices, IntArrayRef format,
             const OptionalTensor& keep, const at::Scalar& scale, const at::Scalar& fill);

// Over values of shape (nse, outer, reduced, inner), where a row is a line's entries and `reduced`.
Tensor row_softmax(const Tensor& values, const Tensor& compressed);
Tensor row_softmax_backward(const Tensor& grad, const Tensor& output, const Tensor& compressed);
Tensor row_sum(const Tensor& values, const Tensor& compressed);  // At every place of the row.

}  // namespace sparse_ext::ops

// X(name, schema) for each of the above. Its registered name has a leading underscore.
#define SPARSE_COMPONENTS(X)                                                                     \
  X(check_pattern, "(Tensor[] indices, int[] format) -> ()")                                     \
  X(compress,                                                                                    \
    "(Tensor dense, int[] format, bool padded, int? nse, ScalarType index_dtype) -> (Tensor, "   \
    "Tensor, Tensor, Tensor)")                                                                   \
  X(scatter_dense, "(Tensor values, Tensor[] indices, int[] format) -> Tensor")                  \
  X(gather_dense, "(Tensor dense, Tensor[] indices, int[] format) -> Tensor")                    \
  X(reindex,                                                                                     \
    "(Tensor[] indices, int[] format, int[] new_format, int[] dims, ScalarType index_dtype) -> " \
    "(Tensor, Tensor)")                                                                          \
  X(rearrange,                                                                                   \
    "(Tensor values, Tensor[] indices, int[] format, int[] new_format, int[] dims, int unit, "   \
    "bool merge, bool with_maps, ScalarType index_dtype) -> (Tensor, Tensor, Tensor, Tensor, "   \
    "Tensor, Tensor)")                                                                           \
  X(merge_values, "(Tensor values, Tensor? source, Tensor? target, SymInt size) -> Tensor")      \
  X(spread_values, "(Tensor values, Tensor? source, Tensor? target, SymInt size) -> Tensor")     \
  X(pad,                                                                                         \
    "(Tensor[] indices, int[] format, int? nse, ScalarType index_dtype) -> (Tensor, Tensor, "    \
    "Tensor)")                                                                                   \
  X(stack_offsets, "(Tensor batched, int[] format, int nse) -> Tensor")                          \
  X(split_offsets, "(Tensor stacked, int[] format, int nse) -> Tensor")                          \
  X(read_offsets, "(Tensor compressed, int first, int last) -> Tensor")                          \
  X(spmm,                                                                                        \
    "(Tensor values, Tensor[] indices, int[] format, Tensor dense, bool column_major_out) -> "   \
    "Tensor")                                                                                    \
  X(sddmm,                                                                                       \
    "(Tensor x, Tensor y, Tensor[] indices, int[] format, Tensor? keep, Scalar scale, Scalar "   \
    "fill) -> Tensor")                                                                           \
  X(row_softmax, "(Tensor values, Tensor compressed) -> Tensor")                                 \
  X(row_softmax_backward, "(Tensor grad, Tensor output, Tensor compressed) -> Tensor")           \
  X(row_sum, "(Tensor values, Tensor compressed) -> Tensor")
