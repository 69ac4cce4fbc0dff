// Instructions in which lanes work together. The layouts of fragments are the PTX manual's, and
// Triton's code checks them.
#include <c10/util/Half.h>

#include "memory.h"

namespace emulation {
namespace {

enum class Shuffle { Up, Down, Butterfly, Index };

// Its operands are the result, a predicate if kReports, a value, a lane, a range and the members.
template <Shuffle kMode, bool kReports>
void shuffle(const Step& step) {
  constexpr size_t kValue = kReports ? 2 : 1;
  const Lanes values = step.in(kValue);
  for_each_lane(step.active, [&](int lane) {
    const auto in = [&](size_t operand) {
      return static_cast<int>(step.in(kValue + operand)[lane]);
    };
    const int given = in(1) & 31;
    const int segment = in(2) >> 8 & 31;
    const int limit = (lane & segment) | (in(2) & 31 & ~segment);
    int source = kMode == Shuffle::Up          ? lane - given
                 : kMode == Shuffle::Down      ? lane + given
                 : kMode == Shuffle::Butterfly ? lane ^ given
                                               : (lane & segment) | (given & ~segment);
    const bool is_inside = kMode == Shuffle::Up ? source >= limit : source <= limit;
    source = is_inside ? source : lane;
    if ((in(3) >> source & 1) == 0) {
      throw Violation("a shuffle reads a lane outside its mask");
    }
    step.out()[lane] = values[source];
    if (kReports) {
      step.out(1)[lane] = is_inside ? 1 : 0;
    }
  });
}

template <Shuffle kMode>
void add_shuffle(InstructionSet& set, const std::string& opcode) {
  set[opcode] = {shuffle<kMode, false>, Flow::MeetMembers};
  set[opcode + " with a predicate"] = {shuffle<kMode, true>, Flow::MeetMembers};
}

void ballot(const Step& step) {
  Mask votes = 0;
  for_each_lane(step.active, [&](int lane) { votes |= step.in(1)[lane] != 0 ? 1U << lane : 0; });
  for_each_lane(step.active, [&](int lane) { step.out()[lane] = votes & step.in(2)[lane]; });
}

void order_members(const Step& step) {
  for (Mask rest = step.active; rest != 0;) {
    const auto members = static_cast<Mask>(step.in(0)[__builtin_ctz(rest)]);
    memory.clock.meet(step.warp.first_thread, members);
    rest &= ~members;
  }
}

// Eight lanes give the rows of each 8 x 8 matrix. A lane gets two neighbours in row lane / 4.
template <bool kTransposes>
void load_matrices(const Step& step) {
  const size_t count = step.operand_count() - 2;
  std::array<std::array<uint16_t, 8>, kLanes> rows{};
  for (size_t lane = 0; lane < 8 * count; ++lane) {
    std::memcpy(&rows[lane],
                memory.resolve(Space::Shared, step.in(count)[lane] + step.in(count + 1)[lane], 16,
                               step.warp.first_thread + static_cast<int>(lane), Access::Read),
                16);
  }
  for (size_t matrix = 0; matrix < count; ++matrix) {
    const auto at = [&](int row, int column) -> uint32_t {
      return kTransposes ? rows[8 * matrix + column][row] : rows[8 * matrix + row][column];
    };
    Lanes& out = step.out(matrix);
    for (int lane = 0; lane < kLanes; ++lane) {
      out[lane] = at(lane / 4, lane % 4 * 2) | at(lane / 4, lane % 4 * 2 + 1) << 16;
    }
  }
}

float from_half(uint32_t bits) {
  return c10::Half(static_cast<uint16_t>(bits), c10::Half::from_bits());
}

float from_bfloat16(uint32_t bits) {
  return from_bits<float>(bits << 16);
}

float from_tf32(uint32_t bits) {
  return from_bits<float>(bits & 0xffffe000);
}

// (16, depth) times (depth, 8), where a register has kPacked values along the depth. The operands
// are four registers of results, four of A, two of B and four to add.
template <int kPacked, float (*kWiden)(uint32_t)>
void multiply_fragments(const Step& step) {
  constexpr int kDepth = 8 * kPacked;
  float a[16][kDepth];
  float b[kDepth][8];
  for (int part = 0; part < 6; ++part) {
    const Lanes& in = step.in(4 + part);
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int i = 0; i < kPacked; ++i) {
        const int depth = lane % 4 * kPacked + i;
        (part < 4 ? a[lane / 4 + part % 2 * 8][depth + part / 2 * (kDepth / 2)]
                  : b[depth + part % 2 * (kDepth / 2)][lane / 4]) =
            kWiden(static_cast<uint32_t>(in[lane]) >> 16 * i);
      }
    }
  }
  float sums[16][8] = {};
  for (int row = 0; row < 16; ++row) {
    for (int depth = 0; depth < kDepth; ++depth) {
      for (int column = 0; column < 8; ++column) {
        sums[row][column] += a[row][depth] * b[depth][column];
      }
    }
  }
  for (int part = 0; part < 4; ++part) {
    const Lanes& before = step.in(10 + part);
    Lanes& out = step.out(part);
    for (int lane = 0; lane < kLanes; ++lane) {
      out[lane] = to_bits(from_bits<float>(before[lane]) +
                          sums[lane / 4 + part / 2 * 8][lane % 4 * 2 + part % 2]);
    }
  }
}

}  // namespace

void add_collectives(InstructionSet& set) {
  add_shuffle<Shuffle::Up>(set, "shfl.sync.up.b32");
  add_shuffle<Shuffle::Down>(set, "shfl.sync.down.b32");
  add_shuffle<Shuffle::Butterfly>(set, "shfl.sync.bfly.b32");
  add_shuffle<Shuffle::Index>(set, "shfl.sync.idx.b32");
  set["vote.sync.ballot.b32"] = {ballot, Flow::MeetMembers};
  set["bar.warp.sync"] = {order_members, Flow::MeetMembers};
  set["bar.sync"] = set["bar.red.or.pred"] = {nullptr, Flow::MeetBlock};
  for (const std::string count : {".x1", ".x2", ".x4"}) {
    const std::string opcode = "ldmatrix.sync.aligned.m8n8" + count;
    set[opcode + ".shared.b16"] = {load_matrices<false>, Flow::MeetWarp};
    set[opcode + ".trans.shared.b16"] = {load_matrices<true>, Flow::MeetWarp};
  }
  set["mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"] = {multiply_fragments<2, from_half>,
                                                              Flow::MeetWarp};
  set["mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"] = {
      multiply_fragments<2, from_bfloat16>, Flow::MeetWarp};
  set["mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"] = {multiply_fragments<1, from_tf32>,
                                                               Flow::MeetWarp};
}

}  // namespace emulation
