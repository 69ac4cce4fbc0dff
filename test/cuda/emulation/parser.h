// From PTX text to kernels.
#pragma once

#include <map>
#include <memory>
#include <string_view>

#include "machine.h"

namespace emulation {

class Module {
 public:
  struct Variable {
    uint64_t address;
    std::string bytes;
  };

  // Keeps a view of the text.
  explicit Module(std::string_view ptx);

  // Decodes it at first use.
  Kernel& kernel(const std::string& name);

 private:
  std::map<std::string, std::string_view> sources_;
  std::map<std::string, Variable> variables_;
  std::map<std::string, std::unique_ptr<Kernel>> kernels_;
};

}  // namespace emulation
