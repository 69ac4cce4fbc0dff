// A sparse tensor as strided arrays, and the operations that several families use.
//
// All of native/ is composed of registered operators, so it is differentiable and can be traced,
// with symbolic shapes and NSEs.
#pragma once

#include <variant>

#include "common/format.h"
#include "common/private_api.h"

namespace sparse_ext {

using at::ScalarType;
using at::Tensor;
using OptionalDtype = std::optional<ScalarType>;
using OptionalInt = std::optional<int64_t>;
using OptionalSizes = at::OptionalIntArrayRef;

struct Sparse {
  Tensor values;
  internals::Tensors indices;  // As the component operators take them.
  SymFormat format;
  // If the host knows it: an NSE that no matrix exceeds, and to which a result is padded.
  OptionalInt largest = std::nullopt;
  // Only on the way to a torch tensor: which entries are padding, and how many are not, if known.
  Tensor is_padding = {};
  OptionalInt unpadded_nse = std::nullopt;

  SymInt nse() const { return indices.back().sym_size(-1); }
  Sparse with_values(Tensor other) const { return {std::move(other), indices, format, largest}; }
  // For values whose dense dimensions have been broadcast to other sizes.
  Sparse with_broadcast_values(const Tensor& other) const;

  // Checks that the arrays' shapes and devices agree. Their contents are not read.
  const Sparse& check() const;
  void check_contents() const;
  // The same arrays, as the transposed matrices. For compressed layouts.
  Sparse transposed() const;
};

using Inputs = c10::ArrayRef<Sparse>;
using Array = std::variant<Tensor, Sparse>;

enum class Reduction { Sum, Mean, Amax, Amin };

// What the caller asks of a result. Whatever is missing follows the input.
struct Request {
  std::optional<Layout> layout = std::nullopt;
  OptionalSizes blocksize = std::nullopt;
  OptionalInt dense_dim = std::nullopt;
  OptionalDtype index_dtype = std::nullopt;
};

int64_t wrapped_dim(const char* argument, int64_t dim, int64_t rank);
void check_strided(const char* argument, const Tensor& tensor);
// Also that it is on the device of `companion`: one meta tensor would silently make a meta result.
void check_strided(const char* argument, const Tensor& tensor, const Tensor& companion);
void check_count(Inputs inputs, size_t count);
// Refuses a result of so many items, of so many bytes each, that the memory of `like` cannot hold.
void check_memory(const SymInt& items, int64_t bytes, const Tensor& like);
// That ATen can compute with it.
void check_arithmetic(ScalarType dtype);
// In which sums and products are taken.
ScalarType widened(ScalarType dtype);
// The number that an operator gives on the CPU, unless it is traced, or negative for unknown.
OptionalInt known_number(const Tensor& number);
// Whether both are coalesced, and have the very same index arrays.
bool shares_pattern(const Sparse& a, const Sparse& b);
Sparse filled_with_true(const Sparse& input);
// An empty vector that keeps a result connected to the input, whose contents are checked.
Tensor no_values(const Sparse& input);
// `input` gives the defaults. It is null for a strided one, which needs a layout and any blocksize.
SymFormat requested_format(SymIntArrayRef shape, const Request& request, const SymFormat* input);

// formats.cpp
// int32 indices stay so where a result of at most `nse` entries fits.
ScalarType index_dtype_for(const Sparse& input, const SymFormat& format, const SymInt& nse,
                           OptionalDtype requested = std::nullopt);
// `like` has no elements. The result's values stay connected to it, so that backward works.
Sparse without_entries(const Tensor& like, const SymFormat& format, ScalarType index_dtype);
Sparse rearranged(const Sparse& input, const SymFormat& format, IntArrayRef dims = {},
                  OptionalDtype index_dtype = std::nullopt);
// Whether that has to count the result's entries, for which the host waits.
bool has_to_count(const SymFormat& from, const SymFormat& to);
Sparse converted(const Sparse& input, const Request& request);
Sparse coalesced(const Sparse& input);
// Coalesced, with no dense dimensions and blocks of 1x1.
Sparse as_elements(const Sparse& input, std::optional<Layout> layout = std::nullopt);
// Every matrix gets `nse` entries, or else the largest NSE.
Sparse padded(const Sparse& input, OptionalInt nse = std::nullopt,
              OptionalDtype index_dtype = std::nullopt);
Sparse from_strided(const Tensor& dense, const Request& request, bool pads,
                    OptionalInt nse = std::nullopt);

// masking.cpp
// The values that `source` has at the entries of `pattern`, whose own values are not used.
Tensor values_at(const Sparse& source, const Sparse& pattern);
// Zeroes all but the first of the entries at each position.
Sparse with_repeats_zeroed(const Sparse& input);
// The pattern of `mask`, with the values that `source` has there and zeros where it is false.
Sparse masked(const Sparse& source, const Tensor& mask, const Request& request);
Sparse masked(const Tensor& source, const Tensor& mask, const Request& request);
// The same for a sparse mask. `source` is null if the values come from `strided`.
Sparse masked(const Sparse* source, const Tensor& strided, const Sparse& mask,
              const Request& request);
Tensor to_strided(const Sparse& input);

// shapes.cpp
Sparse reshaped(const Sparse& input, SymIntArrayRef shape, std::optional<Layout> layout,
                OptionalSizes blocksize, OptionalInt dense_dim);
Sparse permuted(const Sparse& input, IntArrayRef dims);
// As by Tensor.expand, where -1 keeps a size.
Sparse expanded_as_asked(const Sparse& input, SymIntArrayRef sizes);
// Repeats the matrices of a compressed batch, by broadcasting's rules.
Sparse expanded(const Sparse& input, SymIntArrayRef batch_shape);
// Any dimensions, of any layout.
Sparse expanded_to(const Sparse& input, SymIntArrayRef shape);

// arithmetic.cpp
// For `x`, which may also be a scalar on the CPU.
void check_operand(const Tensor& x, const Sparse& sparse);
// `input` with its sparse dimensions broadcast against `x`, and what `x` has at its values, in a
// shape that broadcasts against them.
std::pair<Sparse, Tensor> beside(const Sparse& input, const Tensor& x);
Sparse scaled(const Sparse& input, const Tensor& x, bool divides);
// The union or the intersection, with both operands' values along a new last dimension.
Sparse both_values(Inputs two, bool intersects);

// conditions.cpp
// The first input's entries become `other` where a condition, the second input or else `strided`,
// is not `keeps_if`.
Sparse replaced_unless(Inputs inputs, const std::optional<Tensor>& strided, bool keeps_if,
                       const Tensor& other);
// One bool, for two sparse inputs or for one and `strided`.
Tensor are_all_close(Inputs inputs, const std::optional<Tensor>& strided, bool sparse_is_first,
                     double rtol, double atol, bool equal_nan);

// joining.cpp and diagonals.cpp
Sparse concatenated(Inputs inputs, int64_t dim);
// As by F.pad with zeros, which stay missing.
Sparse with_margins(const Sparse& input, SymIntArrayRef margins);
Sparse diagonal_matrices(const Tensor& v, int64_t offset);
Tensor diagonal_of(const Sparse& input, int64_t offset);
Sparse triangle_of(const Sparse& input, int64_t diagonal, bool is_lower);

// indexing.cpp
// `slices` has a start, a step and a size for each dimension. `index` replaces those of `dim`.
Sparse subscripted(const Sparse& input, SymIntArrayRef slices, int64_t dim,
                   const std::optional<Tensor>& index);
// input[..., i, j, ...] as a strided tensor. The index tensors broadcast, and are for the
// dimensions from `first_dim` up to the last sparse one at least.
Tensor looked_up(const Sparse& input, int64_t first_dim, at::TensorList indices);
// The first part of each dimension.
Sparse cropped(const Sparse& input, SymIntArrayRef shape);
// For each of some coordinates, the places at which `index`, whose numbers are below `size`, has
// it: (which coordinate, place). A negative coordinate has none. The host waits.
std::pair<Tensor, Tensor> places_in(const Tensor& index, const Tensor& coordinates,
                                    const SymInt& size);

// reductions.cpp
Reduction reduction_named(std::string_view name);
// `layout` may be strided or COO. Without it the result is sparse if both matrix dimensions remain.
Array reduced(const Sparse& input, OptionalSizes dims, bool keepdim, bool stored_only,
              Reduction kind, std::optional<Layout> layout);
// How many stored elements each place of a reduction with `keepdim` takes in, as float64.
Tensor stored_counts(const Sparse& input, OptionalSizes dims);

// statistics.cpp and ranking.cpp
Tensor variance(const Sparse& input, OptionalSizes dims, double correction, bool keepdim,
                bool takes_root);
Tensor vector_norm(const Sparse& input, double order, OptionalSizes dims, bool keepdim);
Tensor count_of_nonzeros(const Sparse& input, OptionalSizes dims, bool keepdim);
Tensor any_or_all(const Sparse& input, OptionalSizes dims, bool keepdim, bool needs_all);
Tensor places_of_nonzeros(const Sparse& input);
// The values and indices of torch.max or torch.min. Without `dim`, of the flattened tensor.
std::tuple<Tensor, Tensor> extremes_with_places(const Sparse& input, OptionalInt dim, bool keepdim,
                                                bool largest);

// softmax.cpp
// Takes values of shape (nse, outer, reduced, inner) and offsets, as call::row_softmax does.
using RowFunction = c10::function_ref<Tensor(const Tensor& rows, const Tensor& offsets)>;
// The values that `function` gives for the rows along `dim`, in a coalesced input's order.
Tensor along_dim(const Sparse& input, int64_t dim, RowFunction function);
Sparse softmaxed(const Sparse& input, int64_t dim);
// Of a torch tensor.
Tensor log_softmax(const Tensor& s, int64_t dim);

// contractions.cpp. The operands are the inputs, and `strided` after or before them. A result of
// sparse ones alone has the first one's layout, or is COO if it is a vector.
Array einstein_sum(Inputs inputs, const std::optional<Tensor>& strided, bool sparse_is_first,
                   std::string_view equation);
std::string equation_of_tensordot(int64_t a_rank, int64_t b_rank, IntArrayRef a_dims,
                                  IntArrayRef b_dims);
Array kronecker_product(Inputs inputs, const std::optional<Tensor>& strided, bool sparse_is_first);

// products.cpp
// The same tensor as compressed matrices with no dense dimensions; a vector becomes one row. A
// hybrid tensor's last dimension becomes a block.
Sparse as_matrices(const Sparse& input, bool prefers_columns);
// `bias` is for the last dimension of the result, with the sparse operand on the right.
Tensor product_with_bias(const Sparse& sparse, const Tensor& dense, bool sparse_is_left,
                         const std::optional<Tensor>& bias, Reduction kind = Reduction::Sum);
// x @ matrix^T + bias by the quickest route, or undefined if that does not apply.
Tensor plain_product(const Sparse& matrix, const Tensor& x, const Tensor& bias = {});
// The batch of `own @ other`, or of `other @ own`. An error if they cannot be multiplied.
SymDimVector batch_of_product(SymIntArrayRef own, SymIntArrayRef other, bool own_is_left = true);

// sparse_products.cpp
Sparse sparse_product(Inputs two);
// Both operands have every dimension of `batch`, or 1.
Tensor reduced_product(const Sparse& a, const Tensor& b, SymIntArrayRef batch, Reduction kind);

}  // namespace sparse_ext
