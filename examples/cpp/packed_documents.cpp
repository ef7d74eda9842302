// Forward and backward over packed documents with a sliding window, on the CPU and on a GPU if there is one.
#include <tilewise/attention.h>

#include <algorithm>
#include <bit>
#include <iostream>
#include <random>

#include "device_memory.h"
#include "plain_attention.h"

namespace {

namespace tw = tilewise;

constexpr int kTokens = 300, kHeads = 2, kDim = 64;
constexpr int kDocumentLength = 130, kWindow = 100;
constexpr int kThreads = 2;
constexpr float kTolerance = 0.02F;  // of a result's largest element; bfloat16 has 8 bits

using Bfloat16s = std::vector<std::uint16_t>;

Bfloat16s narrowed(const Floats& values) {
  Bfloat16s bits(values.size());
  std::ranges::transform(values, bits.begin(), [](float x) { return std::bit_cast<std::uint32_t>(x) >> 16; });
  return bits;
}

Floats widened(const Bfloat16s& bits) {
  Floats values(bits.size());
  std::ranges::transform(bits, values.begin(), [](std::uint32_t x) { return std::bit_cast<float>(x << 16); });
  return values;
}

Results attention_on(tw::Device device, const Inputs& in) {
  DeviceMemory memory(device);
  const auto tokens = [&] { return memory.empty(tw::DType::bfloat16, {1, kTokens, kHeads, kDim}); };
  const auto upload = [&](const Floats& values) { return memory.filled(tokens(), narrowed(values)); };
  const auto download = [&](const tw::Tensor& tensor) { return widened(memory.read<std::uint16_t>(tensor)); };
  const auto resources = [&](std::size_t bytes) {
    return tw::Resources{.workspace = memory.allocate(bytes), .workspace_bytes = bytes, .threads = kThreads};
  };

  std::vector<std::int32_t> documents(kTokens);
  for (int token = 0; token < kTokens; ++token) documents[token] = token / kDocumentLength;
  const tw::Tensor ids = memory.filled(memory.empty(tw::DType::int32, {1, kTokens}), documents);
  const tw::Mask mask = tw::causal() & tw::documents(ids) & tw::window(kWindow);

  const tw::Problem problem(upload(in.q), upload(in.k), upload(in.v), {.mask = mask});
  const tw::Outputs outputs{.out = tokens(),
                            .lse = memory.empty(tw::DType::float32, {1, kHeads, kTokens}),
                            .normalizers = memory.empty(tw::DType::float32, {1, kHeads, kTokens, 2})};
  tw::forward(problem, outputs, resources(tw::forward_workspace_bytes(problem, outputs, kThreads)));

  const tw::Gradients gradients{.d_out = upload(in.d_out), .dq = tokens(), .dk = tokens(), .dv = tokens()};
  const std::size_t bytes = tw::backward_workspace_bytes(problem, outputs, gradients, kThreads);
  tw::backward(problem, outputs, gradients, resources(bytes));

  return {download(outputs.out), download(gradients.dq), download(gradients.dk), download(gradients.dv)};
}

void check(tw::Device device, const Inputs& inputs, const Results& expected) {
  const Results results = attention_on(device, inputs);
  const auto compare = [&](const std::string& name, const Floats& got, const Floats& want) {
    float error = 0, largest = 0;
    for (std::size_t i = 0; i < want.size(); ++i) {
      error = std::max(error, std::isnan(got[i]) ? INFINITY : std::abs(got[i] - want[i]));
      largest = std::max(largest, std::abs(want[i]));
    }
    std::cout << name_of(device) << ": " << name << " has an error of " << error << " in values up to " << largest
              << '\n';
    if (error > kTolerance * largest) throw std::runtime_error(name + " is wrong on " + name_of(device));
  };
  compare("out", results.out, expected.out);
  compare("dq", results.dq, expected.dq);
  compare("dk", results.dk, expected.dk);
  compare("dv", results.dv, expected.dv);
}

std::optional<std::string> reason_to_skip([[maybe_unused]] tw::Device gpu) {
#ifdef HAS_CUDA_RUNTIME
  return tw::refusal(gpu);
#else
  return "CMake found no CUDA toolkit for this example";
#endif
}

}  // namespace

int main() try {
  std::mt19937 generator(0);
  const auto random_tokens = [&] {
    Floats values(kTokens * kHeads * kDim);
    std::ranges::generate(values, [&] { return std::normal_distribution<float>()(generator); });
    return widened(narrowed(values));
  };
  const Inputs inputs{kTokens, kHeads, kDim, random_tokens(), random_tokens(), random_tokens(), random_tokens()};
  const Results expected = plain_attention(inputs, [](int query, int key) {
    return key <= query && query - key <= kWindow && query / kDocumentLength == key / kDocumentLength;
  });

  check({tw::Device::Kind::cpu}, inputs, expected);
  const tw::Device gpu{tw::Device::Kind::cuda, 0};
  if (const auto reason = reason_to_skip(gpu)) {
    std::cout << "The GPU is skipped: " << *reason << '\n';
  } else {
    check(gpu, inputs, expected);
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
