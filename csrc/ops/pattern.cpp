#include "ops/pattern.h"

#include <ATen/record_function.h>

namespace sparse_ext {

const Tensor& first_index(at::TensorList indices) {
  SPARSE_CHECK(!indices.empty(), "expected at least one index tensor, got none");
  return indices[0];
}

void check_index_dtype(const char* argument, ScalarType dtype) {
  SPARSE_CHECK(dtype == at::kInt || dtype == at::kLong, "expected ", argument,
               " to be int32 or int64, got ", dtype);
}

void check_range_of(ScalarType dtype, int64_t width, int64_t nse) {
  SPARSE_CHECK(dtype == at::kLong || fits_int32(width, 0), "index_dtype int32 cannot index ", width,
               " places in a line; use int64");
  SPARSE_CHECK(dtype == at::kLong || fits_int32(0, nse), "index_dtype int32 cannot count ", nse,
               " entries; use int64");
}

Tensor index_vector(const Device& device, const char* argument, const Tensor& vector) {
  device.check(argument, vector);
  check_index_dtype(argument, vector.scalar_type());
  SPARSE_CHECK(vector.dim() == 1, "expected ", argument, " to be a vector, got shape ",
               vector.sizes());
  return contiguous(vector);
}

Tensor int64_vector(const Device& device, const char* argument, const Tensor& vector) {
  device.check(argument, vector);
  SPARSE_CHECK(vector.dim() == 1 && vector.scalar_type() == at::kLong, "expected ", argument,
               " to be an int64 vector, got ", vector.scalar_type(), " of shape ", vector.sizes());
  return contiguous(vector);
}

Format one_matrix(at::TensorList indices, int64_t width) {
  const Format format{Layout::SparseCsr,
                      {std::max<int64_t>(first_index(indices).numel() - 1, 0), width}};
  return format.check();
}

DimVector packed_shape(const Compressed& pattern, bool as_bitmap) {
  return as_bitmap ? DimVector{pattern.all_lines(), words_of_a_line(pattern) * 8}
                   : DimVector{pattern.nse, 2};
}

Pattern::Pattern(const Device& device, at::TensorList indices, const Format& format,
                 std::optional<int64_t> nse)
    : device_(device), format_(format) {
  const bool is_packed = nse && !format.is_coo() && has_packed_plain(indices);
  for (const Tensor& index : indices) {
    device.check("indices", index);
    check_index_dtype("indices", (is_packed ? indices[0] : index).scalar_type());
  }
  if (format.is_coo()) {
    adopt_coo(indices);
    return;
  }
  is_packed ? adopt_packed(indices, *nse) : adopt_compressed(indices);
  owner_ = PatternOwner::Visit(device, indices);
  pending_ = owner_.needed_check(compressed_.width);
}

void Pattern::unpack() {
  if (!packed_.defined() || tensors_.size() == 2) {
    return;
  }
  const Tensor plain = device_.empty({nse_}, tensors_[0].scalar_type());
  Compressed out = compressed_;
  out.plain = index_array(plain);
  const PackingKernels& kernels = device_.kernels().packing;
  if (is_bitmap_) {
    device_.run(kernels.read_bitmap, bitmap(), out);
  } else {
    device_.run(kernels.widen_plain, short_plain(), out);
  }
  tensors_.push_back(plain);
  compressed_ = out;
}

void Pattern::validate() {
  if (pending_ > Check::Bounds) {
    validate_now();
  }
}

void Pattern::validate_now() {
  if (!format_.is_coo() && pending_ != Check::None) {
    RECORD_FUNCTION("sparse_ext::validate", c10::ArrayRef<const c10::IValue>{});
    unpack();
    device_.run(device_.kernels().patterns.check_compressed, compressed_, format_.coalesced);
    note_valid();
  }
}

void Pattern::note_valid() {
  pending_ = Check::None;
  if (format_.coalesced) {
    owner_.note_valid(compressed_.width);
  }
}

void Pattern::convert_to(ScalarType index_dtype) {
  if (tensors_[0].scalar_type() != index_dtype) {
    check_range_of(index_dtype, compressed_.width, nse_);
    adopt_compressed({tensors_[0].to(index_dtype), tensors_[1].to(index_dtype)});
  }
}

void Pattern::adopt_compressed(at::TensorList indices) {
  SPARSE_CHECK(indices.size() == 2, "expected compressed_indices and plain_indices, got ",
               indices.size(), " tensors");
  const Tensor& offsets = indices[0];
  const Tensor& plain = indices[1];
  SPARSE_CHECK(plain.dim() == 1, "expected plain_indices to be a vector, got shape ",
               plain.sizes());
  SPARSE_CHECK(offsets.scalar_type() == plain.scalar_type(),
               "expected compressed_indices and plain_indices of one dtype, got ",
               offsets.scalar_type(), " and ", plain.scalar_type());
  nse_ = plain.size(0);
  adopt_offsets(offsets);
  tensors_.push_back(contiguous(plain));
  compressed_.plain = index_array(tensors_[1]);
}

void Pattern::adopt_offsets(const Tensor& offsets) {
  SPARSE_CHECK(offsets.dim() == 1 && offsets.size(0) == format_.offset_count(),
               "expected compressed_indices of shape [", format_.offset_count(), "] for shape ",
               IntArrayRef(format_.shape), ", got ", offsets.sizes());
  tensors_ = {contiguous(offsets)};
  const IndexArray array = index_array(tensors_[0]);
  compressed_ = {array,           {nullptr, array.wide}, format_.matrices(),
                 format_.lines(), format_.width(),       nse_};
}

void Pattern::adopt_packed(at::TensorList indices, int64_t nse) {
  nse_ = nse;
  adopt_offsets(indices[0]);
  const Tensor& packed = indices[1];
  const DimVector as_short = packed_shape(compressed_, /*as_bitmap=*/false);
  const DimVector as_bitmap = packed_shape(compressed_, /*as_bitmap=*/true);
  is_bitmap_ = packed.sizes() == IntArrayRef(as_bitmap);
  SPARSE_CHECK(is_bitmap_ || packed.sizes() == IntArrayRef(as_short),
               "expected packed plain_indices of shape ", IntArrayRef(as_bitmap), " or ",
               IntArrayRef(as_short), ", got ", packed.sizes());
  check_range_of(indices[0].scalar_type(), compressed_.width, nse);
  SPARSE_CHECK(nse >= 0 && (!is_bitmap_ || nse / 8 <= packed.numel()),
               "expected a bitmap with a bit for each of ", nse, " entries, got shape ",
               packed.sizes());
  packed_ = packed.contiguous();
  if (address_of(packed_.const_data_ptr()) % sizeof(uint64_t) != 0) {
    packed_ = packed_.clone();
  }
}

void Pattern::adopt_coo(at::TensorList indices) {
  int64_t dims = 0;
  for (const Tensor& index : indices) {
    SPARSE_CHECK(index.dim() == 1 || index.dim() == 2,
                 "expected indices to be an (ndim, n) tensor or vectors, got shape ",
                 index.sizes());
    SPARSE_CHECK(index.size(-1) == indices[0].size(-1), "expected indices of one length, got ",
                 indices[0].size(-1), " and ", index.size(-1));
    dims += index.dim() == 1 ? 1 : index.size(0);
    tensors_.push_back(index.stride(-1) == 1 ? aligned(index) : contiguous(index));
  }
  nse_ = first_index(indices).size(-1);
  SPARSE_CHECK(dims == format_.sparse_dim(), "expected indices for ", format_.sparse_dim(),
               " sparse dimensions, got ", dims);
}

const Compressed& Pattern::compressed() const {
  SPARSE_CHECK(!format_.is_coo(), "expected a compressed layout, got ", format_.layout);
  return compressed_;
}

Coordinates Pattern::coordinates() const {
  Coordinates coo;
  coo.nse = nse_;
  for (const Tensor& index : tensors_) {
    for (int64_t row = 0; row < (index.dim() == 1 ? 1 : index.size(0)); ++row, ++coo.dims) {
      IndexArray array = index_array(index);
      if (row > 0 && nse_ > 0) {
        array.data = static_cast<char*>(array.data) + row * index.stride(0) * index.element_size();
      }
      coo.index[coo.dims] = array;
      coo.size[coo.dims] = format_.shape[coo.dims];
    }
  }
  return coo;
}

Placement Pattern::placement(const Addressing& addressing, int64_t unit) const {
  Placement at;
  at.is_coo = format_.is_coo();
  at.inner = addressing.inner.in_units(unit).map();
  if (at.is_coo) {
    at.coo = coordinates();
    std::copy(addressing.coo.begin(), addressing.coo.end(), at.coo_stride);
  } else {
    at.compressed = compressed_;
    at.line = addressing.line.map();
    at.plain_stride = addressing.plain_stride;
  }
  int64_t items = 0;
  SPARSE_CHECK(!__builtin_mul_overflow(nse_, at.inner.count, &items),
               "the result is too large to allocate");
  return at;
}

void Pattern::check_values(const Tensor& values) const {
  device_.check("values", values);
  const DimVector expected = format_.values_shape(nse_);
  SPARSE_CHECK(values.sizes() == IntArrayRef(expected), "expected values of shape ",
               IntArrayRef(expected), ", got ", values.sizes());
}

}  // namespace sparse_ext
