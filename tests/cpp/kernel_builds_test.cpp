// Compiles a covering set of GPU kernels. This needs NVRTC and no GPU.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "cuda/compiler.h"
#include "cuda/variant.h"
#include "unsanitized_compiler.h"

namespace tilewise::cuda {
namespace {

constexpr int kLength = 16384;
constexpr int kHeads = 8;
constexpr int kPackedSequences = 4;
constexpr Device kGpu{Device::Kind::cuda, 0};

Machine gpu(int capability) {
  const bool is_large = capability == 90 || capability == 100;
  return {.capability = capability, .shared_bytes = (is_large ? 227 : capability == 80 ? 163 : 99) << 10};
}

// Compiling reads no tensor.
Tensor integers(std::initializer_list<std::int64_t> shape) {
  return Tensor::contiguous(nullptr, DType::int32, shape, kGpu);
}
Tensor bools(std::initializer_list<std::int64_t> shape) {
  return Tensor::contiguous(nullptr, DType::boolean, shape, kGpu);
}
Mask some_documents() { return documents(integers({1, kLength})); }
Mask some_ranges() { return column_ranges(integers({1, 1, kLength, 2}), true); }
Mask some_blocks() { return blocks(integers({1, 1, kLength / 128, kLength / 128})); }
Mask head_windows_or_tree() { return head_windows(integers({8, 4})) | tree(bools({1, kLength, kLength})); }
Mask dense_and_bit_tiles() {
  return dense(bools({1, 1, 1, kLength})) & bit_tiles(integers({1, 1, 128, 128}), integers({5, 128, 4}));
}

Tensor values(std::initializer_list<std::int64_t> shape, DType dtype = DType::bfloat16) {
  return Tensor::contiguous(nullptr, dtype, shape, kGpu);
}
Gate some_gate() { return {values({1, kLength, 8}), values({1, kLength, 8})}; }

ScoreTerms every_term(const Tensor& bias) {
  return {.bias = bias,
          .softcap = 30,
          .alibi_slopes = values({8}),
          .sinks = values({8}),
          .gate = some_gate(),
          .dropout = Dropout{0.1, values({1}, DType::int64)},
          .skip_threshold = 0.1};
}

struct Build {
  std::string name;
  Mask mask;
  int head_dim = 128;
  DType dtype = DType::bfloat16;
  bool negative_scale = false;
  bool packed = false;
  bool deterministic = false;
  int value_dim = head_dim;
  Machine machine = gpu(90);
  ScoreTerms terms;  // each gets its gradient

  int queries = kLength;
  int kv_heads = kHeads;
  std::optional<int> page_size;  // of a cache with lengths; 0 if it has no pages
  std::optional<Tensor> indices;
  bool values_in_keys = false;
  DType kv_dtype = dtype;
  std::optional<DType> out_dtype;
};

std::vector<Build> hopper_builds() {
  return {
      {"causal", causal()},
      {"causal_64", causal(), 64},
      {"window_fp16_negative_scale", window(100), 128, DType::float16, true},
      {"sink_window_64", causal() & (window(100) | prefix(4)), 64},
      {"documents", causal() & some_documents()},
      {"documents_64_fp16", causal() & some_documents(), 64, DType::float16},
      {"documents_and_ranges_64", causal() & some_documents() & some_ranges(), 64},
      {"ranges_and_blocks", some_ranges() & some_blocks()},
      {"prefix_or_not_blocks_64", prefix(integers({1})) | ~some_blocks(), 64},
      {.name = "causal_deterministic", .mask = causal(), .deterministic = true},
      {.name = "causal_packed_64", .mask = causal(), .head_dim = 64, .packed = true},
      {.name = "documents_packed_deterministic",
       .mask = causal() & some_documents(),
       .packed = true,
       .deterministic = true},
      {"head_windows_or_tree", head_windows_or_tree()},
      {"dense_and_bit_tiles", dense_and_bit_tiles()},
      {"causal_96", causal(), 96},
      {"causal_192", causal(), 192},
      {"causal_256", causal(), 256},
      {.name = "documents_192_128", .mask = causal() & some_documents(), .head_dim = 192, .value_dim = 128},
      {.name = "ranges_packed_deterministic_256",
       .mask = some_ranges(),
       .head_dim = 256,
       .packed = true,
       .deterministic = true},
  };
}

// Every tile of both families, and every capability. The masks' leaves are the same code as on Hopper.
std::vector<Build> sm80_builds() {
  const Mask documents = causal() & some_documents();
  return {
      {.name = "sm80_causal_64", .mask = causal(), .head_dim = 64, .machine = gpu(80)},
      {.name = "sm80_causal", .mask = causal(), .machine = gpu(80)},
      {.name = "sm80_documents_packed_deterministic",
       .mask = documents,
       .packed = true,
       .deterministic = true,
       .machine = gpu(80)},
      {.name = "sm80_window_192", .mask = window(100), .head_dim = 192, .machine = gpu(80)},
      {.name = "sm80_ranges_256", .mask = some_ranges(), .head_dim = 256, .machine = gpu(80)},
      {.name = "sm86_documents_64", .mask = documents, .head_dim = 64, .machine = gpu(86)},
      {.name = "sm86_causal_256", .mask = causal(), .head_dim = 256, .machine = gpu(86)},
      {.name = "sm89_causal_fp16", .mask = causal(), .dtype = DType::float16, .machine = gpu(89)},
      {.name = "sm89_blocks_192_128", .mask = some_blocks(), .head_dim = 192, .value_dim = 128, .machine = gpu(89)},
      {.name = "sm100_causal", .mask = causal(), .machine = gpu(100)},
      {.name = "sm100_documents_96_negative_scale",
       .mask = documents,
       .head_dim = 96,
       .negative_scale = true,
       .machine = gpu(100)},
      {.name = "sm120_ranges_and_blocks", .mask = some_ranges() & some_blocks(), .machine = gpu(120)},
  };
}

// On Hopper, many terms together may spill.
std::vector<Build> term_builds() {
  const Tensor element_bias = values({1, 8, kLength, kLength});
  const Tensor wide_bias = values({1, 1, kLength, kLength}, DType::float32);
  return {
      {.name = "key_bias_under_ranges",
       .mask = some_ranges(),
       .packed = true,
       .terms = {.bias = values({1, 8, 1, kLength}), .sinks = values({8})}},
      {.name = "element_bias", .terms = {.bias = element_bias}},
      {.name = "alibi_and_skipping", .mask = causal(), .terms = {.alibi_slopes = values({8}), .skip_threshold = 0.1}},
      {.name = "gate", .mask = causal(), .terms = {.gate = some_gate()}},
      {.name = "softcap", .mask = causal(), .terms = {.softcap = 30}},
      {.name = "wide_bias_dropout_and_skipping_256",
       .head_dim = 256,
       .deterministic = true,
       .terms = {.bias = wide_bias, .dropout = Dropout{0.1, values({1}, DType::int64)}, .skip_threshold = 0.1}},
      {.name = "sm80_every_term", .mask = causal(), .machine = gpu(80), .terms = every_term(element_bias)},
      {.name = "sm86_every_term_192",
       .mask = causal(),
       .head_dim = 192,
       .machine = gpu(86),
       .terms = every_term(values({1, 8, kLength, 1}))},
  };
}

// Forward only. Blocks of 16, 32 and 64 rows, both ways of dealing, and each way of loading keys.
std::vector<Build> cache_builds() {
  ScoreTerms decoding_terms = every_term(values({1, 8, 4, kLength}));
  decoding_terms.gate = Gate{values({1, 4, 8}), values({kLength / 16, 16, 2})};
  decoding_terms.dropout.reset();  // all terms together spill a few bytes
  return {
      {.name = "one_token", .mask = causal(), .queries = 1, .kv_heads = 2, .page_size = 0},
      {.name = "tree_in_pages_of_1_fp16",
       .mask = tree(bools({1, 8, 8})),
       .dtype = DType::float16,
       .queries = 8,
       .kv_heads = 2,
       .page_size = 1},
      {.name = "chunks_and_tokens_in_pages",  // Hopper's loop, and then the grouped one
       .mask = causal(),
       .packed = true,
       .deterministic = true,
       .kv_heads = 2,
       .page_size = 16},
      {.name = "chunk_in_pages_of_8_96", .mask = causal(), .head_dim = 96, .page_size = 8},
      {.name = "terms_in_pages",
       .mask = causal(),
       .terms = decoding_terms,
       .queries = 4,
       .kv_heads = 2,
       .page_size = 16},
      {.name = "latent_indices_per_query",
       .mask = causal(),
       .head_dim = kLatentHeadDim,
       .value_dim = kLatentValueDim,
       .queries = 2,
       .kv_heads = 1,
       .page_size = 64,
       .indices = integers({1, 1, 2, 2048}),
       .values_in_keys = true},
      {.name = "latent_chunk",
       .mask = causal(),
       .head_dim = kLatentHeadDim,
       .value_dim = kLatentValueDim,
       .kv_heads = 1,
       .page_size = 64,
       .values_in_keys = true},
      {.name = "sm80_shared_indices_256",
       .mask = causal(),
       .head_dim = 256,
       .machine = gpu(80),
       .indices = integers({1, 8, 1, 2048})},
      {.name = "sm86_latent_with_own_values",
       .head_dim = kLatentHeadDim,
       .value_dim = kLatentValueDim,
       .machine = gpu(86),
       .queries = 1,
       .kv_heads = 1,
       .page_size = 0},
      {.name = "sm120_head_windows_64",
       .mask = head_windows(integers({2, 4})),
       .head_dim = 64,
       .machine = gpu(120),
       .queries = 8,
       .kv_heads = 2,
       .page_size = 16},
  };
}

// Forward only. Hopper's products, the widening loop with and without the instruction, and each type of output.
std::vector<Build> precision_builds() {
  constexpr DType kE4m3 = DType::float8_e4m3fn, kE5m2 = DType::float8_e5m2;
  return {
      {"causal", causal(), 128, kE4m3},
      {.name = "e5m2_256_to_float8", .head_dim = 256, .dtype = kE5m2, .out_dtype = kE5m2},
      {.name = "softcap_in_pages_96",
       .mask = causal(),
       .head_dim = 96,
       .dtype = kE4m3,
       .terms = {.softcap = 30},
       .page_size = 16,
       .out_dtype = DType::float32},
      {.name = "float32_out", .mask = causal(), .out_dtype = DType::float32},
      {.name = "one_token", .mask = causal(), .queries = 1, .kv_heads = 2, .page_size = 16, .kv_dtype = kE4m3},
      {.name = "sm80_one_token_256",
       .head_dim = 256,
       .dtype = kE4m3,
       .machine = gpu(80),
       .queries = 1,
       .page_size = 0,
       .out_dtype = kE4m3},
      {.name = "sm80_widened", .mask = causal(), .machine = gpu(80), .kv_dtype = kE5m2},
  };
}

Problem problem_of(const Build& build) {
  const int sequences = build.packed ? kPackedSequences : 1;
  const int page_size = build.page_size.value_or(0) > 0 ? build.page_size.value_or(0) : kLength;
  Layout layout{.indices = build.indices};
  if (build.page_size) {
    Cache& cache = layout.cache.emplace(Cache{.lengths = integers({sequences})});
    if (*build.page_size > 0) cache.page_table = integers({sequences, kLength / page_size});
    if (build.packed) cache.cu_seqlens_q = integers({sequences + 1});
  } else if (build.packed) {
    layout.packing = {integers({sequences + 1}), integers({sequences + 1})};
  }
  const int pages = (build.page_size ? sequences : 1) * kLength / page_size;
  const Tensor k = values({pages, page_size, build.kv_heads, build.head_dim}, build.kv_dtype);
  Tensor v = values({pages, page_size, build.kv_heads, build.value_dim}, build.kv_dtype);
  if (build.values_in_keys) v.strides = k.strides;
  return {values({1, build.queries, kHeads, build.head_dim}, build.dtype),
          k,
          v,
          {.mask = build.mask,
           .layout = layout,
           .deterministic = build.deterministic,
           .terms = build.terms,
           .precision = {build.out_dtype}}};
}

void expect_clean(const std::string& source, int capability) {
  const Compiled compiled = compile_unsanitized(source, capability);
  EXPECT_TRUE(compiled.cubin.starts_with("\177ELF"));
  EXPECT_THAT(compiled.report, testing::HasSubstr("0 bytes spill stores")) << "the report has a new form";
  // ptxas says "Performance Loss" when it serializes wgmma, and "ignored" of setmaxnreg.
  EXPECT_THAT(compiled.report,
              testing::Not(testing::ContainsRegex("[1-9][0-9]* bytes (spill|stack)|warning|Performance Loss|ignored")));
}

class KernelBuilds : public testing::TestWithParam<Build> {
 protected:
  static std::pair<std::vector<Sweep>, mask::Plan> choose(Pass pass) {
    const Build& build = GetParam();
    const Problem problem = problem_of(build);
    Gradients gradients{.d_bias = build.terms.bias, .d_sinks = build.terms.sinks};
    if (build.terms.gate) gradients.d_alpha = build.terms.gate->alpha;
    const std::vector<Sweep> sweeps = sweeps_for(
        Workload::of(problem, pass, family_for(build.machine), pass == Pass::backward ? &gradients : nullptr));
    Arena nowhere;
    return {sweeps, mask::lay_out_plan(problem, pass, plan_tile(sweeps), nowhere)};
  }

  static void expect_clean_pass(Pass pass) {
    const Build& build = GetParam();
    const auto [sweeps, plan] = choose(pass);
    for (const Sweep& sweep : sweeps) {
      EXPECT_LE(sweep.shared_bytes(), build.machine.shared_bytes);
      expect_clean(attention_source({sweep, plan, build.negative_scale ? -1.0 : 1.0}), build.machine.capability);
    }
  }
};

TEST_P(KernelBuilds, Forward) { expect_clean_pass(Pass::forward); }
TEST_P(KernelBuilds, Backward) { expect_clean_pass(Pass::backward); }

class ForwardBuilds : public KernelBuilds {};

TEST_P(ForwardBuilds, Forward) { expect_clean_pass(Pass::forward); }

class PlanningBuilds : public KernelBuilds {};

TEST_P(PlanningBuilds, Planning) {
  expect_clean(planning_source(choose(Pass::forward).second.program), GetParam().machine.capability);
}

// Planning depends on nothing but the mask's form and the GPU.
std::vector<Build> planning_builds() {
  const Mask documents = causal() & some_documents();
  return {
      {"causal", causal()},
      {"documents", documents},
      {"head_windows_or_tree", head_windows_or_tree()},
      {"dense_and_bit_tiles", dense_and_bit_tiles()},
      {"prefix_or_not_blocks", prefix(integers({1})) | ~some_blocks()},
      {.name = "sm80_documents", .mask = documents, .machine = gpu(80)},
      {.name = "sm86_ranges", .mask = some_ranges(), .machine = gpu(86)},
      {.name = "sm89_blocks", .mask = some_blocks(), .machine = gpu(89)},
      {.name = "sm100_documents", .mask = documents, .machine = gpu(100)},
      {.name = "sm120_ranges_and_blocks", .mask = some_ranges() & some_blocks(), .machine = gpu(120)},
  };
}

std::string name_of(const testing::TestParamInfo<Build>& test) { return test.param.name; }

INSTANTIATE_TEST_SUITE_P(Hopper, KernelBuilds, testing::ValuesIn(hopper_builds()), name_of);
INSTANTIATE_TEST_SUITE_P(Sm80, KernelBuilds, testing::ValuesIn(sm80_builds()), name_of);
INSTANTIATE_TEST_SUITE_P(Terms, KernelBuilds, testing::ValuesIn(term_builds()), name_of);
INSTANTIATE_TEST_SUITE_P(Caches, ForwardBuilds, testing::ValuesIn(cache_builds()), name_of);
INSTANTIATE_TEST_SUITE_P(Precision, ForwardBuilds, testing::ValuesIn(precision_builds()), name_of);
INSTANTIATE_TEST_SUITE_P(, PlanningBuilds, testing::ValuesIn(planning_builds()), name_of);

TEST(KernelBuild, PlanningWithAGatesThreshold) {
  using mask::Op;
  expect_clean(planning_source({.ops = {Op::band, Op::ids, Op::both, Op::kept_blocks, Op::both}}), 90);
}

TEST(KernelBuild, Listing) {
  using mask::Op;
  expect_clean(listing_source({.ops = {Op::band, Op::ids, Op::both, Op::dense, Op::either}}), 90);
}

TEST(KernelBuild, Helpers) {
  for (const std::string& source : {copy_source(), term_gradients_source(), choosing_source(), writing_source()})
    expect_clean(source, 80);
}

TEST(KernelBuild, AnErrorCarriesTheCompilersMessage) {
  try {
    compile("int x = undeclared_name;", 80);
    FAIL() << "it compiled";
  } catch (const std::runtime_error& error) {
    EXPECT_THAT(error.what(), testing::HasSubstr("\"undeclared_name\" is undefined"));
  }
}

}  // namespace
}  // namespace tilewise::cuda
