// Turns a mask's flags into bits, once for all heads. The bits also say what the causal rule and
// the ends of the sequences hide, so the tile kernels know of nothing else.
#include "cuda/attention/plan.cuh"
#include "cuda/executor.cuh"

namespace sparse_ext::cuda {
namespace {

// A bit for each byte that is not zero.
__device__ unsigned bits_of(unsigned bytes) {
  const unsigned tops = (bytes | ((bytes & 0x7f7f7f7f) + 0x7f7f7f7f)) & 0x80808080;
  return tops * 0x00204081 >> 28;
}

__device__ unsigned bits_of(const uint8_t* flags, int64_t stride) {
  unsigned bits = 0;
  if (stride == 1 && reinterpret_cast<uintptr_t>(flags) % kFragment == 0) {
    const auto words = load_bundle<4>(reinterpret_cast<const unsigned*>(flags));
    SPARSE_UNROLL
    for (int i = 0; i < 4; ++i) {
      bits |= bits_of(words.at[i]) << 4 * i;
    }
    return bits;
  }
  SPARSE_UNROLL
  for (int i = 0; i < kFragment; ++i) {
    bits |= flags[i * stride] != 0 ? 1U << i : 0;
  }
  return bits;
}

__device__ unsigned bits_below(int count) {
  return (1U << smaller(larger(count, 0), kFragment)) - 1;
}

}  // namespace

void write_marks(Stream stream, const AttentionTask& task, const AttentionPlan& plan,
                 bool by_keys) {
  const uint8_t* keep = task.keep;
  const int64_t entry_stride = task.keep_strides[0];
  const int64_t held_stride = task.keep_strides[by_keys ? 2 : 1];
  const int64_t streamed_stride = task.keep_strides[by_keys ? 1 : 2];
  const bool is_causal = task.is_causal;
  const Divisor marked_rows(plan.marked_rows);
  const int64_t per_entry = plan.slices_per_block.value() * plan.marked_rows;
  Executor::for_each_item(
      stream, plan.pattern, Divisor(per_entry),
      SPARSE_LAMBDA(int64_t line) { return plan.lines.split(line).remainder; },
      SPARSE_LAMBDA(int64_t line, int64_t entry, int64_t item) {
        const auto [slice, place] = marked_rows.split(item);
        const auto within = static_cast<int>(place);
        const int held = plan.row(0, line, (within & ~15) + within % 2 * 8 + within % 16 / 2).index;
        const auto first = static_cast<int>(
            plan.pattern.checked_plain(entry) * plan.streamed_block + slice * kFragment);
        unsigned bits = 0;
        if (held >= 0) {
          bits = bits_of(keep + (by_keys ? plan.order[entry] : entry) * entry_stride +
                             (held - line * plan.held_block) * held_stride +
                             slice * kFragment * streamed_stride,
                         streamed_stride);
        }
        bits &= bits_below(plan.streamed - first);
        if (is_causal) {
          bits &= by_keys ? ~bits_below(held - first) : bits_below(held - first + 1);
        }
        plan.marks[entry * per_entry + item] = static_cast<uint16_t>(bits);
        if (entry == 0 && item == 0) {
          *plan.has_nan = 0;
        }
      });
}

}  // namespace sparse_ext::cuda
