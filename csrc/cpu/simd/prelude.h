// Every header that the hot loops need. An instruction set's file includes this before it switches
// the compiler's target, so that shared inline functions stay portable: the linker keeps just one
// copy of each, for all callers.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <limits>
#include <numeric>
#include <utility>

#include "core/attention.h"
#include "core/numbers.h"
#include "cpu/simd/routines.h"

#ifdef __x86_64__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define SPARSE_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define SPARSE_BEGIN_TARGET(features) \
  SPARSE_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define SPARSE_END_TARGET SPARSE_PRAGMA(clang attribute pop)
#else
#define SPARSE_BEGIN_TARGET(features) \
  SPARSE_PRAGMA(GCC push_options) SPARSE_PRAGMA(GCC target(features))
#define SPARSE_END_TARGET SPARSE_PRAGMA(GCC pop_options)
#endif
