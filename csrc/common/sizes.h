// Arithmetic on sizes. Component operators have ints, and the code above them SymInts, which a
// comparison guards on when it is traced.
#pragma once

#include <c10/core/SymIntArrayRef.h>
#include <c10/util/DimVector.h>

#include <numeric>

namespace sparse_ext {

using c10::DimVector;
using c10::IntArrayRef;
using c10::SymDimVector;
using c10::SymInt;
using c10::SymIntArrayRef;

template <class Int>
using Dims = c10::SmallVector<Int, c10::kDimVectorStaticSize>;

// A traced graph then serves this one value only.
inline int64_t concrete(const SymInt& size) {
  return size.guard_int(__FILE__, __LINE__);
}
DimVector concrete(SymIntArrayRef sizes);

inline SymDimVector symbolic(IntArrayRef sizes) {
  return {sizes.begin(), sizes.end()};
}

// Cannot overflow for any part of a checked Format's shape.
int64_t product(IntArrayRef sizes);
SymInt product(SymIntArrayRef sizes);

DimVector joined(IntArrayRef first, IntArrayRef second);
SymDimVector joined(SymIntArrayRef first, SymIntArrayRef second);

// All but the last two sizes.
inline SymIntArrayRef batch_of(SymIntArrayRef shape) {
  return shape.slice(0, shape.size() - 2);
}

// With ones in front, up to `rank` sizes.
SymDimVector with_rank(SymIntArrayRef sizes, size_t rank);
// The broadcast shape, or nothing.
std::optional<SymDimVector> broadcast(SymIntArrayRef a, SymIntArrayRef b);

// The strides of a contiguous tensor, with 0 where a size is 1.
SymDimVector broadcast_strides(SymIntArrayRef sizes);

// 0, 1, 2, ...
DimVector identity_order(int64_t rank);

// Guards on what divides what, so that a size stays symbolic unless both are.
SymInt gcd(const SymInt& a, const SymInt& b);
inline int64_t gcd(int64_t a, int64_t b) {
  return std::gcd(a, b);
}

// Whether int32 holds indices below `width` and offsets up to `nse`. An NSE that depends on data is
// taken to fit when traced, and the operator that makes the indices checks it.
inline bool fits_int32(const SymInt& width, const SymInt& nse) {
  return width <= INT32_MAX && TORCH_GUARD_OR_TRUE(nse.sym_le(INT32_MAX));
}

// Whether an offset for each of `lines` would cost far more than `nse` entries do.
inline bool is_hypersparse(const SymInt& lines, const SymInt& nse) {
  constexpr int64_t kLinesPerEntry = 8;
  constexpr int64_t kFewLines = 4096;
  return TORCH_GUARD_OR_TRUE((lines / kLinesPerEntry).sym_gt(nse + kFewLines / kLinesPerEntry));
}

}  // namespace sparse_ext
