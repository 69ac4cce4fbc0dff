// Variances, norms and counts, as of the dense tensor: a missing entry is a 0. Results are strided.
#include <ATen/TensorOperators.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>

#include "native/entries.h"
#include "native/front.h"
#include "ops/allocator.h"

namespace sparse_ext {
namespace {

Tensor strided_reduction(const Sparse& input, OptionalSizes dims, Reduction kind) {
  return std::get<Tensor>(reduced(input, dims, /*keepdim=*/true, false, kind, Layout::Strided));
}

// How many places a reduction takes together, and its result without them unless `keepdim`.
struct ReducedDims {
  ReducedDims(const SymFormat& format, OptionalSizes given) {
    for (const int64_t dim :
         given && !given->empty() ? DimVector(*given) : identity_order(format.dim())) {
      if (const int64_t own = wrapped_dim("dim", dim, std::max<int64_t>(format.dim(), 1));
          own < format.dim()) {
        dims.push_back(own);
        size = size * format.shape[own];
      }
    }
  }

  Tensor finish(const Tensor& result, bool keepdim) const {
    return keepdim || dims.empty() ? result : result.squeeze(dims);
  }

  DimVector dims;
  SymInt size = 1;
};

// Coalesced, and in the dtype in which it is added up.
Sparse with_wide_values(const Sparse& input) {
  const ScalarType dtype = input.values.scalar_type();
  check_arithmetic(dtype);
  SPARSE_CHECK(!c10::isIntegralType(dtype, /*includeBool=*/true),
               "expected floating-point or complex values, got ", dtype);
  const Sparse merged = coalesced(input);
  return merged.with_values(merged.values.to(widened(dtype)));
}

// With `is_scratch`, it may be overwritten. A large result costs more in page faults than in
// arithmetic, unless it goes on huge pages.
Tensor squared_magnitudes(const Tensor& values, bool is_scratch = false) {
  if (values.is_complex()) {
    return at::real(values * values.conj());
  }
  if (!internals::are_plain(values)) {
    return values.square();
  }
  Tensor out = is_scratch ? values : empty_on_cpu(values.sizes(), values.scalar_type());
  return at::mul_out(out, values, values);
}

// x^(1/p), whose gradient at 0 is 0 as for torch's norms.
Tensor root_of(const Tensor& x, double p) {
  const Tensor is_zero = x.eq(0);
  const Tensor safe = x.masked_fill(is_zero, 1);
  return (p == 2 ? safe.sqrt() : safe.pow(1 / p)).masked_fill(is_zero, 0);
}

Sparse true_where_nonzero(const Sparse& input) {
  const Sparse merged = coalesced(input);
  return merged.with_values(merged.values.to(at::kBool));
}

}  // namespace

Tensor variance(const Sparse& given, OptionalSizes dims, double correction, bool keepdim,
                bool takes_root) {
  const Sparse input = with_wide_values(given);
  const ReducedDims reduction(input.format, dims);
  const at::Scalar size(reduction.size);
  const Tensor mean = strided_reduction(input, dims, Reduction::Sum).div(size);
  // Deviations from the mean, so that nothing cancels. Each missing entry's is the mean itself.
  const Tensor own_mean = beside(input, mean).second;
  const bool is_scratch = internals::are_plain({own_mean, input.values}) && mean.numel() > 1 &&
                          own_mean.sizes() == input.values.sizes();
  const Tensor deviations = is_scratch ? own_mean.sub_(input.values) : own_mean - input.values;
  const Tensor stored = strided_reduction(
      input.with_values(squared_magnitudes(deviations, /*is_scratch=*/true)), dims, Reduction::Sum);
  const Tensor missing = stored_counts(input, dims).neg().add(size).to(stored.scalar_type());
  const Tensor freedom = stored.new_zeros({}).add(size).sub(correction).clamp_min(0);
  const Tensor result =
      (stored + squared_magnitudes(mean.masked_fill(missing.eq(0), 0)) * missing) / freedom;
  return reduction.finish(takes_root ? root_of(result, 2) : result, keepdim)
      .to(c10::toRealValueType(given.values.scalar_type()));
}

Tensor vector_norm(const Sparse& given, double order, OptionalSizes dims, bool keepdim) {
  const Sparse input = with_wide_values(given);
  const ReducedDims reduction(input.format, dims);
  const auto of = [&](const Tensor& values, Reduction kind) {
    return strided_reduction(input.with_values(values), dims, kind);
  };
  const Tensor& values = input.values;
  Tensor result;
  if (order == 0 || order == 1) {
    result = of(order == 0 ? values.abs().sign() : values.abs(), Reduction::Sum);
  } else if (order == 2) {
    result = root_of(of(squared_magnitudes(values), Reduction::Sum), 2);
  } else if (std::isinf(order)) {
    result = of(values.abs(), order > 0 ? Reduction::Amax : Reduction::Amin);
  } else {
    const Tensor is_zero = values.eq(0);  // The power's gradient there may be infinite.
    const Tensor powers = values.abs().masked_fill(is_zero, 1).pow(order).masked_fill(is_zero, 0);
    result = root_of(of(powers, Reduction::Sum), order);
    if (order < 0) {
      result = result.masked_fill(of(~is_zero, Reduction::Sum).lt(at::Scalar(reduction.size)), 0);
    }
  }
  return reduction.finish(result, keepdim).to(c10::toRealValueType(given.values.scalar_type()));
}

Tensor count_of_nonzeros(const Sparse& input, OptionalSizes dims, bool keepdim) {
  return ReducedDims(input.format, dims)
      .finish(strided_reduction(true_where_nonzero(input), dims, Reduction::Sum), keepdim);
}

Tensor any_or_all(const Sparse& input, OptionalSizes dims, bool keepdim, bool needs_all) {
  const Tensor result =
      dims && dims->empty()
          ? to_strided(true_where_nonzero(input))
          : count_of_nonzeros(input, dims, keepdim)
                .ge(at::Scalar(needs_all ? ReducedDims(input.format, dims).size : 1));
  return input.values.dtype() == at::kByte ? result.to(at::kByte) : result;
}

Tensor places_of_nonzeros(const Sparse& input) {
  const Sparse cells =
      converted(true_where_nonzero(input), {.layout = Layout::Sparse, .dense_dim = 0});
  return filtered(cells, cells.values).indices[0].t();
}

TORCH_LIBRARY_FRAGMENT(sparse_ext, m) {
  define_ragged(m, "var", "int[]? dim, float correction, bool keepdim, bool takes_root", variance);
  define_ragged(m, "vector_norm", "float ord, int[]? dim, bool keepdim", vector_norm);
  define_ragged(m, "count_nonzero", "int[]? dim, bool keepdim", count_of_nonzeros);
  define_ragged(m, "any", "int[]? dim, bool keepdim, bool needs_all", any_or_all);
  define_ragged(
      m, "nonzero", "bool transposes", +[](const Sparse& input, bool transposes) {
        return transposes ? places_of_nonzeros(input).t() : places_of_nonzeros(input);
      });
}

}  // namespace sparse_ext
