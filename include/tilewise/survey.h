// What the forward pass visits under a mask. All tensors must be on the CPU; copy a GPU's there first. A mask that
// `plan` returned is read as it was planned, and any other is cut into 128 x 128 tiles. A layout's indices are left
// out.
#pragma once

#include <vector>

#include "tilewise/attention.h"

namespace tilewise {

// The share of all tiles that are visited; 0 if there are none. Only the tiles within sequences count.
double tile_density(const Mask& mask, const Shape& shape, const Layout& layout = {});

// Positions are those in the tensors; with a cache, those of keys are in their sequence.
struct VisitedTile {
  int first_query, queries, first_key, keys;
  bool partial;
};

std::vector<VisitedTile> visited_tiles(const Mask& mask, const Shape& shape, const Layout& layout, int batch, int head);

// Visited tiles that lie side by side.
struct VisitedRun {
  int first_query, queries, first_key, keys;
};

// Those of each batch entry and head in which the mask differs, one after another. A band over a million tokens has
// thousands of these, and tens of millions of tiles.
std::vector<VisitedRun> visited_runs(const Mask& mask, const Shape& shape, const Layout& layout = {});

}  // namespace tilewise
