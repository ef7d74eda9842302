// What the host works out for a GPU launch. None of it needs a GPU.
#include <gtest/gtest.h>

#include <map>
#include <tuple>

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

  std::vector<int> expected;
  for (u32 rank = 0; rank < work.strips; ++rank) {
    expected.insert(expected.end(), rank == 0 ? work.first_parts : work.later_parts, static_cast<int>(rank));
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

class StagingTest : public testing::Test {
 protected:
  Tensor aligned(std::int64_t dim = 64) { return Tensor::contiguous(memory_, DType::bfloat16, {2, 5, 3, dim}); }

  static std::size_t staged_bytes(const Tensor& tensor) {
    Arena counter;
    Staging(counter).input(tensor);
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

TEST_F(StagingTest, ACopyIsPaddedToWholeVectors) {
  Arena counter;
  const Rows rows = Staging(counter).output(aligned(20));
  EXPECT_EQ(std::tuple(rows.columns, rows.head_stride, rows.token_stride, rows.batch_stride),
            std::tuple(24, 24, 72, 360));
}

}  // namespace
}  // namespace tilewise::cuda
