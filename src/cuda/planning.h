// The launches of device/planning.cuh, device/listing.cuh and device/choosing.cuh.
#pragma once

#include <span>

#include "cuda/driver.h"
#include "mask/chunks.h"
#include "mask/evictions.h"
#include "mask/plan.h"
#include "mask/tile_lists.h"

namespace tilewise::cuda {

void build_plans(std::span<const mask::Plan> plans, const Stream& stream);
void launch_listing(const mask::TileLists& lists, mask::TileLists::Step step, const mask::Program& program,
                    const Stream& stream);
void launch_evictions(const mask::Evictions& job, const Stream& stream);
void launch_chunk_step(const mask::Chunks& job, mask::Chunks::Step step, const Stream& stream);

}  // namespace tilewise::cuda
