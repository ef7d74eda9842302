// The planning kernels must build the plans that the CPU builds.
#include <gtest/gtest.h>

#include <span>
#include <vector>

#include "backend.h"
#include "built_lists.h"
#include "built_plan.h"
#include "experiment.h"
#include "random_gates.h"
#include "stand_ins/gpus.h"
#include "tests/any_leaf.h"

namespace tilewise::emulator {
namespace {

using mask::Arrangement;
using mask::Plan;

template <class T>
std::vector<T> copy_of(const T* first, i64 count) {
  return {first, first + count};
}

void expect_same(const Plan& on_gpu, const Plan& on_cpu) {
  const mask::TileMap& tiles = on_gpu.tiles;
  ASSERT_EQ(copy_of(tiles.counts, tiles.stored_strips()), copy_of(on_cpu.tiles.counts, tiles.stored_strips()));
  ASSERT_EQ(copy_of(tiles.order, tiles.stored_strips()), copy_of(on_cpu.tiles.order, tiles.stored_strips()));

  std::vector<int> last_strips(tiles.last_strips_size());
  for (i64 stored = 0; stored < tiles.stored_strips(); ++stored) {
    const mask::PlacedTile strip = on_cpu.tiles.stored_strip(stored);
    if (!strip.exists) continue;
    ASSERT_EQ(planned_strip(on_gpu, tiles.stored_strip(stored).slice, strip.tile),
              planned_strip(on_cpu, strip.slice, strip.tile))
        << "strip " << stored;
    if (!tiles.owned.of_keys) continue;
    for_each_tile(on_cpu, strip.slice, strip.tile, [&](int tile, bool) {
      last_strips.at(&tiles.last_strip(strip.slice, tile) - tiles.last_strips) = strip.tile;
    });
  }
  EXPECT_EQ(copy_of(tiles.last_strips, tiles.last_strips_size()), last_strips);
}

void expect_same_plans(const Mask& mask, const Shape& shape, const Layout& layout,
                       const std::array<TileShape, 2>& tiles) {
  Arena counter;
  mask::lay_out_analysis(mask, shape, layout, tiles, counter);
  const Workspace storage(counter.used());
  Arena arena(storage.resources().workspace);
  const std::array<Plan, 2> plans = mask::lay_out_analysis(mask, shape, layout, tiles, arena);
  const int count = tiles[1] == TileShape{} ? 1 : 2;
  cuda::backend().build(std::span(plans).first(count), kSm80, {});
  for (int index = 0; index < count; ++index) {
    const auto pass = static_cast<Pass>(index);
    expect_same(plans[index], *mask::BuiltPlan(mask, shape, layout, pass, tiles[index]));
  }
}

class EmulatedPlans : public testing::TestWithParam<Arrangement> {};

INSTANTIATE_TEST_SUITE_P(, EmulatedPlans, testing::ValuesIn(mask::kArrangements), arrangement_name);

TEST_P(EmulatedPlans, AreThoseOfTheCpu) {
  for (int kind = 0; kind < AnyLeaf::kKinds; ++kind) {
    for (const bool unchecked : {false, true}) {
      SCOPED_TRACE(testing::Message() << "kind " << kind << (unchecked ? ", unchecked" : ""));
      const AnyLeaf leaf({static_cast<unsigned>(200 + kind), GetParam(), 200, 200, unchecked}, kind);
      mask::RandomMasks& random = leaf.random();
      expect_same_plans(leaf.known().mask, random.shape(), random.layout(), {any_tile(random), any_tile(random)});
    }
  }
}

TEST_P(EmulatedPlans, AreListedWithTheirBits) {
  for (unsigned seed = 0; seed < 2; ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    const AnyLeaf leaf({400 + seed, GetParam(), 70, 200}, static_cast<int>(3 * seed) + static_cast<int>(GetParam()));
    expect_true_lists(leaf.known(), leaf.random(), {{64, seed == 0 ? 8 : 64}, {seed == 0 ? 16 : 64, 32}}, kSm80);
  }
}

// One form of mask, whose ranges leave many blocks partly visible.
TEST_P(EmulatedPlans, DropTheBlocksThatTheCpuDropsForAGate) {
  i64 skipped = 0;
  for (unsigned seed = 0; seed < 6; ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    mask::RandomMasks random({seed, GetParam(), 200, seed == 0 ? 9000 : 700});
    const Mask mask = random.band().mask | random.ranges(true).mask;
    mask::RandomGate gate(random);
    const Pass pass = seed % 2 == 0 ? Pass::forward : Pass::backward;
    const TileShape tile{64, 128};
    TileCounts on_gpu{}, on_cpu{};
    expect_same(*mask::BuiltPlan(gate.problem(mask, kSm80), pass, tile, &on_gpu),
                *mask::BuiltPlan(gate.problem(mask), pass, tile, &on_cpu));
    EXPECT_EQ(on_gpu.gate_tested, on_cpu.gate_tested);
    EXPECT_EQ(on_gpu.gate_skipped, on_cpu.gate_skipped);
    skipped += on_gpu.gate_skipped;
  }
  EXPECT_GT(skipped, 0);
}

TEST(EmulatedPlan, OverACacheIsThatOfTheCpu) {
  for (const Arrangement arrangement : mask::kCacheArrangements) {
    for (int kind = 0; kind < AnyLeaf::kKinds; ++kind) {
      SCOPED_TRACE(testing::Message() << "kind " << kind);
      const AnyLeaf leaf({static_cast<unsigned>(300 + kind), arrangement, 100, 200, kind % 2 == 0}, kind);
      mask::RandomMasks& random = leaf.random();
      const TileShape backward = arrangement == Arrangement::cached ? any_tile(random) : TileShape{};
      expect_same_plans(leaf.known().mask, random.shape(), random.layout(), {any_tile(random), backward});
    }
  }
}

// A GPU takes repeated indices too, which change no bit.
TEST(EmulatedPlan, HasTheBitsOfAnyIndices) {
  for (unsigned seed = 0; seed < 12; ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    mask::RandomMasks random({seed, Arrangement::batched, 100, 200, seed % 2 == 0});
    const mask::Table* indices = random.indices();
    if (indices->tensor().elements() == 0) continue;
    const Options options{.layout = on(kSm80, Layout{.indices = indices->tensor()})};
    const mask::BuiltPlan plan(mask::problem_of(random.shape(), options, kSm80), Pass::backward, {64, 64});
    for (const mask::Slice slice : random.slices()) {
      const int query = random.pick(0, slice.queries - 1);
      for (int key = 0; key < slice.keys; ++key) {
        const u32 word = mask::column<1>(plan->program, slice, key, query / 32 * 32).word[0];
        ASSERT_EQ((word >> query % 32 & 1) != 0, random.lists(indices, slice, query, key));
      }
    }
  }
}

// More tiles in a strip than a block has threads, and more sequences than a warp has lanes.
TEST(EmulatedPlan, OfLongStripsAndManySequences) {
  constexpr int kTokens = 2500;
  std::vector<int> ids(kTokens), sums{0};
  for (int i = 0; i < kTokens; ++i) ids[i] = i / 70 % 5;
  while (sums.back() < kTokens - 100) sums.push_back(sums.back() + static_cast<int>(sums.size() * 37 % 100));
  const Mask mask = documents(Tensor::contiguous(ids.data(), DType::int32, {1, kTokens}));
  const Shape shape{.batch = 1, .heads = 1, .kv_heads = 1, .queries = kTokens, .keys = kTokens};
  expect_same_plans(mask, shape, {}, {{{128, 8}, {32, 64}}});
  const Tensor cu_seqlens = Tensor::contiguous(sums.data(), DType::int32, {std::ssize(sums)});
  expect_same_plans(mask, shape, {.packing = Packing{cu_seqlens, cu_seqlens}}, {{{128, 8}, {32, 64}}});
}

}  // namespace
}  // namespace tilewise::emulator
