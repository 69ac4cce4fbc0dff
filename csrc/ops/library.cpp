// The component operators' schemas, their CPU and CUDA keys, and calls through the dispatcher.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "core/backend.h"
#include "cpu/kernels.h"
#include "ops/device.h"
#include "ops/dispatch.h"

namespace sparse_ext {
namespace {

template <auto kBody>
constexpr const char* kName = nullptr;

#define SPARSE_NAME(name, schema) \
  template <>                     \
  constexpr const char* kName<ops::name> = "sparse_ext::_" #name;
SPARSE_COMPONENTS(SPARSE_NAME)

template <auto kBody>
struct Dispatched;

template <class Result, class... Arguments, Result (*kBody)(Arguments...)>
struct Dispatched<kBody> {
  static Result call(Arguments... arguments) {
    static const auto handle = c10::Dispatcher::singleton()
                                   .findSchemaOrThrow(kName<kBody>, "")
                                   .template typed<Result(Arguments...)>();
    return handle.call(std::forward<Arguments>(arguments)...);
  }
};

}  // namespace

#define SPARSE_DEFINE_CALL(name, schema) \
  decltype(ops::name)* const call::name = Dispatched<ops::name>::call;
SPARSE_COMPONENTS(SPARSE_DEFINE_CALL)

TORCH_LIBRARY(sparse_ext, m) {
#define SPARSE_REGISTER(name, schema)                            \
  m.def("_" #name schema, {at::Tag::pt2_compliant_tag});         \
  m.impl("_" #name, c10::DispatchKey::CPU, TORCH_FN(ops::name)); \
  m.impl("_" #name, c10::DispatchKey::CUDA, TORCH_FN(ops::name));
  SPARSE_COMPONENTS(SPARSE_REGISTER)
  // The products resolve lazy conjugation and negation themselves, for the part that they read.
  for (const char* product : {"_multiply", "_sample"}) {
    for (const auto key : {c10::DispatchKey::Conjugate, c10::DispatchKey::Negative}) {
      m.impl(product, torch::dispatch(key, torch::CppFunction::makeFallthrough()));
    }
  }
  m.def("_instruction_set() -> str", [] { return std::string(cpu::instruction_set()); });
}

}  // namespace sparse_ext
