// The pattern of an operator's result, and how the host learns its size.
#pragma once

#include "ops/pattern.h"

namespace sparse_ext {

// For COO, `compressed` is empty and `plain` is the (sparse_dim, nse) indices.
// The offsets exist from the start, since they often tell the NSE.
class NewPattern {
 public:
  NewPattern(const Device& device, const Format& format, ScalarType index_dtype);

  void allocate(int64_t nse);
  // Zeroed int64s for each offset, to be written and then given to allocate_from. That checks
  // `nse`, or else waits for it and refuses more than `most`. It returns the largest NSE of a
  // matrix on the host, or -1.
  Tensor starts() const;
  Tensor allocate_from(const Tensor& starts, const std::optional<SymInt>& nse = std::nullopt,
                       int64_t most = INT64_MAX);
  Compressed view() const;
  PatternOutput output() const;

  Tensor compressed;
  Tensor plain;

 private:
  Tensor empty(IntArrayRef sizes, ScalarType dtype) const;

  const Device& device_;
  const Format& format_;
};

struct Sizes {
  int64_t total;
  int64_t largest;  // Of one matrix.
};

// The last of some offsets. The host waits.
int64_t read_last(const Device& device, const Tensor& offsets);

// Sizes as two int64s on the device, from starts with `per_matrix` places for each matrix.
Tensor sizes_on_device(const Device& device, IndexArray starts, int64_t matrices,
                       int64_t per_matrix);
// The host waits.
Sizes read_sizes(const Device& device, const Tensor& sizes);
// Both of these.
Sizes measure(const Device& device, const Tensor& starts, int64_t matrices, int64_t per_matrix);

// One number, as an operator's result on the CPU.
Tensor on_host(int64_t number);

// Checks a padded matrix's NSE against its capacity.
void check_padded_nse(const Format& format, int64_t nse);

}  // namespace sparse_ext
