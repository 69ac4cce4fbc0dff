// The two fronts of an operation on Sparse: a public operator for torch's sparse tensors, and an
// overload of `_ragged` for RaggedSparse, which arrives as its five attributes.
#pragma once

#include <torch/library.h>

#include "native/torch_sparse.h"
#include "sparse_ext/sparse_ext.h"

namespace sparse_ext {

// compressed_indices, plain_indices, values and, unless the shape is the input's, a tensor that has
// nothing but that shape. This is the one form of a symbolic shape that every tracer takes.
using RaggedResult = std::tuple<Tensor, Tensor, Tensor, std::optional<Tensor>>;
#define SPARSE_RAGGED_RESULT "(Tensor, Tensor, Tensor, Tensor?)"

void check_ragged_layout(Layout layout);
Sparse ragged(const Tensor& compressed, const Tensor& plain, const Tensor& values,
              SymIntArrayRef shape, Layout layout);
// Indices that have no owner yet are taken to be our own.
RaggedResult to_python(const Sparse& result, SymIntArrayRef input_shape = {});
inline Tensor to_python(Tensor result, SymIntArrayRef) {
  return result;
}

template <class Function>
void define(torch::Library& m, const std::string& schema, Function function,
            const std::vector<at::Tag>& tags = {}) {
  m.def(torch::schema(schema.c_str()), tags);
  for (const c10::DispatchKey key : internals::kCompositeKeys) {
    m.impl(schema.substr(0, schema.find('(')).c_str(), key, Function(function));
  }
}

// Defines `_ragged.name`. `arguments` are those of `function` after the first, as in a schema.
template <class Result, class... Arguments>
void define_ragged(torch::Library& m, const char* name, std::string_view arguments,
                   Result (*function)(const Sparse&, Arguments...)) {
  const auto schema =
      c10::str("_ragged.", name,
               "(Tensor compressed, Tensor plain, Tensor values, SymInt[] size, Layout own_layout",
               arguments.empty() ? "" : ", ", arguments, ") -> ",
               std::is_same_v<Result, Sparse> ? SPARSE_RAGGED_RESULT : "Tensor");
  const auto run = [name, function](const Tensor& compressed, const Tensor& plain,
                                    const Tensor& values, SymIntArrayRef shape, Layout layout,
                                    Arguments... rest) {
    const OperatorName scope(name);
    return to_python(function(ragged(compressed, plain, values, shape, layout), rest...), shape);
  };
  define(m, schema, run, {at::Tag::pt2_compliant_tag});
}

// The body of the public function `name`, whose sparse argument is called `argument`.
template <class Function, class... Arguments>
Tensor on_torch_tensor(const char* name, const char* argument, const Tensor& tensor,
                       Function function, const Arguments&... arguments) {
  const OperatorName scope(name);
  const Sparse input = unpacked(argument, tensor);
  return packed(function(input, arguments...), input);
}

}  // namespace sparse_ext
