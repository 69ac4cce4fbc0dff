// Errors that name the operator the user called, however deep they arise.
#pragma once

#include <c10/util/Exception.h>

namespace sparse_ext {

// Names errors on this thread while it lives, unless an outer one already does.
class OperatorName {
 public:
  explicit OperatorName(const char* name) : is_outermost_(current_ == nullptr) {
    if (is_outermost_) {
      current_ = name;
    }
  }
  ~OperatorName() {
    if (is_outermost_) {
      current_ = nullptr;
    }
  }
  OperatorName(const OperatorName&) = delete;
  OperatorName& operator=(const OperatorName&) = delete;

  static const char* current() { return current_ == nullptr ? "backward" : current_; }

 private:
  static inline thread_local const char* current_ = nullptr;
  bool is_outermost_;
};

}  // namespace sparse_ext

// For a matrix that cannot be solved with: torch.linalg.LinAlgError.
#define SPARSE_CHECK_LINALG(condition, ...)                                                  \
  TORCH_CHECK_LINALG(condition, "sparse_ext::", ::sparse_ext::OperatorName::current(), ": ", \
                     __VA_ARGS__)
#define SPARSE_CHECK(condition, ...) \
  TORCH_CHECK(condition, "sparse_ext::", ::sparse_ext::OperatorName::current(), ": ", __VA_ARGS__)
