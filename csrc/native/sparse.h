// A sparse tensor as strided arrays, and every operation on one. The fronts for torch's sparse
// tensors and for RaggedSparse both come here.
//
// All of it is composed of registered operators, so it is differentiable and can be traced. An NSE
// may be symbolic; a sparse tensor's shape never is.
#pragma once

#include <ATen/core/Tensor.h>

#include "ops/format.h"

namespace sparse_ext {

using at::ScalarType;
using at::Tensor;
using OptionalDtype = std::optional<ScalarType>;
using OptionalInt = std::optional<int64_t>;

struct Sparse {
  Tensor values;
  c10::SmallVector<Tensor, 2> indices;  // As the component operators take them.
  Format format;
  OptionalInt largest = std::nullopt;  // The largest NSE of a matrix, if the host knows it.
  bool owns_indices = false;           // Whether no other tensor has these indices.

  c10::SymInt nse() const { return values.sym_size(0); }
  Sparse with_values(Tensor other) const {
    return {std::move(other), indices, format, largest, owns_indices};
  }
  // Checks that the arrays' shapes and devices agree. Their contents are not read.
  const Sparse& check() const;
  void check_contents() const;
  // The same arrays, as the transposed matrices. For compressed layouts.
  Sparse transposed() const;
};

// What the caller asks of a result. Whatever is missing follows the input.
struct Request {
  std::optional<Layout> layout = std::nullopt;
  at::OptionalIntArrayRef blocksize = std::nullopt;
  OptionalInt dense_dim = std::nullopt;
  OptionalDtype index_dtype = std::nullopt;
};

// sparse.cpp
DimVector concrete(c10::SymIntArrayRef sizes);
int64_t wrapped_dim(const char* argument, int64_t dim, int64_t rank);
void check_strided(const char* argument, const Tensor& tensor);
// Also that it is on the device of `companion`: one meta tensor would silently make a meta result.
void check_strided(const char* argument, const Tensor& tensor, const Tensor& companion);
// `input` gives the defaults. It is null for a strided one, which needs a layout and any blocksize.
Format requested_format(IntArrayRef shape, const Request& request, const Format* input);

// conversion.cpp
Sparse rearranged(const Sparse& input, const Format& format, IntArrayRef dims = {},
                  OptionalDtype index_dtype = std::nullopt);
Sparse converted(const Sparse& input, const Request& request);
Sparse coalesced(const Sparse& input);
// Every matrix gets `nse` entries, or else the largest NSE.
Sparse padded(const Sparse& input, OptionalInt nse = std::nullopt,
              OptionalDtype index_dtype = std::nullopt);
Sparse from_strided(const Tensor& dense, const Request& request, bool pads,
                    OptionalInt nse = std::nullopt);
Sparse summed_triplets(const Tensor& values, at::TensorList indices, IntArrayRef size,
                       const Request& request);
Tensor to_strided(const Sparse& input);

// shapes.cpp
Sparse reshaped(const Sparse& input, IntArrayRef shape, const Request& request);
Sparse permuted(const Sparse& input, IntArrayRef dims);
// The inputs are compressed, and of one shape. The first gives the format.
Sparse stacked(c10::ArrayRef<Sparse> inputs);
// Repeats the matrices of a compressed batch, by broadcasting's rules.
Sparse expanded(const Sparse& input, IntArrayRef batch_shape);

// projection.cpp
// The values that `source` has at the entries of `pattern`, whose own values are not used.
Tensor values_at(const Sparse& source, const Sparse& pattern);
// Zeroes all but the first of the entries at each position.
Sparse without_repeats(const Sparse& input);

// products.cpp and softmax.cpp
Tensor multiplied(const Sparse& sparse, const Tensor& dense, bool sparse_is_left);
Sparse sampled_product(const Tensor& x, const Tensor& y, const Sparse& mask,
                       const at::Scalar& scale, const at::Scalar& fill);
Sparse softmaxed(const Sparse& input, int64_t dim);

}  // namespace sparse_ext
