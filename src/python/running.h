// How the binding calls into the core.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdlib>
#include <string>
#include <utility>
#include <vector>

#include "core/portable.h"
#include "python/convert.h"
#include "tilewise/attention.h"

namespace tilewise::python {

// The core may warn while the interpreter is unlocked, so warnings wait here until its call returns.
inline thread_local std::vector<std::string> pending_warnings;

inline Resources resources_of(std::uintptr_t stream, int threads, void* workspace = nullptr, std::size_t bytes = 0) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): PyTorch gives the stream as an int
  return {workspace, bytes, reinterpret_cast<void*>(stream), threads};
}

// On the device of `like`. Given that tensor's dtype it has the same, which PyTorch allocates faster than bytes.
struct Workspace {
  Workspace(nanobind::handle like, std::size_t bytes, std::uintptr_t stream, int threads,
            std::optional<DType> dtype_of_like = {})
      : tensor(new_empty(
            like, std::array{static_cast<std::int64_t>(ceil_div(bytes, size_of(dtype_of_like.value_or(DType::uint8))))},
            dtype_of_like ? std::nullopt : std::optional(DType::uint8))),
        resources(resources_of(stream, threads, address_of(tensor), bytes)) {}

  nanobind::object tensor;
  Resources resources;
};

// An environment variable, or "" if it is not set.
inline std::string_view setting(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): the interpreter is locked
  return value == nullptr ? "" : value;
}

// Lets other Python threads run meanwhile.
template <class Work>
void run_unlocked(Work work) {
  {
    const nanobind::gil_scoped_release unlocked;
    work();
  }
  for (const std::string& message : std::exchange(pending_warnings, {})) {
    if (PyErr_WarnEx(PyExc_RuntimeWarning, message.c_str(), 1) != 0) throw nanobind::python_error();
  }
}

}  // namespace tilewise::python
