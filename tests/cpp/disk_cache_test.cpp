#include "tuning/disk_cache.h"

#include <gtest/gtest.h>

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <iterator>
#include <thread>
#include <vector>

#include "cache_folder.h"
#include "tilewise/error.h"

namespace tilewise {
namespace {

namespace fs = std::filesystem;
using namespace std::string_literals;

std::string read(const fs::path& path) {
  std::string contents(fs::file_size(path), '\0');
  std::ifstream(path, std::ios::binary).read(contents.data(), std::ssize(contents));
  return contents;
}

void write(const fs::path& path, const std::string& contents) { std::ofstream(path, std::ios::binary) << contents; }

class DiskCacheTest : public testing::Test {
 protected:
  std::vector<fs::path> files() const { return {fs::directory_iterator(folder_), fs::directory_iterator()}; }

  CacheFolder temporary_;
  fs::path root_ = temporary_.path();
  fs::path folder_ = root_ / "not" / "yet" / "there";
  DiskCache cache_{folder_};
};

TEST_F(DiskCacheTest, LoadsWhatWasStored) {
  const std::string binary = "a\0b\n\r\xff"s;
  EXPECT_EQ(cache_.load("key"), std::nullopt);
  cache_.store("key", binary);
  cache_.store(binary, "");
  EXPECT_EQ(DiskCache(folder_).load("key"), binary);
  EXPECT_EQ(cache_.load(binary), "");
  EXPECT_EQ(cache_.load("ke"), std::nullopt);
}

TEST_F(DiskCacheTest, ATruncatedFileIsAMissUntilStoredAgain) {
  cache_.store("key", "value");
  const fs::path file = files().at(0);
  for (auto size = fs::file_size(file); size-- > 0;) {
    fs::resize_file(file, size);
    EXPECT_EQ(cache_.load("key"), std::nullopt) << size << " bytes";
  }
  cache_.store("key", "again");
  EXPECT_EQ(cache_.load("key"), "again");
}

TEST_F(DiskCacheTest, AnyChangedOrAddedByteIsAMiss) {
  cache_.store("key", "value");
  const fs::path file = files().at(0);
  const std::string good = read(file);
  for (std::size_t index = 0; index < good.size(); ++index) {
    std::string bad = good;
    bad[index] ^= 1;
    write(file, bad);
    EXPECT_EQ(cache_.load("key"), std::nullopt) << "byte " << index;
  }
  write(file, good + "!");
  EXPECT_EQ(cache_.load("key"), std::nullopt);
  write(file, good);
  EXPECT_EQ(cache_.load("key"), "value");
}

TEST_F(DiskCacheTest, TheFileOfAnotherKeyIsAMiss) {
  cache_.store("one", "value");
  const fs::path file = files().at(0);
  const std::string foreign = read(file);
  fs::remove(file);
  cache_.store("two", "value");
  write(files().at(0), foreign);
  EXPECT_EQ(cache_.load("two"), std::nullopt);
}

TEST_F(DiskCacheTest, ConcurrentWritersPublishOnlyWholeValues) {
  constexpr std::size_t kBytes = 100'000;
  const auto work = [&](char letter) {
    for (int round = 0; round < 20; ++round) {
      cache_.store("key", std::string(kBytes, letter));
      const std::string value = cache_.load("key").value_or("a miss");
      ASSERT_TRUE(value == std::string(kBytes, value[0])) << value.substr(0, 20);
    }
  };
  {
    std::vector<std::jthread> writers;
    for (char letter = 'a'; letter < 'i'; ++letter) writers.emplace_back(work, letter);
  }
  EXPECT_EQ(files().size(), 1U) << "drafts were left behind";
}

// These change the state of the process, so each runs in one of its own.
class DiskCacheDeathTest : public DiskCacheTest {
 protected:
  void SetUp() override { GTEST_FLAG_SET(death_test_style, "threadsafe"); }

  [[noreturn]] void finish(bool passed) {
    fs::remove_all(root_);
    std::exit(passed ? EXIT_SUCCESS : EXIT_FAILURE);
  }
};

TEST_F(DiskCacheDeathTest, AnUnwritableFolderWarnsOnce) {
  const auto store_thrice = [&] {
    set_warning_handler([](const std::string& message) { std::fprintf(stderr, "<%s>", message.c_str()); });
    // Permissions would not stop root, but a file in place of a folder does.
    write(root_ / "not", "a folder");
    cache_.store("one", "value");
    cache_.store("two", "value");
    DiskCache(folder_ / "other").store("one", "value");
    finish(!cache_.load("one"));
  };
  EXPECT_EXIT(store_thrice(), testing::ExitedWithCode(EXIT_SUCCESS),
              "^<[^<]*not/yet/there[^<]*TILEWISE_CACHE_DIR[^<]*>$");
}

TEST_F(DiskCacheDeathTest, TheStandardFolderFollowsTheEnvironment) {
  const auto uses = [&](const char* variable, const fs::path& expected) {
    setenv(variable, (root_ / variable).c_str(), 1);
    DiskCache::standard("kernels").store("key", "value");
    return DiskCache(root_ / variable / expected).load("key") == "value";
  };
  const auto each_overrides_the_last = [&] {
    unsetenv("XDG_CACHE_HOME");
    unsetenv("TILEWISE_CACHE_DIR");
    finish(uses("HOME", ".cache/tilewise/kernels") && uses("XDG_CACHE_HOME", "tilewise/kernels") &&
           uses("TILEWISE_CACHE_DIR", "kernels"));
  };
  EXPECT_EXIT(each_overrides_the_last(), testing::ExitedWithCode(EXIT_SUCCESS), "");
}

}  // namespace
}  // namespace tilewise
