// The operators on direct factorizations.
#include <ATen/ops/from_blob.h>
#include <ATen/ops/stack.h>
#include <ATen/record_function.h>
#include <sys/resource.h>

#include "ops/systems.h"

namespace sparse_ext {
namespace {

// The context of a handle's storage.
struct HeldFactors {
  static void release(void* held) { delete static_cast<HeldFactors*>(held); }

  std::shared_ptr<const Factors> factors;
  Tensor entries;
};

double memory_for_factors(const Device& device) {
  rlimit limit{};
  getrlimit(RLIMIT_AS, &limit);
  return static_cast<double>(std::min<rlim_t>(device.memory_bytes(), limit.rlim_cur));
}

// Runs a part of a direct method, whose kernels know nothing of torch's errors.
template <class F>
void with_our_errors(const F& f) {
  try {
    Interruption interruption = new_interruption();
    f(interruption);
  } catch (const Fault& fault) {
    SPARSE_CHECK(false, fault.what());
  } catch (const std::bad_alloc&) {
    SPARSE_CHECK(false, "not enough memory for the factor; use cg, or gmres");
  }
}

std::shared_ptr<const Factors> factors_in(const Tensor& handle, const SquareBatch& a) {
  const HeldFactors* held =
      handle.defined() && handle.has_storage()
          ? handle.storage().data_ptr().cast_context<HeldFactors>(HeldFactors::release)
          : nullptr;
  return held != nullptr && a.values.is_cpu() && held->factors->are_of(a.view())
             ? held->factors
             : factors_of(a.device, a.view(), {}, Factoring::Any);
}

// A matrix that has no factor must have its reason in the result.
std::shared_ptr<const Factors> factors_for_determinants(const Tensor& handle,
                                                        const SquareBatch& a) {
  auto factors = factors_in(handle, a);
  for (int64_t matrix = 0; matrix < a.count(); ++matrix) {
    if (const Outcome outcome = factors->outcome(matrix); outcome.verdict > Outcome::NotFinite) {
      require_regular(outcome, a.name_of(matrix));
    }
  }
  return factors;
}

template <class F>
void require_all_regular(const SquareBatch& a, const F& outcome_of) {
  for (int64_t matrix = 0; matrix < a.count(); ++matrix) {
    if (const Outcome outcome = outcome_of(matrix); outcome.verdict != Outcome::Regular) {
      require_regular(outcome, a.name_of(matrix));
    }
  }
}

}  // namespace

std::shared_ptr<const Factors> factors_of(const Device& device, const CsrMatrices& matrices,
                                          const Tensor& anchor, Factoring method,
                                          double most_operations) {
  SPARSE_CHECK(solvers_of(device).factor != nullptr,
               "direct factorizations are for the CPU; on a GPU use solve, cg or gmres, which "
               "iterate, or move A to the CPU");
  FactorTask task{matrices, method, memory_for_factors(device), most_operations,
                  anchor.defined() ? PatternOwner::analyses_of(anchor) : nullptr};
  const auto known = task.analyses;
  std::shared_ptr<const Factors> factors;
  RECORD_FUNCTION("sparse_ext::factorization", c10::ArrayRef<const c10::IValue>{});
  with_our_errors(
      [&](Interruption& interruption) { factors = solvers_of(device).factor(task, interruption); });
  if (task.analyses != known) {
    RECORD_FUNCTION("sparse_ext::new analysis", c10::ArrayRef<const c10::IValue>{});
    if (anchor.defined()) {
      PatternOwner::keep_analyses(anchor, task.analyses);
    }
  }
  return factors;
}

Tensor ops::factor(const Tensor& values, at::TensorList indices, SymIntArrayRef code,
                   const OptionalTensor& anchor, int64_t method, bool must_be_regular) {
  const Device device("solve", values);
  const SquareBatch a(device, values, indices, code);
  SPARSE_CHECK(method >= 0 && method <= static_cast<int64_t>(Factoring::Lu),
               "expected a method, got ", method);
  auto held = std::make_unique<HeldFactors>();
  held->entries = device.empty({a.count() + 1});  // Never empty, so that it has an address.
  held->factors = factors_of(device, a.view(), anchor.value_or(Tensor()), Factoring(method));
  if (must_be_regular) {
    require_all_regular(a, [&](int64_t matrix) { return held->factors->outcome(matrix); });
  }
  int64_t* entries = held->entries.mutable_data_ptr<int64_t>();
  for (int64_t matrix = 0; matrix < a.count(); ++matrix) {
    entries[matrix] = held->factors->entries(matrix);
  }
  return at::for_blob(entries, a.format.batch_shape())
      .context(held.release(), HeldFactors::release)
      .options(at::dtype(at::kLong).device(at::kCPU))
      .make_tensor();
}

Tensor solve_directly(const SquareBatch& a, const Tensor& handle, const Tensor& b, bool adjoint) {
  const auto factors = factors_in(handle, a);
  require_all_regular(a, [&](int64_t matrix) { return factors->outcome(matrix); });
  const Tensor given = contiguous(b);
  Tensor x = a.device.empty(b.sizes(), b.scalar_type());
  std::vector<Outcome> outcomes(a.count());
  with_our_errors([&](Interruption& interruption) {
    factors->solve(given.const_data_ptr(), x.mutable_data_ptr(), b.size(-1), adjoint,
                   outcomes.data(), interruption);
  });
  require_all_regular(a, [&](int64_t matrix) { return outcomes[matrix]; });
  return x;
}

Tensor ops::slogdet(const Tensor& values, at::TensorList indices, SymIntArrayRef code,
                    const Tensor& handle) {
  const Device device("slogdet", values);
  const SquareBatch a(device, values, indices, code);
  const auto factors = factors_for_determinants(handle, a);
  const ScalarType dtype = values.scalar_type();
  const Tensor signs = device.empty(a.format.batch_shape(), dtype);
  const Tensor logarithms = device.empty(a.format.batch_shape(), c10::toRealValueType(dtype));
  with_our_errors([&](Interruption&) {
    factors->slogdet(signs.mutable_data_ptr(), logarithms.mutable_data_ptr());
  });
  return at::stack({signs, logarithms.to(dtype)}, -1);
}

Tensor ops::inverse_at_entries(const Tensor& values, at::TensorList indices, SymIntArrayRef code,
                               const Tensor& handle) {
  const Device device("slogdet", values);
  const SquareBatch a(device, values, indices, code);
  const auto factors = factors_for_determinants(handle, a);
  Tensor out = device.empty(values.sizes(), values.scalar_type());
  with_our_errors([&](Interruption& interruption) {
    factors->invert_at_entries(out.mutable_data_ptr(), interruption);
  });
  return out;
}

}  // namespace sparse_ext
