#include "core/portable/keys.h"

#include "cpu/kernels.h"
#include "cpu/runtime/executor.h"

namespace sparse_ext::cpu {

namespace {

// Most keys are positions of single entries, which need none of the general arithmetic.
void write_keys(Stream stream, const Placement& at, const KeyMap& map, int64_t* keys) {
  if ((at.is_coo && at.coo.dims != 2) || at.inner.count != 1 || map.unit.value() != 1 ||
      map.storage.outermost != 0 || map.storage.stride[0] != 1 || at.items() == 0) {
    return portable::write_keys<Executor>(stream, at, map, keys);
  }
  if (at.is_coo) {
    return portable::for_each_coo_entry<Executor, 2>(
        stream, at, [keys](int64_t entry, int64_t position) { keys[entry] = position; });
  }
  Executor::for_each_item(
      stream, at.compressed, Divisor(1), [&](int64_t line) { return at.line(line); },
      [keys, pattern = at.compressed, stride = at.plain_stride](int64_t start, int64_t entry,
                                                                int64_t) {
        keys[entry] = start + pattern.checked_plain(entry) * stride;
      });
}

}  // namespace

KeyKernels key_kernels() {
  KeyKernels table = portable::key_kernels<Executor>();
  table.write_keys = write_keys;
  return table;
}

}  // namespace sparse_ext::cpu
