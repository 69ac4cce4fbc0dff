// Strided to compressed: one bit per block, in 32-bit words along each line, whatever the order of
// memory. A segment is a warp's worth of words.
#include "cuda/executor.cuh"
#include "cuda/group.cuh"
#include "cuda/kernels.h"

namespace sparse_ext::cuda {
namespace {

SPARSE_HD int64_t words_per_line(const BlockGrid& grid) {
  return (grid.width + kWarp - 1) / kWarp;
}

MarkLayout layout(const BlockGrid& grid) {
  return {ceil_div(grid.matrices * grid.lines * words_per_line(grid), 2),
          ceil_div(words_per_line(grid), kWarp)};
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

// Blocks of one word, along memory. A lane loads kCount of them, and 32 / kCount lanes make a word
// of bits. `places` is (matrices, lines, lanes).
template <class Word, int kCount>
__global__ void mark_along(const __grid_constant__ BlockGrid grid, Cube places, unsigned* bits) {
  const Group group(kWarp / kCount);
  for (int64_t i = thread_index(); i < places.count; i += thread_count()) {
    const Cube::Place at = places(i);
    unsigned marks = 0;
    if (at.inner * kCount < grid.width) {
      const auto pack = *reinterpret_cast<const Pack<Word, kCount>*>(
          grid.data + grid.matrix(at.outer) + at.middle * grid.line_stride +
          at.inner * kCount * grid.plain_stride);
      SPARSE_UNROLL
      for (int k = 0; k < kCount; ++k) {
        marks |= has_bits(pack.at[k], grid.nonzero_bits) ? 1U << k : 0;
      }
    }
    marks = kCount == 1 ? __ballot_sync(0xffffffffU, marks != 0 ? 1 : 0)
                        : group.reduce(marks << group.lane() * kCount,
                                       [](unsigned a, unsigned b) { return a | b; });
    if (group.lane() == 0) {
      bits[i / (kWarp / kCount)] = marks;
    }
  }
}

// Blocks of one word, across memory. A thread makes one word of bits for each of kCount lines.
// `places` is (matrices, words, lines / kCount).
template <class Word, int kCount>
__global__ void mark_across(const __grid_constant__ BlockGrid grid, Cube places, unsigned* bits) {
  for (int64_t i = thread_index(); i < places.count; i += thread_count()) {
    const Cube::Place at = places(i);
    const char* first = grid.data + grid.matrix(at.outer) + at.inner * kCount * grid.line_stride +
                        at.middle * kWarp * grid.plain_stride;
    const auto length = static_cast<int>(smaller<int64_t>(kWarp, grid.width - at.middle * kWarp));
    unsigned marks[kCount] = {};
#pragma unroll 4
    for (int bit = 0; bit < length; ++bit) {
      const auto pack =
          *reinterpret_cast<const Pack<Word, kCount>*>(first + bit * grid.plain_stride);
      SPARSE_UNROLL
      for (int k = 0; k < kCount; ++k) {
        marks[k] |= has_bits(pack.at[k], grid.nonzero_bits) ? 1U << bit : 0;
      }
    }
    SPARSE_UNROLL
    for (int k = 0; k < kCount; ++k) {
      bits[(at.outer * grid.lines + at.inner * kCount + k) * words_per_line(grid) + at.middle] =
          marks[k];
    }
  }
}

// Larger blocks. A thread looks at the same word of each run, so a warp reads along memory.
// `blocks` is (matrices, slower axis, faster axis), and the bits start as zeros.
template <class Word>
__global__ void mark_blocks(const __grid_constant__ BlockGrid grid, Cube blocks, Divisor run_words,
                            unsigned* bits) {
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
      atomicOr(bits + (at.outer * grid.lines + line) * words_per_line(grid) + index / kWarp,
               1U << index % kWarp);
    }
  }
}

template <class Word, int kCount>
void mark_single_words(Stream stream, const BlockGrid& grid, unsigned* bits) {
  if (grid.is_across()) {
    const Cube places(grid.matrices, words_per_line(grid), grid.lines / kCount);
    launch(one_thread_each(stream, places.count), mark_across<Word, kCount>, grid, places, bits);
  } else {
    const Cube places(grid.matrices, grid.lines, words_per_line(grid) * (kWarp / kCount));
    launch(one_thread_each(stream, places.count), mark_along<Word, kCount>, grid, places, bits);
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
void mark_words(Stream stream, const BlockGrid& grid, unsigned* bits) {
  if (grid.scan_runs.count > 1 || grid.scan_run_bytes > grid.scan_word_bytes) {
    Executor::zero(stream, bits, layout(grid).words * 8);
    const Cube blocks = grid.is_across() ? Cube(grid.matrices, grid.width, grid.lines)
                                         : Cube(grid.matrices, grid.lines, grid.width);
    const Divisor run_words(grid.scan_run_bytes / grid.scan_word_bytes);
    launch(one_thread_each(stream, blocks.count * run_words.value()), mark_blocks<Word>, grid,
           blocks, run_words, bits);
  } else if (has_vector_sweeps(grid)) {
    mark_single_words<Word, kPerVector<Word>>(stream, grid, bits);
  } else {
    mark_single_words<Word, 1>(stream, grid, bits);
  }
}

__global__ void count_segments(const unsigned* bits, int64_t words, Divisor per_line,
                               int64_t segments, int group_size, int64_t* counts) {
  const Group group(group_size);
  for (int64_t segment = group.index(); segment < segments; segment += group.count()) {
    const Division at = per_line.split(segment);
    const int64_t word = at.remainder * kWarp + group.lane();
    const int count = group.sum(word < words ? __popc(bits[at.quotient * words + word]) : 0);
    if (group.lane() == 0) {
      counts[segment] = count;
    }
  }
}

void mark(Stream stream, const BlockGrid& grid, uint64_t* words, int64_t* counts) {
  auto* bits = reinterpret_cast<unsigned*>(words);
  with_word(grid.scan_word_bytes,
            [&](auto word) { mark_words<decltype(word)>(stream, grid, bits); });
  const Divisor per_line(layout(grid).segments);
  const int64_t segments = grid.matrices * grid.lines * per_line.value();
  const int group_size = group_size_for(words_per_line(grid));
  launch(one_group_each(stream, segments, group_size), count_segments, bits, words_per_line(grid),
         per_line, segments, group_size, counts);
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

// A group takes a segment. Its lanes each hold a word, and then write neighbouring entries.
// With kCopies, an entry is one Word and is copied here. `segments` is (matrices, lines, segments).
template <class Word, bool kCopies>
__global__ void fill_segments(const __grid_constant__ BlockGrid grid,
                              const __grid_constant__ FillTask task, Cube segments, int64_t share,
                              int group_size) {
  const Group group(group_size);
  const int64_t per_matrix = grid.lines * segments.inner.value();
  for (int64_t segment = group.index(); segment < segments.count; segment += group.count()) {
    const Cube::Place at = segments(segment);
    const int64_t word = at.inner * kWarp + group.lane();
    const auto length =
        static_cast<int>(larger<int64_t>(smaller<int64_t>(grid.width - word * kWarp, kWarp), 0));
    const unsigned stored =
        length == 0
            ? 0
            : reinterpret_cast<const unsigned*>(
                  task.bits)[(at.outer * grid.lines + at.middle) * words_per_line(grid) + word];
    unsigned present = stored;
    int64_t first_entry = task.starts[segment];
    if (task.is_stored != nullptr) {
      const int64_t matrix_start = task.starts[at.outer * per_matrix];
      const int64_t missing = share - (task.starts[(at.outer + 1) * per_matrix] - matrix_start);
      const int64_t stored_before = first_entry - matrix_start + group.sum_before(__popc(stored));
      const int64_t fillers =
          fillers_before(at.middle * grid.width + word * kWarp, stored_before, missing);
      const auto own =
          static_cast<int>(smaller<int64_t>(missing - fillers, length - __popc(stored)));
      present |= own == 0 ? 0 : 0xffffffffU >> (kWarp - 1 - nth_bit(~stored, own - 1));
      first_entry = group.from_lane(at.outer * share + stored_before + fillers, 0);
    }
    const int before = group.sum_before(__popc(present));
    const int total = group.from_lane(before + __popc(present), group.size() - 1);
    const char* line = grid.data + grid.matrix(at.outer) + at.middle * grid.line_stride;
    for (int i = group.lane(); i - group.lane() < total; i += group.size()) {
      int holder = 0;  // The last lane with at most i entries before it.
      for (int step = group.size() / 2; step > 0; step /= 2) {
        holder += group.from_lane(before, holder + step) <= i ? step : 0;
      }
      const int bit =
          nth_bit(group.from_lane(present, holder), i - group.from_lane(before, holder));
      const bool is_stored = (group.from_lane(stored, holder) >> bit & 1) != 0;
      if (i < total) {
        const int64_t index = (at.inner * kWarp + holder) * kWarp + bit;
        task.out.plain.set(first_entry + i, index);
        if (task.is_stored != nullptr) {
          task.is_stored[first_entry + i] = is_stored;
        }
        if constexpr (kCopies) {
          reinterpret_cast<Word*>(task.values)[first_entry + i] =
              is_stored ? *reinterpret_cast<const Word*>(line + index * grid.plain_stride) : Word{};
        }
      }
    }
  }
}

template <class Word>
void fill_words(Stream stream, const BlockGrid& grid, const FillTask& task) {
  const Cube segments(grid.matrices, grid.lines, layout(grid).segments);
  const int64_t words = grid.entry_bytes() / grid.copy_word_bytes;
  const int group_size =
      group_size_for(larger(words_per_line(grid), task.out.nse / segments.count));
  launch(one_group_each(stream, segments.count, group_size),
         words == 1 ? fill_segments<Word, true> : fill_segments<uint8_t, false>, grid, task,
         segments, task.out.nse / grid.matrices, group_size);
  if (words == 1) {
    return;
  }
  const Divisor lines(grid.lines);
  const Divisor run_words(grid.copy_run_bytes / grid.copy_word_bytes);
  const IndexMap matrix = grid.matrix;
  const IndexMap runs = grid.copy_runs;
  const char* data = grid.data;
  const int64_t line_stride = grid.line_stride;
  const int64_t plain_stride = grid.plain_stride;
  Executor::for_each_item(
      stream, task.out, Divisor(words),
      SPARSE_LAMBDA(int64_t line) {
        const Division at = lines.split(line);
        return data + matrix(at.quotient) + at.remainder * line_stride;
      },
      SPARSE_LAMBDA(const char* line, int64_t entry, int64_t word) {
        const Division at = run_words.split(word);
        const auto* run = reinterpret_cast<const Word*>(
            line + task.out.plain[entry] * plain_stride + runs(at.quotient));
        reinterpret_cast<Word*>(task.values)[entry * words + word] =
            task.is_stored == nullptr || task.is_stored[entry] ? run[at.remainder] : Word{};
      });
}

void fill(Stream stream, const BlockGrid& grid, const FillTask& task) {
  with_word(grid.copy_word_bytes,
            [&](auto word) { fill_words<decltype(word)>(stream, grid, task); });
}

}  // namespace

ConversionKernels conversion_kernels() {
  return {layout, mark, fill};
}

}  // namespace sparse_ext::cuda
