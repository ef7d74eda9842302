// Which main loops a GPU runs, and with tiles of what size.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "core/portable.h"

namespace tilewise::cuda {

enum class Family : u8 {
  sm86,  // the sm80 loops, in 99 KB of shared memory
  sm80,  // mma.sync and cp.async, in 163 KB
  sm90,  // wgmma and TMA, in 227 KB
};

// The most that one of its blocks takes.
constexpr int shared_bytes_of(Family family) {
  return (family == Family::sm86 ? 99 : family == Family::sm80 ? 163 : 227) << 10;
}

struct Machine {
  int capability;  // 90 is Hopper
  int multiprocessors;
  int l2_bytes;
  int shared_bytes;  // for one block
};

// A typical GPU of this compute capability, which runs the same kernels as all others.
Machine typical_machine(int capability);

std::string_view name_of(Family family);

// Why no family runs there, or not the one that TILEWISE_CUDA_KERNELS names. It follows the name of the device.
std::optional<std::string> family_refusal(Machine machine);

// The named one, or else the fastest, for a machine that is not refused.
Family family_for(Machine machine);

}  // namespace tilewise::cuda
