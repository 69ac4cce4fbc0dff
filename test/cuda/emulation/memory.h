// The memory that a running grid sees. Every access is checked for bounds, alignment and races.
#pragma once

#include "races.h"

namespace emulation {

enum class Space { Generic, Global, Shared, Local, Parameter };

// Reads of global memory, in bytes.
struct Traffic {
  int64_t total = 0;
  int64_t in_vectors = 0;        // Of 16 bytes.
  int64_t most_of_a_thread = 0;  // In one launch.
};

class Memory {
 public:
  void start_grid(const Kernel& kernel, const Grid& grid);
  // Fresh memory holds NaN as a value, and -1 as an index.
  void start_block();

  // Addresses are the host's, but those in the shared space, which are offsets.
  char* resolve(Space space, uint64_t address, int bytes, int thread, Access access);
  uint64_t shared_window() const { return reinterpret_cast<uintptr_t>(shared_.data()); }
  uint64_t local_of(int thread) const;

  // The source is read now. The target is written at the wait, and may not be touched until then.
  void copy_async(int thread, uint64_t target, uint64_t source, int bytes, int source_bytes);
  void commit_copies(int thread);
  void wait_for_copies(int thread, uint64_t groups_left);

  Clock clock;
  Traffic traffic;
  // It counts only if the grid ends. Bad indices may make threads meet before one of them asserts.
  std::string race;

 private:
  struct Copy {
    uint32_t target;
    int bytes;
    uint64_t group;
    std::array<char, 16> data;
  };
  struct Copies {
    std::vector<Copy> pending;
    uint64_t groups = 0;
  };

  const Kernel* kernel_ = nullptr;
  size_t dynamic_bytes_ = 0;
  size_t local_stride_ = 0;
  alignas(128) std::array<char, kDynamicShared + kMostSharedBytes> shared_{};
  std::vector<char> local_;
  std::vector<Copies> copies_;
  std::vector<int64_t> bytes_read_;
  History global_history_{"global", clock, race};
  History shared_history_{"shared", clock, race};
};

extern Memory memory;

}  // namespace emulation
