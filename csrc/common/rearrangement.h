// A change of format: `from` permuted by `dims` (none for no change), then reshaped to `to`.
#pragma once

#include <algorithm>

#include "common/format.h"

namespace sparse_ext {

template <class Int>
struct BasicRearrangement {
  BasicFormat<Int> from;
  BasicFormat<Int> to;
  DimVector dims;

  // How far a step along each dimension of `from` goes in the result's row-major order.
  Dims<Int> strides() const {
    Dims<Int> result(from.dim(), 1);
    Int stride = 1;
    for (int64_t place = from.dim() - 1; place >= 0; --place) {
      const int64_t dim = dims.empty() ? place : dims[place];
      result[dim] = stride;
      stride = stride * from.shape[dim];
    }
    return result;
  }

  // The most elements that can always move together: a run that is contiguous and aligned in both
  // the old values and the new.
  Int unit() const {
    const Int new_run = to.dense_size() * to.block_columns;
    if (new_run == 1) {
      return 1;
    }
    const Dims<Int> steps = strides();
    const Dims<Int> entry = from.entry_shape();
    Int run = 1;
    for (size_t inward = 1; inward <= entry.size(); ++inward) {
      const Int& size = entry[entry.size() - inward];
      if (size != 1 && steps[steps.size() - inward] != run) {
        break;
      }
      run = run * size;
    }
    return gcd(run, new_run);
  }

  // Whether the values can stay as they are.
  bool keeps_order() const {
    const bool is_in_order = (to.is_coo() && !to.coalesced) ||
                             (std::is_sorted(dims.begin(), dims.end()) &&
                              from.is_in_row_major_order() && to.is_in_row_major_order());
    return is_in_order && unit() == to.entry_size();
  }
};

using Rearrangement = BasicRearrangement<int64_t>;
using SymRearrangement = BasicRearrangement<SymInt>;

}  // namespace sparse_ext
