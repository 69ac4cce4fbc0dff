// What lets one piece of code serve the host and a CUDA device.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

#ifdef __CUDACC__
#define SPARSE_HD __host__ __device__ __forceinline__
#define SPARSE_COLD SPARSE_HD
#define SPARSE_LAMBDA [=] __device__
#define SPARSE_UNROLL _Pragma("unroll")
#else
#define SPARSE_HD inline __attribute__((always_inline))
#define SPARSE_COLD inline __attribute__((noinline))
#define SPARSE_LAMBDA [=]
#ifdef __SANITIZE_ADDRESS__
#define SPARSE_UNROLL  // The checks of unrolled loops take minutes to compile.
#else
#define SPARSE_UNROLL _Pragma("GCC unroll 16")
#endif
#endif

#define SPARSE_API __attribute__((visibility("default")))

namespace sparse_ext {

// Bad data that a kernel found. The operator layer adds the operator's name.
struct SPARSE_API Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline void append_part(std::string& message, const char* part) {
  message += part;
}

inline void append_part(std::string& message, int64_t part) {
  message += std::to_string(part);
}

template <class... Parts>
[[noreturn]] __attribute__((noinline, cold)) void throw_fault(Parts... parts) {
  std::string message;
  (append_part(message, parts), ...);
  throw Fault(message);
}

template <class T>
SPARSE_HD constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}

template <class T>
SPARSE_HD constexpr T larger(T a, T b) {
  return a < b ? b : a;
}

// For n >= 0 and d > 0. Never overflows.
SPARSE_HD constexpr int64_t ceil_div(int64_t n, int64_t d) {
  return n / d + (n % d != 0 ? 1 : 0);
}

SPARSE_HD constexpr int64_t round_up(int64_t n, int64_t multiple) {
  return ceil_div(n, multiple) * multiple;
}

constexpr int kToL1 = 3;
constexpr int kToL2 = 2;
constexpr int kPassingThrough = 0;   // Such a line is the first to leave,
constexpr int kPassingAhead = 1024;  // and so is asked for only this many bytes ahead.

// On the host. Any address may be asked for, so the sum is not pointer arithmetic.
template <int kCache = kToL1>
inline __attribute__((always_inline)) void prefetch(const void* base, uint64_t bytes) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + bytes), 0,
                     kCache);
}

}  // namespace sparse_ext

// A check on data inside a kernel: a device-side assert with `rule` on a GPU (whatever NDEBUG
// says), and on the host a Fault with `rule` and the details after it. The trap tells the compiler
// that no register has to outlive the call.
#if defined(__CUDA_ARCH__)
extern "C" __host__ __device__ void __assert_fail(const char*, const char*, unsigned int,
                                                  const char*) noexcept;
#define SPARSE_FAIL(rule, ...) (__assert_fail(rule, __FILE__, __LINE__, "sparse_ext"), __trap())
#elif !defined(SPARSE_FAIL)
#define SPARSE_FAIL(...) ::sparse_ext::throw_fault(__VA_ARGS__)
#endif

#define SPARSE_REQUIRE(condition, ...)       \
  do {                                       \
    if (__builtin_expect(!(condition), 0)) { \
      SPARSE_FAIL(__VA_ARGS__);              \
    }                                        \
  } while (false)
