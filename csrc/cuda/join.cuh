// Adds up the partial results of the lines that were cut, in a fixed order.
#pragma once

#include "cuda/block.cuh"
#include "cuda/cuts.cuh"
#include "cuda/scratch.h"

namespace sparse_ext::cuda {

// What the first launch leaves for the second. A Partial has +, and its zero is Partial{}.
template <class Partial>
struct Partials {
  // Of a slot. It has no pieces unless the slot has the first of a line.
  struct Head {
    int64_t line;
    int64_t pieces;
  };

  Head* heads = nullptr;
  Partial* values = nullptr;
  int64_t slots = 0;
  Divisor width;  // The results of each slot.

  // One thread notes each slot. `line` is whatever the second launch wants to know of it.
  __device__ void note(int64_t slot, const Piece& piece, int64_t line) const {
    heads[slot] = {line, piece.is_first() ? piece.count : 0};
  }

  __device__ Partial* of(int64_t slot) const { return values + slot * width.value(); }

  // Every `step`th piece from `first` on, of the line whose head is `at.quotient`.
  __device__ Partial sum(Division at, int64_t first, int64_t step) const {
    const Piece head{.first_slot = at.quotient};
    const int64_t pieces = heads[at.quotient].pieces;
    Partial sum{};
#pragma unroll 4
    for (int64_t n = first; n < pieces; n += step) {
      sum = sum + of(head.slot(n))[at.remainder];
    }
    return sum;
  }
};

// A thread takes a result with few pieces, and a block one with many. Neighbouring ones of those go
// to different blocks.
template <class Partial, class Finish>
__global__ void join_pieces(Partials<Partial> partials, const __grid_constant__ Finish finish) {
  constexpr int64_t kFewPieces = 64;
  const Block block;
  const int64_t count = partials.slots * partials.width.value();
  const auto pieces_of = [&](int64_t i) {
    return i < count ? partials.heads[partials.width.divide(i)].pieces : 0;
  };
  const auto finish_at = [&](Division at, Partial sum) {
    finish(partials.heads[at.quotient].line, at.remainder, sum);
  };
  for (int64_t round = 0; round < count; round += thread_count()) {
    if (const int64_t pieces = pieces_of(round + thread_index());
        pieces > 0 && pieces <= kFewPieces) {
      const Division at = partials.width.split(round + thread_index());
      finish_at(at, partials.sum(at, 0, 1));
    }
    const auto spread = [&](int lane) { return round + int64_t{lane} * gridDim.x + blockIdx.x; };
    block.help(pieces_of(spread(block.lane())) > kFewPieces, [&](int lane) {
      const Division at = partials.width.split(spread(lane));
      const Partial sum = block.reduce(partials.sum(at, block.lane(), block.size()),
                                       [](Partial a, Partial b) { return a + b; });
      if (block.lane() == 0) {
        finish_at(at, sum);
      }
    });
    __syncthreads();
  }
}

// Owns the memory of Partials.
template <class Partial>
class Joiner {
 public:
  Joiner(Stream stream, int64_t slots, int64_t width)
      : stream_(stream),
        heads_(stream, slots),
        values_(stream, slots * width),
        partials_{heads_.data(), values_.data(), slots, Divisor(width)} {}

  const Partials<Partial>& partials() const { return partials_; }

  // Calls finish(the head's line, index among the slot's results, sum) on the device.
  template <class Finish>
  void join(const Finish& finish) const {
    // With few results, each has a block for itself.
    const int64_t count = partials_.slots * partials_.width.value();
    launch(Block::each(stream_,
                       larger(ceil_div(count, kThreads), smaller<int64_t>(count, kBusyBlocks))),
           join_pieces<Partial, Finish>, partials_, finish);
  }

 private:
  Stream stream_;
  Scratch<typename Partials<Partial>::Head> heads_;
  Scratch<Partial> values_;
  Partials<Partial> partials_;
};

}  // namespace sparse_ext::cuda
