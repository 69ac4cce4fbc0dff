// A sparse tensor as strided arrays, and the operations that several families use.
//
// All of native/ is composed of registered operators, so it is differentiable and can be traced,
// with symbolic shapes and NSEs.
#pragma once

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
  OptionalInt largest = std::nullopt;  // The largest NSE of a matrix, if the host knows it.

  SymInt nse() const { return indices.back().sym_size(-1); }
  Sparse with_values(Tensor other) const { return {std::move(other), indices, format, largest}; }
  // Checks that the arrays' shapes and devices agree. Their contents are not read.
  const Sparse& check() const;
  void check_contents() const;
  // The same arrays, as the transposed matrices. For compressed layouts.
  Sparse transposed() const;
};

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
// `input` gives the defaults. It is null for a strided one, which needs a layout and any blocksize.
SymFormat requested_format(SymIntArrayRef shape, const Request& request, const SymFormat* input);

// formats.cpp
Sparse rearranged(const Sparse& input, const SymFormat& format, IntArrayRef dims = {},
                  OptionalDtype index_dtype = std::nullopt);
// Whether that has to count the result's entries, for which the host waits.
bool has_to_count(const SymFormat& from, const SymFormat& to);
Sparse converted(const Sparse& input, const Request& request);
Sparse coalesced(const Sparse& input);
// Every matrix gets `nse` entries, or else the largest NSE.
Sparse padded(const Sparse& input, OptionalInt nse = std::nullopt,
              OptionalDtype index_dtype = std::nullopt);
Sparse from_strided(const Tensor& dense, const Request& request, bool pads,
                    OptionalInt nse = std::nullopt);

// masking.cpp
// The elements that lie together in both the values and the strided tensor.
SymInt contiguous_unit(const SymFormat& format);
// A vector of such runs, as COO.
SymFormat flat_format(const SymFormat& format, const SymInt& unit);
// The values that `source` has at the entries of `pattern`, whose own values are not used.
Tensor values_at(const Sparse& source, const Sparse& pattern);
// Zeroes all but the first of the entries at each position.
Sparse with_repeats_zeroed(const Sparse& input);
// The pattern of `mask`, with the values that `source` has there and zeros where it is false.
Sparse masked(const Sparse& source, const Tensor& mask, const Request& request);
Sparse masked(const Tensor& source, const Tensor& mask, const Request& request);
Tensor to_strided(const Sparse& input);

// shapes.cpp
// Repeats the matrices of a compressed batch, by broadcasting's rules.
Sparse expanded(const Sparse& input, SymIntArrayRef batch_shape);

}  // namespace sparse_ext
