#include "cuda/variant.h"

#include <algorithm>

#include "core/environment.h"
#include "core/text.h"

namespace tilewise::cuda {
namespace {

std::string constant(std::string_view name, int value) {
  return concat("static constexpr int ", name, " = ", value, ";\n");
}

std::string constant(std::string_view name, bool value) {
  return concat("static constexpr bool ", name, " = ", value ? "true" : "false", ";\n");
}

// Only the opcodes are compiled in. Bounds and tensors stay arguments, so masks of one form share their kernels.
std::string program_type(const mask::Program& program) {
  std::string ops;
  for (const mask::Op op : program.ops) ops += concat(ops.empty() ? "" : ", ", "mask::Op{", static_cast<int>(op), "}");
  return concat("using Program = mask::FixedProgram<", ops, ">;\n");
}

std::string terms_constant(scores::Kinds kinds) {
  const auto bias = [](scores::Bias kind) { return concat("scores::Bias{", static_cast<int>(kind), "}"); };
  return concat("static constexpr scores::Kinds kTerms{.bias = ", bias(kinds.bias), ", .gate = scores::Gate{",
                static_cast<int>(kinds.gate), "}, .softcap = ", kinds.softcap, ", .alibi = ", kinds.alibi,
                ", .sinks = ", kinds.sinks, ", .dropout = ", kinds.dropout, ", .skips = ", kinds.skips,
                ", .d_bias = ", bias(kinds.d_bias), ", .d_gate = ", kinds.d_gate, ", .d_sinks = ", kinds.d_sinks,
                "};\n");
}

std::string source_of(std::string_view file, const std::string& members) {
  return concat(
      "#include \"cuda/device/ptx/numbers.cuh\"\n#include \"mask/program.h\"\n#include \"cuda/device/term_params.h\"\n",
      "namespace tilewise::cuda {\nstruct Variant {\n", members, "};\n}\n", "#include \"cuda/device/", file, "\"\n");
}

}  // namespace

std::string attention_source(const Variant& variant, const mask::Plan& plan) {
  const Sweep& sweep = variant.sweep;
  const Terms& terms = sweep.terms;
  return source_of(concat(sweep.is_hopper() ? "sm90/" : "sm80/", sweep.is_backward() ? "backward.cuh" : "forward.cuh"),
                   concat("using Element = ", variant.dtype == DType::bfloat16 ? "BFloat16" : "Float16", ";\n",
                          program_type(plan.program),                                                                 //
                          terms_constant(terms.kinds),                                                                //
                          constant("kWideBias", terms.wide_bias),                                                     //
                          concat("static constexpr BiasPath kBiasPath{", static_cast<int>(terms.bias_path), "};\n"),  //
                          constant("kStoresBiasGradient", terms.stores_bias_gradient),                                //
                          constant("kHopper", sweep.is_hopper()),                                                     //
                          constant("kBackward", sweep.is_backward()),                                                 //
                          constant("kSumsDk", sweep.sums_dk),                                                         //
                          constant("kSumsDv", sweep.sums_dv),                                                         //
                          constant("kOrdered", sweep.ordered),                                                        //
                          constant("kPacked", plan.tiles.sequences.packed),                                           //
                          constant("kStoredPlan", plan.tiles.stored),                                                 //
                          constant("kHeadDim", sweep.head_dim),                                                       //
                          constant("kValueDim", sweep.value_dim),                                                     //
                          constant("kTileQueries", sweep.tile.queries),                                               //
                          constant("kTileKeys", sweep.tile.keys),                                                     //
                          constant("kWarps", sweep.warps),                                                            //
                          constant("kStages", sweep.stages),                                                          //
                          constant("kResidentBlocks", sweep.resident_blocks),                                         //
                          constant("kSharedBytes", sweep.shared_bytes()),                                             //
                          constant("kPartBytes", sweep.part_bytes()),                                                 //
                          constant("kDqSumBytes", sweep.dq_sum_floats() * 4),                                         //
                          constant("kNegativeScale", variant.negative_scale && !terms.kinds.changes_scores()),        //
                          constant("kWatchdog", is_switched_on("TILEWISE_WATCHDOG"))));
}

std::string planning_source(const mask::Program& program) {
  const bool gated = std::ranges::count(program.ops, mask::Op::kept_blocks) > 0;
  return source_of(gated ? "gate_planning.cuh" : "planning.cuh", program_type(program));
}

std::string choosing_source() { return source_of("choosing.cuh", ""); }

std::string term_gradients_source() { return source_of("term_gradients.cuh", ""); }

std::string writing_source() { return source_of("writing.cuh", ""); }

std::string copy_source() { return source_of("copy.cuh", ""); }

}  // namespace tilewise::cuda
