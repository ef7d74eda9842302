// From Hopper on, a kernel may start while the one before it in the stream still runs; see Grid::starts_early.
#pragma once

#include "core/portable.h"

namespace tilewise::cuda {

// Until that one has ended, and its writes are visible. Such a kernel touches no global memory before.
TILEWISE_INLINE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

TILEWISE_INLINE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace tilewise::cuda
