// The two fronts of an operation on Sparse: a public operator for torch's sparse tensors, and an
// overload of `_ragged` for RaggedSparse, which arrives as its five attributes.
#pragma once

#include <torch/library.h>

#include "native/operand.h"
#include "sparse_ext/sparse_ext.h"

namespace sparse_ext {

// compressed_indices, plain_indices, values and, unless the shape is the input's, a tensor that has
// nothing but that shape. This is the one form of a symbolic shape that every tracer takes.
using RaggedResult = std::tuple<Tensor, Tensor, Tensor, std::optional<Tensor>>;
#define SPARSE_RAGGED_RESULT "(Tensor, Tensor, Tensor, Tensor?)"

void check_ragged_layout(Layout layout);
// A mask whose last blocks overhang its shape gets whole ones: its shape is rounded up.
Sparse in_whole_blocks(const Tensor& compressed, const Tensor& plain, const Tensor& values,
                       SymIntArrayRef shape, Layout layout, bool may_be_packed = false);
// Here such a mask is cropped instead, which makes its blocks smaller.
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
inline std::tuple<Tensor, Tensor> to_python(std::tuple<Tensor, Tensor> result, SymIntArrayRef) {
  return result;
}

// Sparse inputs of either kind. `layouts` has a number for each. It is 0 for a torch tensor, which
// is the next of `arrays`. Otherwise it is the code of the layout of the next three, a RaggedSparse
// whose rank and sizes are the next of `shapes`.
std::vector<Operand> operands(const char* argument, at::TensorList arrays, IntArrayRef layouts,
                              SymIntArrayRef shapes, Zeros zeros, Order order = Order::Sorted);
// As CSR if it is COO, and with no array of a torch tensor among the inputs.
Sparse as_ragged_result(Sparse result, Operands inputs, IntArrayRef layouts);
// Here a COO vector becomes a torch tensor.
Array as_ragged_result(const Array& result, Operands inputs, IntArrayRef layouts);
inline Tensor as_ragged_result(Tensor result, Operands, IntArrayRef) {
  return result;
}

// `function` of the operands' entries.
template <class Function>
auto on_entries(Operands operands, const Function& function) {
  std::optional<std::invoke_result_t<Function, Inputs>> result;
  with_entries(operands, [&](Inputs inputs) { result = function(inputs); });
  return *result;
}

// Two overloads must differ in more than their names, or torch aborts at exit.
template <class Result>
std::string ragged_schema(const char* name, std::string_view first, std::string_view rest) {
  return c10::str("_ragged.", name, "(", first, rest.empty() ? "" : ", ", rest, ") -> ",
                  std::is_same_v<Result, Sparse>   ? SPARSE_RAGGED_RESULT
                  : std::is_same_v<Result, Array>  ? "Tensor[]"
                  : std::is_same_v<Result, Tensor> ? "Tensor"
                                                   : "(Tensor, Tensor)");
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
// `read` is one of the two above.
template <class Result, class... Arguments>
void define_ragged(torch::Library& m, const char* name, std::string_view arguments,
                   Result (*function)(const Sparse&, Arguments...),
                   decltype(ragged)* read = ragged) {
  const std::string schema = ragged_schema<Result>(name, kRaggedArguments, arguments);
  const auto run = [name, function, read](const Tensor& compressed, const Tensor& plain,
                                          const Tensor& values, SymIntArrayRef shape, Layout layout,
                                          Arguments... rest) {
    const OperatorName scope(name);
    return to_python(function(read(compressed, plain, values, shape, layout, false), rest...),
                     shape);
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
    const auto inputs = operands("the operands", arrays, layouts, shapes, Zeros::MatterUnlessBool);
    const Result result =
        on_entries(inputs, [&](Inputs entries) { return function(entries, rest...); });
    return to_python(as_ragged_result(result, inputs, layouts), {});
  };
  const std::string first =
      c10::str("Tensor[] arrays_to_", name, ", int[] layouts, SymInt[] shapes");
  define(m, ragged_schema<Result>(name, first, arguments), run, {at::Tag::pt2_compliant_tag});
}

inline Tensor to_torch(Tensor result, const Sparse&) {
  return result;
}
Tensor to_torch(const Array& result, const Sparse& input);

// `function(entries, arguments...)` as a torch tensor.
template <class Function, class... Arguments>
Tensor on_operand(const Operand& input, Function function, const Arguments&... arguments) {
  return with_doubts_of(input, on_entries(input, [&](Inputs entries) {
                          return to_torch(function(entries[0], arguments...), input.stored());
                        }));
}

// The same for a function that keeps the pattern, but may repeat it over a batch. The padding
// stays where it is, and the function sees it as `filler`.
template <class Function, class... Arguments>
Tensor on_pattern_of(const Operand& input, const at::Scalar& filler, Function function,
                     const Arguments&... arguments) {
  if (input.is_padded()) {
    const Array result = function(
        filler.equal(0) ? input.with_idle_padding() : input.with_padding_as(filler), arguments...);
    if (Tensor tensor = input.padded_alike(std::get<Sparse>(result)); tensor.defined()) {
      return tensor;
    }
  }
  return on_operand(input, function, arguments...);
}

// The body of the public function `name`, to whose result a stored zero makes no difference. Its
// sparse argument is called `argument`.
template <class Function, class... Arguments>
Tensor on_torch_tensor(const char* name, const char* argument, const Tensor& tensor,
                       Function function, const Arguments&... arguments) {
  const OperatorName scope(name);
  return on_operand(Operand(argument, tensor, Zeros::Harmless), function, arguments...);
}

// The same for a strided result, for which padding need not be dropped.
template <class Function, class... Arguments>
Tensor strided_from(const char* name, const char* argument, const Tensor& tensor, Order order,
                    Function function, const Arguments&... arguments) {
  const OperatorName scope(name);
  return function(Operand(argument, tensor, Zeros::Harmless, order).with_padding_as(0),
                  arguments...);
}

template <class Function, class... Arguments>
Tensor on_torch_tensors(const char* name, const char* argument, at::TensorList tensors,
                        Function function, const Arguments&... arguments) {
  const OperatorName scope(name);
  const auto inputs =
      operands(argument, tensors, DimVector(tensors.size(), 0), {}, Zeros::Harmless);
  return with_doubts_of(inputs, on_entries(inputs, [&](Inputs entries) {
                          Sparse result = std::get<Sparse>(Array(function(entries, arguments...)));
                          for (const Operand& input : inputs) {
                            result = unshared(std::move(result), input.stored());
                          }
                          return to_torch(result, {});
                        }));
}

}  // namespace sparse_ext
