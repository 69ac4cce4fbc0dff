// Instructions that compute each lane's result from its own registers.
#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <algorithm>
#include <bit>
#include <cfenv>
#include <cmath>
#include <limits>
#include <utility>

#include "machine.h"

namespace emulation {
namespace {

template <class F, class Result, class... Arguments, size_t... kOperand>
void apply(const Step& step, Result (F::*)(Arguments...) const, std::index_sequence<kOperand...>) {
  if (step.operand_count() != 1 + sizeof...(Arguments)) {
    throw Violation("an unknown number of operands");
  }
  const std::array in{step.in(1 + kOperand).data()...};
  uint64_t* out = step.out().data();
  const auto compute = [&](int lane) {
    out[lane] = to_bits(F{}(from_bits<Arguments>(in[kOperand][lane])...));
  };
  if (step.active != kAllLanes) {
    return for_each_lane(step.active, compute);
  }
#pragma GCC ivdep
  for (int lane = 0; lane < kLanes; ++lane) {
    compute(lane);
  }
}

template <class F, class Result, class... Arguments>
constexpr auto operands_of(Result (F::*)(Arguments...) const) {
  return std::index_sequence_for<Arguments...>{};
}

// An operation from a lambda, whose parameters have the operands' types.
template <class F>
Operation each(F) {
  return {[](const Step& step) { apply(step, &F::operator(), operands_of(&F::operator())); }};
}

template <class T>
constexpr uint32_t kBits = 8 * sizeof(T);

template <class T>
std::string name_of() {
  return (std::is_floating_point_v<T> ? ".f"
          : std::is_signed_v<T>       ? ".s"
                                      : ".u") +
         std::to_string(kBits<T>);
}

template <class T>
T shifted_right(T a, uint32_t count) {
  return count < kBits<T> ? a >> count : std::is_signed_v<T> ? a >> (kBits<T> - 1) : 0;
}

template <class T>
void add_common(InstructionSet& set, const std::string& type) {
  set["mov" + type] = each([](T a) { return a; });
  set["selp" + type] = each([](T a, T b, bool first) { return first ? a : b; });
  set["setp.eq" + type] = each([](T a, T b) { return a == b; });
  set["setp.ne" + type] = each([](T a, T b) { return a < b || a > b; });
  set["setp.lt" + type] = each([](T a, T b) { return a < b; });
  set["setp.le" + type] = each([](T a, T b) { return a <= b; });
  set["setp.gt" + type] = each([](T a, T b) { return a > b; });
  set["setp.ge" + type] = each([](T a, T b) { return a >= b; });
}

template <class T, class Wide>
void add_integers(InstructionSet& set) {
  using Word = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;  // Wraps round.
  const std::string type = name_of<T>();
  add_common<T>(set, type);
  set["add" + type] = each([](Word a, Word b) { return a + b; });
  set["sub" + type] = each([](Word a, Word b) { return a - b; });
  set["neg" + type] = each([](Word a) { return -a; });
  set["abs" + type] = each([](T a) { return a < 0 ? -static_cast<Word>(a) : a; });
  set["mul.lo" + type] = each([](Word a, Word b) { return a * b; });
  set["mad.lo" + type] = each([](Word a, Word b, Word c) { return a * b + c; });
  set["mul.hi" + type] = each([](T a, T b) { return static_cast<T>(Wide{a} * b >> kBits<T>); });
  if constexpr (sizeof(T) < 8) {
    set["mul.wide" + type] = each([](T a, T b) { return Wide{a} * b; });
    set["mad.wide" + type] = each([](T a, T b, uint64_t c) { return to_bits(Wide{a} * b) + c; });
  }
  static constexpr auto divisor = [](T b) {
    return b != 0 ? Wide{b} : throw Violation("an integer is divided by zero");
  };
  set["div" + type] = each([](T a, T b) { return static_cast<T>(a / divisor(b)); });
  set["rem" + type] = each([](T a, T b) { return static_cast<T>(a % divisor(b)); });
  set["min" + type] = each([](T a, T b) { return std::min(a, b); });
  set["max" + type] = each([](T a, T b) { return std::max(a, b); });
  set["shr" + type] = each([](T a, uint32_t count) { return shifted_right(a, count); });
  set["bfe" + type] = each([](T a, uint8_t first, uint8_t length) -> T {
    const uint32_t spare = kBits<T> - std::min<uint32_t>(length, kBits<T>);
    const auto field = static_cast<Word>(shifted_right(a, first));
    return length == 0 ? 0 : shifted_right(static_cast<T>(field << spare), spare);
  });
}

template <class T>
void add_bits(InstructionSet& set) {
  const std::string type = ".b" + std::to_string(kBits<T>);
  add_common<T>(set, type);
  set["and" + type] = each([](T a, T b) { return a & b; });
  set["or" + type] = each([](T a, T b) { return a | b; });
  set["xor" + type] = each([](T a, T b) { return a ^ b; });
  set["not" + type] = each([](T a) { return ~a; });
  set["shl" + type] =
      each([](T a, uint32_t count) { return count < kBits<T> ? uint64_t{a} << count : 0; });
  set["shr" + type] = each([](T a, uint32_t count) { return shifted_right(a, count); });
  set["popc" + type] = each([](T a) { return std::popcount(a); });
  set["clz" + type] = each([](T a) { return std::countl_zero(a); });
  set["bfi" + type] = each([](T field, T base, uint8_t first, uint8_t length) {
    const uint64_t ones = length < 64 ? (uint64_t{1} << length) - 1 : ~uint64_t{0};
    return first < kBits<T> ? (base & ~(ones << first)) | (field & ones) << first : base;
  });
  // The parts are the operands but one, lowest first.
  set["mov" + type + " pack"] = {[](const Step& step) {
    const size_t parts = step.operand_count() - 1;
    const size_t width = kBits<T> / parts;
    for_each_lane(step.active, [&](int lane) {
      uint64_t whole = 0;
      for (size_t part = 0; part < parts; ++part) {
        whole |= (step.in(1 + part)[lane] & ~uint64_t{0} >> (64 - width)) << part * width;
      }
      step.out()[lane] = whole;
    });
  }};
  set["mov" + type + " unpack"] = {[](const Step& step) {
    const size_t parts = step.operand_count() - 1;
    for_each_lane(step.active, [&](int lane) {
      for (size_t part = 0; part < parts; ++part) {
        step.out(part)[lane] = step.in(parts)[lane] >> part * (kBits<T> / parts);
      }
    });
  }};
}

void add_special_bits(InstructionSet& set) {
  set["mov.pred"] = each([](bool a) { return a; });
  set["not.pred"] = each([](bool a) { return !a; });
  set["and.pred"] = each([](bool a, bool b) { return a && b; });
  set["or.pred"] = each([](bool a, bool b) { return a || b; });
  set["xor.pred"] = each([](bool a, bool b) { return a != b; });
  set["bfind.shiftamt.u32"] = each([](uint32_t a) { return a == 0 ? -1 : std::countl_zero(a); });
  set["brev.b32"] = each([](uint32_t a) {
    uint32_t reversed = 0;
    for (int bit = 0; bit < 32; ++bit) {
      reversed |= (a >> bit & 1) << (31 - bit);
    }
    return reversed;
  });
  set["prmt.b32"] = each([](uint32_t low, uint32_t high, uint32_t choices) {
    uint32_t result = 0;
    for (int place = 0; place < 4; ++place, choices >>= 4) {
      const auto byte = static_cast<int8_t>((uint64_t{high} << 32 | low) >> (choices & 7) * 8);
      result |= static_cast<uint32_t>(((choices & 8) != 0 ? byte >> 7 : byte) & 0xff) << place * 8;
    }
    return result;
  });
}

template <class T>
void add_reals(InstructionSet& set) {
  const std::string type = name_of<T>();
  add_common<T>(set, type);
  set["add" + type] = set["add.rn" + type] = each([](T a, T b) { return a + b; });
  set["sub" + type] = set["sub.rn" + type] = each([](T a, T b) { return a - b; });
  set["mul" + type] = set["mul.rn" + type] = each([](T a, T b) { return a * b; });
  set["div.rn" + type] = each([](T a, T b) { return a / b; });
  set["rcp.rn" + type] = each([](T a) { return 1 / a; });
  set["sqrt.rn" + type] = each([](T a) { return std::sqrt(a); });
  set["fma.rn" + type] = each([](T a, T b, T c) { return std::fma(a, b, c); });
  set["neg" + type] = each([](T a) { return -a; });
  set["abs" + type] = each([](T a) { return std::abs(a); });
  set["min" + type] = each([](T a, T b) { return std::fmin(a, b); });
  set["max" + type] = each([](T a, T b) { return std::fmax(a, b); });
  set["setp.nan" + type] = each([](T a, T b) { return std::isunordered(a, b); });
  set["setp.num" + type] = each([](T a, T b) { return !std::isunordered(a, b); });
  set["setp.equ" + type] = each([](T a, T b) { return !(a < b || a > b); });
  set["setp.neu" + type] = each([](T a, T b) { return a != b; });
  set["setp.ltu" + type] = each([](T a, T b) { return !(a >= b); });
  set["setp.leu" + type] = each([](T a, T b) { return !(a > b); });
  set["setp.gtu" + type] = each([](T a, T b) { return !(a <= b); });
  set["setp.geu" + type] = each([](T a, T b) { return !(a < b); });
}

float flushed(float a) {
  return std::fpclassify(a) == FP_SUBNORMAL ? std::copysign(0.0F, a) : a;
}

void add_special_reals(InstructionSet& set) {
  set["rcp.approx.ftz.f64"] = each(
      [](double a) { return std::bit_cast<double>(std::bit_cast<uint64_t>(1 / a) >> 32 << 32); });
  set["div.approx.f32"] = each([](float a, float b) { return std::abs(b) > 0x1p126F ? 0 : a / b; });
  set["ex2.approx.f32"] = each([](float a) { return std::exp2(a); });
  set["ex2.approx.ftz.f32"] = each([](float a) { return flushed(std::exp2(flushed(a))); });
  set["fma.rm.f32"] = {[](const Step& step) {
    std::fesetround(FE_DOWNWARD);
    volatile Execute fused =
        each([](float a, float b, float c) { return std::fma(a, b, c); }).execute;
    fused(step);  // The compiler cannot move this call out from between the two.
    std::fesetround(FE_TONEAREST);
  }};
}

template <class To, class... From>
void add_integer_conversions(InstructionSet& set) {
  const auto add = [&]<class T>(T) {
    set["cvt" + name_of<To>() + name_of<T>()] = each([](T a) { return static_cast<To>(a); });
  };
  (add(From{}), ...);
  set["cvt.rn.f32" + name_of<To>()] = each([](To a) { return static_cast<float>(a); });
  set["cvt.rn.f64" + name_of<To>()] = each([](To a) { return static_cast<double>(a); });
}

template <class... Integers>
void add_conversions(InstructionSet& set) {
  (add_integer_conversions<Integers, Integers...>(set), ...);
  set["cvt.f64.f32"] = each([](float a) { return double{a}; });
  set["cvt.rn.f32.f64"] = each([](double a) { return static_cast<float>(a); });
  set["cvt.rzi.s64.f64"] = each([](double a) { return static_cast<int64_t>(a); });
  set["cvt.sat.f32.f32"] = each([](float a) { return a > 0 ? std::min(a, 1.0F) : 0.0F; });
  set["cvt.rn.f16.f32"] = each([](float a) { return c10::Half(a).x; });
  set["cvt.rn.bf16.f32"] = each([](float a) { return c10::BFloat16(a).x; });
  set["cvt.rn.f16x2.f32"] =
      each([](float a, float b) { return c10::Half(a).x * 0x10000U + c10::Half(b).x; });
  set["cvt.rn.bf16x2.f32"] =
      each([](float a, float b) { return c10::BFloat16(a).x * 0x10000U + c10::BFloat16(b).x; });
  set["cvt.f32.f16"] =
      each([](uint16_t a) { return static_cast<float>(c10::Half(a, c10::Half::from_bits())); });
  set["cvt.rna.tf32.f32"] =
      each([](float a) { return std::isnan(a) ? 0x7fffe000 : (to_bits(a) + 0x1000) & 0xffffe000; });
}

}  // namespace

void add_arithmetic(InstructionSet& set) {
  add_integers<int16_t, int32_t>(set);
  add_integers<uint16_t, uint32_t>(set);
  add_integers<int32_t, int64_t>(set);
  add_integers<uint32_t, uint64_t>(set);
  add_integers<int64_t, __int128>(set);
  add_integers<uint64_t, unsigned __int128>(set);
  add_bits<uint16_t>(set);
  add_bits<uint32_t>(set);
  add_bits<uint64_t>(set);
  add_special_bits(set);
  add_reals<float>(set);
  add_reals<double>(set);
  add_special_reals(set);
  add_conversions<int8_t, uint8_t, int16_t, uint16_t, int32_t, uint32_t, int64_t, uint64_t>(set);
}

}  // namespace emulation
