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
// A result with packed plain indices is only for call::multiply, which checks them.
Sparse ragged(const Tensor& compressed, const Tensor& plain, const Tensor& values,
              SymIntArrayRef shape, Layout layout, bool may_be_packed = false);
// Indices that have no owner yet are taken to be our own.
RaggedResult to_python(const Sparse& result, SymIntArrayRef input_shape = {});
inline Tensor to_python(Tensor result, SymIntArrayRef) {
  return result;
}

// A strided tensor alone, or the four above.
std::vector<Tensor> to_python(const Array& result, SymIntArrayRef);

// Sparse inputs of either kind. `layouts` has a number for each. It is 0 for a torch tensor, which
// is the next of `arrays`. Otherwise it is the code of the layout of the next three, a RaggedSparse
// whose rank and sizes are the next of `shapes`.
std::vector<Sparse> operands(const char* argument, at::TensorList arrays, IntArrayRef layouts,
                             SymIntArrayRef shapes, Order order = Order::Sorted);
// As CSR if it is COO, and with no array of a torch tensor among the inputs.
Sparse as_ragged_result(Sparse result, Inputs inputs, IntArrayRef layouts);
Array as_ragged_result(const Array& result, Inputs inputs, IntArrayRef layouts);

// Two overloads must differ in more than their names, or torch aborts at exit.
template <class Result>
std::string ragged_schema(const char* name, std::string_view first, std::string_view rest) {
  return c10::str("_ragged.", name, "(", first, rest.empty() ? "" : ", ", rest, ") -> ",
                  std::is_same_v<Result, Sparse>  ? SPARSE_RAGGED_RESULT
                  : std::is_same_v<Result, Array> ? "Tensor[]"
                                                  : "Tensor");
}

template <class Function>
void define(torch::Library& m, const std::string& schema, Function function,
            const std::vector<at::Tag>& tags = {}) {
  m.def(torch::schema(schema.c_str()), tags);
  for (const c10::DispatchKey key : internals::kCompositeKeys) {
    m.impl(schema.substr(0, schema.find('(')).c_str(), key, Function(function));
  }
}

constexpr std::string_view kRaggedArguments =
    "Tensor compressed, Tensor plain, Tensor values, SymInt[] size, Layout own_layout";

// Defines `_ragged.name`. `arguments` are those of `function` after the first, as in a schema.
template <class Result, class... Arguments>
void define_ragged(torch::Library& m, const char* name, std::string_view arguments,
                   Result (*function)(const Sparse&, Arguments...)) {
  const std::string schema = ragged_schema<Result>(name, kRaggedArguments, arguments);
  const auto run = [name, function](const Tensor& compressed, const Tensor& plain,
                                    const Tensor& values, SymIntArrayRef shape, Layout layout,
                                    Arguments... rest) {
    const OperatorName scope(name);
    return to_python(function(ragged(compressed, plain, values, shape, layout), rest...), shape);
  };
  define(m, schema, run, {at::Tag::pt2_compliant_tag});
}

// The same for a function of several sparse inputs, of which some are ragged.
template <class Result, class... Arguments>
void define_for_several(torch::Library& m, const char* name, std::string_view arguments,
                        Result (*function)(Inputs, Arguments...)) {
  const auto run = [name, function](at::TensorList arrays, IntArrayRef layouts,
                                    SymIntArrayRef shapes, Arguments... rest) {
    const OperatorName scope(name);
    const std::vector<Sparse> inputs = operands("the operands", arrays, layouts, shapes);
    return to_python(as_ragged_result(function(inputs, rest...), inputs, layouts), {});
  };
  const std::string first =
      c10::str("Tensor[] arrays_to_", name, ", int[] layouts, SymInt[] shapes");
  define(m, ragged_schema<Result>(name, first, arguments), run, {at::Tag::pt2_compliant_tag});
}

inline Tensor to_torch(Tensor result, const Sparse&) {
  return result;
}
Tensor to_torch(const Array& result, const Sparse& input);

// The body of the public function `name`, whose sparse argument is called `argument`.
template <class Function, class... Arguments>
Tensor on_torch_tensor(const char* name, const char* argument, const Tensor& tensor,
                       Function function, const Arguments&... arguments) {
  const OperatorName scope(name);
  const Sparse input = from_torch(argument, tensor);
  return to_torch(function(input, arguments...), input);
}

template <class Function, class... Arguments>
Tensor on_torch_tensors(const char* name, const char* argument, at::TensorList tensors,
                        Function function, const Arguments&... arguments) {
  const OperatorName scope(name);
  const std::vector<Sparse> inputs = operands(argument, tensors, DimVector(tensors.size(), 0), {});
  Sparse result = std::get<Sparse>(Array(function(inputs, arguments...)));
  for (const Sparse& input : inputs) {
    result = unshared(std::move(result), input);
  }
  return to_torch(result, {});
}

}  // namespace sparse_ext
