// In place of cuda/device/ptx/launch.cuh. Here a kernel ends before the next one starts.
#pragma once

namespace tilewise::cuda {

inline void await_previous_kernel() {}
inline void let_next_kernel_start() {}

}  // namespace tilewise::cuda
