// A GPU in software: decoded PTX, and the warps that run it.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <unordered_map>
#include <vector>

namespace emulation {

constexpr int kLanes = 32;
using Mask = uint32_t;
constexpr Mask kAllLanes = 0xffffffff;

// A register. A read takes as many low bits as its type has.
using Lanes = std::array<uint64_t, kLanes>;

// The kernel broke a rule of CUDA, or is beyond this model.
struct Violation : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The library knows no such type, so that it can no more catch one than it could on a GPU.
struct DeviceAssert : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Step;
using Execute = void (*)(const Step&);

enum class Flow {
  Next,
  Branch,
  Exit,
  MeetMembers,  // Waits for the lanes that its last operand names.
  MeetWarp,
  MeetBlock,
};

struct Operation {
  Execute execute = nullptr;
  Flow flow = Flow::Next;
};

// By opcode with all its modifiers, so that nothing is ever run as something similar.
using InstructionSet = std::unordered_map<std::string, Operation>;
void add_arithmetic(InstructionSet& set);
void add_memory(InstructionSet& set);
void add_collectives(InstructionSet& set);

// Every kernel's first registers.
enum Special { kThread, kBlockSize, kBlock, kGridSize, kLane, kLocalMemory, kSink, kSpecials };

struct Instruction {
  Operation operation;
  // Registers, or the complement of a constant's number. Vectors are flattened, and an address is a
  // base and an offset.
  std::vector<int> operands;
  int guard = -1;
  bool is_negated = false;
  int target = 0;
  std::string text;
};

constexpr uint32_t kStaticShared = 1024;  // Where each kind starts.
constexpr uint32_t kDynamicShared = 64 * 1024;
constexpr uint32_t kMostSharedBytes = 99 * 1024;  // The least that an Ampere or later GPU offers.

struct Kernel {
  struct Parameter {
    size_t offset;
    size_t bytes;
  };

  std::string name;
  std::vector<Instruction> code;
  std::vector<Lanes> constants;
  int registers = kSpecials;
  std::vector<Parameter> parameters;
  alignas(128) std::array<char, 32764> arguments{};
  uint32_t static_shared_bytes = 0;
  size_t local_bytes = 0;
  unsigned most_threads = 1024;
};

struct Warp {
  std::vector<Lanes> registers;
  int first_thread = 0;
};

template <class T>
T from_bits(uint64_t bits) {
  if constexpr (std::is_floating_point_v<T>) {
    const auto word = static_cast<std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>(bits);
    return __builtin_bit_cast(T, word);
  } else {
    return static_cast<T>(bits);
  }
}

template <class T>
uint64_t to_bits(T value) {
  if constexpr (std::is_floating_point_v<T>) {
    return __builtin_bit_cast(std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>, value);
  } else {
    return static_cast<uint64_t>(value);
  }
}

template <class F>
inline __attribute__((always_inline)) void for_each_lane(Mask lanes, const F& f) {
  for (; lanes != 0; lanes &= lanes - 1) {
    f(__builtin_ctz(lanes));
  }
}

// One instruction, for some lanes of one warp.
struct Step {
  const Kernel& kernel;
  const Instruction& instruction;
  Warp& warp;
  Mask active;

  size_t operand_count() const { return instruction.operands.size(); }

  const Lanes& in(size_t operand) const {
    const int slot = instruction.operands.at(operand);
    return slot >= 0 ? warp.registers[slot] : kernel.constants[~slot];
  }

  Lanes& out(size_t operand = 0) const {
    return warp.registers.at(instruction.operands.at(operand));
  }
};

struct Grid {
  unsigned blocks;
  unsigned threads;
  size_t shared_bytes;
};

// In instructions of a warp.
struct Work {
  int64_t total = 0;
  int64_t of_busiest_block = 0;
};

// The kernel's arguments are in place. `seed` chooses the order of blocks and warps.
Work run_grid(const Kernel& kernel, const Grid& grid, int64_t seed);

}  // namespace emulation
