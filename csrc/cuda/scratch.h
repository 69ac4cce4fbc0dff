// Device memory that one kernel's launches share.
#pragma once

#include "core/tasks.h"

namespace sparse_ext::cuda {

// Whoever links the kernels defines these. Memory that is given back is reused only by later work
// on the same stream, as in torch's allocator.
void* allocate_scratch(Stream stream, size_t bytes);
void release_scratch(void* data) noexcept;

template <class T>
class Scratch {
 public:
  Scratch(Stream stream, int64_t count)
      : data_(count > 0 ? allocate_scratch(stream, count * sizeof(T)) : nullptr) {}
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() {
    if (data_ != nullptr) {
      release_scratch(data_);
    }
  }

  T* data() const { return static_cast<T*>(data_); }

 private:
  void* data_;
};

}  // namespace sparse_ext::cuda
