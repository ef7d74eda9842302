// Runs each probe on the emulator and on a real GPU, and compares the results.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "cuda/compiler.h"
#include "cuda/driver.h"
#include "probe/inputs.h"
#include "runtime/launch.h"
#include "runtime/module.h"

extern const char* const kProbesText;

namespace tilewise::emulator {
namespace {

constexpr int kBlocks = 4, kThreads = 128, kWords = 16;
constexpr int kSharedBytes = kThreads * kWords * sizeof(u32);
constexpr int kMostShown = 12;

struct alignas(16) Memory {
  std::array<u32, std::size_t{kBlocks} * kThreads * kWords> words{};
};

// With a tolerance, words are compared as floats, and all NaNs are alike. Without one, bit for bit.
struct Tolerance {
  double relative = 0, absolute = 0;
};

struct Probe {
  std::string kernel;
  Draw draw = any_bits;
  std::optional<Tolerance> tolerance;
  std::string suffix;
};

std::ostream& operator<<(std::ostream& stream, const Probe& probe) { return stream << probe.kernel << probe.suffix; }

// Tolerances are about twice the errors that CUDA documents. For mma it gives none; that one lets each term be cut off.
std::vector<Probe> probes() {
  constexpr Tolerance kEqual;
  std::vector<Probe> all{{"places"},
                         {"shuffles"},
                         {"matrices"},
                         {"copies"},
                         {"bits"},
                         {"atomics"},
                         {"pack_bfloat16", floats_near_ties(-127, 127)},
                         {"pack_bfloat16", floats_near_ties(-127, -125), std::nullopt, "_subnormal"},
                         {"pack_float16", floats_near_ties(-27, 17)},
                         {"unpack_bfloat16", any_pairs},
                         {"unpack_float16", any_pairs, kEqual},
                         {"pack_e4m3_pairs", floats_near_ties(-12, 10), kEqual},
                         {"pack_e5m2_pairs", floats_near_ties(-19, 17), kEqual},
                         {"widen_e4m3", any_bits, kEqual},
                         {"widen_e5m2", any_bits, kEqual},
                         {"byte_permutations"},
                         {"exponentials", floats_between(-160, 140), Tolerance{5e-7}},
                         {"logarithms", floats_with_exponents(-127, 127), Tolerance{7e-7, 7e-7}},
                         {"binary_logarithms", floats_with_exponents(-127, 127), Tolerance{7e-7, 7e-7}},
                         {"reciprocals", floats_with_exponents(-120, 120), Tolerance{3e-7}},
                         {"hyperbolic_tangents", floats_with_exponents(-20, 6), Tolerance{0x1p-11}},
                         {"quotients", floats_with_exponents(-40, 40), Tolerance{5e-7, 3e-45}},
                         {"maxima", floats_between(-1, 1), kEqual},
                         {"maxima_with_nan", floats_between(-1, 1), kEqual},
                         {"float_sums", floats_between(-1, 1), kEqual},
                         {"float_sums", floats_with_exponents(-127, -124), kEqual, "_subnormal"}};
  for (const Format format : {Format::bfloat16, Format::float16}) {
    const std::string kernel = format == Format::bfloat16 ? "mma_bfloat16" : "mma_float16";
    const float subnormal = format == Format::bfloat16 ? 0x1p-133F : 0x1p-24F;
    all.push_back({kernel, operands(format, small_integer, small_integer, small_integer), kEqual, "_exact"});
    all.push_back({kernel, operands(format, sometimes_not_finite, sometimes_not_finite, sometimes_not_finite), kEqual,
                   "_not_finite"});
    all.push_back({kernel, operands(format, integers_times(subnormal), integers_times(1024), integers_times(0)), kEqual,
                   "_subnormal"});
    all.push_back({kernel, operands(format, any_fraction, any_fraction, any_fraction), Tolerance{0, 4e-6}, "_rounded"});
  }
  // Last, since a hang or a fault would take the later probes with it.
  for (const char* kernel : {"votes", "barriers", "named_barriers", "turns", "copies_from_nowhere"})
    all.push_back({kernel});
  return all;
}

Memory run_emulated(const std::string& kernel, const Memory& inputs) {
  static const Module module(
      std::filesystem::read_symlink("/proc/self/exe").replace_filename(TILEWISE_EMULATED_PROBES));
  Memory outputs;
  const void* in = &inputs;
  void* out = &outputs;
  std::array<void*, 2> arguments{static_cast<void*>(&in), static_cast<void*>(&out)};
  run({.name = kernel,
       .kernel = module.kernel(kernel),
       .arguments = arguments.data(),
       .blocks = kBlocks,
       .threads = kThreads,
       .shared_bytes = kSharedBytes,
       .shared_variables = module.shared_variables(),
       .resident_blocks = kBlocks});
  return outputs;
}

// The first GPU, with the probes loaded. tilewise itself never allocates or waits, so its driver lacks those calls.
class Hardware : cuda::Library {
 public:
  Hardware() : Library({"libcuda.so.1"}, "install the NVIDIA driver") {
    const cuda::Stream stream(0, nullptr);
    const int capability = stream.machine().capability;
    std::printf("Comparing with a GPU of compute capability %d.%d\n", capability / 10, capability % 10);
    api_.check(api_.load_module(&module_, cuda::compile(kProbesText, capability).cubin.data()), "loading the probes");
    for (CUdeviceptr* memory : {&in_, &out_}) api_.check(allocate_(memory, sizeof(Memory)), "allocating");
  }

  Memory run(const std::string& kernel, const Memory& inputs) {
    const cuda::Stream stream(0, nullptr);
    Memory outputs;
    api_.check(upload_(in_, &inputs, sizeof(Memory)), "copying the inputs");
    api_.check(upload_(out_, &outputs, sizeof(Memory)), "clearing the outputs");
    CUfunction function = nullptr;
    api_.check(api_.module_function(&function, module_, kernel.c_str()), "finding the probe");
    std::array<void*, 2> arguments{&in_, &out_};
    const CUlaunchConfig config{kBlocks, 1, 1, kThreads, 1, 1, kSharedBytes};
    api_.check(api_.launch(&config, function, arguments.data(), nullptr), "launching the probe");
    api_.check(download_(&outputs, out_, sizeof(Memory)), "running the probe");
    return outputs;
  }

 private:
  TILEWISE_IMPORT(allocate_, cuMemAlloc);
  TILEWISE_IMPORT(upload_, cuMemcpyHtoD);
  TILEWISE_IMPORT(download_, cuMemcpyDtoH);

  const cuda::Driver& api_ = cuda::driver();
  CUmodule module_ = nullptr;
  CUdeviceptr in_ = 0, out_ = 0;
};

bool agree(u32 emulated, u32 real, std::optional<Tolerance> tolerance) {
  if (emulated == real || !tolerance) return emulated == real;
  const double x = std::bit_cast<float>(emulated), y = std::bit_cast<float>(real);
  if (!std::isfinite(x) || !std::isfinite(y)) return std::isnan(x) && std::isnan(y);
  return std::abs(x - y) <= tolerance->relative * std::abs(x) + tolerance->absolute;
}

std::string shown(u32 word) {
  std::array<char, 32> text{};
  std::snprintf(text.data(), text.size(), "%08x (%.9g)", word, std::bit_cast<float>(word));
  return text.data();
}

// Empty if there are none. The examples are spread over all of them, in case they have several causes.
std::string differences(const Probe& probe, const Memory& inputs, const Memory& emulated, const Memory& real) {
  std::vector<int> wrong;
  std::array<int, kWords> wrong_in_word{};
  for (int at = 0; at < std::ssize(real.words); ++at) {
    if (agree(emulated.words[at], real.words[at], probe.tolerance)) continue;
    wrong.push_back(at);
    ++wrong_in_word[at % kWords];
  }
  if (wrong.empty()) return "";
  std::string text =
      concat("differences in each word of ", kBlocks * kThreads, " threads: ", testing::PrintToString(wrong_in_word));
  for (std::size_t i = 0; i < wrong.size(); i += ceil_div<std::size_t>(wrong.size(), kMostShown)) {
    const int at = wrong[i];
    text +=
        concat("\nthread ", at / kWords, " word ", at % kWords, ": emulated ", shown(emulated.words[at]), ", GPU ",
               shown(real.words[at]), "; inputs there ", shown(inputs.words[at]), ", ", shown(inputs.words[at ^ 1]));
  }
  return text;
}

class Probes : public testing::TestWithParam<Probe> {};

TEST_P(Probes, MatchTheHardware) {
  const Probe& probe = GetParam();
  Memory inputs;
  std::mt19937 random(1);
  for (int at = 0; at < std::ssize(inputs.words); ++at) inputs.words[at] = probe.draw(random, at % kWords);
  const Memory emulated = run_emulated(probe.kernel, inputs);
  ASSERT_TRUE(std::ranges::any_of(emulated.words, [](u32 word) { return word != 0; }));

  if (cuda::driver().gpus.empty()) GTEST_SKIP() << "there is no GPU to compare with: " << cuda::driver().failure();
  if (cuda::driver().gpus[0].machine.capability < 80) GTEST_SKIP() << "the GPU is older than Ampere";
  static Hardware hardware;
  const std::string report = differences(probe, inputs, emulated, hardware.run(probe.kernel, inputs));
  EXPECT_TRUE(report.empty()) << report;
}

INSTANTIATE_TEST_SUITE_P(, Probes, testing::ValuesIn(probes()), testing::PrintToStringParamName());

TEST(ProbeSource, CompilesForRealGpus) {
  for (const int capability : {80, 90})
    EXPECT_TRUE(cuda::compile(kProbesText, capability).cubin.starts_with("\177ELF"));
}

}  // namespace
}  // namespace tilewise::emulator
