// Tuned configurations: their keys, their files, and which of them may run.
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <random>
#include <set>

#include "cache_folder.h"
#include "configs.h"
#include "cuda/candidates.h"
#include "experiment.h"
#include "tuning/store.h"

namespace tilewise::tuning {
namespace {

// As the first release wrote it. Every later one must read it, under this name.
constexpr const char* kFormat1Path = "tuned/NVIDIA_H100_80GB_HBM3/forward-sm90-7c334bc1b91ca2e1.v1.json";
constexpr const char* kFormat1 = R"({
  "format": 1,
  "key": {
    "device": "NVIDIA H100 80GB HBM3",
    "kernels": "sm90",
    "pass": "forward",
    "dtypes": "bfloat16 bfloat16 float32",
    "head_dim": 128,
    "value_dim": 128,
    "group": 4,
    "mask": "window:1024 documents & prefix |",
    "features": "softcap",
    "matrices": 64,
    "queries": 4096,
    "keys": 8192
  },
  "config": {
    "tile_queries": 128,
    "tile_keys": 64,
    "warps": 8,
    "stages": 2,
    "blocks": 1,
    "splits": 2
  },
  "microseconds": 410.25,
  "built_in_microseconds": 456.5,
  "candidates": 7
}
)";
constexpr Config kFormat1Config{128, 64, 8, 2, 1, 2};

Tensor unread(std::initializer_list<std::int64_t> shape, DType dtype = DType::bfloat16) {
  return Tensor::contiguous(nullptr, dtype, shape, {Device::Kind::cuda, 0});
}

Problem gpu_problem(int queries, int keys, const Options& options = {}, int dim = 128) {
  return {unread({2, queries, 24, dim}), unread({2, keys, 6, dim}), unread({2, keys, 6, dim}), options};
}

Key key_on_h100(const Problem& problem, Pass pass = Pass::forward) {
  return Key::of(problem, pass, {"NVIDIA H100 80GB HBM3", "sm90"});
}

Key format_1_key() {
  const Mask mask = (window(1000) & documents(unread({1, 5000}, DType::int32))) | prefix(4);
  return key_on_h100(gpu_problem(3000, 5000, {.mask = mask, .terms = {.softcap = 30}, .precision = {DType::float32}}));
}

std::optional<Config> found_in(const std::string& contents) {
  const CacheFolder folder;
  folder.write(kFormat1Path, contents);
  return find(format_1_key());
}

std::string format_1_with(std::string_view old, std::string_view replacement) {
  std::string text = kFormat1;
  return text.replace(text.find(old), old.size(), replacement);
}

TEST(TuningStore, ReadsAndWritesFormat1) {
  EXPECT_EQ(found_in(kFormat1), kFormat1Config);
  const CacheFolder folder;
  EXPECT_EQ(path_of(format_1_key()), folder.path() / kFormat1Path);
  EXPECT_EQ(to_json({format_1_key(), kFormat1Config, 410.25e-6, 456.5e-6, 7}), kFormat1);
}

TEST(TuningStore, ADamagedFileIsAMissAndTheListSaysWhy) {
  const std::string text = kFormat1;
  const std::pair<std::string, const char*> cases[] = {
      {"", "not JSON"},
      {text.substr(0, 200), "not JSON"},
      {text + "}", "not JSON"},
      {format_1_with("softcap", "soft\xff\xfe"), "UTF-8"},
      {format_1_with("\"format\": 1", "\"format\": 2"), "format 2"},
      {format_1_with("\"warps\": 8", "\"warps\": 8.5"), "warps"},
      {format_1_with("\"warps\": 8", "\"warps\": -8"), "warps"},
      {format_1_with("\"warps\": 8", "\"warps\": 4294967304"), "warps"},
      {format_1_with("\"warps\": 8", "\"cluster\": 2"), "does not know"},
      {format_1_with("\"group\": 4", "\"group\": 2"), "another file"},
      {format_1_with("\"group\": 4,", ""), "group"},
      {format_1_with("410.25", "1e999"), "not an entry"},
      {"[1, 2]", "not an entry"},
      {format_1_with("7", std::string(7000, '[') + std::string(7000, ']')), "nested"},
      {text + std::string(kMostEntryBytes, ' '), "at most"}};
  for (const auto& [contents, fault] : cases) {
    const CacheFolder folder;
    folder.write(kFormat1Path, contents);
    EXPECT_EQ(find(format_1_key()), std::nullopt) << fault;
    EXPECT_THAT(stored_files().at(0).fault, testing::HasSubstr(fault));
    store({format_1_key(), kFormat1Config});
    EXPECT_EQ(stored_files().at(0).fault, "");
  }
}

TEST(TuningStore, AHugeFileOrAPipeIsNotRead) {
  {
    const CacheFolder folder;
    folder.write(kFormat1Path, kFormat1);
    std::filesystem::resize_file(folder.path() / kFormat1Path, std::uintmax_t{1} << 36);  // a hole takes no room
    EXPECT_EQ(find(format_1_key()), std::nullopt);
  }
  const CacheFolder folder;
  std::filesystem::create_directories(path_of(format_1_key()).parent_path());
  ASSERT_EQ(mkfifo(path_of(format_1_key()).c_str(), 0600), 0);
  EXPECT_EQ(find(format_1_key()), std::nullopt);
}

TEST(TuningStore, AMutatedFileIsAMissOrRunsOneOfTheCandidates) {
  const Problem problem = gpu_problem(300, 5000, {.terms = {.softcap = 30}});
  cuda::Workload workload = cuda::Workload::of(problem, Pass::forward, cuda::Family::sm90);
  const std::vector<Config> candidates = cuda::candidates_for(workload, {.capability = 90, .multiprocessors = 1000});
  std::mt19937 random(8);
  int misses = 0, unfit = 0, hits = 0;
  for (int repeat = 0; repeat < 600; ++repeat) {
    std::string text = kFormat1;
    for (int edits = 1 + repeat % 2; edits > 0; --edits) {
      const std::size_t at = random() % text.size(), digit = text.find_first_of("12468", at);
      switch (random() % 4) {
        case 0: text[at] = static_cast<char>(random()); break;
        case 1: text.erase(at, random() % 30); break;
        case 2: text.insert(at, text.substr(random() % text.size(), random() % 30)); break;
        default: text[std::min(digit, text.size() - 1)] = static_cast<char>('1' + random() % 9);
      }
    }
    const std::optional<Config> found = found_in(text);
    workload.config = found.value_or(Config{});
    ++(!found ? misses : cuda::admits(workload) ? hits : unfit);
    if (found && *found != Config{} && cuda::admits(workload)) {
      EXPECT_THAT(candidates, testing::Contains(*found)) << text;
    }
  }
  EXPECT_GT(std::min({misses, unfit, hits}), 5);
}

TEST(TuningStore, AWarmLookupTouchesNoFile) {
  const CacheFolder folder;
  const Key hit = format_1_key(), miss = key_on_h100(gpu_problem(1, 1));
  folder.write(kFormat1Path, kFormat1);
  ASSERT_EQ(find(hit), kFormat1Config);
  ASSERT_EQ(find(miss), std::nullopt);
  std::filesystem::remove(path_of(hit));
  folder.write(path_of(miss), to_json({miss, kFormat1Config}));
  EXPECT_EQ(find(hit), kFormat1Config);
  EXPECT_EQ(find(miss), std::nullopt);
}

TEST(TuningStore, ConcurrentWritersLoseNothingAndLeaveWholeFiles) {
  constexpr int kWriters = 4, kEach = 25;
  const CacheFolder folder;
  const Key shared = format_1_key();
  store({shared, {.warps = 1}});
  std::vector<pid_t> writers;
  for (int writer = 0; writer < kWriters; ++writer) {
    if (writers.emplace_back(fork()) != 0) continue;
    bool all_whole = true;
    for (Key own = shared; own.group < shared.group + kEach;) {
      own.head_dim = writer, ++own.group;
      store({own, {.warps = 1}});
      store({shared, {.warps = 1 << (7 * writer)}});
      for (const StoredFile& file : stored_files()) all_whole = all_whole && file.entry;
    }
    _exit(all_whole ? 0 : 1);
  }
  for (const pid_t writer : writers) {
    int status = -1;
    waitpid(writer, &status, 0);
    EXPECT_EQ(status, 0);
  }
  EXPECT_EQ(stored_files().size(), 1 + kWriters * kEach);
  EXPECT_EQ(clear_store(), 1 + kWriters * kEach);
  EXPECT_EQ(find(shared), std::nullopt);
}

TEST(TuningStore, EachDeviceHasAFolderWhateverItsName) {
  const CacheFolder folder;
  const std::vector<std::string> names{"../../up", "..", "", "a/b", "a_b", "Xeon(R) @ 2.0\xff", std::string(999, 'x')};
  for (const std::string& name : names) {
    const Key key{.kernels = {name, "../sm90"}, .pass = "forward"};
    store({key, {.warps = 4}});
    EXPECT_EQ(find(key), Config{.warps = 4});
    EXPECT_EQ(std::filesystem::canonical(path_of(key)).parent_path().parent_path(),
              std::filesystem::canonical(folder.path() / "tuned"));
  }
  EXPECT_EQ(stored_files().size(), names.size());
}

TEST(TuningKey, ChangesWhenALengthPassesAPowerOfTwo) {
  const auto of_step = [](int keys) { return key_on_h100(gpu_problem(1, keys, {.mask = causal()})); };
  EXPECT_EQ(of_step(1025), of_step(2048));
  EXPECT_NE(of_step(2048), of_step(2049));
  EXPECT_EQ(of_step(1).pass, "decode");
}

TEST(TuningKey, TellsKindsOfProblemApart) {
  const Tensor lengths = unread({2}, DType::int32);
  std::set<Key> keys{key_on_h100(gpu_problem(64, 64), Pass::backward), key_on_h100(gpu_problem(64, 64, {}, 64))};
  const std::vector<Options> all{{},
                                 {.mask = causal()},
                                 {.mask = ~causal()},
                                 {.mask = window(3)},
                                 {.mask = window(30)},
                                 {.mask = blocks(unread({1, 1, 1, 1}, DType::boolean))},
                                 {.mask = blocks(unread({1, 1, 1, 1}, DType::boolean), 64, 64)},
                                 {.layout = {.cache = Cache{lengths}}},
                                 {.layout = {.cache = Cache{lengths, unread({2, 1}, DType::int32)}}},
                                 {.layout = {.indices = unread({1, 1, 1, 8}, DType::int32)}},
                                 {.terms = {.bias = unread({1, 1, 1, 64})}},
                                 {.terms = {.bias = unread({1, 1, 64, 64})}},
                                 {.terms = {.bias = unread({1, 1, 64, 64}, DType::float32)}},
                                 {.terms = {.alibi_slopes = unread({24})}},
                                 {.terms = {.skip_threshold = 0.1}},
                                 {.precision = {DType::float32}}};
  for (const Options& options : all) keys.insert(key_on_h100(gpu_problem(64, 64, options)));
  EXPECT_EQ(keys.size(), all.size() + 2);
}

TEST(GpuCandidates, AreAdmittedFitTheGpuAndDifferFromTheBuiltInOne) {
  for (const int capability : {80, 86, 90}) {
    const cuda::Machine machine = cuda::typical_machine(capability);
    for (const int dim : {64, 96, 128, 192, 256}) {
      for (const auto& [queries, pass] : {std::pair{1, Pass::forward}, {300, Pass::forward}, {300, Pass::backward}}) {
        const Problem problem = gpu_problem(queries, 1000, {}, dim);
        cuda::Workload workload = cuda::Workload::of(problem, pass, cuda::family_for(machine));
        const Config built_in = cuda::config_in_effect(workload);
        for (const Config& candidate : cuda::candidates_for(workload, machine)) {
          workload.config = candidate;
          EXPECT_TRUE(cuda::admits(workload));
          EXPECT_NE(cuda::config_in_effect(workload), built_in);
          for (const auto& sweep : cuda::sweeps_for(workload)) EXPECT_LE(sweep.shared_bytes(), machine.shared_bytes);
        }
      }
    }
  }
}

TEST(GpuCandidates, OneThatDoesNotFitThisGpuIsNotAdmitted) {
  const auto is_admitted_by = [](cuda::Family family) {
    cuda::Workload workload = cuda::Workload::of(gpu_problem(300, 300), Pass::backward, family);
    workload.config = {64, 128, 8, 2, 1};
    return cuda::admits(workload);
  };
  EXPECT_TRUE(is_admitted_by(cuda::Family::sm80));
  EXPECT_FALSE(is_admitted_by(cuda::Family::sm86));
}

TEST(TunedCall, UsesItsEntryUnlessDeterministicOrUnfit) {
  const CacheFolder folder;
  Case c = with_causal_mask({.queries = 150, .keys = 200});
  const Key key = tuning_key(Experiment(c).problem(), Pass::forward);
  store({key, {64, 64}});
  EXPECT_EQ(tuned_config(Experiment(c).problem(), Pass::forward), (Config{64, 64}));
  check(c);
  c.deterministic = true;
  EXPECT_EQ(tuned_config(Experiment(c).problem(), Pass::forward), std::nullopt);
  c.deterministic = false;
  store({key, {256, 48}});
  EXPECT_EQ(tuned_config(Experiment(c).problem(), Pass::forward), std::nullopt);
  check(c);
}

TEST(TunedCall, AWorkspaceSizedBeforeTheTuningStillServes) {
  const CacheFolder folder;
  const Experiment e({.heads = 1, .queries = 1, .keys = 600});
  const Problem problem = e.problem();
  const Outputs outputs{e.out.tensor(), e.lse.rows()};
  const std::size_t before = forward_workspace_bytes(problem, outputs);
  store({tuning_key(problem, Pass::forward), {128, 64}});
  ASSERT_GT(forward_workspace_bytes(problem, outputs), before);
  forward(problem, outputs, Workspace(before).resources(1));
  expect_close("out", e.out, expected_of(e).out, tolerance_of(e.c));
}

}  // namespace
}  // namespace tilewise::tuning
