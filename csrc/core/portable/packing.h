// The PackingKernels that are the same for any executor. The contracts are in core/kernels.h.
#pragma once

#include "core/portable/positions.h"

namespace sparse_ext::portable {

template <class Exec>
void shorten_plain(Stream stream, const Compressed& pattern, uint16_t* plain) {
  Exec::for_each(
      stream, pattern.nse, SPARSE_LAMBDA(int64_t entry) {
        plain[entry] = static_cast<uint16_t>(pattern.checked_plain(entry));
      });
}

template <class Exec>
void widen_plain(Stream stream, const uint16_t* plain, const Compressed& out) {
  Exec::for_each(
      stream, out.nse,
      SPARSE_LAMBDA(int64_t entry) { out.plain.set(entry, out.checked(plain[entry])); });
}

}  // namespace sparse_ext::portable
