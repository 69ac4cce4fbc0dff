// Lets Ctrl-C end a long call, on all its threads.
#pragma once

#include <atomic>
#include <chrono>
#include <exception>
#include <thread>

namespace sparse_ext {

class Interruption {
 public:
  // `poll` throws if the call should end. Only the thread that made this object calls it.
  explicit Interruption(void (*poll)()) : poll_(poll) {}

  // Any thread may call this. It costs about 30 ns, and throws what `poll` threw.
  void check() {
    if (has_ended_.load(std::memory_order_acquire)) {
      std::rethrow_exception(reason_);
    }
    if (std::this_thread::get_id() != caller_ || Clock::now() < next_) {
      return;
    }
    try {
      poll_();
    } catch (...) {
      reason_ = std::current_exception();
      has_ended_.store(true, std::memory_order_release);
      throw;
    }
    next_ = Clock::now() + kPause;
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kPause{100};

  void (*poll_)();
  std::thread::id caller_ = std::this_thread::get_id();
  Clock::time_point next_ = Clock::now() + kPause;
  std::exception_ptr reason_;
  std::atomic<bool> has_ended_ = false;
};

}  // namespace sparse_ext
