// The component operators: strided tensors in and out, and one body for every device.
//
// `indices` and `format` are as Pattern and Format describe them. Code outside this folder calls
// these through the dispatcher, with ops/dispatch.h.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <tuple>

#include "common/private_api.h"
#include "common/sizes.h"

namespace sparse_ext::ops {

using at::ScalarType;
using at::Tensor;
using at::TensorList;
using OptionalTensor = std::optional<Tensor>;

// Checks a pattern's contents, and that a coalesced one is sorted.
void check_pattern(TensorList indices, SymIntArrayRef format);

// Whether a compressed pattern is valid and sorted. Always false on a GPU, where the host would
// have to wait. It is for torch's own tensors, which are never traced, and so is not registered.
bool is_confirmed_sorted(TensorList indices, SymIntArrayRef format);

// Strided to (values, compressed, plain, is_stored). With `padded`, every matrix gets `nse`
// entries, or else the largest NSE, and is_stored is false for the fillers; without, is_stored is
// empty.
std::tuple<Tensor, Tensor, Tensor, Tensor> compress(const Tensor& dense, SymIntArrayRef format,
                                                    bool padded, std::optional<int64_t> nse,
                                                    ScalarType index_dtype);

// Attached to is_stored, unless `nse` was given: how many are true, which the host has waited for.
struct StoredCount final : internals::Attachment {
  explicit StoredCount(int64_t total) : count(total) {}
  const int64_t count;
};

// Adjoint to each other. scatter_dense needs a coalesced pattern.
Tensor scatter_dense(const Tensor& values, TensorList indices, SymIntArrayRef format);
Tensor gather_dense(const Tensor& dense, TensorList indices, SymIntArrayRef format);

// The (compressed, plain) of a Rearrangement that keeps_order().
std::tuple<Tensor, Tensor> reindex(TensorList indices, SymIntArrayRef format,
                                   SymIntArrayRef new_format, IntArrayRef dims,
                                   ScalarType index_dtype);

// Any Rearrangement. ops/dispatch.h names its arguments and results.
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor> rearrange(
    const Tensor& values, TensorList indices, SymIntArrayRef format, SymIntArrayRef new_format,
    IntArrayRef dims, SymInt unit, bool merge, bool with_maps, ScalarType index_dtype);

// Over rows, into `size` rows of zeros: out[target[i]] += values[source[i]], and its adjoint
// out[source[i]] = values[target[i]]. A missing map is 0, 1, 2, ... and a negative source is
// skipped. merge_values needs targets that never fall; spread_values, sources that never repeat.
Tensor merge_values(const Tensor& values, const OptionalTensor& source,
                    const OptionalTensor& target, SymInt size);
Tensor spread_values(const Tensor& values, const OptionalTensor& source,
                     const OptionalTensor& target, SymInt size);

// The (compressed, plain) with `nse`, or the largest NSE, in every matrix, and each entry's place.
std::tuple<Tensor, Tensor, Tensor> pad(TensorList indices, SymIntArrayRef format,
                                       std::optional<int64_t> nse, ScalarType index_dtype);

// Between torch's (*batch, lines + 1) offsets and stacked ones, for `nse` entries in each matrix.
Tensor stack_offsets(const Tensor& batched, SymIntArrayRef format, int64_t nse);
Tensor split_offsets(const Tensor& stacked, SymIntArrayRef format, int64_t nse);

// Between a pattern's plain indices and a uint8 matrix that is smaller: a bitmap with a row for
// each line, or a row of two bytes for each entry. Of the other operators only `multiply` reads
// that.
Tensor pack(TensorList indices, SymIntArrayRef format, bool as_bitmap);
Tensor unpack(TensorList indices, SymIntArrayRef format, SymInt nse);

// Offsets `first` and `last`, or every `step`th from one to the other, on the CPU. The host waits.
Tensor read_offsets(const Tensor& compressed, SymInt first, SymInt last,
                    std::optional<SymInt> step);

// The two products. Their batch has leading dimensions, `copies`, in which the values vary over one
// pattern, and then the format's. Values are (*copies, nse, *block). Strided operands have every
// dimension of the batch. Anything broadcasts where its size is 1, and is not copied out for that.
//
// A third of `indices` is `offs`, for a format with one batch dimension. Matrix i then meets only
// the columns of `dense`, or the depth of x and y, from offs[i - 1] up to offs[i]. Strided operands
// and results have size 1 in that dimension, and each column of a result gets its own matrix's
// bias.
//
// scale * (A @ dense), with the batch shape `batch`, and column-major in memory if asked. Where
// `batch` has a 1 and the format has not, the products are summed. Otherwise `bias`, of shape (*the
// format's batch, rows) but for leading ones, is added to each column before the rounding.
Tensor multiply(const Tensor& values, TensorList indices, SymIntArrayRef format,
                const Tensor& dense, SymIntArrayRef batch, const at::Scalar& scale,
                bool column_major_out, const OptionalTensor& bias);

// The values of scale * (x @ y), and `fill` where `keep`, which is like values, is false. Products
// are summed where only x and y vary. BSC blocks come out column-major.
Tensor sample(const Tensor& x, const Tensor& y, TensorList indices, SymIntArrayRef format,
              SymIntArrayRef copies, const OptionalTensor& keep, const at::Scalar& scale,
              const at::Scalar& fill);

// Over values of shape (nse, outer, reduced, inner), where a row is a line's entries and `reduced`.
Tensor row_softmax(const Tensor& values, const Tensor& compressed);
Tensor row_softmax_backward(const Tensor& grad, const Tensor& output, const Tensor& compressed);
Tensor row_sum(const Tensor& values, const Tensor& compressed);  // At every place of the row.

// Each cell's coordinates times `strides`, in the order of the values. There are no dense
// dimensions.
Tensor positions(TensorList indices, SymIntArrayRef format, SymIntArrayRef strides);
// As int64. With `wraps`, negative ones count from the end.
Tensor checked_index(const Tensor& index, SymInt size, bool wraps);
// The entry at each of the positions line * width + plain, or -1.
Tensor find(TensorList indices, SymIntArrayRef format, const Tensor& positions);

// Over rows: out[i] = values[index[i]], and its adjoint. An index may repeat, and a negative one
// stands for zeros.
Tensor take(const Tensor& values, const Tensor& index);
Tensor add_at(const Tensor& values, const Tensor& index, SymInt size);
// The sum of each line's rows, which `order`, a permutation, may list.
Tensor sum_lines(const Tensor& values, const Tensor& compressed, const OptionalTensor& order);
// A flag for each of a line's k largest or smallest values, as TopTask has it. With `as_entries`, k
// is 1 and the result is each line's entry, or -1.
Tensor top(const Tensor& values, const Tensor& compressed, int64_t k, bool largest,
           bool as_entries);

// The next operators make a pattern, and give the largest NSE of a matrix, or -1, as one element on
// the CPU. The host waits unless they are told `nse`. Values that they take must be constants.
//
// (compressed, plain, each entry's source, largest)
using Selected = std::tuple<Tensor, Tensor, Tensor, Tensor>;
Selected filter(TensorList indices, SymIntArrayRef format, const Tensor& keep,
                std::optional<SymInt> nse);
// A negative line is empty. With `values`, the new ones come in place of the source.
Selected select_lines(TensorList indices, SymIntArrayRef format, const Tensor& lines,
                      SymIntArrayRef new_format, const OptionalTensor& values,
                      std::optional<SymInt> nse, ScalarType index_dtype);
// Likewise for the places within each line: those listed, or else `first` and the next ones. It is
// only for a device whose host need not wait, and for widths below 2^32.
Selected select_places(TensorList indices, SymIntArrayRef format, const OptionalTensor& places,
                       SymInt first, SymIntArrayRef new_format, const OptionalTensor& values,
                       ScalarType index_dtype);
// The union or the intersection: (compressed, plain, source in a, source in b, largest). With both
// operands' `values`, their sum comes in place of the sources.
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> combine(TensorList a, TensorList b,
                                                           SymIntArrayRef format, bool intersects,
                                                           TensorList values,
                                                           ScalarType index_dtype);

// From here on, a pair of indices is one CSR matrix with as many lines as it has.
//
// The lines of all pairs. If `is_diagonal`, each pair's columns come after those before it.
std::tuple<Tensor, Tensor> join(TensorList indices, SymIntArrayRef widths, bool is_diagonal,
                                ScalarType index_dtype);

// The (compressed, plain, largest) of x @ y, which has `format`.
std::tuple<Tensor, Tensor, Tensor> product_pattern(TensorList x, TensorList y,
                                                   SymIntArrayRef format, int64_t value_bytes,
                                                   ScalarType index_dtype);
// The values of x @ y, or of x @ y^T, at a third pattern. `indices` has all three, and `width` is
// that of y. Values are (nse, m, k) and (nse, k, n) either way.
Tensor product_at(const Tensor& x, const Tensor& y, TensorList indices, SymInt width,
                  bool transposes);

// A product with a strided matrix whose rows take the largest or the smallest term: (rows, a bit
// for each term that won, their number for each result). The last two have no rows unless asked
// for.
std::tuple<Tensor, Tensor, Tensor> extremes(const Tensor& values, const Tensor& dense,
                                            TensorList indices, bool smallest, bool with_winners);
// The derivatives of `extremes`. With its winners fixed, rows = values @ dense is bilinear, so any
// two of `values` (nse), `dense` (width, columns) and `rows` (lines, columns) give an array shaped
// like the one left out: their products, summed over the terms that won. O(nse * columns).
Tensor at_winners(const OptionalTensor& values, const OptionalTensor& dense,
                  const OptionalTensor& rows, const Tensor& winners, TensorList indices,
                  SymInt width);

// `operands` are q, k, v and perhaps a bias, with the rank of the mask, which is by rows and has
// the values `keep`. Gives the output, and the logarithm of each row's sum, which is
// infinity where that sum is empty. `sinks` has the mask's batch dimensions, and `softcap` is 0 for
// none.
std::tuple<Tensor, Tensor> attention(TensorList operands, const Tensor& keep, TensorList indices,
                                     SymIntArrayRef format, double scale, bool is_causal,
                                     double dropout_p, const OptionalTensor& seed, double softcap,
                                     const OptionalTensor& sinks);
// The gradients that `wanted` has a bit for. All but the first are widened. The first has the whole
// batch, and the next two that of k and v together.
std::tuple<Tensor, Tensor, Tensor, Tensor> attention_backward(
    const Tensor& grad, const Tensor& out, const Tensor& log_sums, TensorList operands,
    const Tensor& keep, TensorList indices, SymIntArrayRef format, double scale, bool is_causal,
    double dropout_p, const OptionalTensor& seed, int64_t wanted, double softcap,
    const OptionalTensor& grad_of_log_sums);
// Which pairs, by their row-major positions, their dropout keeps.
Tensor dropout_keep(const Tensor& positions, double dropout_p, const Tensor& seed);

// Linear algebra on square CSR matrices. Strided operands are (*the format's batch, n, columns).
// The analysis of a pattern is kept with `anchor`, which is any tensor of indices.
//
// The entries of each matrix's factor, in a tensor whose storage owns the factors. An operator that
// is given one of other matrices, or a copy, factors again. `method` is a Factoring. With
// `must_be_regular`, a matrix that cannot be solved with is an error.
Tensor factor(const Tensor& values, TensorList indices, SymIntArrayRef format,
              const OptionalTensor& anchor, int64_t method, bool must_be_regular);
// (*batch, 2): each sign, and each logarithm in the same dtype.
Tensor slogdet(const Tensor& values, TensorList indices, SymIntArrayRef format,
               const Tensor& factors);
// A^-H at the entries of A.
Tensor inverse_at_entries(const Tensor& values, TensorList indices, SymIntArrayRef format,
                          const Tensor& factors);
// The `state` of a Preconditioning that needs one: Multigrid or IncompleteLu.
std::vector<Tensor> prepare(const Tensor& values, TensorList indices, SymIntArrayRef format,
                            int64_t preconditioning);
// A^-1 b, or A^-H b. The enums are in common/solving.h.
Tensor solve(const Tensor& values, TensorList indices, SymIntArrayRef format, const Tensor& b,
             bool adjoint, int64_t method, int64_t preconditioning, TensorList state,
             const OptionalTensor& x0, std::optional<double> rtol, std::optional<int64_t> max_iter);

// For A v = lambda M v. `pencil` is (nse, 2), with A and M on one pattern that has the diagonal.
// The result is (*batch, 1 + n, k): a row of eigenvalues, and then the vectors.
Tensor eigenpairs(const Tensor& pencil, TensorList indices, SymIntArrayRef format,
                  const OptionalTensor& anchor, int64_t k, bool largest);
// Column j of the result is the y that is M-orthogonal to all the pairs' vectors, and for which
// (A - lambda_j M) y - b_j lies in the span of M times them.
Tensor solve_deflated(const Tensor& pencil, TensorList indices, SymIntArrayRef format,
                      const OptionalTensor& anchor, const Tensor& pairs, const Tensor& b,
                      bool largest);

}  // namespace sparse_ext::ops

namespace sparse_ext {

inline bool has_packed_plain(at::TensorList indices) {
  return indices.size() >= 2 && indices[1].defined() && indices[1].scalar_type() == at::kByte;
}

// The two parts of a product's `indices`.
inline at::TensorList without_offs(at::TensorList indices) {
  return indices.size() == 3 ? indices.slice(0, 2) : indices;
}
inline at::Tensor offs_in(at::TensorList indices) {
  return indices.size() == 3 ? indices[2] : at::Tensor();
}

}  // namespace sparse_ext

// X(name, schema) for each of the above. Its registered name has a leading underscore.
// clang-format off
#define SPARSE_PATTERN "Tensor[] indices, SymInt[] format"
#define SPARSE_MAPS "Tensor? source, Tensor? target, SymInt size"
#define SPARSE_SELECTED " -> (Tensor compressed, Tensor plain, Tensor source, Tensor largest)"
#define SPARSE_ATTENTION "Tensor[] operands, Tensor keep, " SPARSE_PATTERN ", float scale," \
                         " bool is_causal, float dropout_p, Tensor? seed"
#define SPARSE_COMPONENTS(X) \
  X(check_pattern, "(" SPARSE_PATTERN ") -> ()") \
  X(compress, "(Tensor dense, SymInt[] format, bool padded, int? nse, ScalarType index_dtype)" \
              " -> (Tensor values, Tensor compressed, Tensor plain, Tensor is_stored)") \
  X(scatter_dense, "(Tensor values, " SPARSE_PATTERN ") -> Tensor") \
  X(gather_dense, "(Tensor dense, " SPARSE_PATTERN ") -> Tensor") \
  X(reindex, "(" SPARSE_PATTERN ", SymInt[] new_format, int[] dims, ScalarType index_dtype)" \
             " -> (Tensor compressed, Tensor plain)") \
  X(rearrange, "(Tensor values, " SPARSE_PATTERN ", SymInt[] new_format, int[] dims," \
               " SymInt unit, bool merge, bool with_maps, ScalarType index_dtype)" \
               " -> (Tensor moved, Tensor compressed, Tensor plain, Tensor source," \
               " Tensor target, Tensor largest)") \
  X(merge_values, "(Tensor values, " SPARSE_MAPS ") -> Tensor") \
  X(spread_values, "(Tensor values, " SPARSE_MAPS ") -> Tensor") \
  X(pad, "(" SPARSE_PATTERN ", int? nse, ScalarType index_dtype)" \
         " -> (Tensor compressed, Tensor plain, Tensor target)") \
  X(stack_offsets, "(Tensor batched, SymInt[] format, int nse) -> Tensor") \
  X(split_offsets, "(Tensor stacked, SymInt[] format, int nse) -> Tensor") \
  X(pack, "(" SPARSE_PATTERN ", bool as_bitmap) -> Tensor") \
  X(unpack, "(" SPARSE_PATTERN ", SymInt nse) -> Tensor") \
  X(read_offsets, "(Tensor compressed, SymInt first, SymInt last, SymInt? step=None) -> Tensor") \
  X(multiply, "(Tensor values, " SPARSE_PATTERN ", Tensor dense, SymInt[] batch, Scalar scale," \
              " bool column_major_out, Tensor? bias=None) -> Tensor") \
  X(sample, "(Tensor x, Tensor y, " SPARSE_PATTERN ", SymInt[] copies, Tensor? keep," \
            " Scalar scale, Scalar fill) -> Tensor") \
  X(row_softmax, "(Tensor values, Tensor compressed) -> Tensor") \
  X(row_softmax_backward, "(Tensor grad, Tensor output, Tensor compressed) -> Tensor") \
  X(row_sum, "(Tensor values, Tensor compressed) -> Tensor") \
  X(positions, "(" SPARSE_PATTERN ", SymInt[] strides) -> Tensor") \
  X(checked_index, "(Tensor index, SymInt size, bool wraps) -> Tensor") \
  X(find, "(" SPARSE_PATTERN ", Tensor positions) -> Tensor") \
  X(take, "(Tensor values, Tensor index) -> Tensor") \
  X(add_at, "(Tensor values, Tensor index, SymInt size) -> Tensor") \
  X(sum_lines, "(Tensor values, Tensor compressed, Tensor? order) -> Tensor") \
  X(top, "(Tensor values, Tensor compressed, int k, bool largest, bool as_entries) -> Tensor") \
  X(filter, "(" SPARSE_PATTERN ", Tensor keep, SymInt? nse)" SPARSE_SELECTED) \
  X(select_lines, "(" SPARSE_PATTERN ", Tensor lines, SymInt[] new_format, Tensor? values," \
                  " SymInt? nse, ScalarType index_dtype)" SPARSE_SELECTED) \
  X(select_places, "(" SPARSE_PATTERN ", Tensor? places, SymInt first, SymInt[] new_format," \
                   " Tensor? values, ScalarType index_dtype)" SPARSE_SELECTED) \
  X(combine, "(Tensor[] a, Tensor[] b, SymInt[] format, bool intersects, Tensor[] values," \
             " ScalarType index_dtype) -> (Tensor compressed, Tensor plain, Tensor from_a," \
             " Tensor from_b, Tensor largest)") \
  X(join, "(Tensor[] indices, SymInt[] widths, bool is_diagonal, ScalarType index_dtype)" \
          " -> (Tensor compressed, Tensor plain)") \
  X(product_pattern, "(Tensor[] x, Tensor[] y, SymInt[] format, int value_bytes," \
                     " ScalarType index_dtype)" \
                     " -> (Tensor compressed, Tensor plain, Tensor largest)") \
  X(product_at, "(Tensor x, Tensor y, Tensor[] indices, SymInt width, bool transposes) -> Tensor") \
  X(extremes, "(Tensor values, Tensor dense, Tensor[] indices, bool smallest, bool with_winners)" \
              " -> (Tensor rows, Tensor winners, Tensor ties)") \
  X(at_winners, "(Tensor? values, Tensor? dense, Tensor? rows, Tensor winners, Tensor[] indices," \
                " SymInt width) -> Tensor") \
  X(attention, "(" SPARSE_ATTENTION ", float softcap=0.0, Tensor? sinks=None)" \
               " -> (Tensor out, Tensor log_sums)") \
  X(attention_backward, "(Tensor grad, Tensor out, Tensor log_sums, " SPARSE_ATTENTION \
                        ", int wanted, float softcap=0.0, Tensor? grad_of_log_sums=None)" \
                        " -> (Tensor, Tensor, Tensor, Tensor)") \
  X(dropout_keep, "(Tensor positions, float dropout_p, Tensor seed) -> Tensor") \
  X(factor, "(Tensor values, " SPARSE_PATTERN ", Tensor? anchor, int method," \
            " bool must_be_regular) -> Tensor") \
  X(slogdet, "(Tensor values, " SPARSE_PATTERN ", Tensor factors) -> Tensor") \
  X(inverse_at_entries, "(Tensor values, " SPARSE_PATTERN ", Tensor factors) -> Tensor") \
  X(prepare, "(Tensor values, " SPARSE_PATTERN ", int preconditioning) -> Tensor[]") \
  X(solve, "(Tensor values, " SPARSE_PATTERN ", Tensor b, bool adjoint, int method," \
           " int preconditioning, Tensor[] state, Tensor? x0, float? rtol, int? max_iter)" \
           " -> Tensor") \
  X(eigenpairs, "(Tensor pencil, " SPARSE_PATTERN ", Tensor? anchor, int k, bool largest)" \
                " -> Tensor") \
  X(solve_deflated, "(Tensor pencil, " SPARSE_PATTERN ", Tensor? anchor, Tensor pairs, Tensor b," \
                    " bool largest) -> Tensor")
// clang-format on
