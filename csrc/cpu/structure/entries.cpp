#include "core/portable/entries.h"

#include "cpu/kernels.h"
#include "cpu/runtime/executor.h"

namespace sparse_ext::cpu {

void copy_selected(Stream, const LineSelection& task, const char* in, char* out,
                   int64_t entry_bytes) {
  constexpr int64_t kLinesAhead = 8;
  constexpr int64_t kBytesAhead = 512;
  const auto entries_of = [&](int64_t i) {
    return task.lines[i] < 0 ? Range{0, 0} : task.in.checked_line(task.lines[i]);
  };
  parallel_lines(task.out, 1 + static_cast<double>(entry_bytes) / 16, [&](Range lines) {
    for (int64_t i = lines.begin; i < lines.end; ++i) {
      const Range ahead = entries_of(smaller(i + kLinesAhead, lines.end - 1));
      for (int64_t byte = 0; byte < smaller(ahead.size() * entry_bytes, kBytesAhead); byte += 64) {
        prefetch(in, ahead.begin * entry_bytes + byte);
      }
      if (const Range entries = entries_of(i); entries.size() > 0) {
        std::memcpy(out + task.out.offsets[i] * entry_bytes, in + entries.begin * entry_bytes,
                    entries.size() * entry_bytes);
      }
    }
  });
}

EntryKernels entry_kernels() {
  EntryKernels table = portable::entry_kernels<Executor>();
  table.count_combined = count_combined;
  table.combine = combine;
  return table;
}

}  // namespace sparse_ext::cpu
