#include "native/padding.h"

#include <ATen/Parallel.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/view_as_real.h>

#include "common/value_rows.h"
#include "native/entries.h"
#include "ops/allocator.h"
#include "ops/device.h"
#include "ops/operands.h"

namespace sparse_ext {
namespace {

constexpr int64_t kEntriesForAThread = 1 << 15;

// The values as integers of the same bits, which works for every dtype.
class ValueBits {
 public:
  explicit ValueBits(const Tensor& values) : values_(resolved(values).contiguous()) {
    const ScalarType dtype = c10::toRealValueType(values.scalar_type());
    const bool has_minus_zero = dtype == at::kDouble || dtype == at::kFloat || dtype == at::kHalf ||
                                dtype == at::kBFloat16 || dtype == at::kFloat8_e4m3fn ||
                                dtype == at::kFloat8_e5m2;
    bytes_ = static_cast<int64_t>(c10::elementSize(dtype));
    mark_ = has_minus_zero ? INT64_MIN >> (64 - 8 * bytes_) : 0;
  }

  bool can_be_marked() const { return mark_ != 0; }
  int64_t mark() const { return mark_; }
  // The first number of each entry.
  Tensor firsts() const { return rows().select(1, 0); }
  Tensor are_marked() const { return firsts().eq(mark_); }
  Tensor are_zero() const { return rows().bitwise_and(~mark_).eq(0).all(1); }

  // On the CPU. Calls f(numbers, how many each entry has, the mark).
  template <class F>
  void with_numbers(const F& f) const {
    const auto call = [&](auto word) {
      using Word = decltype(word);
      const auto each = static_cast<int64_t>(values_.nbytes()) / bytes_ / values_.size(0);
      f(data_of<Word>(values_), each, static_cast<Word>(mark_));
    };
    bytes_ == 8   ? call(uint64_t{})
    : bytes_ == 4 ? call(uint32_t{})
    : bytes_ == 2 ? call(uint16_t{})
                  : call(uint8_t{});
  }

 private:
  Tensor rows() const {
    const Tensor plain = values_.tensor_data();
    const Tensor real = plain.is_complex() ? at::view_as_real(plain) : plain;
    return real
        .view(bytes_ == 8   ? at::kLong
              : bytes_ == 4 ? at::kInt
              : bytes_ == 2 ? at::kShort
                            : at::kChar)
        .view({values_.size(0), -1});
  }

  Tensor values_;
  int64_t bytes_;  // Of a real number.
  int64_t mark_;
};

// Of a torch tensor that has entries.
int64_t nse_of_each(const Sparse& input) {
  return input.values.size(0) / concrete(input.format.matrices());
}

// Whether each entry is in its matrix's leading run, in O(NSE).
Tensor in_leading_runs(const Sparse& input) {
  const SymFormat& format = input.format;
  SymDimVector strides = joined(SymDimVector(format.batch_dim(), 0), {format.width(), 1});
  if (format.is_column_major()) {
    std::swap(strides.back(), strides[format.batch_dim()]);
  }
  const Tensor positions = entry_positions(input, strides).view({-1, nse_of_each(input)});
  return positions.eq(multiples_of(1, nse_of_each(input), positions)).flatten();
}

// On the CPU: how many entries a matrix's leading run has. Any indices are safe.
int64_t length_of_leading_run(const Sparse& input, IndexArray offsets, IndexArray plain,
                              int64_t matrix) {
  const int64_t lines = concrete(input.format.lines());
  const int64_t width = concrete(input.format.width());
  const int64_t nse = nse_of_each(input);
  const int64_t first = matrix * nse;
  int64_t length = 0;
  for (int64_t line = matrix * lines; line < (matrix + 1) * lines; ++line) {
    // The indices rise, so those that equal their place come first.
    int64_t low = 0;
    const int64_t end = std::clamp(offsets[line + 1], first, first + nse);
    int64_t high = std::min(end - first - length, width);
    while (low < high) {
      const int64_t middle = (low + high) / 2;
      plain[first + length + middle] == middle ? low = middle + 1 : high = middle;
    }
    length += low;
    if (low < width) {
      break;
    }
  }
  return length;
}

// What is in the leading runs.
struct LeadingZeros {
  // The entries that are all zero, and perhaps marked. Undefined if there is no zero.
  Tensor flags;
  int64_t zeros = 0;
  int64_t flagged = 0;
  int64_t most_flagged = 0;  // In one matrix.
};

// On the CPU, in the time of the runs. Only zeros for which `allowed` is true, or else that are
// marked, are flagged.
LeadingZeros scan_leading_runs(const Sparse& input, const ValueBits& bits,
                               const Tensor& allowed = {}) {
  const std::array arrays{contiguous(input.indices[0]), contiguous(input.indices[1])};
  const int64_t nse = nse_of_each(input);
  LeadingZeros found;
  std::mutex mutex;
  bits.with_numbers([&]<class Word>(const Word* numbers, int64_t each, Word mark) {
    const auto is_zero = [=](int64_t entry) {
      const auto is_clear = [=](Word number) { return (number | mark) == mark; };
      return each == 1
                 ? is_clear(numbers[entry])
                 : std::all_of(numbers + entry * each, numbers + (entry + 1) * each, is_clear);
    };
    std::vector<Range> runs;
    for (int64_t matrix = 0; matrix < input.values.size(0) / nse; ++matrix) {
      Range run{matrix * nse, matrix * nse + length_of_leading_run(input, index_array(arrays[0]),
                                                                   index_array(arrays[1]), matrix)};
      for (; run.size() > 0 && !is_zero(run.begin); ++run.begin) {
      }
      if (run.size() > 0) {
        runs.push_back(run);
      }
    }
    if (runs.empty()) {
      return;
    }
    found.flags = empty_on_cpu({input.values.size(0)}, at::kBool);
    std::memset(found.flags.mutable_data_ptr(), 0, found.flags.nbytes());
    const auto flag = [&, flags = data_of<uint8_t>(found.flags),
                       may = data_of<uint8_t>(allowed)](Range run) {
      int64_t zeros = 0;
      int64_t flagged = 0;
      for (int64_t entry = run.begin; entry < run.end; ++entry) {
        const int zero = is_zero(entry) ? 1 : 0;
        const int own = zero & (may != nullptr ? may[entry] : int{numbers[entry * each] == mark});
        flags[entry] = static_cast<uint8_t>(own);
        zeros += zero;
        flagged += own;
      }
      const std::lock_guard lock(mutex);
      found.zeros += zeros;
      found.flagged += flagged;
      found.most_flagged = std::max(found.most_flagged, flagged);
    };
    at::parallel_for(0, std::ssize(runs), ceil_div(kEntriesForAThread, nse),
                     [&](int64_t begin, int64_t end) {
                       std::for_each(runs.begin() + begin, runs.begin() + end, flag);
                     });
  });
  return found;
}

// On the CPU.
int64_t count_marks(const ValueBits& bits, int64_t entries) {
  std::atomic<int64_t> count = 0;
  bits.with_numbers([&]<class Word>(const Word* numbers, int64_t each, Word mark) {
    at::parallel_for(0, entries, kEntriesForAThread, [&](int64_t begin, int64_t end) {
      int64_t own = 0;
      for (int64_t entry = begin; entry < end; ++entry) {
        own += numbers[entry * each] == mark ? 1 : 0;
      }
      count += own;
    });
  });
  return count;
}

// What a tensor shows of its zeros. All parts are undefined if the host knows that it has none.
struct Evidence {
  Tensor flags;
  OptionalInt entries;
  Tensor has_zeros;         // In the leading runs.
  Tensor marks_are_whole;   // There are some, and no -0 elsewhere.
  Tensor marks_are_uneven;  // Some matrices have more than others, as in an uneven batch.
};

Evidence evidence_on_host(const Sparse& input, const ValueBits& bits) {
  const int64_t nse = input.values.size(0);
  const LeadingZeros found = scan_leading_runs(input, bits);
  if (found.zeros == 0) {
    return {};
  }
  const auto as_tensor = [&](bool truth) { return found.flags.new_full({}, truth); };
  const bool are_whole =
      bits.can_be_marked() && found.flagged > 0 && count_marks(bits, nse) == found.flagged;
  return {found.flagged > 0 ? found.flags : Tensor(), nse - found.flagged, as_tensor(true),
          as_tensor(are_whole),
          as_tensor(found.most_flagged * (nse / nse_of_each(input)) != found.flagged)};
}

Evidence evidence_on_device(const Sparse& input, const ValueBits& bits) {
  const Tensor zeros = in_leading_runs(input) & bits.are_zero();
  const Tensor minus_zeros = bits.are_marked();
  const Tensor marks = minus_zeros & zeros;
  const Tensor counts = marks.view({-1, nse_of_each(input)}).sum(1);
  return {marks, std::nullopt, zeros.any(), marks.any() & minus_zeros.eq(marks).all(),
          counts.ne(counts[0]).any()};
}

bool has_zeros_to_judge(const Sparse& input) {
  return input.values.numel() > 0 && input.format.numel() != 0 && !input.values.is_meta();
}

}  // namespace

Padding find_padding(const Sparse& input, Origin origin, const Padding& known) {
  if (!has_zeros_to_judge(input) || (origin == Origin::Ours && !known.flags.defined())) {
    return {.doubt = known.doubt};
  }
  const at::NoGradGuard constants;
  const ValueBits bits(input.values);
  const bool is_on_host = !is_asynchronous(input.values.device());
  if (origin == Origin::Ours) {  // A write that no counter sees may have made data of padding.
    if (!is_on_host) {
      return {known.flags & bits.are_zero(), known.entries, known.doubt};
    }
    const LeadingZeros found = scan_leading_runs(input, bits, known.flags);
    return {found.flagged > 0 ? found.flags : Tensor(), input.values.size(0) - found.flagged,
            known.doubt};
  }
  const Evidence seen =
      is_on_host ? evidence_on_host(input, bits) : evidence_on_device(input, bits);
  if (!seen.has_zeros.defined()) {
    return {.doubt = known.doubt};
  }
  // The host reads for free.
  const auto is_false = [&](const Tensor& truth) {
    return is_on_host && !number_on_host<bool>(truth);
  };
  const auto in_doubt = [&](const Tensor& doubt) {
    return Padding{.doubt = is_false(doubt) ? Tensor() : doubt};
  };
  const bool is_one_matrix = origin == Origin::Other && input.format.batch_dim() == 0;
  if (!bits.can_be_marked()) {
    return is_one_matrix ? Padding{} : in_doubt(seen.has_zeros);
  }
  if (is_one_matrix) {  // It may be the copy of a batch's matrix, or have a true -0.
    return in_doubt(seen.marks_are_whole);
  }
  if (origin == Origin::PartOfOurs) {
    return {seen.flags, seen.entries, known.doubt};
  }
  // A -0 elsewhere shows that these are not our marks. torch's `-s` or `abs` would have left none.
  // As many in each matrix may be data, such as the negated distance of the first point to itself.
  const Tensor are_ours = origin == Origin::PartOfOther
                              ? seen.marks_are_whole
                              : seen.marks_are_whole & seen.marks_are_uneven;
  Padding padding = in_doubt(seen.has_zeros & ~are_ours);
  if (!is_false(are_ours)) {
    padding.flags = is_on_host ? seen.flags : seen.flags & are_ours;
    padding.entries = seen.entries;
  }
  return padding;
}

void mark_padding(const Sparse& even, const Padding& padding) {
  const bool has_padding = padding.flags.defined();
  if (!has_zeros_to_judge(even) || (!has_padding && even.format.batch_dim() == 0)) {
    return;
  }
  const internals::BelowAutograd unseen;
  const ValueBits bits(even.values);
  if (is_asynchronous(even.values.device())) {
    if (bits.can_be_marked()) {
      bits.firsts().masked_fill_(bits.are_marked(), 0);
    }
    if (has_padding) {
      bits.firsts().masked_fill_(padding.flags, bits.mark());
    }
    return;
  }
  if (!has_padding && (!bits.can_be_marked() || scan_leading_runs(even, bits).zeros == 0)) {
    return;
  }
  bits.with_numbers([&]<class Word>(Word* numbers, int64_t each, Word mark) {
    const uint8_t* flags = data_of<uint8_t>(padding.flags);
    at::parallel_for(0, even.values.size(0), kEntriesForAThread, [=](int64_t begin, int64_t end) {
      for (int64_t entry = begin; entry < end; ++entry) {
        const Word first = numbers[entry * each];
        const Word unmarked = first == mark ? 0 : first;
        numbers[entry * each] = flags != nullptr && flags[entry] != 0 ? mark : unmarked;
      }
    });
  });
}

void require_no_doubt(const char* argument, const Tensor& doubt) {
  if (doubt.defined()) {
    internals::assert_on_device(
        ~doubt, c10::str("sparse_ext::", OperatorName::current(), ": expected ", argument,
                         " to have only zeros that are known to be data or padding; call "
                         "to_ragged(s, layout, keep_zeros=True) if all are data, or with "
                         "keep_zeros=False to drop them"));
  }
}

}  // namespace sparse_ext
