#include "ops/new_pattern.h"

#include <ATen/ops/full.h>
#include <c10/core/InferenceMode.h>

namespace sparse_ext {

NewPattern::NewPattern(const Device& device, const Format& format, ScalarType index_dtype)
    : device_(device), format_(format) {
  check_index_dtype("index_dtype", index_dtype);
  SPARSE_CHECK(index_dtype == at::kLong || (!format.is_coo() && fits_int32(format.width(), 0)),
               "index_dtype int32 cannot index layout ", format.layout, " with shape ",
               IntArrayRef(format.shape), "; use int64");
  compressed = empty({format.is_coo() ? 0 : format.offset_count()}, index_dtype);
}

Tensor NewPattern::empty(IntArrayRef sizes, ScalarType dtype) const {
  std::optional<c10::InferenceMode> with_version_counter;
  if (c10::InferenceMode::is_enabled()) {
    with_version_counter.emplace(false);
  }
  return device_.empty(sizes, dtype);
}

void NewPattern::allocate(int64_t nse) {
  check_range_of(compressed.scalar_type(), 0, nse);
  plain = format_.is_coo() ? empty({format_.sparse_dim(), nse}, at::kLong)
                           : empty({nse}, compressed.scalar_type());
}

Tensor NewPattern::starts() const {
  Tensor zeros =
      compressed.scalar_type() == at::kLong ? compressed : device_.empty(compressed.sizes());
  device_.fill_with_zeros(zeros);
  return zeros;
}

Tensor NewPattern::allocate_from(const Tensor& starts, const std::optional<SymInt>& nse,
                                 int64_t most) {
  const Sizes sizes = nse ? Sizes{concrete(*nse), -1}
                          : measure(device_, starts, format_.matrices(), format_.lines());
  SPARSE_CHECK(sizes.total <= most, "the result is too large: it would have ", sizes.total,
               " entries, and the memory holds ", most);
  const PatternKernels& kernels = device_.kernels().patterns;
  if (nse || !device_.faults_are_fatal()) {
    device_.run(kernels.check_compressed,
                Compressed{index_array(starts), {}, 1, starts.size(0) - 1, 0, sizes.total},
                /*sorted=*/false);
  }
  allocate(sizes.total);
  if (!starts.is_same(compressed)) {
    device_.run(kernels.write_offsets, index_array(starts), 1, /*padded=*/false, view());
  }
  return on_host(sizes.largest);
}

Compressed NewPattern::view() const {
  return {index_array(compressed), plain.defined() ? index_array(plain) : IndexArray{},
          format_.matrices(),      format_.lines(),
          format_.width(),         plain.defined() ? plain.size(0) : 0};
}

PatternOutput NewPattern::output() const {
  PatternOutput out;
  out.is_coo = format_.is_coo();
  out.nse = plain.size(-1);
  if (out.is_coo) {
    out.coo = plain.mutable_data_ptr<int64_t>();
    for (const int64_t size : format_.sparse_shape()) {
      out.size[out.dims++] = Divisor(size);
    }
  } else {
    out.compressed = view();
    out.size[0] = Divisor(format_.width());
  }
  return out;
}

int64_t read_last(const Device& device, const Tensor& offsets) {
  const Tensor last = device.read_on_host(offsets.narrow(0, -1, 1));
  return index_array(last)[0];
}

Tensor sizes_on_device(const Device& device, IndexArray starts, int64_t matrices,
                       int64_t per_matrix) {
  Tensor sizes = device.zeros({2});
  device.run(device.kernels().patterns.measure, starts, matrices, per_matrix,
             sizes.mutable_data_ptr<int64_t>());
  return sizes;
}

Sizes read_sizes(const Device& device, const Tensor& sizes) {
  const Tensor on_host = device.read_on_host(sizes);
  return {on_host.const_data_ptr<int64_t>()[0], on_host.const_data_ptr<int64_t>()[1]};
}

Sizes measure(const Device& device, const Tensor& starts, int64_t matrices, int64_t per_matrix) {
  if (matrices == 0 || per_matrix == 0) {
    return {0, 0};
  }
  if (matrices == 1) {
    const int64_t total = read_last(device, starts);
    return {total, total};
  }
  return read_sizes(device, sizes_on_device(device, index_array(starts), matrices, per_matrix));
}

Tensor on_host(int64_t number) {
  return at::full({1}, number, at::TensorOptions(at::kCPU).dtype(at::kLong));
}

void check_padded_nse(const Format& format, int64_t nse) {
  const int64_t capacity = format.lines() * format.width();
  SPARSE_CHECK(nse >= 0 && nse <= capacity, "expected nse from 0 to a matrix's capacity of ",
               capacity, ", got ", nse);
}

}  // namespace sparse_ext
