#include "ops/mailbox.h"

#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>

#include <mutex>

namespace sparse_ext {
namespace {

std::optional<int64_t> number_in(const at::Tensor& box) {
  const int64_t number = __atomic_load_n(box.const_data_ptr<int64_t>(), __ATOMIC_RELAXED);
  return number < 0 ? std::nullopt : std::optional(number);
}

struct SpareBoxes {
  std::mutex mutex;
  std::vector<at::Tensor> boxes;

  // One whose last copy has arrived, or an undefined one.
  at::Tensor take() {
    const std::lock_guard lock(mutex);
    const auto found = std::find_if(boxes.rbegin(), boxes.rend(), number_in);
    if (found == boxes.rend()) {
      return {};
    }
    at::Tensor box = std::exchange(*found, boxes.back());
    boxes.pop_back();
    return box;
  }
};

SpareBoxes& spare_boxes(bool are_pinned) {
  static auto* spares = new SpareBoxes[2];
  return spares[are_pinned ? 1 : 0];
}

}  // namespace

Mailbox::Mailbox(const at::Tensor& number) : is_pinned_(!number.is_cpu()) {
  const c10::InferenceMode for_any_later_call(false);
  box_ = spare_boxes(is_pinned_).take();
  if (!box_.defined()) {
    box_ = at::empty({1}, at::dtype(at::kLong).device(at::kCPU).pinned_memory(is_pinned_));
  }
  box_.fill_(-1).copy_(number, /*non_blocking=*/true);
}

Mailbox::~Mailbox() {
  SpareBoxes& spares = spare_boxes(is_pinned_);
  const std::lock_guard lock(spares.mutex);
  spares.boxes.push_back(std::move(box_));
}

std::optional<int64_t> Mailbox::number() const {
  return number_in(box_);
}

}  // namespace sparse_ext
