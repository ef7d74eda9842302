// How the binding calls into the core.
#pragma once

#include <nanobind/nanobind.h>

#include <string>
#include <utility>
#include <vector>

#include "tilewise/attention.h"

namespace tilewise::python {

// The core may warn while the interpreter is unlocked, so warnings wait here until its call returns.
inline thread_local std::vector<std::string> pending_warnings;

inline Resources resources_of(std::uintptr_t stream, int threads, void* workspace = nullptr, std::size_t bytes = 0) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): PyTorch gives the stream as an int
  return {workspace, bytes, reinterpret_cast<void*>(stream), threads};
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
