// A stack of its own for one emulated thread, and switches that AddressSanitizer can follow.
#pragma once

#include <sanitizer/asan_interface.h>
#include <sanitizer/common_interface_defs.h>

#include <cstdint>
#include <memory>

#ifdef __x86_64__
// swapcontext makes a system call, which would be most of a kernel's time.
extern "C" void emulation_switch_stacks(void** save, void* resume);
asm(R"(
  .pushsection .text
  .hidden emulation_switch_stacks
  .globl emulation_switch_stacks
emulation_switch_stacks:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  pop %rax
  jmp *%rax
  .popsection
)");
#else
#include <ucontext.h>
#endif

namespace emulation {

class Fiber {
 public:
  // The next switch to this fiber calls `entry`, which begins with arrive() and never returns.
  void reset(void (*entry)()) {
    constexpr size_t kStackBytes = size_t{1} << 17;
    if (stack_ == nullptr) {
      stack_.reset(new char[kStackBytes]);
    }
    bottom_ = stack_.get();
    size_ = kStackBytes;
    ASAN_UNPOISON_MEMORY_REGION(bottom_, size_);  // A failed kernel leaves its frames behind.
#ifdef __x86_64__
    auto* top = reinterpret_cast<void**>(stack_.get() + size_);
    top[-1] = nullptr;
    top[-2] = reinterpret_cast<void*>(entry);
    context_ = top - 8;
#else
    getcontext(&context_);
    context_.uc_stack = {.ss_sp = stack_.get(), .ss_flags = 0, .ss_size = size_};
    makecontext(&context_, entry, 0);
#endif
  }

  void switch_to(Fiber& next) {
    previous = this;
    [[maybe_unused]] void* frames = nullptr;
#ifdef __SANITIZE_ADDRESS__
    __sanitizer_start_switch_fiber(&frames, next.bottom_, next.size_);
#endif
#ifdef __x86_64__
    emulation_switch_stacks(&context_, next.context_);
#else
    swapcontext(&context_, &next.context_);
#endif
    arrive(frames);
  }

  static void arrive([[maybe_unused]] void* frames = nullptr) {
#ifdef __SANITIZE_ADDRESS__
    __sanitizer_finish_switch_fiber(frames, &previous->bottom_, &previous->size_);
#endif
  }

 private:
  static inline Fiber* previous = nullptr;

  std::unique_ptr<char[]> stack_;
  const void* bottom_ = nullptr;
  size_t size_ = 0;
#ifdef __x86_64__
  void* context_ = nullptr;
#else
  ucontext_t context_{};
#endif
};

}  // namespace emulation
