// What the host works out for a GPU launch. None of it needs a GPU.
#include <gtest/gtest.h>

#include <cmath>
#include <map>
#include <memory>
#include <numeric>
#include <tuple>
#include <vector>

#include "cuda/schedule.h"
#include "cuda/staging.h"

namespace tilewise::cuda {
namespace {

constexpr Machine kWholeH100{90, 132, 50 << 20, 227 << 10};

WorkList work_of(const Workload& workload) {
  Arena nowhere;
  const Sweep sweep = sweeps_for(workload).back();
  const mask::Plan plan = mask::lay_out_plan({}, workload.shape, {}, workload.pass, sweep.tile, nowhere);
  return work_list(workload, sweep, plan.tiles, kWholeH100);
}

Workload unmasked(Shape shape, bool deterministic = false) {
  return {.shape = shape,
          .pass = Pass::backward,
          .deterministic = deterministic,
          .band_width = shape.keys,
          .unmasked = true};
}

void expect_each_strip_once_in_rising_rank(const Workload& workload) {
  const WorkList work = work_of(workload);
  std::map<std::pair<int, int>, std::vector<int>> ranks;
  std::map<int, WorkList::Item> parts;
  for (u32 index = 0; index < work.size(); ++index) {
    const WorkList::Item item = work[index];
    ranks[{item.batch, item.head}].push_back(item.rank);
    if (item.part != WorkList::kWhole) {
      ASSERT_TRUE(parts.emplace(item.part, item).second);
    }
  }

  // After the first strip, the ranks rise once for each share of the heads.
  const u32 rises = work.splits_heads ? work.later_parts : 1;
  std::vector<int> expected(work.first_parts, 0);
  for (u32 rise = 0; rise < rises; ++rise) {
    for (u32 rank = 1; rank < work.strips; ++rank) {
      expected.insert(expected.end(), work.later_parts / rises, static_cast<int>(rank));
    }
  }
  const int heads = workload.pass == Pass::forward ? workload.shape.heads : workload.shape.kv_heads;
  ASSERT_EQ(std::ssize(ranks), workload.shape.batch * heads);
  EXPECT_EQ(ranks.rbegin()->first, std::pair(workload.shape.batch - 1, heads - 1));
  for (const auto& [owner, own_ranks] : ranks) EXPECT_EQ(own_ranks, expected);

  // The kernel that joins a strip finds exactly its parts.
  ASSERT_EQ(parts.size(), work.owners * work.split_places());
  for (u32 strip = 0; strip < work.owners * work.split_strips(); ++strip) {
    const WorkList::Item first = work.split_strip(strip);
    for (int part = first.part; part < first.part + static_cast<int>(first.parts); ++part) {
      const WorkList::Item own = parts.at(part);
      EXPECT_EQ(std::tuple(first.batch, first.head, first.rank), std::tuple(own.batch, own.head, own.rank));
      parts.erase(part);
    }
  }
  EXPECT_TRUE(parts.empty());
}

TEST(WorkList, HoldsEveryStripOnceAndEachOwnersInRisingRank) {
  for (const Pass pass : {Pass::forward, Pass::backward}) {
    for (const auto& [queries, keys] : {std::pair{1, 1}, {300, 9000}, {9000, 300}, {70000, 70000}}) {
      for (const auto& [batch, heads, kv_heads] : {std::tuple{1, 1, 1}, {3, 7, 7}, {5, 28, 4}}) {
        for (const bool deterministic : {false, true}) {
          const Shape shape{batch, heads, kv_heads, queries, keys, 128, 128};
          expect_each_strip_once_in_rising_rank({shape, pass, Family::sm90, deterministic});
          expect_each_strip_once_in_rising_rank({shape, pass, Family::sm86, deterministic});
          expect_each_strip_once_in_rising_rank(unmasked(shape, deterministic));
        }
      }
    }
  }
}

TEST(WorkList, ACohortsKeysAndValuesFitTheCache) {
  const WorkList work = work_of({{2, 16, 16, 16384, 16384, 128, 128}, Pass::forward});
  EXPECT_GT(work.cohort, 1U);
  EXPECT_LE(work.cohort * 16384 * 128 * 4, static_cast<u32>(kWholeH100.l2_bytes));
}

TEST(WorkList, TheLongestStripsStartAWaveBeforeTheEnd) {
  const WorkList work = work_of({{8, 8, 8, 4096, 4096, 256, 256}, Pass::backward});
  ASSERT_LT(work.cohort * work.strips, 100U);
  for (u32 index = work.size() - 132; index < work.size(); ++index) EXPECT_GT(work[index].rank, 0);
}

TEST(WorkList, FewStripsAreSplitToFillTheGpu) {
  for (const Workload& workload : {Workload{{1, 4, 4, 128, 65536, 128, 128}, Pass::forward},
                                   Workload{{1, 32, 1, 4096, 512, 128, 128}, Pass::backward}}) {
    EXPECT_GT(work_of(workload).size(), 100U);
    EXPECT_LE(work_of(workload).size(), 297U);
  }
}

TEST(WorkList, ALargeGroupIsSplitByHeadsAndPartsWithTheSameHeadsRunTogether) {
  const WorkList work = work_of(unmasked({8, 32, 4, 4100, 4100, 128, 128}));
  ASSERT_TRUE(work.splits_heads);
  ASSERT_EQ(work.later_parts, 4U);
  const u32 first = work.lead * work.owners;
  for (u32 index = first; index < first + work.strips - 1; ++index) EXPECT_EQ(work[index].part % 4, 0);

  EXPECT_EQ(work_of(unmasked({8, 32, 8, 4100, 4100, 128, 128})).split_strips(), 0U);
  EXPECT_EQ(work_of(unmasked({32, 32, 4, 1024, 1024, 128, 128})).split_strips(), 0U);
}

TEST(WorkList, ADeterministicCausalPassGivesEachPartAtLeastTwoHeads) {
  for (const auto& [group, parts] : {std::pair{1, 1U}, {3, 1U}, {4, 2U}, {7, 3U}, {8, 4U}}) {
    Workload workload = unmasked({8, 4 * group, 4, 4100, 4100, 128, 128}, /*deterministic=*/true);
    workload.unmasked = false;
    EXPECT_EQ(work_of(workload).later_parts, parts) << group;
    EXPECT_EQ(work_of(workload).splits_heads, parts > 1) << group;
  }
  EXPECT_EQ(work_of(unmasked({8, 32, 8, 4100, 4100, 128, 128}, /*deterministic=*/true)).split_strips(), 0U);
}

TEST(WorkList, ManyKeysForFewQueriesGetNoSumsForEachShareOfTheHeads) {
  EXPECT_EQ(work_of(unmasked({1, 32, 4, 4096, 131072, 128, 128})).split_places(), 0U);
}

TEST(WorkList, WithoutAMaskOneLongBackwardStripGoesAhead) {
  Workload workload = unmasked({8, 32, 8, 4100, 4100, 128, 128});
  EXPECT_EQ(work_of(workload).lead, 1U);
  workload.unmasked = false;
  EXPECT_EQ(work_of(workload).lead, 0U);
  EXPECT_EQ(work_of(unmasked({32, 16, 16, 1024, 1024, 128, 128})).lead, 0U);
}

TEST(WorkList, ShortStripsAndDeterministicForwardOnesStayWhole) {
  EXPECT_EQ(work_of({{1, 4, 4, 128, 256, 128, 128}, Pass::forward}).split_strips(), 0U);
  EXPECT_EQ(work_of({{1, 4, 4, 128, 65536, 128, 128}, Pass::forward, Family::sm90, true}).split_strips(), 0U);
}

TEST(WorkList, WithFewOwnersOnlyTheLongestStripIsSplit) {
  const WorkList work = work_of({{1, 8, 1, 32768, 32768, 128, 128}, Pass::backward});
  EXPECT_EQ(work.split_strips(), 1U);
  EXPECT_GT(work.first_parts, 8U);
}

TEST(WorkList, TheLongestStripIsSplitFurtherWhenAllAreSplit) {
  const WorkList work = work_of({{1, 8, 1, 16384, 16384, 128, 128}, Pass::backward});
  EXPECT_EQ(work.later_parts, 2U);
  EXPECT_GT(work.first_parts, 8U);
}

// Packed queries over a cache. The host sees only their total and the capacity.
struct PackedStep {
  std::vector<int> queries;  // of each sequence, and then of the padding
  int heads = 32, kv_heads = 8;
  int capacity = 1 << 17;
  bool deterministic = false, indices_per_query = false;
  Family family = Family::sm90;
};

Workload packed_workload(const PackedStep& step) {
  const int total = std::reduce(step.queries.begin(), step.queries.end());
  return {.shape = {1, step.heads, step.kv_heads, total, step.capacity, 128, 128},
          .pass = Pass::forward,
          .family = step.family,
          .deterministic = step.deterministic,
          .packed = true,
          .sequences = static_cast<int>(step.queries.size()) - 1,
          .cached = true,
          .indexed = step.indices_per_query,
          .indices_per_query = step.indices_per_query};
}

template <class T>
i64 room_between(const T* first, const void* end) {
  return (static_cast<const std::byte*>(end) - reinterpret_cast<const std::byte*>(first)) / i64{sizeof(T)};
}

// A grouped sweep's launches, and how many entries of each kind its workspace really has room for.
struct GroupRoom {
  GroupRoom(const Workload& workload, const Sweep& sweep) {
    const auto integers = [](int size) { return Tensor::contiguous(nullptr, DType::int32, {size}); };
    Layout layout{.cache = Cache{.lengths = integers(workload.packed ? workload.sequences : workload.shape.batch)}};
    if (workload.packed) layout.cache->cu_seqlens_q = integers(workload.sequences + 1);
    Arena nowhere;
    mask::Plan plan =
        mask::lay_out_plan({}, workload.shape, layout, Pass::forward, plan_tile(sweeps_for(workload)), nowhere);
    plan.indices.count = workload.shape.keys;
    strip_queries = plan.tiles.owned.size;

    Arena counter;
    work = {workload, sweep, plan, kWholeH100, counter};
    bytes = static_cast<i64>(counter.used());
    const auto memory = std::make_unique_for_overwrite<std::byte[]>(bytes);
    Arena workspace(memory.get());
    const GroupList list = GroupWork(workload, sweep, plan, kWholeH100, workspace).list;
    split_tiles = room_between(list.split_tiles, list.sums);
    sums = min(room_between(list.sums, list.row_sums) / sweep.value_dim,
               room_between(list.row_sums, memory.get() + bytes));
  }

  explicit GroupRoom(const Workload& workload) : GroupRoom(workload, sweeps_for(workload).back()) {}

  GroupWork work;
  int strip_queries;
  i64 bytes, split_tiles, sums;
};

// What the sequences take if each fills the cache and, unless splits are fixed, stays whole.
Amounts amounts_of(const PackedStep& step, const Sweep& sweep, int strip_queries) {
  const int group = step.heads / step.kv_heads;
  const int run = step.indices_per_query ? 1 : strip_queries;
  Amounts all{};
  for (const int queries : step.queries) {
    if (queries < sweep.served.begin || queries >= sweep.served.end) continue;
    const int parts = sweep.fixed_splits ? GroupList::fixed_parts(queries, step.capacity) : 1;
    for (int first = 0; first < queries; first += run) {
      const int rows = min(run, queries - first) * group;
      const int tiles = step.kv_heads * ceil_div(rows, sweep.tile.queries);
      all = all + Amounts{tiles * parts, parts > 1 ? tiles : 0, parts > 1 ? step.kv_heads * rows * parts : 0};
    }
  }
  return all;
}

void expect_room_for(const PackedStep& step) {
  const Workload workload = packed_workload(step);
  for (const Sweep& sweep : sweeps_for(workload)) {
    if (!sweep.grouped) continue;
    const GroupRoom room(workload, sweep);
    const Amounts needed = amounts_of(step, sweep, room.strip_queries);
    EXPECT_GE(room.work.blocks, needed.blocks);
    EXPECT_GE(room.split_tiles, needed.split_tiles);
    EXPECT_GE(room.sums, needed.sums);
    // Each merging block keeps to one row of the tiles.
    EXPECT_EQ(room.work.merging_blocks % room.work.list.most_rows, 0);
    EXPECT_TRUE(room.work.merging_blocks > 0 || needed.split_tiles == 0);
  }
}

TEST(GroupWork, HasRoomHoweverTheQueriesAreDivided) {
  const std::vector<std::vector<int>> divisions{
      {1, 0}, {1, 1, 1, 1, 0}, {4, 0, 0, 0, 0}, {0, 0, 9}, {16, 2, 5, 17, 32}, {33, 33, 65, 33}, {1, 700, 1, 1, 3}};
  for (const std::vector<int>& queries : divisions) {
    for (const auto& [heads, kv_heads] : {std::pair{2, 2}, {9, 3}, {17, 1}, {130, 1}}) {
      for (const Family family : {Family::sm90, Family::sm86}) {
        SCOPED_TRACE(testing::Message() << testing::PrintToString(queries) << ", " << heads << " on " << kv_heads);
        for (const bool deterministic : {false, true}) {
          for (const bool indices_per_query : {false, true}) {
            expect_room_for({queries, heads, kv_heads, 1 << 17, deterministic, indices_per_query, family});
          }
        }
      }
    }
  }
}

TEST(GroupWork, LeavesLongChunksToHoppersLoop) {
  const std::vector<Sweep> sweeps = sweeps_for(packed_workload({{1, 700, 1, 0}}));
  ASSERT_EQ(sweeps.size(), 2U);
  EXPECT_TRUE(sweeps[0].is_hopper());
  EXPECT_TRUE(sweeps[1].grouped);
  EXPECT_EQ(sweeps[0].served.begin, sweeps[1].served.end);
}

Workload one_token_each(int batch, int capacity, int heads = 32) {
  return {.shape = {batch, heads, 8, 1, capacity, 128, 128}, .pass = Pass::forward, .cached = true};
}

// The bounds are those that sm80/group/dealing.cuh keeps to.
TEST(GroupWork, HasRoomForTheMostPartsThatAreDealt) {
  const double shrinking_waves = 1 + std::log(GroupList::kFinest);
  for (const auto& [batch, waves] : {std::pair{1, 1.0}, {64, shrinking_waves}, {4096, shrinking_waves}}) {
    const GroupRoom room(one_token_each(batch, 1 << 17));
    const auto parts = static_cast<i64>(waves * 4 / 3 * room.work.list.resident);
    EXPECT_GE(room.work.blocks, batch * 8 + parts);
    EXPECT_GE(room.split_tiles, min<i64>(batch * 8, parts / 2));
    EXPECT_GE(room.sums, parts * 4);
  }
}

TEST(GroupWork, DoesNotGrowWithAVastCapacity) {
  const GroupRoom usual(one_token_each(64, 1 << 17)), vast(one_token_each(64, kMaxLength));
  EXPECT_EQ(std::tuple(vast.work.blocks, vast.bytes), std::tuple(usual.work.blocks, usual.bytes));
  EXPECT_LT(vast.bytes, 4 << 20);
}

TEST(GroupWork, MergesNothingIfTheCacheHoldsOneTile) {
  for (const int capacity : {0, 64}) {
    const GroupRoom room(one_token_each(3, capacity));
    EXPECT_EQ(std::tuple(room.work.blocks, room.work.merging_blocks, room.sums), std::tuple(3 * 8, 0, 0));
  }
}

TEST(GroupWork, LaunchesNothingWithoutRows) {
  Workload no_queries = one_token_each(3, 4096);
  no_queries.shape.queries = 0;
  for (Workload workload : {one_token_each(0, 4096), one_token_each(3, 4096, 0), no_queries}) {
    for (const bool deterministic : {false, true}) {
      workload.deterministic = deterministic;
      const GroupWork work = GroupRoom(workload).work;
      EXPECT_EQ(std::tuple(work.blocks, work.merging_blocks), std::tuple(0, 0));
    }
  }
}

class StagingTest : public testing::Test {
 protected:
  Tensor aligned(std::int64_t dim = 64) { return Tensor::contiguous(memory_, DType::bfloat16, {2, 5, 3, dim}); }

  static std::size_t staged_bytes(const Tensor& tensor, FloatType type = FloatType::bfloat16) {
    Arena counter;
    Staging(counter).input(tensor, type);
    return counter.used();
  }

  alignas(16) u16 memory_[16] = {};  // only its address matters
};

TEST_F(StagingTest, AlignedRowsAreUsedInPlaceWhateverTheirOrder) {
  Tensor transposed = aligned();
  transposed.strides = {960, 64, 320, 1};
  EXPECT_EQ(staged_bytes(aligned()), 0U);
  EXPECT_EQ(staged_bytes(transposed), 0U);
}

TEST_F(StagingTest, TheStrideOfASingleHeadDoesNotMatter) {
  Tensor one_head = aligned();
  one_head.shape[2] = 1;
  one_head.strides[2] = 3;
  EXPECT_EQ(staged_bytes(one_head), 0U);
}

TEST_F(StagingTest, OtherLayoutsGetACopy) {
  Tensor shifted = aligned();
  shifted.data = memory_ + 1;
  EXPECT_EQ(staged_bytes(shifted), 30U * 64 * 2);
  for (const auto& [axis, stride] : {std::pair{0, 0}, {1, 196}, {2, -64}, {3, 2}}) {
    Tensor strided = aligned();
    strided.strides[axis] = stride;
    EXPECT_EQ(staged_bytes(strided), 30U * 64 * 2) << "axis " << axis;
  }
}

TEST_F(StagingTest, Float8IsCopiedOnlyToWidenOrToPadIt) {
  Tensor narrow = aligned();
  narrow.dtype = DType::float8_e4m3fn;
  EXPECT_EQ(staged_bytes(narrow, FloatType::e4m3), 0U);
  EXPECT_EQ(staged_bytes(narrow, FloatType::bfloat16), 30U * 64 * 2);
  narrow.shape[3] = 56;
  EXPECT_EQ(staged_bytes(narrow, FloatType::e4m3), 30U * 64);
}

TEST_F(StagingTest, ACopyIsPaddedToWholeVectors) {
  Arena counter;
  const Rows rows = Staging(counter).output(aligned(20));
  EXPECT_EQ(std::tuple(rows.columns, rows.head_stride, rows.token_stride, rows.batch_stride),
            std::tuple(24, 24, 72, 360));
}

}  // namespace
}  // namespace tilewise::cuda
