// The arguments of the larger kernels. Nothing here owns memory.
#pragma once

#include <functional>

#include "core/pattern.h"
#include "core/scalars.h"

namespace sparse_ext {

using Stream = void*;

// A pattern's two arrays in pieces, each of which has a checksum.
struct ChecksumTask {
  struct Bytes {
    const unsigned char* data = nullptr;  // Aligned to 8.
    int64_t count = 0;
  };

  static constexpr int64_t kPieceBytes = 1024;

  static int64_t pieces_of(const Bytes& array) { return ceil_div(array.count, kPieceBytes); }
  int64_t pieces() const { return pieces_of(offsets) + pieces_of(plain); }

  Bytes offsets;
  Bytes plain;
  uint64_t* sums = nullptr;
  bool compares = false;
};

// A strided tensor seen as matrices of blocks. Strides and offsets are in bytes.
struct BlockGrid {
  const char* data = nullptr;
  int64_t matrices = 0;
  int64_t lines = 0;
  int64_t width = 0;
  IndexMap matrix;
  int64_t line_stride = 0;
  int64_t plain_stride = 0;
  int64_t element_bytes = 0;
  uint64_t nonzero_bits = 0;  // Those that make an element != 0, repeated to fill 8 bytes.

  // A block as contiguous runs, in memory's order (to test it) and in the result's (to copy it).
  IndexMap scan_runs;
  int64_t scan_run_bytes = 0;
  int scan_word_bytes = 1;  // Divides every run's address and length.
  IndexMap copy_runs;
  int64_t copy_run_bytes = 0;
  int copy_word_bytes = 1;

  SPARSE_HD int64_t entry_bytes() const { return copy_runs.count * copy_run_bytes; }

  // Whether memory runs from line to line faster than along a line.
  SPARSE_HD bool is_across() const {
    return lines > 1 && (width == 1 || (line_stride != 0 && line_stride < plain_stride));
  }
};

// How a device's conversion kernels lay out one bit per block, and count them.
struct MarkLayout {
  int64_t words = 0;     // 8-byte words of bits.
  int64_t segments = 1;  // Counts per line.
};

struct FillTask {
  const uint64_t* bits = nullptr;
  const int64_t* starts = nullptr;  // The entries before each segment, without padding.
  Compressed out;
  char* values = nullptr;
  bool* is_stored = nullptr;  // Per entry, false for a filler. Null without padding.
};

// key = storage(position) / unit, where positions come from a Placement.
struct KeyMap {
  IndexMap storage;
  Divisor unit;
};

// Sorted keys. Those with the same key / units_per_entry make one entry.
struct SortedKeys {
  int64_t* keys = nullptr;
  int64_t count = 0;
  Divisor units_per_entry;
  // With `merge` false, each key is an entry of its own, and the next two are null.
  bool merge = false;
  int64_t* entries_before = nullptr;  // Per chunk of keys, and one more.
  int64_t* entry_before = nullptr;    // Per chunk: the entry of the key before it, or -1.
};

// Where a pattern's indices go: compressed.plain, or the rows of an int64 (dims, nse) array.
struct PatternOutput {
  bool is_coo = false;
  Compressed compressed;
  int64_t* coo = nullptr;
  int64_t nse = 0;
  int dims = 0;
  Divisor size[kMaxCooDims];  // Compressed: size[0] is the width.
};

// Pairs (source[i], target[i]) of rows of `row_bytes`. A null map stands for 0, 1, 2, ...
struct MoveTask {
  const char* in = nullptr;
  char* out = nullptr;
  const int64_t* source = nullptr;  // A negative source is skipped.
  const int64_t* target = nullptr;  // Never falls.
  int64_t count = 0;
  int64_t sources = 0;
  int64_t targets = 0;
  int64_t row_bytes = 0;
  Element element = Element::Opaque;
  bool leaves_gaps = true;  // Whether a target may get nothing, and so needs zeroing.
};

// Rows of values, each for the place that its key names. Keys never fall, and of equal ones only
// the last counts. Positions are in bytes.
struct KeyedRows {
  const int64_t* keys = nullptr;
  int64_t count = 0;
  IndexMap place;  // Of a key.
  IndexMap inner;  // Of a word within its row.
};

// A batch of strided matrices. Strides are in elements.
struct Matrices {
  void* data = nullptr;
  IndexMap start;  // Of each matrix. Those that are broadcast share one.
  int64_t row_stride = 0;
  int64_t column_stride = 0;
};

// What a product must check of the indices that it reads.
enum class Check {
  None,    // They were checked in this call, or nobody else can reach them.
  Bounds,  // They were valid, and can only have changed behind their version counter.
  // Likewise, but someone may well write to them. Bounds are enough for a kernel that takes a
  // line's entries in any order, and another checks all. Only on a GPU.
  AllIfOrderMatters,
  All,
};

// Gives each of a pattern's matrices, an expert, its own run of the strided operands' tokens. The
// matrices are the batch's innermost axis. The tokens after the last run belong to no expert, and
// are one more run.
struct ExpertTokens {
  const int64_t* bounds = nullptr;  // matrices + 2, which never fall. Null if all share the tokens.

  SPARSE_HD explicit operator bool() const { return bounds != nullptr; }
  SPARSE_HD Range operator[](int64_t expert) const { return {bounds[expert], bounds[expert + 1]}; }
};

// out[b] = scale * (A[matrix(b)] @ dense[b]) + bias, where A is a stacked BSR matrix with
// values[b].
struct SpmmTask {
  Element element = Element::Float;
  Compressed pattern;
  bool has_sorted_lines = true;  // Or else a line's indices come in any order, and may repeat.
  Check check = Check::None;
  int64_t longest_line = 0;  // A bound on its entries.
  int64_t block_rows = 1;
  int64_t block_columns = 1;
  IndexMap matrix;  // Its count is the batch's.
  Matrices values;  // All blocks, together without gaps. The strides are a block's.
  // Entry e has block number order[e]; null for e. As wide as the pattern's arrays.
  IndexArray order;
  Matrices dense;
  Matrices out;
  int64_t columns = 0;
  Constant scale;
  bool allows_tf32 = false;
  const void* bias = nullptr;  // One for each row of each of the pattern's matrices, or null.
  ExpertTokens experts;        // Of the columns. Those of no matrix get zeros.
  // Whether the pattern has no plain indices, and one of the last two members stands in for them.
  // That was valid, but needs its bounds checked. Only for a device that `reads_packed`.
  bool is_packed = false;

  // What the SpmmPlan asked for. They may be null, and never change the result's bits.
  const uint16_t* short_plain = nullptr;  // The plain indices, all within the width.
  const uint64_t* bitmap = nullptr;       // For each line, a bit for each place.
};

// How a device will compute an SpmmTask, and what it would like to be given for that.
struct SpmmPlan {
  int method = 0;              // In the device's own numbering.
  const char* name = "";       // For torch.profiler.
  bool may_cut_lines = false;  // A closer bound on the longest line may then spare a launch.
  bool reads_short_plain = false;
  bool reads_bitmap = false;
  bool reads_packed = false;
};

SPARSE_HD bool fits_short_plain(const SpmmTask& task) {
  return task.order.data == nullptr && task.block_rows * task.block_columns == 1 &&
         task.pattern.width <= UINT16_MAX + 1;
}

// out = scale * (x @ y_transposed^T) at the blocks of a stacked BSR pattern, or fill. The batch
// runs through the pattern's matrices `copies` times, and `out` has all values for each time.
struct SddmmTask {
  Element element = Element::Float;
  Compressed pattern;
  Check check = Check::None;  // At most Bounds.
  int64_t copies = 1;
  int64_t block_rows = 1;
  int64_t block_columns = 1;
  Matrices x;
  Matrices y_transposed;
  int64_t depth = 0;
  ExpertTokens experts;  // Of the depth. Not with `keep`.
  Constant scale;
  Constant fill;
  bool allows_tf32 = false;
  const bool* keep = nullptr;  // Shaped like out: false selects fill. Null keeps all.
  void* out = nullptr;
};

enum class RowOperation {
  Softmax,          // of a
  SoftmaxBackward,  // b * (a - sum(a * b))
  Sum,              // sum(a), at every place
};

// Values are contiguous (nse, outer, reduced, inner). A row is one line's entries and `reduced`.
struct RowTask {
  RowOperation operation = RowOperation::Softmax;
  Element element = Element::Float;
  Compressed pattern;  // Plain indices are not read.
  int64_t outer = 1;
  int64_t reduced = 1;
  int64_t inner = 1;
  const void* a = nullptr;
  const void* b = nullptr;
  void* out = nullptr;
};

// The same entries by the other axis. `out` has the input's lines and width swapped.
struct TransposeTask {
  Compressed in;
  Compressed out;
  int64_t* order = nullptr;      // The input's entry for each of the output's. May be null.
  const char* values = nullptr;  // These may be null too.
  char* out_values = nullptr;
  int64_t entry_bytes = 0;  // A word size.
};

// Triplets of one matrix to a compressed layout. Repeats add up as in a MoveTask.
struct AssemblyTask {
  struct Arrays {
    IndexArray plain;
    void* values;
  };

  Element element = Element::Float;
  Coordinates coo;
  int line_dim = 0;
  const void* values = nullptr;
  IndexArray offsets;
  std::function<Arrays(int64_t nse)> allocate;
};

// Gathers the entries of a compressed matrix of single elements into blocks.
struct BlockingTask {
  Compressed in;
  Compressed out;
  int64_t block_lines = 1;
  int64_t block_width = 1;
  const char* values = nullptr;
  char* out_values = nullptr;
  int64_t element_bytes = 0;  // A word size.
};

}  // namespace sparse_ext
