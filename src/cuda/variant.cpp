#include "cuda/variant.h"

#include <algorithm>
#include <utility>

#include "core/environment.h"
#include "core/text.h"

namespace tilewise::cuda {
namespace {

// The text of a struct Variant.
class VariantText {
 public:
  VariantText() {
    add("#include \"cuda/device/ptx/numbers.cuh\"\n#include \"mask/program.h\"\n#include "
        "\"cuda/device/term_params.h\"\n",
        "namespace tilewise::cuda {\nstruct Variant {\n");
  }

  template <class... Parts>
  VariantText& add(const Parts&... parts) {
    append(text_, parts...);
    return *this;
  }

  VariantText& constant(std::string_view name, int value) {
    return add("static constexpr int ", name, " = ", value, ";\n");
  }
  VariantText& constant(std::string_view name, bool value) {
    return add("static constexpr bool ", name, " = ", value, ";\n");
  }

  // Only the opcodes are compiled in. Bounds and tensors stay arguments, so masks of one form share their kernels.
  VariantText& program(const std::vector<mask::Op>& ops) {
    const char* separator = "using Program = mask::FixedProgram<";
    for (const mask::Op op : ops) add(std::exchange(separator, ", "), "mask::Op{", static_cast<int>(op), "}");
    return add(">;\n");
  }

  VariantText& types(Types types) {
    return add("using Element = ", types.element == FloatType::bfloat16 ? "BFloat16" : "Float16",
               ";\nstatic constexpr FloatType kQueryType{", static_cast<int>(types.q), "}, kKeyType{",
               static_cast<int>(types.keys), "}, kOutType{", static_cast<int>(types.out), "};\n")
        .constant("kHasScales", types.has_scales);
  }

  VariantText& terms(scores::Kinds kinds) {
    return add("static constexpr scores::Kinds kTerms{.bias = scores::Bias{", static_cast<int>(kinds.bias),
               "}, .gate = scores::Gate{", static_cast<int>(kinds.gate), "}, .softcap = ", kinds.softcap,
               ", .alibi = ", kinds.alibi, ", .sinks = ", kinds.sinks, ", .dropout = ", kinds.dropout,
               ", .skips = ", kinds.skips, ", .d_bias = scores::Bias{", static_cast<int>(kinds.d_bias),
               "}, .d_gate = ", kinds.d_gate, ", .d_sinks = ", kinds.d_sinks, "};\n");
  }

  std::string read_by(std::string_view file) {
    add("};\n}\n#include \"cuda/device/", file, "\"\n");
    return std::move(text_);
  }

 private:
  std::string text_;
};

std::string_view file_of(const Sweep& sweep) {
  if (sweep.grouped) return "sm80/group/forward.cuh";
  if (sweep.is_hopper()) return sweep.is_backward() ? "sm90/backward.cuh" : "sm90/forward.cuh";
  return sweep.is_backward() ? "sm80/backward.cuh" : "sm80/forward.cuh";
}

}  // namespace

Variant::Variant(const Sweep& of, const mask::Plan& plan, double scale)
    : sweep(of),
      ops(plan.program.ops),
      plan_tile{(of.is_backward() ? plan.tiles.visited : plan.tiles.owned).size,
                (of.is_backward() ? plan.tiles.owned : plan.tiles.visited).size},
      packed(plan.tiles.sequences.packed),
      cached(plan.tiles.sequences.cached),
      paged(plan.tiles.sequences.paged),
      stored_plan(plan.tiles.stored),
      negative_scale(scale < 0 && !of.terms.kinds.changes_scores()),
      watchdog(is_switched_on("TILEWISE_WATCHDOG")) {}

std::string attention_source(const Variant& variant) {
  const Sweep& sweep = variant.sweep;
  const Terms& terms = sweep.terms;
  return VariantText()
      .types(sweep.types)
      .program(variant.ops)
      .terms(terms.kinds)
      .constant("kWideBias", terms.wide_bias)
      .add("static constexpr BiasPath kBiasPath{", static_cast<int>(terms.bias_path), "};\n")
      .constant("kStoresBiasGradient", terms.stores_bias_gradient)
      .constant("kHopper", sweep.is_hopper())
      .constant("kBackward", sweep.is_backward())
      .constant("kSumsDk", sweep.sums_dk)
      .constant("kSumsDv", sweep.sums_dv)
      .constant("kOrdered", sweep.ordered)
      .constant("kGrouped", sweep.grouped)
      .constant("kIndexed", sweep.indexed)
      .constant("kValuesInKeys", sweep.values_in_keys)
      .constant("kFixedSplits", sweep.fixed_splits)
      .constant("kDealsItself", sweep.deals_itself)
      .constant("kPacked", variant.packed)
      .constant("kCached", variant.cached)
      .constant("kPaged", variant.paged)
      .constant("kStoredPlan", variant.stored_plan)
      .constant("kHeadDim", sweep.head_dim)
      .constant("kValueDim", sweep.value_dim)
      .constant("kTileQueries", sweep.tile.queries)
      .constant("kTileKeys", sweep.tile.keys)
      .constant("kPlanQueries", variant.plan_tile.queries)
      .constant("kPlanKeys", variant.plan_tile.keys)
      .constant("kBoxKeys", sweep.box_keys)
      .constant("kWarps", sweep.warps)
      .constant("kStages", sweep.stages)
      .constant("kResidentBlocks", sweep.resident_blocks)
      .constant("kSharedBytes", sweep.shared_bytes())
      .constant("kPartBytes", sweep.part_bytes())
      .constant("kDqSumBytes", sweep.dq_sum_floats() * 4)
      .constant("kNegativeScale", variant.negative_scale)
      .constant("kWatchdog", variant.watchdog)
      .read_by(file_of(sweep));
}

std::string planning_source(const mask::Program& program) {
  const bool gated = std::ranges::count(program.ops, mask::Op::kept_blocks) > 0;
  return VariantText().program(program.ops).read_by(gated ? "gate_planning.cuh" : "planning.cuh");
}

std::string listing_source(const mask::Program& program) {
  return VariantText().program(program.ops).read_by("listing.cuh");
}

std::string choosing_source() { return VariantText().read_by("choosing.cuh"); }

std::string term_gradients_source() { return VariantText().read_by("term_gradients.cuh"); }

std::string writing_source() { return VariantText().read_by("writing.cuh"); }

std::string copy_source() { return VariantText().read_by("copy.cuh"); }

}  // namespace tilewise::cuda
