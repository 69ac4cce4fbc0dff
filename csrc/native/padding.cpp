#include "native/padding.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/view_as_real.h>

#include "common/value_rows.h"
#include "native/entries.h"
#include "ops/device.h"
#include "ops/pattern.h"

namespace sparse_ext {
namespace {

// The values as integers of the same bits, which works for every dtype.
class ValueBits {
 public:
  explicit ValueBits(const Tensor& values) {
    const Tensor plain = values.tensor_data().resolve_conj().resolve_neg();
    const Tensor real = plain.is_complex() ? at::view_as_real(plain) : plain;
    const int64_t bytes = real.element_size();
    const ScalarType dtype = real.scalar_type();
    const bool has_minus_zero = dtype == at::kDouble || dtype == at::kFloat || dtype == at::kHalf ||
                                dtype == at::kBFloat16 || dtype == at::kFloat8_e4m3fn ||
                                dtype == at::kFloat8_e5m2;
    mark_ = has_minus_zero ? INT64_MIN >> (64 - 8 * bytes) : 0;
    all_ = real.view(bytes == 8   ? at::kLong
                     : bytes == 4 ? at::kInt
                     : bytes == 2 ? at::kShort
                                  : at::kChar);
    firsts_ = all_.as_strided({all_.size(0)}, {all_.stride(0)});
  }

  bool can_be_marked() const { return mark_ != 0; }
  int64_t mark() const { return mark_; }
  const Tensor& firsts() const { return firsts_; }  // The first number of each entry.
  Tensor are_marked() const { return firsts_.eq(mark_); }

  // A bool for each of these entries, or for all.
  Tensor are_zero(const Tensor& entries = {}) const {
    const Tensor rows = entries.defined() ? all_.index_select(0, entries) : all_;
    return rows.bitwise_and(~mark_).eq(0).reshape({rows.size(0), -1}).all(1);
  }

  // On the CPU.
  bool starts_with_zero(int64_t entry) const {
    const int64_t bytes = firsts_.element_size();
    uint64_t bits = 0;
    std::memcpy(&bits, bytes_of(firsts_) + entry * firsts_.stride(0) * bytes, bytes);
    return (bits & ~static_cast<uint64_t>(mark_)) == 0;
  }

 private:
  int64_t mark_;
  Tensor all_;
  Tensor firsts_;
};

// Whether each entry is in its matrix's leading run, in O(NSE).
Tensor in_leading_runs(const Sparse& input) {
  const SymFormat& format = input.format;
  SymDimVector strides = joined(SymDimVector(format.batch_dim(), 0), {format.width(), 1});
  if (format.is_column_major()) {
    std::swap(strides.back(), strides[format.batch_dim()]);
  }
  const Tensor positions = entry_positions(input, strides).view({-1, *input.largest});
  return positions.eq(multiples_of(1, *input.largest, positions)).flatten();
}

// Those of them that start with a zero, on the CPU and in the time of the runs. Any indices are
// safe.
std::vector<int64_t> starting_with_zero(const Sparse& input, const ValueBits& bits) {
  const std::array arrays{input.indices[0].contiguous(), input.indices[1].contiguous()};
  const IndexArray offsets = index_array(arrays[0]);
  const IndexArray plain = index_array(arrays[1]);
  const int64_t lines = concrete(input.format.lines());
  const int64_t width = concrete(input.format.width());
  const int64_t nse = *input.largest;
  std::vector<int64_t> found;
  for (int64_t matrix = 0; matrix < input.values.size(0) / nse; ++matrix) {
    int64_t line = 0;
    int64_t place = 0;
    for (int64_t entry = matrix * nse; entry < (matrix + 1) * nse; ++entry) {
      if (line == lines || plain[entry] != place || offsets[matrix * lines + line + 1] <= entry) {
        break;
      }
      if (bits.starts_with_zero(entry)) {
        found.push_back(entry);
      }
      if (++place == width) {
        place = 0;
        ++line;
      }
    }
  }
  return found;
}

// Whether each entry is all zero and in a leading run. Undefined if none is known to be.
Tensor leading_zeros(const Sparse& input, const ValueBits& bits) {
  if (is_asynchronous(input.values.device())) {
    return in_leading_runs(input) & bits.are_zero();
  }
  const std::vector<int64_t> found = starting_with_zero(input, bits);
  if (found.empty()) {
    return {};
  }
  const Tensor entries = at::tensor(found, at::dtype(at::kLong).device(at::kCPU));
  return entries.new_zeros({input.values.size(0)}, at::kBool)
      .index_copy_(0, entries, bits.are_zero(entries));
}

// With what the host can read for free.
Padding settled(Padding padding, const Sparse& input) {
  if (is_asynchronous(input.values.device())) {
    return padding;
  }
  if (padding.doubt.defined() && !number_on_host<bool>(padding.doubt)) {
    padding.doubt.reset();
  }
  const int64_t count =
      padding.flags.defined() ? number_on_host<int64_t>(padding.flags.count_nonzero()) : 0;
  return count == 0 ? Padding{.doubt = padding.doubt}
                    : Padding{padding.flags, input.values.size(0) - count, padding.doubt};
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
  const Tensor zeros = leading_zeros(input, bits);
  if (!zeros.defined()) {
    return {.doubt = known.doubt};
  }
  if (origin == Origin::Ours) {  // A write that no counter sees may have made data of padding.
    return settled({known.flags & zeros, known.entries, known.doubt}, input);
  }
  const bool is_one_matrix = origin == Origin::Other && input.format.batch_dim() == 0;
  if (!bits.can_be_marked()) {
    return is_one_matrix ? Padding{} : settled({.doubt = zeros.any()}, input);
  }
  // A -0 elsewhere shows that these are not our marks. torch's `-s` or `abs` would have left none.
  const Tensor minus_zeros = bits.are_marked();
  const Tensor marks = minus_zeros & zeros;
  const Tensor are_whole = marks.any() & minus_zeros.eq(marks).all();
  if (is_one_matrix) {  // It may be the copy of a batch's matrix, or have a true -0.
    return settled({.doubt = are_whole}, input);
  }
  if (origin == Origin::PartOfOurs) {
    return settled({.flags = marks, .doubt = known.doubt}, input);
  }
  return settled({.flags = marks & are_whole, .doubt = zeros.any() & ~are_whole}, input);
}

void mark_padding(const Sparse& even, const Padding& padding) {
  const bool has_padding = padding.flags.defined();
  if (!has_zeros_to_judge(even) || (!has_padding && even.format.batch_dim() == 0)) {
    return;
  }
  const internals::BelowAutograd unseen;  // Only the signs of zeros change.
  const ValueBits bits(even.values);
  if (!bits.can_be_marked() || (!has_padding && !is_asynchronous(even.values.device()) &&
                                starting_with_zero(even, bits).empty())) {
    return;
  }
  bits.firsts().masked_fill_(bits.are_marked(), 0);
  if (has_padding) {
    bits.firsts().masked_fill_(padding.flags, bits.mark());
  }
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
