// A warp's rows of a matrix of single elements with a bitmap, as the left operand of tensor cores.
//
// A step is one word of each row's bitmap. The values of that word are copied to shared memory as
// they lie, and spread to their places on the way to the registers. Four lanes share a row, and
// each takes 16 neighbouring places of the word. That permutes the depth, which does no harm as
// long as the right operand is read alike.
#pragma once

#include "cuda/tile/sums.cuh"

namespace sparse_ext::cuda {

constexpr int kWordPlaces = 64;
constexpr int kLanesPerRow = 4;

// For a half type. A lane has rows lane / 4 + 8 i of the warp's, for each i below kOwnRows.
template <class T, int kFragments>
class MarkedRows {
 public:
  static constexpr int kOwnRows = 2 * kFragments;
  static constexpr int kRows = kFragments * kFragment;

 private:
  // A word's values may start anywhere in a chunk.
  static constexpr int kRowBytes = kWordPlaces * sizeof(T) + kChunkBytes;
  static constexpr int kValueBytes = kRows * kRowBytes;

  // Beside the values, each lane leaves itself its bits of each row, and where their values start.
  using Notes = Bundle<unsigned, kOwnRows>;

 public:
  static constexpr int kStageBytes = kValueBytes + kWarp * sizeof(Notes);

  // Where a row starts: in the bitmap, in words, and in the values.
  struct Start {
    int word;
    int value;
  };

  // `values` is aligned to a chunk, and the rows have the first `readable` of them. Unless that
  // `reaches_the_end` of the array, the rest of their last chunk is read too. Words after the first
  // `steps` of a row count as zeros. start_of(i) gives a negative word if there is no such row.
  template <class StartOf>
  __device__ MarkedRows(const uint64_t* bitmap, int steps, const T* values, int readable,
                        bool reaches_the_end, const StartOf& start_of)
      : bits_(in_registers(reinterpret_cast<const uint16_t*>(bitmap) + part_)),
        values_(in_registers(reinterpret_cast<const char*>(values))),
        steps_(steps),
        readable_bytes_(readable * 2),
        reaches_the_end_(reaches_the_end) {
    SPARSE_UNROLL
    for (int i = 0; i < kOwnRows; ++i) {
      const Start start = start_of(i);
      first_words_[i] = start.word;
      next_[i] = start.value * 2;
    }
    fetch_bits(0);
  }

  // Starts the copies of each step in turn.
  __device__ void load(int step, unsigned stage) {
    unsigned own = 0;  // These hold a count of bytes for each row, in a byte.
    SPARSE_UNROLL
    for (int i = 0; i < kOwnRows; ++i) {
      own += __popc(ahead_[i]) * (2U << 8 * i);
    }
    const unsigned neighbour = __shfl_xor_sync(~0U, own, 1);
    const unsigned other_pair = __shfl_xor_sync(~0U, own + neighbour, 2);
    const unsigned before = part_ % 2 * neighbour + part_ / 2 * other_pair;
    const unsigned all = own + neighbour + other_pair;
    Notes notes;
    unsigned firsts[kOwnRows];
    SPARSE_UNROLL
    for (int i = 0; i < kOwnRows; ++i) {
      const unsigned start = row_ + i * 8 * kRowBytes + next_[i] % kChunkBytes;
      notes.at[i] = ahead_[i] + ((start + (before >> 8 * i & 0xff)) << 16);
      firsts[i] = next_[i] / kChunkBytes * kChunkBytes + part_ * kChunkBytes;
      next_[i] += all >> 8 * i & 0xff;
    }
    store_bundle(own_notes(shared_pointer(stage)), notes);
    reaches_the_end_ ? copy<true>(stage, firsts) : copy<false>(stage, firsts);
    fetch_bits(step + 1);
  }

  // Reads a stage, eight of each lane's places at a time.
  class Reader {
   public:
    __device__ explicit Reader(const char* stage)
        : notes_(load_bundle<kOwnRows>(own_notes(stage))) {
      SPARSE_UNROLL
      for (int i = 0; i < kOwnRows; ++i) {
        next_[i] = shared_address(stage) + (notes_.at[i] >> 16);
      }
    }

    // The fragments of two products, which have four places each. A stage has two such pairs.
    __device__ void read(unsigned (&to)[2][kFragments][4]) {
      SPARSE_UNROLL
      for (int n = 0; n < 2 * kOwnRows; ++n) {
        const int i = n % kOwnRows;
        unsigned(&fragment)[4] = to[n / kOwnRows][i / 2];
        spread_four(fragment[i % 2], fragment[2 + i % 2], next_[i], notes_.at[i], n / kOwnRows * 4);
      }
      SPARSE_UNROLL
      for (unsigned& bits : notes_.at) {
        bits >>= 8;
      }
    }

   private:
    Notes notes_;
    unsigned next_[kOwnRows];
  };

 private:
  static __device__ unsigned* own_notes(const char* stage) {
    return reinterpret_cast<unsigned*>(const_cast<char*>(stage) + kValueBytes) +
           lane_index() * kOwnRows;
  }

  __device__ void fetch_bits(int step) {
    SPARSE_UNROLL
    for (int i = 0; i < kOwnRows; ++i) {
      const bool exists = step < steps_ && first_words_[i] >= 0;
      ahead_[i] = exists ? bits_[static_cast<unsigned>(first_words_[i] + step) * kLanesPerRow] : 0;
    }
  }

  // A copy of part of a chunk takes several more instructions, so only the last rows have those.
  template <bool kCutsTheLast>
  __device__ void copy(unsigned stage, const unsigned (&firsts)[kOwnRows]) const {
    SPARSE_UNROLL
    for (int i = 0; i < kOwnRows; ++i) {
      const unsigned to = stage + row_ + part_ * kChunkBytes + i * 8 * kRowBytes;
      const char* from = values_ + firsts[i];
      const auto bytes = static_cast<int>(next_[i] - firsts[i]);
      SPARSE_UNROLL
      for (int at = 0; at < kRowBytes; at += kLanesPerRow * kChunkBytes) {
        if (at < bytes) {
          const auto left = static_cast<int>(readable_bytes_ - firsts[i]) - at;
          kCutsTheLast ? copy_start_async(to + at, from + at, smaller(left, kChunkBytes))
                       : copy_async(to + at, from + at);
        }
      }
    }
  }

  unsigned part_ = kept_in_a_register(lane_index() % kLanesPerRow);
  unsigned row_ = kept_in_a_register(lane_index() / kLanesPerRow * kRowBytes);
  const uint16_t* bits_;
  const char* values_;
  int steps_;
  unsigned readable_bytes_;
  bool reaches_the_end_;
  int first_words_[kOwnRows];
  unsigned next_[kOwnRows];  // In bytes.
  unsigned ahead_[kOwnRows];
};

}  // namespace sparse_ext::cuda
