// PatternKernels::checksum for any executor. Its contract is in core/kernels.h.
#pragma once

#include "core/kernels.h"

namespace sparse_ext::portable {

// Both halves of a wide product, so that no change to one word undoes a change to another.
SPARSE_HD uint64_t stirred(uint64_t sum, uint64_t word) {
  constexpr uint64_t kFactor = 0x9e3779b97f4a7c15;
  const uint64_t both = (sum ^ word) + kFactor;
  return both * kFactor ^ high_product(both, kFactor);
}

SPARSE_HD uint64_t checksum_of(const unsigned char* bytes, int64_t count) {
  constexpr int kChains = 4;  // Each waits for its multiplication.
  constexpr int64_t kStep = kChains * sizeof(uint64_t);
  uint64_t chains[kChains] = {};
  int64_t done = 0;
  for (; done + kStep <= count; done += kStep) {
    const auto* words = reinterpret_cast<const uint64_t*>(bytes + done);
    SPARSE_UNROLL
    for (int chain = 0; chain < kChains; ++chain) {
      chains[chain] = stirred(chains[chain], words[chain]);
    }
  }
  uint64_t sum = 0;
  SPARSE_UNROLL
  for (const uint64_t chain : chains) {
    sum = stirred(sum, chain);
  }
  for (; done < count; ++done) {
    sum = stirred(sum, bytes[done]);
  }
  return sum;
}

template <class Exec>
void checksum(Stream stream, const ChecksumTask& task) {
  constexpr int64_t kPiece = ChecksumTask::kPieceBytes;
  const int64_t of_offsets = ChecksumTask::pieces_of(task.offsets);
  Exec::for_each(
      stream, task.pieces(),
      SPARSE_LAMBDA(int64_t piece) {
        const bool is_plain = piece >= of_offsets;
        const ChecksumTask::Bytes array = is_plain ? task.plain : task.offsets;
        const int64_t first = (piece - (is_plain ? of_offsets : 0)) * kPiece;
        const uint64_t sum = checksum_of(array.data + first, smaller(kPiece, array.count - first));
        if (task.compares) {
          SPARSE_REQUIRE(task.sums[piece] == sum,
                         "the indices were changed through their raw memory; call clone() after "
                         "such a write",
                         "");
        } else {
          task.sums[piece] = sum;
        }
      },
      /*weight=*/kPiece / sizeof(uint64_t));
}

}  // namespace sparse_ext::portable
