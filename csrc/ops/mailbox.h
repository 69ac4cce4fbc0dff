// A number that a device sends to the host, which does not wait for it.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

namespace sparse_ext {

// Its pinned memory is reused, and never freed. A free records an event on the stream of the copy,
// and a mailbox may die while that stream is captured in a graph.
class Mailbox {
 public:
  // Starts to copy one int64 that is not negative.
  explicit Mailbox(const at::Tensor& number);
  Mailbox(const Mailbox&) = delete;
  Mailbox& operator=(const Mailbox&) = delete;
  ~Mailbox();

  // Once it has arrived.
  std::optional<int64_t> number() const;

 private:
  at::Tensor box_;
  bool is_pinned_;
};

}  // namespace sparse_ext
