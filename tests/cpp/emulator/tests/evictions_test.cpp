// The CPU and the GPU must both find the evictions that plain counting finds.
#include "mask/evictions.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

#include "backend.h"

namespace tilewise::emulator {
namespace {

struct Ranking {
  std::vector<i64> by_rank, run_begins, run_ends;

  void add_run(int begin, int end, int disorder, std::mt19937& random) {
    const auto run = by_rank.insert(by_rank.end(), end - begin, 0);
    std::iota(run, by_rank.end(), begin);
    if (disorder == 1) std::reverse(run, by_rank.end());
    if (disorder >= 2) std::shuffle(run, by_rank.end(), random);
    run_begins.insert(run_begins.end(), end - begin, begin);
    run_ends.insert(run_ends.end(), end - begin, end);
  }

  // The k-th better key by position, if that comes later.
  std::vector<int> counted_ends(int keys, int k) const {
    std::vector<int> ends(by_rank.size());
    for (i64 index = 0; k > 0 && index < std::ssize(by_rank); ++index) {
      const i64 row_start = index / keys * keys;
      std::vector<i64> better(by_rank.begin() + row_start + run_begins[index], by_rank.begin() + index);
      std::ranges::sort(better);
      const i64 end = std::ssize(better) < k ? run_ends[index] : better[k - 1];
      ends[row_start + by_rank[index]] = end > by_rank[index] ? static_cast<int>(end) : 0;
    }
    return ends;
  }
};

TEST(Evictions, MatchPlainCounting) {
  constexpr int kKeys = 333, kRows = 4;
  std::mt19937 random(1);
  for (const int longest_run : {kKeys, 150, 9}) {
    const bool has_runs = longest_run < kKeys;
    Ranking ranking;
    for (int row = 0; row < kRows; ++row) {
      for (int begin = 0, end = 0; begin < kKeys; begin = end) {
        end = has_runs ? min(begin + 1 + static_cast<int>(random() % longest_run), kKeys) : kKeys;
        ranking.add_run(begin, end, row, random);
      }
    }
    for (const int k : {0, 1, 5, 70, kKeys}) {
      for (const bool on_gpu : {false, true}) {
        std::vector<int> ranks(ranking.by_rank.size()), ends(ranks.size(), -1);
        find_evictions({ranking.by_rank.data(), ranking.run_begins.data(), has_runs ? ranking.run_ends.data() : nullptr,
                        ranks.data(), ends.data(), kRows, kKeys, k},
                       {on_gpu ? Device::Kind::cuda : Device::Kind::cpu, 0}, {});
        ASSERT_EQ(ends, ranking.counted_ends(kKeys, k)) << "k " << k << ", runs " << longest_run << ", GPU " << on_gpu;
      }
    }
  }
}

}  // namespace
}  // namespace tilewise::emulator
