// The search, on runs whose times are scripted. A configuration is known here by its number of warps.
#include "tuning/tuner.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <chrono>
#include <condition_variable>
#include <map>
#include <mutex>
#include <random>
#include <set>
#include <thread>

#include "cache_folder.h"
#include "tuning/store.h"

namespace tilewise::tuning {
namespace {

class TunerTest : public testing::Test, public Trials {
 protected:
  Outcome search() {
    std::vector<Config> candidates;
    for (std::size_t warps = 1; warps < times_.size(); ++warps)
      candidates.push_back({.warps = static_cast<int>(warps)});
    return tune(key_, candidates, *this);
  }

  void compile(const Config& config) override {
    std::unique_lock lock(mutex_);
    compilers_.insert(std::this_thread::get_id());
    another_compiler_.notify_all();
    another_compiler_.wait_for(lock, std::chrono::seconds(20), [&] { return compilers_.size() >= awaited_compilers_; });
    if (broken_.contains(config.warps)) throw std::runtime_error("it does not compile");
  }

  bool agrees(const Config& config) override {
    spent_ += times_.at(config.warps);
    return !wrong_.contains(config.warps);
  }

  double seconds(const Config& config, int runs) override {
    EXPECT_FALSE(broken_.contains(config.warps) || wrong_.contains(config.warps));
    spent_ += runs * times_.at(config.warps);
    return times_.at(config.warps) * (1 + noise_ * std::uniform_real_distribution(0.0, 1.0)(random_)) *
           (drift_ *= heat_);
  }

  void report(int steps_done, int steps) override { shares_.push_back(1.0 * steps_done / steps); }

  CacheFolder folder_;
  Key key_{.kernels = {"a GPU", "sm90"}, .pass = "forward"};
  std::vector<double> times_;  // the first is the built-in one's
  std::set<int> broken_, wrong_;
  double noise_ = 0, heat_ = 1, drift_ = 1, spent_ = 0;
  std::mt19937 random_{1};
  std::vector<double> shares_;

  std::mutex mutex_;
  std::condition_variable another_compiler_;
  std::set<std::thread::id> compilers_;
  std::size_t awaited_compilers_ = 1;
};

TEST_F(TunerTest, StoresTheFastest) {
  times_ = {1e-3, 2e-3, 9e-4, 8.5e-4, 8e-4, 7e-4, 9.5e-4};
  const Entry entry = search().entry;
  EXPECT_EQ(entry.config, Config{.warps = 5});
  EXPECT_DOUBLE_EQ(entry.seconds, 7e-4);
  EXPECT_DOUBLE_EQ(entry.built_in_seconds, 1e-3);
  EXPECT_EQ(entry.candidates, 6);
  EXPECT_EQ(stored_files().at(0).entry.value_or(Entry{}).config, entry.config);
  EXPECT_TRUE(std::ranges::is_sorted(shares_));
  EXPECT_EQ(shares_.back(), 1);
}

TEST_F(TunerTest, StoresTheBuiltInOneWithoutCandidates) {
  times_ = {0};
  search();
  EXPECT_EQ(find(key_), Config{});
}

TEST_F(TunerTest, ASlowerOneNeverWinsByNoiseOrByASlowingDevice) {
  times_ = {1e-3, 1.01e-3, 1.01e-3, 1.02e-3, 1.02e-3, 1.03e-3, 1.05e-3};
  noise_ = 0.04;
  for (int repeat = 0; repeat < 60; ++repeat) {
    drift_ = 1, heat_ = 1 + 0.002 * (repeat % 3 - 1);
    EXPECT_EQ(search().entry.config, Config{}) << repeat;
  }
}

TEST_F(TunerTest, RejectsWhatIsWrongOrDoesNotCompile) {
  times_ = {1e-3, 1e-4, 2e-4, 5e-4};
  broken_ = {1};
  wrong_ = {2};
  const Outcome outcome = search();
  EXPECT_EQ(outcome.entry.config, Config{.warps = 3});
  ASSERT_EQ(outcome.rejections.size(), 2);
  EXPECT_EQ(outcome.rejections[0].reason, "it does not compile");
  EXPECT_THAT(outcome.rejections[1].reason, testing::HasSubstr("results differ"));
}

TEST_F(TunerTest, StoresNothingIfTheBuiltInOneFails) {
  times_ = {1e-3, 1e-4};
  broken_ = {0};
  EXPECT_THROW(search(), std::runtime_error);
  EXPECT_EQ(find(key_), std::nullopt);
}

TEST_F(TunerTest, ASlowPassTriesTheLikeliestInBoundedTime) {
  for (const double time : {1e-5, 1e-2, 0.1, 0.5, 1.0}) {
    times_.assign(40, time);
    times_[1] = 0.9 * time;
    spent_ = 0;
    EXPECT_EQ(search().entry.config, Config{.warps = 1}) << time;
    EXPECT_LT(spent_, 13) << time;
  }
}

TEST_F(TunerTest, CompilesInParallel) {
  if (std::thread::hardware_concurrency() < 2) GTEST_SKIP() << "there is one core";
  times_ = {1e-3, 1e-3, 1e-3};
  awaited_compilers_ = 2;
  search();
  EXPECT_GE(compilers_.size(), 2);
}

}  // namespace
}  // namespace tilewise::tuning
