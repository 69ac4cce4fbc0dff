// Instructions that reach memory.
#include <utility>

#include "memory.h"

namespace emulation {
namespace {

// The address in operands `first` and the next.
char* place_of(const Step& step, size_t first, int lane, Space space, size_t bytes, Access access) {
  return memory.resolve(space, step.in(first)[lane] + step.in(first + 1)[lane],
                        static_cast<int>(bytes), step.warp.first_thread + lane, access);
}

template <Space kSpace, class T>
void load(const Step& step) {
  const size_t count = step.operand_count() - 2;
  const Lanes& base = step.in(count);
  const char* place = nullptr;
  uint64_t last_base = 0;
  for_each_lane(step.active, [&](int lane) {
    if (kSpace != Space::Parameter || place == nullptr || base[lane] != last_base) {
      place = place_of(step, count, lane, kSpace, count * sizeof(T), Access::Read);
      last_base = base[lane];
    }
    for (size_t i = 0; i < count; ++i) {
      T value;
      std::memcpy(&value, place + i * sizeof(T), sizeof(T));
      step.out(i)[lane] = to_bits(value);
    }
  });
}

template <Space kSpace, class T>
void store(const Step& step) {
  const size_t count = step.operand_count() - 2;
  for_each_lane(step.active, [&](int lane) {
    char* place = place_of(step, 0, lane, kSpace, count * sizeof(T), Access::Write);
    for (size_t i = 0; i < count; ++i) {
      std::memcpy(place + i * sizeof(T), &step.in(2 + i)[lane], sizeof(T));
    }
  });
}

template <Space kSpace, class T>
void add_transfers(InstructionSet& set, const std::string& space) {
  for (const char* kind : {".b", ".u", ".f", ".s"}) {
    for (const char* vector : {"", ".v2", ".v4"}) {
      const std::string suffix = space + vector + kind + std::to_string(8 * sizeof(T));
      set["ld" + suffix] = {kind[1] == 's' ? load<kSpace, std::make_signed_t<T>> : load<kSpace, T>};
      if (kSpace != Space::Parameter) {
        set["st" + suffix] = {store<kSpace, T>};
      }
    }
  }
}

template <Space kSpace>
void add_space(InstructionSet& set, const std::string& space) {
  add_transfers<kSpace, uint8_t>(set, space);
  add_transfers<kSpace, uint16_t>(set, space);
  add_transfers<kSpace, uint32_t>(set, space);
  add_transfers<kSpace, uint64_t>(set, space);
  set["cvta" + space + ".u64"] = {[](const Step& step) {
    const uint64_t window = kSpace == Space::Shared ? memory.shared_window() : 0;
    for_each_lane(step.active, [&](int lane) { step.out()[lane] = step.in(1)[lane] + window; });
  }};
  set["cvta.to" + space + ".u64"] = {[](const Step& step) {
    const uint64_t window = kSpace == Space::Shared ? memory.shared_window() : 0;
    for_each_lane(step.active, [&](int lane) { step.out()[lane] = step.in(1)[lane] - window; });
  }};
}

template <class T, Space kSpace = Space::Generic, class F>
void add_atomic(InstructionSet& set, const std::string& name, F) {
  set["atom" + name] =
      set[(kSpace == Space::Shared ? "atom" : "atom.global") + name] = {[](const Step& step) {
        for_each_lane(step.active, [&](int lane) {
          T& word =
              *reinterpret_cast<T*>(place_of(step, 1, lane, kSpace, sizeof(T), Access::Atomic));
          step.out()[lane] = std::exchange(word, F{}(word, static_cast<T>(step.in(3)[lane])));
        });
      }};
}

void copy_async(const Step& step) {
  for_each_lane(step.active, [&](int lane) {
    const auto in = [&](size_t operand) { return step.in(operand)[lane]; };
    memory.copy_async(step.warp.first_thread + lane, in(0) + in(1), in(2) + in(3),
                      static_cast<int>(in(4)), static_cast<int>(in(step.operand_count() - 1)));
  });
}

void fail_assert(const Step& step) {
  const auto* rule = __builtin_bit_cast(const char*, step.in(0)[__builtin_ctz(step.active)]);
  throw DeviceAssert(std::string("sparse_ext: device-side assert: ") + rule);
}

}  // namespace

void add_memory(InstructionSet& set) {
  add_space<Space::Generic>(set, "");
  add_space<Space::Global>(set, ".global");
  add_space<Space::Global>(set, ".global.nc");
  add_space<Space::Shared>(set, ".shared");
  add_space<Space::Shared>(set, ".shared::cta");
  add_space<Space::Local>(set, ".local");
  add_space<Space::Parameter>(set, ".param");

  add_atomic<uint32_t>(set, ".or.b32", [](auto a, auto b) { return a | b; });
  add_atomic<uint32_t, Space::Shared>(set, ".shared.or.b32", [](auto a, auto b) { return a | b; });
  add_atomic<uint64_t>(set, ".or.b64", [](auto a, auto b) { return a | b; });
  add_atomic<uint32_t>(set, ".max.u32", [](auto a, auto b) { return std::max(a, b); });
  add_atomic<uint64_t>(set, ".add.u64", [](auto a, auto b) { return a + b; });
  add_atomic<uint64_t>(set, ".max.u64", [](auto a, auto b) { return std::max(a, b); });
  add_atomic<uint32_t>(set, ".exch.b32", [](auto, auto b) { return b; });
  add_atomic<uint64_t>(set, ".exch.b64", [](auto, auto b) { return b; });

  set["cp.async.cg.shared.global"] = set["cp.async.ca.shared.global"] = {copy_async};
  set["prefetch.global.L2"] = {[](const Step&) {}};
  set["cp.async.commit_group"] = {[](const Step& step) {
    for_each_lane(step.active,
                  [&](int lane) { memory.commit_copies(step.warp.first_thread + lane); });
  }};
  set["cp.async.wait_group"] = {[](const Step& step) {
    for_each_lane(step.active, [&](int lane) {
      memory.wait_for_copies(step.warp.first_thread + lane, step.in(0)[lane]);
    });
  }};

  set["st.param.b32"] = set["st.param.b64"] = {[](const Step& step) { step.out() = step.in(2); }};
  set["call __assertfail"] = {fail_assert};
  set["trap"] = {[](const Step&) { throw Violation("a trap"); }};
}

}  // namespace emulation
