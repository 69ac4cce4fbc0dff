// Index tensors, checked and turned into the pointer views that kernels take.
#pragma once

#include "ops/addressing.h"
#include "ops/components.h"
#include "ops/device.h"
#include "ops/owner.h"

namespace sparse_ext {

const Tensor& first_index(at::TensorList indices);
void check_index_dtype(const char* argument, ScalarType dtype);

inline IndexArray index_array(const Tensor& packed) {
  return {const_cast<void*>(packed.const_data_ptr()), packed.scalar_type() == at::kLong};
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

// One number, as an operator's result on the CPU.
Tensor on_host(int64_t number);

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

// A result's pattern. For COO, `compressed` is empty and `plain` is the (sparse_dim, nse) indices.
// The offsets exist from the start, since they often tell the NSE.
class NewPattern {
 public:
  NewPattern(const Device& device, const Format& format, ScalarType index_dtype);

  void allocate(int64_t nse);
  // Zeroed int64s for each offset, to be written and then given to allocate_from. That checks
  // `nse`, or else waits for it and refuses more than `most`. It returns the largest NSE of a
  // matrix on the host, or -1.
  Tensor starts() const;
  Tensor allocate_from(const Tensor& starts, const std::optional<SymInt>& nse = std::nullopt,
                       int64_t most = INT64_MAX);
  Compressed view() const;
  PatternOutput output() const;

  Tensor compressed;
  Tensor plain;

 private:
  Tensor empty(IntArrayRef sizes, ScalarType dtype) const;

  const Device& device_;
  const Format& format_;
};

struct Sizes {
  int64_t total;
  int64_t largest;  // Of one matrix.
};

// The last of some offsets. The host waits.
int64_t read_last(const Device& device, const Tensor& offsets);

// Sizes as two int64s on the device, from starts with `per_matrix` places for each matrix.
Tensor sizes_on_device(const Device& device, IndexArray starts, int64_t matrices,
                       int64_t per_matrix);
// The host waits.
Sizes read_sizes(const Device& device, const Tensor& sizes);
// Both of these.
Sizes measure(const Device& device, const Tensor& starts, int64_t matrices, int64_t per_matrix);

// Checks a padded matrix's NSE against its capacity.
void check_padded_nse(const Format& format, int64_t nse);

}  // namespace sparse_ext
