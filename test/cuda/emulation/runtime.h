// What stands in for the CUDA runtime behind nvcc's host code.
#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <optional>

#include "parser.h"

namespace emulation {

class Runtime {
 public:
  struct Function {
    Module* module;
    std::string name;
    size_t most_dynamic_bytes = 0;  // If raised.
    int64_t launches = 0;
  };

  // The one stream that launches may name, so that work on any other is caught.
  void* stream() { return this; }

  void launch(Function& function, const Grid& grid, void** arguments);
  // Does some work of the stream now. Under capture it is also kept for the replay.
  void enqueue(const std::function<void()>& work);
  // Throws, and keeps the reason: a test that expects an error must not take this for it.
  [[noreturn]] void reject(const std::string& reason);

  std::map<const void*, Function> functions;  // By their stubs on the host.
  int architecture = 80;                      // What the host is told that the code was built for.
  int64_t launches = 0;
  std::string violations;
  int processors = 1;                // So that grid-stride loops go round at small sizes.
  std::optional<std::string> loads;  // If asked for: each launch's name, blocks and Work.
  bool is_capturing = false;
  std::vector<std::function<void()>> captured;

 private:
  std::mutex mutex_;
};

Runtime& runtime();

}  // namespace emulation
