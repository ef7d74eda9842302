// Kernels on a device: compiled and loaded on first use, and launched.
#pragma once

#include <array>
#include <string>

#include "core/portable.h"
#include "cuda/driver.h"
#include "cuda/variant.h"

namespace tilewise::cuda {

struct Grid {
  i64 blocks;
  int threads;
  int shared_bytes = 0;
  bool starts_early = false;  // where the GPU can; see device/ptx/launch.cuh

  Grid early() const { return {blocks, threads, shared_bytes, true}; }
};

class Module {
 public:
  // Safe from any thread, and while a graph is being captured.
  Module(const Stream& stream, const std::string& source);
  Module(const Stream& stream, const Variant& variant);

  // Each argument points to the kernel's parameter. An empty grid launches nothing.
  template <class... Arguments>
  void launch(const char* kernel, Grid grid, const Arguments*... arguments) const {
    std::array<void*, sizeof...(Arguments)> pointers{static_cast<void*>(const_cast<Arguments*>(arguments))...};
    launch_packed(kernel, grid, pointers.data());
  }

 private:
  struct Loaded;

  void launch_packed(const char* kernel, Grid grid, void** arguments) const;

  const Stream& stream_;
  Loaded* loaded_ = nullptr;
};

}  // namespace tilewise::cuda
