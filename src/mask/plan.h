// A plan is all that a kernel knows of a mask: the tiles to visit, and a program that gives the bits of partial ones.
#pragma once

#include <span>
#include <vector>

#include "core/arena.h"
#include "mask/gate.h"
#include "mask/tile_map.h"
#include "tilewise/attention.h"

namespace tilewise {

enum class Pass : u8 { forward, backward };

namespace mask {

struct Program {
  std::vector<Op> ops;
  std::vector<Leaf> leaves;
  i64 digest_tasks = 0;  // how many teams `digest` can keep busy

  template <class Step>
  TILEWISE_INLINE void for_each_op(Step step) const {
    for (const Op op : ops) step(op);
  }
};

struct Plan {
  Program program;
  TileMap tiles;
  std::optional<GateTest> gate;  // decides the program's last leaf

  // Given, a forward pass visits these keys, and asks the program about each. No tile is then stored. A backward plan
  // has them as a leaf instead.
  Indices indices;

  bool needs_building;  // the leaves' digests, the sequences' origins and any stored tiles
};

// Gives a checked mask its place in `storage`, whose size follows from the shapes alone. Nothing is read or written:
// if it `needs_building`, a back end must do that before it is used. The layout's indices play no part.
Plan lay_out_plan(const Mask& mask, const Shape& shape, const Layout& layout, Pass pass, TileShape tile,
                  Arena& storage);

// Whether the gate's threshold can drop anything. It cannot beside a bias for each element: any of those may hide the
// key with a row's largest gate, and only reading them all would tell. Nor can it beside indices.
bool has_gate_test(const Problem& problem);

// The same for a whole problem: its mask, its indices, and the blocks that its gate's threshold leaves.
Plan lay_out_plan(const Problem& problem, Pass pass, TileShape tile, Arena& storage);

// A Mask::Analysis holds the forward plan and the backward one, which share their program and sequences. With zeros
// for the backward tile, that plan is empty.
std::array<Plan, 2> lay_out_analysis(const Mask& mask, const Shape& shape, const Layout& layout,
                                     const std::array<TileShape, 2>& tiles, Arena& storage);

// For TileLists: the forward plan and, given a second tile, the backward one. They are stored whatever the mask is.
std::vector<Plan> lay_out_stored_plans(const Mask& mask, const Shape& shape, const Layout& layout,
                                       std::span<const TileShape> tiles, Arena& storage);

// Whether a cache's Shape::keys is less than the mask alone makes it. An analysis does not record that, so such a
// problem neither makes nor uses one.
bool is_cut_by_bias(const Mask& mask, const Shape& shape, const Layout& layout);

// The built plan that the mask's analysis holds, if it has one that serves this shape.
std::optional<Plan> stored_plan(const Mask& mask, const Shape& shape, const Layout& layout, Pass pass);

// Its axes are the view's last ones.
Integers integers_of(const Tensor& tensor);

// Packed ones have yet to find their origins.
Sequences sequences_of(const Shape& shape, const Layout& layout, Arena& storage);

Pages pages_of(const Cache& cache, const Shape& shape);
Indices indices_of(const Tensor& tensor, const Shape& shape);

// Builds a plan whose tensors and storage are on the CPU.
void build_on_host(const Plan& plan, int threads);

inline int word_count(const Plan& plan, Slice slice) { return ceil_div(plan.tiles.tiles_in(slice), kWordBits); }

// Word `index` of a strip, for a plan on the CPU.
TileWord tile_word(const Plan& plan, Slice slice, int strip, int index);

// Calls visit(tile, partial) for each visited tile of a strip, in rising order.
template <class Visit>
TILEWISE_INLINE void for_each_tile(const Plan& plan, Slice slice, int strip, Visit visit) {
  for (int index = 0; index < word_count(plan, slice); ++index) {
    for (TileWord word = tile_word(plan, slice, strip, index); word.visited != 0;) {
      const int bit = pop_lowest(word.visited);
      visit(index * kWordBits + bit, (word.partial >> bit & 1) != 0);
    }
  }
}

}  // namespace mask
}  // namespace tilewise
