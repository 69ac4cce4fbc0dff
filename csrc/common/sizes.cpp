#include "common/sizes.h"

namespace sparse_ext {
namespace {

template <class Int>
Int product_of(c10::ArrayRef<Int> sizes) {
  Int result = 1;
  for (const Int& size : sizes) {
    result = result * size;
  }
  return result;
}

template <class Int>
Dims<Int> one_after_the_other(c10::ArrayRef<Int> first, c10::ArrayRef<Int> second) {
  Dims<Int> both(first.begin(), first.end());
  both.append(second.begin(), second.end());
  return both;
}

}  // namespace

DimVector concrete(SymIntArrayRef sizes) {
  DimVector result;
  for (const SymInt& size : sizes) {
    result.push_back(concrete(size));
  }
  return result;
}

int64_t product(IntArrayRef sizes) {
  return product_of(sizes);
}

SymInt product(SymIntArrayRef sizes) {
  return product_of(sizes);
}

DimVector joined(IntArrayRef first, IntArrayRef second) {
  return one_after_the_other(first, second);
}

SymDimVector joined(SymIntArrayRef first, SymIntArrayRef second) {
  return one_after_the_other(first, second);
}

SymDimVector with_rank(SymIntArrayRef sizes, size_t rank) {
  return joined(SymDimVector(std::max(rank, sizes.size()) - sizes.size(), 1), sizes);
}

std::optional<SymDimVector> broadcast(SymIntArrayRef a, SymIntArrayRef b) {
  SymDimVector result = with_rank(a, b.size());
  for (size_t i = 0; i < b.size(); ++i) {
    SymInt& size = result[result.size() - b.size() + i];
    if (size == 1) {
      size = b[i];
    } else if (b[i] != 1 && b[i] != size) {
      return std::nullopt;
    }
  }
  return result;
}

SymDimVector broadcast_strides(SymIntArrayRef sizes) {
  SymDimVector strides(sizes.size());
  SymInt stride = 1;
  for (size_t dim = sizes.size(); dim-- > 0;) {
    strides[dim] = sizes[dim] == 1 ? 0 : stride;
    stride = stride * sizes[dim];
  }
  return strides;
}

DimVector identity_order(int64_t rank) {
  DimVector order(rank);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

SymInt gcd(const SymInt& a, const SymInt& b) {
  if (!a.is_symbolic() && !b.is_symbolic()) {
    return std::gcd(concrete(a), concrete(b));
  }
  if (a.is_symbolic() && !b.is_symbolic()) {
    return gcd(b, a);
  }
  if (a == 0 || (a.is_symbolic() && b != 0 && a % b == 0)) {
    return b;
  }
  if (a == 1 || b % a == 0) {
    return a;
  }
  const int64_t known = concrete(a);
  for (int64_t parts = 2; parts < known; ++parts) {
    if (known % parts == 0 && b % (known / parts) == 0) {
      return known / parts;
    }
  }
  return 1;
}

}  // namespace sparse_ext
