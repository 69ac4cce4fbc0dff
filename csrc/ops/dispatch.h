// call::name(...) is the component operator `name`, through the dispatcher.
#pragma once

#include "ops/components.h"

namespace sparse_ext::call {

// Pointers, so that the dispatcher's templates are compiled in one file only.
#define SPARSE_DECLARE_CALL(name, schema) extern decltype(ops::name)* const name;
SPARSE_COMPONENTS(SPARSE_DECLARE_CALL)
#undef SPARSE_DECLARE_CALL

}  // namespace sparse_ext::call
