#include "cuda/writing.h"

#include "cuda/device/params.h"
#include "cuda/module.h"
#include "cuda/variant.h"

namespace tilewise::cuda {

void launch_writes(const cache::Writes& writes, const Stream& stream) {
  if (writes.tasks() == 0) return;
  constexpr i64 kMostBlocks = 1 << 20;  // the rest are looped over
  i64 units = 1;
  for (const cache::Transfer& transfer : writes.transfers) units = max(units, i64{transfer.heads} * transfer.units);
  const int threads = static_cast<int>(min<i64>(round_up<i64>(units, kWarp), kHelperThreads));
  static const std::string source = writing_source();
  const bool quantizes = writes.transfers[0].quantizes || writes.transfers[1].quantizes;
  Module(stream, source)
      .launch(quantizes ? "write_tokens" : "copy_tokens", {min(writes.tasks(), kMostBlocks), threads}, &writes);
}

}  // namespace tilewise::cuda
