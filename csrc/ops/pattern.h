// Index tensors, checked and turned into the pointer views that kernels take.
#pragma once

#include "ops/addressing.h"
#include "ops/components.h"
#include "ops/device.h"
#include "ops/owner.h"

namespace sparse_ext {

const Tensor& first_index(at::TensorList indices);
void check_index_dtype(const char* argument, ScalarType dtype);
// That indices of `dtype` reach `width`, and offsets `nse`.
void check_range_of(ScalarType dtype, int64_t width, int64_t nse);
// These check an argument, and return it contiguous.
Tensor index_vector(const Device& device, const char* argument, const Tensor& vector);
Tensor int64_vector(const Device& device, const char* argument, const Tensor& vector);

inline IndexArray index_array(const Tensor& index) {
  return {const_cast<void*>(index.const_data_ptr()), index.scalar_type() == at::kLong};
}

// A view of a foreign buffer may split its elements across words. This copies such a one.
inline Tensor aligned(const Tensor& tensor) {
  return address_of(tensor.const_data_ptr()) % tensor.element_size() == 0 ? tensor : tensor.clone();
}

inline Tensor contiguous(const Tensor& tensor) {
  return aligned(tensor.contiguous());
}

inline const char* bytes_of(const Tensor& tensor) {
  return static_cast<const char*>(tensor.const_data_ptr());
}

inline char* mutable_bytes_of(const Tensor& tensor) {
  return static_cast<char*>(tensor.mutable_data_ptr());
}

// Null for an undefined tensor.
template <class T>
T* data_of(const Tensor& tensor) {
  return tensor.defined() ? static_cast<T*>(const_cast<void*>(tensor.const_data_ptr())) : nullptr;
}

// All the lines of compressed indices as one CSR matrix.
Format one_matrix(at::TensorList indices, int64_t width);

// In bytes.
DimVector packed_shape(const Compressed& pattern, bool as_bitmap);

// An input pattern. Compressed `indices` are (compressed_indices, plain_indices). COO `indices` are
// vectors and matrices whose rows are the dimensions; the kernels that read them check them.
class Pattern {
 public:
  // Checks shapes and dtypes only. A caller that knows the NSE may give packed plain indices, as
  // `pack` makes them.
  Pattern(const Device& device, at::TensorList indices, const Format& format,
          std::optional<int64_t> nse = std::nullopt);

  // Until this is called, a packed pattern's views have no plain indices. Validation calls it.
  void unpack();
  // Each is null unless the pattern came in that form.
  const uint16_t* short_plain() const { return is_bitmap_ ? nullptr : data_of<uint16_t>(packed_); }
  const uint64_t* bitmap() const { return is_bitmap_ ? data_of<uint64_t>(packed_) : nullptr; }
  bool is_packed() const { return packed_.defined(); }

  // These two are for the contents of compressed indices. The first is enough for a kernel that
  // checks bounds, and does nothing if the pattern's owner knows it to be valid.
  void validate();
  void validate_now();
  // Tells the owner that a kernel has checked everything.
  void note_valid();
  // Reads copies from now on, if the indices have another dtype. For validated ones.
  void convert_to(ScalarType index_dtype);
  // What a product still has to check.
  Check pending_check() const { return pending_; }

  const PatternOwner::Visit& owner() const { return owner_; }
  at::TensorList tensors() const { return tensors_; }
  int64_t nse() const { return nse_; }
  const Compressed& compressed() const;
  Coordinates coordinates() const;
  Placement placement(const Addressing& addressing, int64_t unit) const;
  void check_values(const Tensor& values) const;

 private:
  void adopt_compressed(at::TensorList indices);
  void adopt_offsets(const Tensor& offsets);
  void adopt_packed(at::TensorList indices, int64_t nse);
  void adopt_coo(at::TensorList indices);

  const Device& device_;
  const Format format_;
  c10::SmallVector<Tensor, 4> tensors_;
  Tensor packed_;
  bool is_bitmap_ = false;
  Compressed compressed_;
  int64_t nse_ = 0;
  PatternOwner::Visit owner_;
  Check pending_ = Check::All;
};

}  // namespace sparse_ext
