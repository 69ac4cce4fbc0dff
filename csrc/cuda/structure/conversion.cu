// Strided to compressed: one bit per block, in 32-bit words along each line, whatever the order of
// memory. A segment is a warp's worth of words.
#include "core/portable/patterns.h"
#include "cuda/executor.cuh"
#include "cuda/group.cuh"
#include "cuda/kernels.h"

namespace sparse_ext::cuda {
namespace {

SPARSE_HD int64_t words_per_line(const BlockGrid& grid) {
  return (grid.width + kWarp - 1) / kWarp;
}

SPARSE_HD int64_t segments_per_line(const BlockGrid& grid) {
  return (words_per_line(grid) + kWarp - 1) / kWarp;
}

MarkLayout layout(const BlockGrid& grid) {
  return {ceil_div(grid.matrices * grid.lines * words_per_line(grid), 2), segments_per_line(grid)};
}

// Splits an index into three coordinates.
struct Cube {
  Divisor middle;
  Divisor inner;
  int64_t count;

  struct Place {
    int64_t outer;
    int64_t middle;
    int64_t inner;
  };

  Cube(int64_t outer_size, int64_t middle_size, int64_t inner_size)
      : middle(middle_size), inner(inner_size), count(outer_size * middle_size * inner_size) {}

  __device__ Place operator()(int64_t i) const {
    const Division low = inner.split(i);
    const Division high = middle.split(low.quotient);
    return {high.quotient, high.remainder, low.remainder};
  }
};

// Where the marking kernels write. The counts start as zeros, and integer sums have no order.
struct Marks {
  unsigned* bits;
  int64_t* counts;

  // `line` counts through all matrices.
  __device__ void count(const BlockGrid& grid, int64_t line, int64_t word, int blocks) const {
    if (blocks > 0) {
      atomicAdd(reinterpret_cast<unsigned long long*>(counts) + line * segments_per_line(grid) +
                    word / kWarp,
                static_cast<unsigned long long>(blocks));
    }
  }

  __device__ void write(const BlockGrid& grid, int64_t line, int64_t word, unsigned marks) const {
    bits[line * words_per_line(grid) + word] = marks;
    count(grid, line, word, __popc(marks));
  }
};

// Blocks of one word, along memory. A lane loads kCount of them, and 32 / kCount lanes make a word
// of bits. `places` is (matrices, lines, lanes).
template <class Word, int kCount>
__global__ void mark_along(const __grid_constant__ BlockGrid grid, Cube places, Marks out) {
  const Group group(kWarp / kCount);
  for (int64_t i = thread_index(); i < places.count; i += thread_count()) {
    const Cube::Place at = places(i);
    unsigned marks = 0;
    if (at.inner * kCount < grid.width) {
      const auto bundle = *reinterpret_cast<const Bundle<Word, kCount>*>(
          grid.data + grid.matrix(at.outer) + at.middle * grid.line_stride +
          at.inner * kCount * grid.plain_stride);
      SPARSE_UNROLL
      for (int k = 0; k < kCount; ++k) {
        marks |= has_bits(bundle.at[k], grid.nonzero_bits) ? 1U << k : 0;
      }
    }
    marks = kCount == 1 ? __ballot_sync(0xffffffffU, marks != 0 ? 1 : 0)
                        : group.reduce(marks << group.lane() * kCount,
                                       [](unsigned a, unsigned b) { return a | b; });
    if (group.lane() == 0) {
      out.write(grid, at.outer * grid.lines + at.middle, at.inner / (kWarp / kCount), marks);
    }
  }
}

// Blocks of one word, across memory. A thread makes one word of bits for each of kCount lines.
// `places` is (matrices, words, lines / kCount).
template <class Word, int kCount>
__global__ void mark_across(const __grid_constant__ BlockGrid grid, Cube places, Marks out) {
  for (int64_t i = thread_index(); i < places.count; i += thread_count()) {
    const Cube::Place at = places(i);
    const char* first = grid.data + grid.matrix(at.outer) + at.inner * kCount * grid.line_stride +
                        at.middle * kWarp * grid.plain_stride;
    const auto length = static_cast<int>(smaller<int64_t>(kWarp, grid.width - at.middle * kWarp));
    unsigned marks[kCount] = {};
#pragma unroll 4
    for (int bit = 0; bit < length; ++bit) {
      const auto bundle =
          *reinterpret_cast<const Bundle<Word, kCount>*>(first + bit * grid.plain_stride);
      SPARSE_UNROLL
      for (int k = 0; k < kCount; ++k) {
        marks[k] |= has_bits(bundle.at[k], grid.nonzero_bits) ? 1U << bit : 0;
      }
    }
    SPARSE_UNROLL
    for (int k = 0; k < kCount; ++k) {
      out.write(grid, at.outer * grid.lines + at.inner * kCount + k, at.middle, marks[k]);
    }
  }
}

// Larger blocks. A thread looks at the same word of each run, so a warp reads along memory.
// `blocks` is (matrices, slower axis, faster axis), and the bits start as zeros.
template <class Word>
__global__ void mark_blocks(const __grid_constant__ BlockGrid grid, Cube blocks, Divisor run_words,
                            Marks out) {
  const int64_t count = blocks.count * run_words.value();
  const int lane = static_cast<int>(threadIdx.x % kWarp);
  for (int64_t i = thread_index(); i - lane < count; i += thread_count()) {
    const Division word = run_words.split(i);
    const Cube::Place at = blocks(word.quotient);
    const int64_t line = grid.is_across() ? at.inner : at.middle;
    const int64_t index = grid.is_across() ? at.middle : at.inner;
    bool found = false;
    if (i < count) {
      const char* first = grid.data + grid.matrix(at.outer) + line * grid.line_stride +
                          index * grid.plain_stride + word.remainder * sizeof(Word);
#pragma unroll 4
      for (int64_t run = 0; run < grid.scan_runs.count; ++run) {
        found |= has_bits(*reinterpret_cast<const Word*>(first + grid.scan_runs(run)),
                          grid.nonzero_bits);
      }
    }
    // Of a block's lanes in this warp, only the first that found something reports.
    const auto siblings = static_cast<int>(smaller<int64_t>(word.remainder, lane));
    const unsigned earlier =
        __ballot_sync(0xffffffffU, found) >> (lane - siblings) & ((1U << siblings) - 1);
    if (found && earlier == 0) {
      const int64_t number = at.outer * grid.lines + line;
      const unsigned bit = 1U << index % kWarp;
      const unsigned before =
          atomicOr(out.bits + number * words_per_line(grid) + index / kWarp, bit);
      out.count(grid, number, index / kWarp, __popc(bit & ~before));
    }
  }
}

template <class Word, int kCount>
void mark_single_words(Stream stream, const BlockGrid& grid, Marks out) {
  if (grid.is_across()) {
    const Cube places(grid.matrices, words_per_line(grid), grid.lines / kCount);
    launch(one_thread_each(stream, places.count), mark_across<Word, kCount>, grid, places, out);
  } else {
    const Cube places(grid.matrices, grid.lines, words_per_line(grid) * (kWarp / kCount));
    launch(one_thread_each(stream, places.count), mark_along<Word, kCount>, grid, places, out);
  }
}

bool has_vector_sweeps(const BlockGrid& grid) {
  const bool across = grid.is_across();
  uint64_t spans = address_of(grid.data) | (across ? grid.plain_stride : grid.line_stride) |
                   (across ? grid.lines : grid.width) * grid.scan_word_bytes;
  for (int axis = 0; axis <= grid.matrix.outermost; ++axis) {
    spans |= grid.matrix.stride[axis];
  }
  return (across ? grid.line_stride : grid.plain_stride) == grid.scan_word_bytes && spans % 16 == 0;
}

template <class Word>
void mark_words(Stream stream, const BlockGrid& grid, Marks out) {
  if (grid.scan_runs.count > 1 || grid.scan_run_bytes > grid.scan_word_bytes) {
    Executor::zero(stream, out.bits, layout(grid).words * 8);
    const Cube blocks = grid.is_across() ? Cube(grid.matrices, grid.width, grid.lines)
                                         : Cube(grid.matrices, grid.lines, grid.width);
    const Divisor run_words(grid.scan_run_bytes / grid.scan_word_bytes);
    launch(one_thread_each(stream, blocks.count * run_words.value()), mark_blocks<Word>, grid,
           blocks, run_words, out);
  } else if (has_vector_sweeps(grid)) {
    mark_single_words<Word, kPerVector<Word>>(stream, grid, out);
  } else {
    mark_single_words<Word, 1>(stream, grid, out);
  }
}

void mark(Stream stream, const BlockGrid& grid, uint64_t* words, int64_t* counts) {
  with_word(grid.scan_word_bytes, [&](auto word) {
    mark_words<decltype(word)>(stream, grid, {reinterpret_cast<unsigned*>(words), counts});
  });
}

// The place of the set bit that has `rank` others below it.
__device__ int nth_bit(unsigned word, int rank) {
  int place = 0;
  SPARSE_UNROLL
  for (int width = 16; width > 0; width /= 2) {
    const int below = __popc(word >> place & ((1U << width) - 1));
    place += rank >= below ? width : 0;
    rank -= rank >= below ? below : 0;
  }
  return place;
}

// A segment's values are cut into slices of this many words, so that large blocks are shared out.
constexpr int kSliceWords = 2048;

struct FillPlan {
  Cube segments;   // (matrices, lines, segments)
  Divisor slices;  // Of a full segment.
  Divisor entry_words;
  Divisor run_words;
  int64_t share;  // Of a padded matrix.
  int group_size;
};

// The entries of a segment, fillers included. Each lane of a group holds a word of their bits.
class Segment {
 public:
  __device__ Segment(const BlockGrid& grid, const FillTask& task, const FillPlan& plan,
                     const Group& group, int64_t number)
      : at(plan.segments(number)), first_entry(task.starts[number]), group_(group) {
    const int64_t word = at.inner * kWarp + group.lane();
    const auto length =
        static_cast<int>(larger<int64_t>(smaller<int64_t>(grid.width - word * kWarp, kWarp), 0));
    const auto* bits = reinterpret_cast<const unsigned*>(task.bits);
    stored_ =
        length == 0 ? 0 : bits[(at.outer * grid.lines + at.middle) * words_per_line(grid) + word];
    present_ = stored_;
    if (task.is_stored != nullptr) {
      const int64_t per_matrix = grid.lines * plan.segments.inner.value();
      const int64_t matrix_start = task.starts[at.outer * per_matrix];
      const int64_t nse = task.starts[(at.outer + 1) * per_matrix] - matrix_start;
      portable::check_share(plan.share, at.outer, nse);
      const int64_t missing = plan.share - nse;
      const int64_t stored_before = first_entry - matrix_start + group.sum_before(__popc(stored_));
      const int64_t fillers =
          fillers_before(at.middle * grid.width + word * kWarp, stored_before, missing);
      const auto own =
          static_cast<int>(smaller<int64_t>(missing - fillers, length - __popc(stored_)));
      present_ |= own == 0 ? 0 : 0xffffffffU >> (kWarp - 1 - nth_bit(~stored_, own - 1));
      first_entry = group.from_lane(at.outer * plan.share + stored_before + fillers, 0);
    }
    before_ = group.sum_before(__popc(present_));
    entries = group.from_lane(before_ + __popc(present_), group.size() - 1);
  }

  struct Entry {
    int64_t index;
    bool is_stored;
  };

  // All lanes call this together.
  __device__ Entry entry(int rank) const {
    int holder = 0;  // The last lane with at most `rank` entries before it.
    for (int step = group_.size() / 2; step > 0; step /= 2) {
      holder += group_.from_lane(before_, holder + step) <= rank ? step : 0;
    }
    const int bit =
        nth_bit(group_.from_lane(present_, holder), rank - group_.from_lane(before_, holder));
    return {(at.inner * kWarp + holder) * kWarp + bit,
            (group_.from_lane(stored_, holder) >> bit & 1) != 0};
  }

  Cube::Place at;
  int64_t first_entry;
  int entries;

 private:
  const Group& group_;
  unsigned stored_;
  unsigned present_;
  int before_;
};

// A group takes a slice, and its lanes write neighbouring words. With kIsSingle, an entry is one.
template <class Word, bool kIsSingle>
__global__ void fill_segments(const __grid_constant__ BlockGrid grid,
                              const __grid_constant__ FillTask task,
                              const __grid_constant__ FillPlan plan) {
  const Group group(plan.group_size);
  const int64_t words = kIsSingle ? 1 : plan.entry_words.value();
  for (int64_t item = group.index(); item < plan.segments.count * plan.slices.value();
       item += group.count()) {
    const auto [number, slice] = plan.slices.split(item);
    const Segment segment(grid, task, plan, group, number);
    const Cube::Place at = segment.at;
    if (group.lane() == 0 && slice == 0 && at.inner == 0) {
      task.out.offsets.set(at.outer * grid.lines + at.middle, segment.first_entry);
    }
    if (group.lane() == 0 && item == 0) {
      task.out.offsets.set(task.out.all_lines(), task.out.nse);
    }
    const char* line = grid.data + grid.matrix(at.outer) + at.middle * grid.line_stride;
    const int64_t end = smaller(segment.entries * words, (slice + 1) * kSliceWords);
    for (int64_t i = slice * kSliceWords + group.lane(); i - group.lane() < end;
         i += group.size()) {
      const Division word = kIsSingle ? Division{i, 0} : plan.entry_words.split(i);
      const Segment::Entry entry = segment.entry(static_cast<int>(word.quotient));
      if (i >= end) {
        continue;
      }
      const char* from = line + entry.index * grid.plain_stride;
      if constexpr (!kIsSingle) {
        const Division run = plan.run_words.split(word.remainder);
        from += grid.copy_runs(run.quotient) + run.remainder * sizeof(Word);
      }
      reinterpret_cast<Word*>(task.values)[segment.first_entry * words + i] =
          entry.is_stored ? *reinterpret_cast<const Word*>(from) : Word{};
      if (word.remainder == 0) {
        task.out.plain.set(segment.first_entry + word.quotient, entry.index);
      }
      if (word.remainder == 0 && task.is_stored != nullptr) {
        task.is_stored[segment.first_entry + word.quotient] = entry.is_stored;
      }
    }
  }
}

template <class Word>
void fill_words(Stream stream, const BlockGrid& grid, const FillTask& task) {
  const Cube segments(grid.matrices, grid.lines, segments_per_line(grid));
  const int64_t words = grid.entry_bytes() / grid.copy_word_bytes;
  const FillPlan plan{
      segments,
      Divisor(ceil_div(smaller<int64_t>(grid.width, kWarp * kWarp) * words, kSliceWords)),
      Divisor(words),
      Divisor(grid.copy_run_bytes / grid.copy_word_bytes),
      task.out.nse / grid.matrices,
      group_size_for(larger(words_per_line(grid), ceil_div(task.out.nse, segments.count) * words))};
  launch(one_group_each(stream, segments.count * plan.slices.value(), plan.group_size),
         words == 1 ? fill_segments<Word, true> : fill_segments<Word, false>, grid, task, plan);
}

void fill(Stream stream, const BlockGrid& grid, const FillTask& task) {
  with_word(grid.copy_word_bytes,
            [&](auto word) { fill_words<decltype(word)>(stream, grid, task); });
}

}  // namespace

ConversionKernels conversion_kernels() {
  return {.layout = layout, .mark = mark, .fill = fill};
}

}  // namespace sparse_ext::cuda
