// Messages for errors and warnings.
#pragma once

#include <string>
#include <string_view>
#include <type_traits>

#include "tilewise/tensor.h"

namespace tilewise {

template <class... Parts>
void append(std::string& text, const Parts&... parts) {
  const auto append_one = [&]<class Part>(const Part& part) {
    if constexpr (std::is_integral_v<Part>) {
      text += std::to_string(part);
    } else if constexpr (std::is_same_v<Part, DType> || std::is_same_v<Part, Device>) {
      text += name_of(part);
    } else {
      text += part;
    }
  };
  (append_one(parts), ...);
}

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::string text;
  append(text, parts...);
  return text;
}

// "[2, 128, 8, 64]"
std::string shape_of(const Tensor& tensor);

void warn(const std::string& message);

}  // namespace tilewise
