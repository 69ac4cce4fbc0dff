// Runs a grid one block at a time, and each warp as far as its next barrier. Lanes that stand at
// one instruction take it together. The order of blocks and of warps changes with each launch.
#include <algorithm>
#include <climits>
#include <numeric>
#include <random>

#include "memory.h"

namespace emulation {
namespace {

class RunningWarp {
 public:
  void start(const Kernel& kernel, const Grid& grid, unsigned block, int first_thread) {
    kernel_ = &kernel;
    warp_.first_thread = first_thread;
    auto& registers = warp_.registers;
    registers.resize(std::max<size_t>(registers.size(), kernel.registers));
    registers[kBlockSize].fill(grid.threads);
    registers[kBlock].fill(block);
    registers[kGridSize].fill(grid.blocks);
    std::iota(registers[kThread].begin(), registers[kThread].end(), first_thread);
    std::iota(registers[kLane].begin(), registers[kLane].end(), 0);
    for (int lane = 0; lane < kLanes; ++lane) {
      registers[kLocalMemory][lane] = memory.local_of(first_thread + lane);
    }
    paths_ = {{0, kAllLanes, false}};
    instructions_ = 0;
  }

  int64_t instructions() const { return instructions_; }

  // Returns the barrier at which all its lanes then wait, or null if they have all ended.
  const Instruction* run() {
    while (true) {
      const auto first = std::min_element(paths_.begin(), paths_.end(), [](Path a, Path b) {
        return std::pair(a.waits, a.place) < std::pair(b.waits, b.place);
      });
      if (first == paths_.end()) {
        return nullptr;
      }
      if (first->waits) {
        return barrier();
      }
      const Path path = *first;
      paths_.erase(first);
      follow(path.place, path.lanes);
    }
  }

  Step at_barrier() { return {*kernel_, kernel_->code[paths_[0].place], warp_, kAllLanes}; }
  void pass_barrier() { paths_ = {{paths_[0].place + 1, kAllLanes, false}}; }

 private:
  struct Path {
    int place;
    Mask lanes;
    bool waits;
  };

  const Instruction* barrier() const {
    const Instruction& instruction = kernel_->code[paths_[0].place];
    const bool is_barrier = instruction.operation.flow == Flow::MeetBlock;
    if (!is_barrier || paths_[0].lanes != kAllLanes) {
      throw Violation(std::string(is_barrier ? "a barrier" : "a shuffle or other warp operation") +
                      " was not reached by all of its threads, at " + instruction.text);
    }
    return &instruction;
  }

  // Lanes that come to others join them, and those that waited there look again.
  void add_path(int place, Mask lanes, bool waits = false) {
    if (lanes == 0) {
      return;
    }
    for (Path& path : paths_) {
      if (path.place == place) {
        path = {place, path.lanes | lanes, false};
        return;
      }
    }
    paths_.push_back({place, lanes, waits});
  }

  Mask guarded(const Instruction& instruction, Mask lanes) const {
    if (instruction.guard < 0) {
      return lanes;
    }
    const Lanes& guard = warp_.registers[instruction.guard];
    Mask passing = 0;
    for (int lane = 0; lane < kLanes; ++lane) {
      passing |= static_cast<Mask>(guard[lane] & 1) << lane;
    }
    return lanes & (instruction.is_negated ? ~passing : passing);
  }

  // The lanes whose partners are all here.
  static Mask complete(const Step& step) {
    const Flow flow = step.instruction.operation.flow;
    if (flow != Flow::MeetMembers) {
      return flow == Flow::MeetWarp && step.active == kAllLanes ? kAllLanes : 0;
    }
    const Lanes& masks = step.in(step.operand_count() - 1);
    Mask ready = 0;
    for (Mask rest = step.active; rest != 0;) {
      const auto members = static_cast<Mask>(masks[__builtin_ctz(rest)]);
      bool agree = (members & rest & -rest) != 0;
      for_each_lane(members & step.active,
                    [&](int lane) { agree = agree && static_cast<Mask>(masks[lane]) == members; });
      if (!agree) {
        throw Violation("the lanes of a shuffle or ballot disagree on its mask");
      }
      ready |= (members & ~step.active) == 0 ? members : 0;
      rest &= ~members;
    }
    return ready;
  }

  // Runs until the lanes part, end, wait or reach others.
  void follow(int place, Mask lanes) {
    int others = INT_MAX;
    for (const Path& path : paths_) {
      others = path.place > place ? std::min(others, path.place) : others;
    }
    try {
      for (; place != others; ++place) {
        const Instruction& instruction = kernel_->code.at(place);
        const auto [execute, flow] = instruction.operation;
        const Step step{*kernel_, instruction, warp_, guarded(instruction, lanes)};
        ++instructions_;
        if (step.active == 0) {
          continue;
        }
        const Mask going = flow == Flow::Next ? step.active : complete(step);
        if (going != 0) {
          const bool had_no_race = memory.race.empty();
          execute({*kernel_, instruction, warp_, going});
          if (had_no_race && !memory.race.empty()) {
            memory.race += ", at " + instruction.text;
          }
        }
        if (going != step.active) {
          const Mask leaving = step.active & ~going;
          if (flow != Flow::Exit) {
            add_path(flow == Flow::Branch ? instruction.target : place, leaving,
                     flow != Flow::Branch);
          }
          return add_path(place + 1, lanes & ~leaving);
        }
      }
    } catch (const Violation& violation) {
      throw Violation(violation.what() + (", at " + kernel_->code.at(place).text));
    }
    add_path(place, lanes);
  }

  const Kernel* kernel_ = nullptr;
  Warp warp_;
  std::vector<Path> paths_;
  int64_t instructions_ = 0;
};

std::array<RunningWarp, 1024 / kLanes> warps;

// A barrier with three operands gives every thread the "or" of the last.
void reduce_at_barrier(const std::vector<unsigned>& order) {
  bool any = false;
  for (const unsigned index : order) {
    const Step step = warps[index].at_barrier();
    for_each_lane(kAllLanes, [&](int lane) { any = any || step.in(2)[lane] != 0; });
  }
  for (const unsigned index : order) {
    warps[index].at_barrier().out().fill(any ? 1 : 0);
  }
}

void run_block(const std::vector<unsigned>& order) {
  while (true) {
    const Instruction* barrier = warps[order[0]].run();
    for (size_t i = 1; i < order.size(); ++i) {
      if (warps[order[i]].run() != barrier) {
        throw Violation("a barrier was not reached by all of its threads");
      }
    }
    if (barrier == nullptr) {
      return;
    }
    if (barrier->operands.size() == 3) {
      reduce_at_barrier(order);
    } else if (barrier->operands.size() != 1) {
      throw Violation("a barrier for part of a block is not modelled");
    }
    memory.clock.pass_barrier();
    for (const unsigned index : order) {
      warps[index].pass_barrier();
    }
  }
}

std::vector<unsigned> in_some_order(unsigned count, int64_t seed) {
  std::vector<unsigned> items(count);
  std::iota(items.begin(), items.end(), 0);
  if (seed % 3 == 1) {
    std::reverse(items.begin(), items.end());
  } else if (seed % 3 == 2) {
    std::shuffle(items.begin(), items.end(), std::minstd_rand(seed));
  }
  return items;
}

}  // namespace

Work run_grid(const Kernel& kernel, const Grid& grid, int64_t seed) {
  memory.start_grid(kernel, grid);
  const std::vector<unsigned> order = in_some_order(grid.threads / kLanes, seed);
  Work work;
  for (const unsigned block : in_some_order(grid.blocks, seed)) {
    memory.start_block();
    for (const unsigned index : order) {
      warps[index].start(kernel, grid, block, static_cast<int>(index) * kLanes);
    }
    run_block(order);
    int64_t own = 0;
    for (const unsigned index : order) {
      own += warps[index].instructions();
    }
    work = {work.total + own, std::max(work.of_busiest_block, own)};
  }
  if (!memory.race.empty()) {
    throw Violation(memory.race);
  }
  return work;
}

}  // namespace emulation
