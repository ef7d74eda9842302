// The sm80 kernels with score terms. Each set of terms costs a compile, so a test switches many on together.
#include <gtest/gtest.h>

#include <vector>

#include "layout_experiments.h"
#include "runtime/launch.h"
#include "stand_ins/gpus.h"

namespace tilewise::emulator {
namespace {

using Slopes = TermChoice::Slopes;

TEST(EmulatedTerms, SharedBiasAfterSoftcap) {
  const auto with_bias = [](Index bias) {
    return with_causal_mask(
        {.batch = 2,
         .heads = 4,
         .kv_heads = 2,
         .queries = bias[2],
         .keys = bias[3],
         .head_dim = 64,
         .value_dim = 16,
         .dtype = DType::bfloat16,
         .device = kSm80,
         .deterministic = true,
         .terms = {.bias = bias, .bias_has_holes = true, .softcap = 2, .sinks = true, .dtype = DType::bfloat16}});
  };
  check(with_bias({1, 1, 136, 144}));

  // In fp32 the order of the sum would show. The first queries have only their sink.
  Case c = with_bias({1, 1, 45, 37});
  c.terms.dtype = DType::float32;
  Experiment first(c), second(c);
  check(first);
  seed_schedule(1);
  second.run();
  EXPECT_TRUE(first.d_bias.bytes() == second.d_bias.bytes());
  EXPECT_TRUE(first.d_sinks.bytes() == second.d_sinks.bytes());
}

TEST(EmulatedTerms, BiasPerKeyWithGateAndSkipping) {
  const Case c{
      .batch = 2,
      .queries = 70,
      .keys = 520,
      .head_dim = 128,
      .value_dim = 128,
      .dtype = DType::float16,
      .scale = 0.1,
      .device = kSm80,
      .terms = {
          .bias = Index{1, 1, 1, 520}, .bias_has_holes = true, .gate = Gate::Activation::logsigmoid, .sinks = true}};
  check_skipping(with_causal_mask(c), 128, 384);

  // No threshold drops a tile that outweighs all before it.
  Case rising = c;
  rising.queries = 16;
  rising.keys = 128;
  rising.terms.bias = Index{1, 1, 1, 128};
  rising.terms.skip_threshold = 1e30;
  Experiment e(with_causal_mask(rising));
  e.bias.fill([](Index at) { return at[3] < 64 ? 0 : 20; });
  e.run();
  EXPECT_GT(e.counts.softmax_tested, 0);
  EXPECT_EQ(e.counts.softmax_skipped, 0);
}

TEST(EmulatedTerms, PackedWithBiasAlibiAndDropout) {
  std::vector<int> queries{0, 37, 37, 177, 180}, keys{0, 37, 42, 193, 193};
  check(with_causal_mask({.queries = 185,
                          .keys = 201,
                          .head_dim = 128,
                          .value_dim = 104,
                          .dtype = DType::float16,
                          .scale = -0.1,
                          .layout = packed(queries, keys),
                          .device = kSm86,
                          .terms = {.bias = Index{1, 2, 185, 201},
                                    .bias_has_holes = true,
                                    .alibi = Slopes::per_sequence,
                                    .sinks = true,
                                    .dropout = 0.25,
                                    .dtype = DType::float16}}));
}

TEST(EmulatedTerms, WideSliceWithBiasPerQueryAndGate) {
  check(with_causal_mask({.queries = 135,
                          .keys = 100,
                          .head_dim = 256,
                          .value_dim = 200,
                          .dtype = DType::bfloat16,
                          .scale = 0.06,
                          .layout = {.offsets = Offsets{300, 311}},
                          .device = kSm86,
                          .terms = {.bias = Index{1, 1, 135, 1},
                                    .softcap = 3,
                                    .alibi = Slopes::per_head,
                                    .gate = Gate::Activation::identity,
                                    .dropout = 0.1,
                                    .dtype = DType::bfloat16,
                                    .strides = Strides::gaps}}));
}

}  // namespace
}  // namespace tilewise::emulator
