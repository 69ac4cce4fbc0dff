// What the derivative and vmap rules share. A derivative rule runs its operator below autograd, and
// gives differentiate() a vjp and a jvp made of registered operators. A vmap rule makes the mapped
// dimension one of the operator's own.
#pragma once

#include <ATen/TensorOperators.h>
#include <torch/library.h>

#include "common/private_api.h"
#include "common/value_rows.h"
#include "ops/dispatch.h"

namespace sparse_ext {

using at::Tensor;
using at::TensorList;
using internals::Backward;
using internals::differentiate;
using internals::Mapping;
using internals::Saved;
using internals::Tensors;
using ops::OptionalTensor;
using Gradients = std::vector<Tensor>;

template <class Operator, class... Arguments>
auto below_autograd(Operator run, Arguments&&... arguments) {
  const internals::BelowAutograd below;
  return run(std::forward<Arguments>(arguments)...);
}

inline OptionalTensor if_defined(const Tensor& tensor) {
  return tensor.defined() ? OptionalTensor(tensor) : std::nullopt;
}

// A saved format. Every rule that has one saves it as its first constant.
inline SymFormat format_of(const Saved& saved) {
  return SymFormat::decode(saved.constants[0].toSymIntVector());
}

// The jvp of `f`, which is linear in each of two inputs.
template <class F>
Tensor bilinear_jvp(TensorList primals, TensorList tangents, const F& f) {
  if (!tangents[0].defined() || !tangents[1].defined()) {
    return tangents[0].defined() ? f(tangents[0], primals[1]) : f(primals[0], tangents[1]);
  }
  return f(tangents[0], primals[1]) + f(primals[0], tangents[1]);
}

template <class Rule>
void define_rules(torch::Library& m, const char* name, Rule* derivative, Rule* mapping) {
  m.impl(name, c10::DispatchKey::Autograd, derivative);
  for (const c10::DispatchKey key : internals::kMappingKeys) {
    m.impl(name, key, mapping);
  }
}

// For operators on indices alone.
inline void define_as_constant(torch::Library& m, std::initializer_list<const char*> names) {
  for (const char* name : names) {
    m.impl(name,
           torch::dispatch(c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough()));
  }
}

}  // namespace sparse_ext
