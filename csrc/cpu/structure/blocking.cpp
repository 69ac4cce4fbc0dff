// CSR to BSR without a sort: each line of blocks notes its occupied columns in a table.
// O(NSE + blocks log blocks), with a table as wide as the matrix for each thread.
#include <algorithm>
#include <cstring>
#include <vector>

#include "cpu/kernels.h"
#include "cpu/runtime/parallel.h"

namespace sparse_ext::cpu {
namespace {

class BlockColumns {
 public:
  explicit BlockColumns(const BlockingTask& task)
      : in_(task.in),
        block_lines_(task.block_lines),
        block_width_(task.block_width),
        last_seen_(task.out.width, -1),
        found_(task.out.width + 1) {}

  // Lists the occupied columns of a line of blocks, in no order, and returns their number.
  int64_t find(int64_t block_line) {
    const IndexArray plain = in_.plain;
    const Divisor block_width = block_width_;
    int64_t* last_seen = last_seen_.data();
    int64_t* found = found_.data();
    int64_t count = 0;
    const int64_t end = in_.offsets[(block_line + 1) * block_lines_];
    for (int64_t entry = in_.offsets[block_line * block_lines_]; entry < end; ++entry) {
      const int64_t column = block_width.divide(plain[entry]);
      if (last_seen[column] != block_line) {
        last_seen[column] = block_line;
        found[count++] = column;
      }
    }
    return count;
  }

  int64_t* found() const { return found_.data(); }

 private:
  Compressed in_;
  int64_t block_lines_;
  Divisor block_width_;
  std::vector<int64_t> last_seen_;
  Scratch<int64_t> found_;
};

// Calls visit(columns, begin, end) over the lines of blocks, split by NSE.
template <class Visit>
void for_block_lines(const BlockingTask& task, const Visit& visit) {
  const int64_t lines = task.out.all_lines();
  const int threads = threads_for(2.0 * static_cast<double>(task.in.nse + lines));
  const auto boundary = [&](int thread) {
    const int64_t entry = part_begin(task.in.nse, threads, thread);
    return thread == threads
               ? lines
               : first_at_least(task.in.offsets, 0, task.in.all_lines(), entry) / task.block_lines;
  };
  on_threads(threads, [&](int thread) {
    BlockColumns columns(task);
    visit(columns, boundary(thread), boundary(thread + 1));
  });
}

template <class Word>
void fill_lines(const BlockingTask task, BlockColumns& columns, int64_t begin, int64_t end) {
  const Divisor block_width(task.block_width);
  const int64_t area = task.block_lines * task.block_width;
  const Scratch<int64_t> table(task.out.width);
  int64_t* origin = table.data();  // Where a block's first row would have plain index 0.
  for (int64_t block_line = begin; block_line < end; ++block_line) {
    const int64_t first = task.out.offsets[block_line];
    const int64_t count = columns.find(block_line);
    if (count == 0) {
      continue;
    }
    std::sort(columns.found(), columns.found() + count);
    for (int64_t i = 0; i < count; ++i) {
      const int64_t column = columns.found()[i];
      task.out.plain.set(first + i, column);
      origin[column] = (first + i) * area - column * task.block_width;
    }
    std::memset(task.out_values + first * area * sizeof(Word), 0, count * area * sizeof(Word));
    for (int64_t row = 0; row < task.block_lines; ++row) {
      const int64_t line = block_line * task.block_lines + row;
      Word* out = reinterpret_cast<Word*>(task.out_values) + row * task.block_width;
      const int64_t stop = task.in.offsets[line + 1];
      for (int64_t entry = task.in.offsets[line]; entry < stop; ++entry) {
        const int64_t index = task.in.plain[entry];
        std::memcpy(out + (origin[block_width.divide(index)] + index),
                    task.values + entry * sizeof(Word), sizeof(Word));
      }
    }
  }
}

}  // namespace

void count_blocks(Stream, const BlockingTask& task, int64_t* counts) {
  for_block_lines(task, [&](BlockColumns& columns, int64_t begin, int64_t end) {
    for (int64_t block_line = begin; block_line < end; ++block_line) {
      counts[block_line] = columns.find(block_line);
    }
  });
}

void fill_blocks(Stream, const BlockingTask& task) {
  for_block_lines(task, [&](BlockColumns& columns, int64_t begin, int64_t end) {
    with_word(task.element_bytes,
              [&](auto word) { fill_lines<decltype(word)>(task, columns, begin, end); });
  });
}

}  // namespace sparse_ext::cpu
