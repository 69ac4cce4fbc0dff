// Between plain indices and a bitmap.
#include "core/portable/packing.h"
#include "cuda/executor.cuh"
#include "cuda/group.cuh"
#include "cuda/kernels.h"

namespace sparse_ext::cuda {
namespace {

// A thread takes a word.
void write_bitmap(Stream stream, const Compressed& pattern, uint64_t* bitmap) {
  const Divisor words(words_of_a_line(pattern));
  Executor::for_each(
      stream, pattern.all_lines() * words_of_a_line(pattern), SPARSE_LAMBDA(int64_t i) {
        const Division at = words.split(i);
        const Range entries = pattern.checked_line(at.quotient);
        uint64_t bits = 0;
        for (int64_t entry =
                 first_at_least(pattern.plain, entries.begin, entries.end, at.remainder * 64);
             entry < entries.end && pattern.checked_plain(entry) / 64 == at.remainder; ++entry) {
          bits |= uint64_t{1} << pattern.plain[entry] % 64;
        }
        bitmap[i] = bits;
      });
}

// A warp takes a line, and a lane one bit of every 32, so that the stores coalesce.
__global__ void list_bits(const uint64_t* bitmap, const __grid_constant__ Compressed out) {
  const Group warp(kWarp);
  const int64_t words = words_of_a_line(out);
  for (int64_t line = warp.index(); line < out.all_lines(); line += warp.count()) {
    const Range entries = out.checked_line(line);
    const auto* halves = reinterpret_cast<const unsigned*>(bitmap + line * words);
    int64_t next = entries.begin;
#pragma unroll 4
    for (int64_t half = 0; half < 2 * words; ++half) {
      const unsigned bits = halves[half];
      const int64_t entry = next + warp.bits_before(bits);
      if (warp.has_bit(bits) && entry < entries.end) {
        out.plain.set(entry, half * kWarp + warp.lane());
      }
      next += __popc(bits);
    }
    check_marks(out, next - entries.begin, entries.size(),
                words > 0 ? bitmap[(line + 1) * words - 1] : 0);
  }
}

void read_bitmap(Stream stream, const uint64_t* bitmap, const Compressed& out) {
  launch(one_group_each(stream, out.all_lines(), kWarp), list_bits, bitmap, out);
}

}  // namespace

PackingKernels packing_kernels() {
  return {portable::shorten_plain<Executor>, portable::widen_plain<Executor>, write_bitmap,
          read_bitmap};
}

}  // namespace sparse_ext::cuda
