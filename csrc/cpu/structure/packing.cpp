// Between plain indices and a bitmap.
#include "core/portable/packing.h"

#include <algorithm>

#include "cpu/kernels.h"
#include "cpu/runtime/executor.h"
#include "cpu/simd/routines.h"

namespace sparse_ext::cpu {
namespace {

constexpr int64_t kWordBits = 64;

void write_bitmap(Stream, const Compressed& pattern, uint64_t* bitmap) {
  const int64_t words = words_of_a_line(pattern);
  parallel_ranges(pattern.all_lines(), words * kWordBits / 2, [&](int64_t begin, int64_t end) {
    write_bits(pattern, {begin, end}, Scratch<uint8_t>(words * kWordBits).data(),
               bitmap + begin * words);
  });
}

template <class Index>
void read_line(const Compressed& out, const uint64_t* bits, Range entries, uint16_t* listed) {
  const int64_t words = words_of_a_line(out);
  int64_t entry = entries.begin;
  for (int64_t word = 0; word < words; word += simd::kListedWords) {
    const int64_t count =
        simd::routines().list_bits(bits + word, smaller(simd::kListedWords, words - word), listed);
    if (entry + count <= entries.end) {
      std::transform(listed, listed + count, static_cast<Index*>(out.plain.data) + entry,
                     [first = static_cast<Index>(word * kWordBits)](Index i) { return first + i; });
    }
    entry += count;
  }
  check_marks(out, entry - entries.begin, entries.size(), words > 0 ? bits[words - 1] : 0);
}

void read_bitmap(Stream, const uint64_t* bitmap, const Compressed& out) {
  const int64_t words = words_of_a_line(out);
  parallel_ranges(out.all_lines(), 8 * words + 4, [&](int64_t begin, int64_t end) {
    const Scratch<uint16_t> listed(smaller(words, simd::kListedWords) * kWordBits +
                                   simd::kListSlack);
    check_offsets(out, {begin, end});
    for (int64_t line = begin; line < end; ++line) {
      (out.plain.wide ? read_line<int64_t> : read_line<int32_t>)(out, bitmap + line * words,
                                                                 out.checked_line(line),
                                                                 listed.data());
    }
  });
}

}  // namespace

// Everything is checked on the way, which costs nothing beside the loads.
void write_bits(const Compressed& pattern, Range lines, uint8_t* flags, uint64_t* bits) {
  const auto write_flags = [flags, width = pattern.width](const auto* plain, Range entries) {
    int64_t previous = -1;
#pragma GCC unroll 4
    for (int64_t entry = entries.begin; entry < entries.end; ++entry) {
      const int64_t index = plain[entry];
      if (index <= previous || index >= width) {
        return false;
      }
      flags[previous = index] = 1;
    }
    return true;
  };
  const int64_t words = words_of_a_line(pattern);
  check_offsets(pattern, lines);
  for (int64_t line = lines.begin; line < lines.end; ++line, bits += words) {
    const Range entries{pattern.offsets[line], pattern.offsets[line + 1]};
    std::fill_n(flags, words * kWordBits, 0);
    std::fill_n(bits, words, 0);
    if (!(pattern.plain.wide
              ? write_flags(static_cast<const int64_t*>(pattern.plain.data), entries)
              : write_flags(static_cast<const int32_t*>(pattern.plain.data), entries))) {
      check_lines(pattern, {line, line + 1}, Check::All);  // Words the error.
    }
    simd::routines().mark_nonzero(reinterpret_cast<const char*>(flags), words * kWordBits, 1,
                                  ~uint64_t{0}, bits);
  }
}

const uint16_t* packed_plain(const SpmmTask& task, Range lines, Scratch<uint16_t>& scratch) {
  const Compressed& pattern = task.pattern;
  const Range entries = pattern.checked_entries(lines.begin, lines.end);
  if (task.bitmap == nullptr) {
    if (entries.size() > 0) {
      pattern.checked(
          simd::routines().greatest_short(task.short_plain + entries.begin, entries.size()));
    }
    return task.short_plain;
  }
  const int64_t words = words_of_a_line(pattern);
  uint16_t* plain = scratch.reserve(entries.size() + words * kWordBits + simd::kListSlack);
  for (int64_t line = lines.begin; line < lines.end; ++line) {
    const uint64_t* bits = task.bitmap + line * words;
    const Range own{pattern.offsets[line], pattern.offsets[line + 1]};
    const int64_t marked =
        simd::routines().list_bits(bits, words, plain + (own.begin - entries.begin));
    check_marks(pattern, marked, own.size(), bits[words - 1]);
  }
  return plain - entries.begin;
}

PackingKernels packing_kernels() {
  return {.shorten_plain = portable::shorten_plain<Executor>,
          .widen_plain = portable::widen_plain<Executor>,
          .write_bitmap = write_bitmap,
          .read_bitmap = read_bitmap};
}

}  // namespace sparse_ext::cpu
