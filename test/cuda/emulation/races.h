// Finds two accesses to a byte, one of them a write, that nothing puts in order. That does not
// depend on the order in which the threads happen to run.
#pragma once

#include <algorithm>

#include "machine.h"

namespace emulation {

enum class Access : uint8_t { Read, Write, Atomic, PendingWrite };

// What has synchronized with what. Blocks run one after another, so one time serves them all.
class Clock {
 public:
  struct Stamp {
    uint32_t time = 0;  // 0 for never.
    uint16_t thread = 0;
    Access access = Access::Read;
  };

  void start_grid() {
    now_ = 0;
    met_ = {};
  }
  void start_block() { block_start_ = barrier_ = ++now_; }
  void pass_barrier() { barrier_ = ++now_; }

  void meet(int first_thread, Mask members) {
    ++now_;
    for_each_lane(members, [&](int lane) {
      auto& [last, largest] = met_[first_thread + lane];
      last = {members, now_};
      if (largest.time < barrier_ || (largest.members & ~members) == 0) {
        largest = last;
      }
    });
  }

  Stamp stamp(int thread, Access access) const {
    return {now_, static_cast<uint16_t>(thread), access};
  }

  bool is_of_another_block(Stamp stamp) const {
    return stamp.time != 0 && stamp.time < block_start_;
  }

  // Whether that access is surely over before what `thread` does now.
  bool precedes(Stamp stamp, int thread) const {
    if (stamp.time < barrier_) {
      return !is_of_another_block(stamp);
    }
    const auto covers = [&](Meeting meeting) {
      return stamp.time < meeting.time && (meeting.members >> stamp.thread % kLanes & 1) != 0;
    };
    return stamp.thread == thread || (stamp.thread / kLanes == thread / kLanes &&
                                      (covers(met_[thread][0]) || covers(met_[thread][1])));
  }

 private:
  struct Meeting {
    Mask members;
    uint32_t time;
  };

  uint32_t now_ = 0;
  uint32_t block_start_ = 0;
  uint32_t barrier_ = 0;
  std::array<std::array<Meeting, 2>, 1024> met_{};  // A thread's last, and its largest.
};

// Each byte's last write, and its reads since.
class History {
 public:
  // The first race is described in `race`.
  History(const char* memory, const Clock& clock, std::string& race)
      : memory_(memory), clock_(clock), race_(race) {}

  void clear() {
    pages_.clear();
    last_page_ = nullptr;
  }

  // The address is a multiple of `bytes`, a power of two up to 16.
  void record(uint64_t address, int bytes, int thread, Access access) {
    const Clock::Stamp now = clock_.stamp(thread, access);
    for_each_cell(address, bytes, [&](Cell& cell) {
      if (cell.write.access == Access::PendingWrite) {
        throw Violation("the target of a cp.async is used before its wait");
      }
      if (access != Access::Atomic || cell.write.access != Access::Atomic) {
        check(cell.write, now);
      }
      if (access == Access::Read) {
        add_read(cell, now);
        return;
      }
      check(cell.reads[0], now);
      check(cell.reads[1], now);
      // Of atomics, one that stays unordered is kept.
      if (access != Access::Atomic || clock_.precedes(cell.write, thread)) {
        cell = {now, {}};
      }
    });
  }

  void complete_write(uint64_t address, int bytes, int thread) {
    for_each_cell(address, bytes,
                  [&](Cell& cell) { cell.write = clock_.stamp(thread, Access::Write); });
  }

 private:
  static constexpr uint64_t kPageBytes = 512;

  // Two reads that are unordered are enough: a writer differs from one of them.
  struct Cell {
    Clock::Stamp write;
    std::array<Clock::Stamp, 2> reads;
  };

  // A cell stands for as many bytes as the page's narrowest access had.
  struct Page {
    int shift = 4;
    std::vector<Cell> cells;
  };

  void check(Clock::Stamp earlier, Clock::Stamp now) const {
    if (!clock_.precedes(earlier, now.thread) && race_.empty()) {
      const auto verb = [](Clock::Stamp stamp) {
        return "thread " + std::to_string(stamp.thread) +
               (stamp.access == Access::Read ? " reads" : " writes");
      };
      race_ = std::string("a race in ") + memory_ + " memory: " + verb(now) + " what " +
              verb(earlier) + (clock_.is_of_another_block(earlier) ? " in another block" : "");
    }
  }

  void add_read(Cell& cell, Clock::Stamp now) const {
    auto& [first, second] = cell.reads;
    if (clock_.precedes(first, now.thread)) {
      first = now;
    } else if (clock_.precedes(second, now.thread) ||
               second.thread / kLanes == first.thread / kLanes) {
      second = now;
    }
  }

  template <class F>
  void for_each_cell(uint64_t address, int bytes, const F& f) {
    if (last_page_ == nullptr || last_number_ != address / kPageBytes) {
      last_number_ = address / kPageBytes;
      last_page_ = &pages_[last_number_];
    }
    Page& page = *last_page_;
    if (page.cells.empty() || bytes < 1 << page.shift) {
      const int shift = __builtin_ctz(bytes);
      std::vector<Cell> finer(kPageBytes >> shift);
      for (size_t i = 0; !page.cells.empty() && i < finer.size(); ++i) {
        finer[i] = page.cells[i >> (page.shift - shift)];
      }
      page = {shift, std::move(finer)};
    }
    std::for_each_n(&page.cells[address % kPageBytes >> page.shift], bytes >> page.shift, f);
  }

  const char* memory_;
  const Clock& clock_;
  std::string& race_;
  std::unordered_map<uint64_t, Page> pages_;
  uint64_t last_number_ = 0;
  Page* last_page_ = nullptr;
};

}  // namespace emulation
