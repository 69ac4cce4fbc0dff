// torch's headers for torch.func include this library, which its packages leave out. They name it
// only in functions that common/private_api.cpp never calls, so declarations are enough.
#pragma once

#if __has_include_next(<nlohmann/json.hpp>)
#include_next <nlohmann/json.hpp>
#else
#include <string>

namespace nlohmann {

struct json {
  json();
  template <class T>
  explicit json(const T&);

  static json parse(const std::string&);
  std::string dump() const;
  template <class T>
  T get() const;
};

}  // namespace nlohmann
#endif
