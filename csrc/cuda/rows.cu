// Softmax and its relatives. A group takes a row, and reduces it with shuffles.
#include <cmath>

#include "cuda/group.cuh"
#include "cuda/kernels.h"

namespace sparse_ext::cuda {
namespace {

struct Rows : RowTask {
  Divisor per_outer;
  Divisor per_reduced;
  Divisor per_inner;
  int64_t count;

  explicit Rows(const RowTask& task)
      : RowTask(task),
        per_outer(outer),
        per_reduced(reduced),
        per_inner(inner),
        count(pattern.all_lines() * outer * inner) {}
};

template <class T>
__global__ void reduce_kernel(const __grid_constant__ Rows rows, int group_size) {
  using Sum = Accumulator<T>;
  const Group group(group_size);
  const auto* a = static_cast<const T*>(rows.a);
  const auto* b = static_cast<const T*>(rows.b);
  auto* out = static_cast<T*>(rows.out);
  for (int64_t row = group.index(); row < rows.count; row += group.count()) {
    const Division inner = rows.per_inner.split(row);
    const Division outer = rows.per_outer.split(inner.quotient);
    const int64_t first = rows.pattern.offsets[outer.quotient];
    const int64_t length = (rows.pattern.offsets[outer.quotient + 1] - first) * rows.reduced;
    const auto for_own_places = [&](auto visit) {
      for (int64_t i = group.lane(); i < length; i += group.size()) {
        const Division at = rows.per_reduced.split(i);
        visit(
            (((first + at.quotient) * rows.outer + outer.remainder) * rows.reduced + at.remainder) *
                rows.inner +
            inner.remainder);
      }
    };
    if (length == 0) {
      continue;
    }

    Sum sum = 0;
    if (rows.operation == RowOperation::Softmax) {
      // NaN is passed over here, and reaches the result through the sum.
      Sum most = -INFINITY;
      for_own_places([&](int64_t i) { most = larger<Sum>(most, a[i]); });
      most = group.reduce(most, [](Sum x, Sum y) { return larger(x, y); });
      most = most == -INFINITY ? 0 : most;
      for_own_places([&](int64_t i) { sum += std::exp(static_cast<Sum>(a[i]) - most); });
      sum = group.sum(sum);
      const Sum scale = sum == 0 ? 0 : 1 / sum;
      for_own_places([&](int64_t i) {
        out[i] = static_cast<T>(std::exp(static_cast<Sum>(a[i]) - most) * scale);
      });
    } else {
      const bool is_weighted = rows.operation == RowOperation::SoftmaxBackward;
      for_own_places([&](int64_t i) {
        sum += static_cast<Sum>(a[i]) * (is_weighted ? static_cast<Sum>(b[i]) : 1);
      });
      sum = group.sum(sum);
      for_own_places([&](int64_t i) {
        out[i] = static_cast<T>(
            is_weighted ? static_cast<Sum>(b[i]) * (static_cast<Sum>(a[i]) - sum) : sum);
      });
    }
  }
}

}  // namespace

void reduce_rows(Stream stream, const RowTask& task) {
  const Rows rows(task);
  // Where rows interleave, neighbouring threads on neighbouring rows read neighbouring values.
  const int group_size =
      task.inner >= kWarp
          ? 1
          : group_size_for(task.pattern.nse * task.reduced / task.pattern.all_lines());
  with_real(task.element, [&](auto stored) {
    launch(one_group_each(stream, rows.count, group_size), reduce_kernel<decltype(stored)>, rows,
           group_size);
  });
}

}  // namespace sparse_ext::cuda
