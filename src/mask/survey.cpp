// Reads back what a plan visits, for people to look at.
#include "tilewise/survey.h"

#include "core/text.h"
#include "mask/check.h"
#include "mask/on_host.h"

namespace tilewise {
namespace {

mask::HostPlan checked_plan(const Mask& mask, const Shape& shape, const Layout& layout) {
  check_mask(mask, shape, Device{}, layout);
  return {mask, mask::with_most_keys(shape, mask, layout, shape.keys), layout, mask::HostPlan::Tiles::stored};
}

}  // namespace

double tile_density(const Mask& mask, const Shape& shape, const Layout& layout) {
  const mask::HostPlan plan = checked_plan(mask, shape, layout);
  if (shape.batch == 0 || shape.heads == 0) return 0;
  i64 all = 0;
  i64 visited = 0;
  for (i64 index = 0; index < plan->tiles.stored_strips(); ++index) {
    const auto [slice, strip, exists] = plan->tiles.stored_strip(index);
    if (!exists) continue;
    all += plan->tiles.tiles_in(slice);
    mask::for_each_tile(*plan, slice, strip, [&](int, bool) { ++visited; });
  }
  return all == 0 ? 0 : static_cast<double>(visited) / static_cast<double>(all);
}

std::vector<VisitedTile> visited_tiles(const Mask& mask, const Shape& shape, const Layout& layout, int batch,
                                       int head) {
  if (batch < 0 || batch >= shape.batch || head < 0 || head >= shape.heads) {
    throw ValueError(concat("batch and head are ", batch, " and ", head, "; expected them from 0 to below ",
                            shape.batch, " and ", shape.heads));
  }
  const mask::HostPlan plan = checked_plan(mask, shape, layout);
  std::vector<VisitedTile> found;
  for (int id = 0; id < plan->tiles.strips; ++id) {
    const mask::PlacedTile strip = plan->tiles.strip_with_id(batch, head, id);
    if (!strip.exists) continue;
    mask::for_each_tile(*plan, strip.slice, strip.tile, [&](int tile, bool partial) {
      const auto [queries, keys] = plan->tiles.rect(strip.slice, strip.tile, tile);
      found.push_back({strip.slice.first_query + queries.begin, queries.end - queries.begin,
                       strip.slice.first_key + keys.begin, keys.end - keys.begin, partial});
    });
  }
  return found;
}

std::vector<VisitedRun> visited_runs(const Mask& mask, const Shape& shape, const Layout& layout) {
  const mask::HostPlan plan = checked_plan(mask, shape, layout);
  std::vector<VisitedRun> found;
  if (shape.batch == 0 || shape.heads == 0) return found;
  for (i64 index = 0; index < plan->tiles.stored_strips(); ++index) {
    const mask::PlacedTile strip = plan->tiles.stored_strip(index);
    if (!strip.exists) continue;
    int first = 0;
    int end = 0;
    const auto close_run = [&] {
      if (first == end) return;
      const auto [queries, keys] = plan->tiles.rect(strip.slice, strip.tile, first, end - first);
      found.push_back({strip.slice.first_query + queries.begin, queries.end - queries.begin,
                       strip.slice.first_key + keys.begin, keys.end - keys.begin});
    };
    mask::for_each_tile(*plan, strip.slice, strip.tile, [&](int tile, bool) {
      if (tile != end) {
        close_run();
        first = tile;
      }
      end = tile + 1;
    });
    close_run();
  }
  return found;
}

}  // namespace tilewise
