// Strided to compressed in two passes: one bit per block, then the blocks whose bits are set.
//
// Both passes follow memory. A "sweep" is a run of blocks along the faster axis, and has its own
// words of bits. It is a line, or, for a grid that is_across(), one plain index of every line.
#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <vector>

#include "cpu/kernels.h"
#include "cpu/runtime/parallel.h"
#include "cpu/simd/routines.h"

namespace sparse_ext::cpu {
namespace {

struct Sweeps {
  explicit Sweeps(const BlockGrid& grid)
      : across(grid.is_across()),
        per_matrix(across ? grid.width : grid.lines),
        length(across ? grid.lines : grid.width),
        words(ceil_div(length, 64)),
        stride(across ? grid.plain_stride : grid.line_stride),
        step(across ? grid.line_stride : grid.plain_stride) {}

  bool across;
  int64_t per_matrix;
  int64_t length;
  int64_t words;
  int64_t stride;  // Bytes from sweep to sweep,
  int64_t step;    // and from block to block.
};

uint64_t low_bits(int64_t count) {
  return count >= 64 ? ~uint64_t{0} : (uint64_t{1} << count) - 1;
}

template <class F>
SPARSE_HD void for_each_bit(uint64_t word, const F& f) {
  for (; word != 0; word &= word - 1) {
    f(std::countr_zero(word));
  }
}

MarkLayout layout(const BlockGrid& grid) {
  const Sweeps sweeps(grid);
  return {grid.matrices * sweeps.per_matrix * sweeps.words, 1};
}

bool any_bit(const uint64_t* bits, int64_t begin, int64_t end) {
  uint64_t found = 0;
  for (; begin < end; begin += 64 - begin % 64) {
    found |= bits[begin / 64] >> (begin % 64) & low_bits(end - begin);
  }
  return found != 0;
}

// For blocks that lie side by side: one bit per element, or-ed over the blocks' rows.
void mark_adjacent(const BlockGrid& grid, const char* first, int64_t blocks, uint64_t* bits,
                   Scratch<uint64_t>& scratch) {
  const int64_t element_bytes = smaller<int64_t>(grid.element_bytes, 8);
  const int64_t run = grid.scan_run_bytes / element_bytes;
  const int64_t words = ceil_div(blocks * run, 64);
  uint64_t* elements = run == 1 ? bits : scratch.reserve(words);
  std::fill_n(elements, words, 0);
  for (int64_t row = 0; row < grid.scan_runs.count; ++row) {
    simd::routines().mark_nonzero(first + grid.scan_runs(row), blocks * run, element_bytes,
                                  grid.nonzero_bits, elements);
  }
  const uint64_t mask = low_bits(run);
  const bool crosses_words = 64 % run != 0;
  for (int64_t word = 0; run > 1 && word * 64 < blocks; ++word) {
    uint64_t marks = 0;
    for (int64_t block = smaller(word * 64 + 64, blocks) - 1; block >= word * 64; --block) {
      const auto bit = static_cast<uint64_t>(block * run);
      const bool found = crosses_words ? any_bit(elements, block * run, (block + 1) * run)
                                       : (elements[bit / 64] >> (bit % 64) & mask) != 0;
      marks = marks << 1 | uint64_t{found};
    }
    bits[word] = marks;
  }
}

template <class Word>
void mark_apart(const BlockGrid& grid, const char* first, int64_t blocks, int64_t step,
                uint64_t* bits) {
  std::fill_n(bits, ceil_div(blocks, 64), 0);
  const auto words = static_cast<int64_t>(grid.scan_run_bytes / sizeof(Word));
  for (int64_t run = 0; run < grid.scan_runs.count; ++run) {
    const char* start = first + grid.scan_runs(run);
    for (int64_t block = 0; block < blocks; ++block) {
      bool found = false;
      for (int64_t word = 0; word < words; ++word) {
        found |=
            has_bits(reinterpret_cast<const Word*>(start + block * step)[word], grid.nonzero_bits);
      }
      bits[block / 64] |= uint64_t{found} << (block % 64);
    }
  }
}

// Calls f(matrix, first word, last word) for strips of an across grid's lines.
template <class F>
void for_each_strip(const BlockGrid& grid, const Sweeps& sweeps, int64_t cost, const F& f) {
  constexpr int64_t kMostWords = 16;  // So that the lines being written stay in the L2 cache.
  const int64_t wanted =
      ceil_div(int64_t{2} * threads_for(static_cast<double>(cost)), grid.matrices);
  const int64_t strips = std::clamp(wanted, ceil_div(sweeps.words, kMostWords), sweeps.words);
  parallel_tasks(grid.matrices * strips, static_cast<double>(cost), [&](int64_t task) {
    f(task / strips, part_begin(sweeps.words, strips, task % strips),
      part_begin(sweeps.words, strips, task % strips + 1));
  });
}

void mark(Stream, const BlockGrid& grid, uint64_t* bits, int64_t* counts) {
  const Sweeps sweeps(grid);
  const int64_t all_sweeps = grid.matrices * sweeps.per_matrix;
  // Long sweeps are cut into pieces, so that even a single one is shared among threads.
  constexpr int64_t kPieceBlocks = 1 << 14;
  const Divisor pieces(ceil_div(sweeps.length, kPieceBlocks));
  const Divisor per_matrix(sweeps.per_matrix);
  const int64_t piece_bytes = smaller(sweeps.length, kPieceBlocks) * grid.entry_bytes();
  parallel_ranges(
      all_sweeps * pieces.value(), 8 + piece_bytes / 32, [&](int64_t begin, int64_t end) {
        Scratch<uint64_t> scratch;
        for (int64_t i = begin; i < end; ++i) {
          const auto [sweep, piece] = pieces.split(i);
          const auto [matrix, within] = per_matrix.split(sweep);
          const int64_t block = piece * kPieceBlocks;
          const int64_t blocks = smaller(kPieceBlocks, sweeps.length - block);
          const char* first =
              grid.data + grid.matrix(matrix) + within * sweeps.stride + block * sweeps.step;
          uint64_t* piece_bits = bits + sweep * sweeps.words + block / 64;
          if (sweeps.step == grid.scan_run_bytes) {
            mark_adjacent(grid, first, blocks, piece_bits, scratch);
          } else {
            with_word(grid.scan_word_bytes, [&](auto word) {
              mark_apart<decltype(word)>(grid, first, blocks, sweeps.step, piece_bits);
            });
          }
        }
      });
  if (!sweeps.across) {
    parallel_ranges(all_sweeps, sweeps.words, [&](int64_t begin, int64_t end) {
      simd::routines().count_bits(bits + begin * sweeps.words, end - begin, sweeps.words,
                                  counts + begin);
    });
    return;
  }
  for_each_strip(
      grid, sweeps, 4 * all_sweeps * sweeps.words, [&](int64_t matrix, int64_t begin, int64_t end) {
        simd::routines().count_bit_columns(
            bits + matrix * grid.width * sweeps.words + begin, grid.width, sweeps.words,
            smaller(end * 64, grid.lines) - begin * 64, counts + matrix * grid.lines + begin * 64);
      });
}

// Where a line's entries go. Up to its last filler a padded line is full, so there an entry's place
// is its index; after it, entries follow one another behind all the fillers.
struct LineCursor {
  static constexpr int64_t kUnpadded = INT64_MAX / 2;

  int64_t next;
  int64_t start;  // kUnpadded for a line without fillers.
};

// Writes entries. kBytes is the size of an entry that is one word, and 0 for any other.
template <int64_t kBytes>
class EntryWriter {
 public:
  EntryWriter(const BlockGrid& grid, const FillTask& task)
      : grid_(grid),
        task_(task),
        entry_bytes_(grid.entry_bytes()),
        copy_runs_(simd::routines().copy_runs) {}

  // A line with fillers is first made of nothing else, and its entries then go over them.
  LineCursor begin(int64_t line) const {
    const int64_t start = task_.out.offsets[line];
    const int64_t count = task_.out.offsets[line + 1] - start;
    const int64_t fillers = count - (task_.starts[line + 1] - task_.starts[line]);
    if (fillers == 0) {
      return {start, LineCursor::kUnpadded};
    }
    const IndexArray plain = task_.out.plain;
    for (int64_t index = 0; index < count; ++index) {
      plain.set(start + index, index);
    }
    std::memset(task_.values + start * entry_bytes_, 0, count * entry_bytes_);
    std::fill_n(task_.is_stored + start, count, false);
    return {start + fillers, start};
  }

  SPARSE_HD void write(LineCursor& cursor, int64_t index, const char* block) {
    int64_t entry = cursor.next++;
    if (cursor.start != LineCursor::kUnpadded) {
      entry = smaller(entry, cursor.start + index);
      task_.is_stored[entry] = true;
    }
    task_.out.plain.set(entry, index);
    if constexpr (kBytes > 0) {
      std::memcpy(task_.values + entry * kBytes, block, kBytes);
    } else {
      // A block is fetched while the ones before it are copied.
      Copy& oldest = waiting_[turn_++ % kWaiting];
      copy_runs_(oldest.from, grid_.copy_runs, grid_.copy_run_bytes, oldest.to, block);
      oldest = {block, task_.values + entry * entry_bytes_};
    }
  }

  void finish() const {
    for (const Copy& copy : waiting_) {
      copy_runs_(copy.from, grid_.copy_runs, grid_.copy_run_bytes, copy.to, copy.from);
    }
  }

 private:
  static constexpr size_t kWaiting = 4;

  struct Copy {
    const char* from = nullptr;
    char* to = nullptr;
  };

  const BlockGrid& grid_;
  FillTask task_;
  int64_t entry_bytes_;
  decltype(simd::Routines::copy_runs) copy_runs_;
  std::array<Copy, kBytes == 0 ? kWaiting : 0> waiting_{};
  size_t turn_ = 0;
};

// Asks for the single words that the next sweep will want at the same place, a quarter of a word
// of bits at a time.
template <int64_t kBytes>
SPARSE_HD void prefetch_sweep(const char* blocks, const Sweeps& sweeps, uint64_t next_bits) {
  SPARSE_UNROLL
  for (int64_t bit = 0; kBytes > 0 && bit < 64; bit += 16) {
    prefetch(blocks, (next_bits >> bit & 0xffff) == 0 ? 0 : sweeps.stride + bit * sweeps.step);
  }
}

template <int64_t kBytes>
void fill_along(const BlockGrid& grid, const FillTask& task, int64_t begin, int64_t end) {
  const Sweeps sweeps(grid);
  EntryWriter<kBytes> writer(grid, task);
  const Divisor lines(grid.lines);
  for (int64_t line = begin; line < end; ++line) {
    const auto [matrix, within] = lines.split(line);
    const char* first = grid.data + grid.matrix(matrix) + within * sweeps.stride;
    const uint64_t* bits = task.bits + line * sweeps.words;
    const uint64_t* next_bits = line + 1 < end ? bits + sweeps.words : bits;
    LineCursor cursor = writer.begin(line);
    for (int64_t word = 0; word < sweeps.words; ++word) {
      const char* blocks = first + word * 64 * sweeps.step;
      prefetch_sweep<kBytes>(blocks, sweeps, next_bits[word]);
      for_each_bit(bits[word], [&](int bit) {
        writer.write(cursor, word * 64 + bit, blocks + bit * sweeps.step);
      });
    }
  }
  writer.finish();
}

template <int64_t kBytes>
void fill_across(const BlockGrid& grid, const FillTask& task, int64_t matrix, int64_t begin,
                 int64_t end) {
  const Sweeps sweeps(grid);
  EntryWriter<kBytes> writer(grid, task);
  std::vector<LineCursor> cursors;
  for (int64_t line = begin * 64; line < smaller(end * 64, grid.lines); ++line) {
    cursors.push_back(writer.begin(matrix * grid.lines + line));
  }
  for (int64_t index = 0; index < grid.width; ++index) {
    const char* first = grid.data + grid.matrix(matrix) + index * sweeps.stride;
    const uint64_t* bits = task.bits + (matrix * grid.width + index) * sweeps.words;
    const uint64_t* next_bits = index + 1 < grid.width ? bits + sweeps.words : bits;
    for (int64_t word = begin; word < end; ++word) {
      const char* blocks = first + word * 64 * sweeps.step;
      LineCursor* own = &cursors[(word - begin) * 64];
      prefetch_sweep<kBytes>(blocks, sweeps, next_bits[word]);
      for_each_bit(bits[word],
                   [&](int bit) { writer.write(own[bit], index, blocks + bit * sweeps.step); });
    }
  }
  writer.finish();
}

template <int64_t kBytes>
void fill_entries(const BlockGrid& grid, const FillTask& task) {
  const Sweeps sweeps(grid);
  const int64_t entry_cost = 2 + grid.entry_bytes() / 16;
  const int64_t cost = task.out.nse * entry_cost + layout(grid).words;
  if (sweeps.across) {
    for_each_strip(grid, sweeps, cost, [&](int64_t matrix, int64_t begin, int64_t end) {
      fill_across<kBytes>(grid, task, matrix, begin, end);
    });
    return;
  }
  const int64_t lines = task.out.all_lines();
  parallel_ranges(task.out.nse, ceil_div(cost, task.out.nse), [&](int64_t begin, int64_t end) {
    fill_along<kBytes>(grid, task, first_at_least(task.out.offsets, 0, lines, begin),
                       first_at_least(task.out.offsets, 0, lines, end));
  });
}

void fill(Stream stream, const BlockGrid& grid, const FillTask& task) {
  kernels().patterns.write_offsets(stream, {const_cast<int64_t*>(task.starts)},
                                   layout(grid).segments, task.is_stored != nullptr, task.out);
  if (task.is_stored != nullptr) {
    std::fill_n(task.is_stored, task.out.nse, true);
  }
  switch (grid.copy_runs.count == 1 ? grid.copy_run_bytes : 0) {
    case 1:
      return fill_entries<1>(grid, task);
    case 2:
      return fill_entries<2>(grid, task);
    case 4:
      return fill_entries<4>(grid, task);
    case 8:
      return fill_entries<8>(grid, task);
    default:
      return fill_entries<0>(grid, task);
  }
}

}  // namespace

ConversionKernels conversion_kernels() {
  return {.layout = layout, .mark = mark, .fill = fill};
}

}  // namespace sparse_ext::cpu
