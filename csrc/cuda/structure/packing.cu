// Between plain indices and a bitmap.
#include "core/portable/packing.h"
#include "cuda/executor.cuh"
#include "cuda/group.cuh"
#include "cuda/kernels.h"
#include "cuda/scratch.h"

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

constexpr int64_t kSegmentWords = 256;

// The bits of each segment of each line.
__global__ void count_bits(const uint64_t* bitmap, const __grid_constant__ Compressed out,
                           Divisor segments, int* counts) {
  const Group warp(kWarp);
  const int64_t words = words_of_a_line(out);
  for (int64_t i = warp.index(); i < out.all_lines() * segments.value(); i += warp.count()) {
    const auto [line, segment] = segments.split(i);
    int count = 0;
    for (int64_t word = segment * kSegmentWords + warp.lane();
         word < smaller((segment + 1) * kSegmentWords, words); word += kWarp) {
      count += __popcll(bitmap[line * words + word]);
    }
    count = warp.sum(count);
    if (warp.lane() == 0) {
      counts[i] = count;
    }
  }
}

// A warp takes a segment, and a lane one bit of every 32, so that the stores coalesce. `counts` is
// needed only if a line has several segments.
__global__ void list_bits(const uint64_t* bitmap, const __grid_constant__ Compressed out,
                          Divisor segments, const int* counts) {
  const Group warp(kWarp);
  const int64_t words = words_of_a_line(out);
  for (int64_t i = warp.index(); i < out.all_lines() * segments.value(); i += warp.count()) {
    const auto [line, segment] = segments.split(i);
    const Range entries = out.checked_line(line);
    const auto* halves = reinterpret_cast<const unsigned*>(bitmap + line * words);
    int64_t before = 0;
    for (int64_t earlier = i - segment + warp.lane(); earlier < i; earlier += kWarp) {
      before += counts[earlier];
    }
    int64_t next = entries.begin + warp.sum(before);
    const int64_t end = smaller((segment + 1) * kSegmentWords, words);
#pragma unroll 4
    for (int64_t half = 2 * segment * kSegmentWords; half < 2 * end; ++half) {
      const unsigned bits = halves[half];
      const int64_t entry = next + warp.bits_before(bits);
      if (warp.has_bit(bits) && entry < entries.end) {
        out.plain.set(entry, half * kWarp + warp.lane());
      }
      next += __popc(bits);
    }
    if (end == words) {
      check_marks(out, next - entries.begin, entries.size(),
                  words > 0 ? bitmap[(line + 1) * words - 1] : 0);
    }
  }
}

void read_bitmap(Stream stream, const uint64_t* bitmap, const Compressed& out) {
  const Divisor segments(ceil_div(words_of_a_line(out), kSegmentWords));
  const int64_t count = out.all_lines() * segments.value();
  const Scratch<int> counts(stream, segments.value() > 1 ? count : 0);
  if (counts.data() != nullptr) {
    launch(one_group_each(stream, count, kWarp), count_bits, bitmap, out, segments, counts.data());
  }
  launch(one_group_each(stream, count, kWarp), list_bits, bitmap, out, segments, counts.data());
}

}  // namespace

PackingKernels packing_kernels() {
  return {.shorten_plain = portable::shorten_plain<Executor>,
          .widen_plain = portable::widen_plain<Executor>,
          .write_bitmap = write_bitmap,
          .read_bitmap = read_bitmap};
}

}  // namespace sparse_ext::cuda
