#include "cuda/config.h"

#include <algorithm>
#include <array>
#include <bit>
#include <span>

namespace tilewise::cuda {
namespace {

// What a loop for one head cannot read, a copy converts first: float8 without such tensor cores, and a float32 output
// on its way back.
Types types_by_head(const Workload& workload) {
  Types types = workload.types;
  if (workload.family != Family::sm90 || !is_float8(types.q)) types.q = types.keys = types.element;
  if (workload.pass == Pass::backward) types.out = types.element;
  return types;
}

BiasPath path_in(const Sweep& sweep) {
  const bool has_room = sweep.is_hopper() && (sweep.is_backward() ? sweep.head_dim == 128 : sweep.head_dim <= 128);
  if (sweep.terms.bias_path == BiasPath::tiles && has_room) return BiasPath::tiles;
  return sweep.is_backward() ? BiasPath::elements : min(sweep.terms.bias_path, BiasPath::pairs);
}

// Each pair of head dims is another kernel to compile, so there are few.
Sweep with_head_dims(const Workload& workload) {
  constexpr std::array kHeadDims{64, 96, 128, 192, kMaxHeadDim};
  const Shape& shape = workload.shape;
  if (workload.is_latent()) {
    return {
        .family = workload.family, .head_dim = kLatentHeadDim, .value_dim = kLatentValueDim, .terms = workload.terms};
  }
  const bool hopper = workload.family == Family::sm90;
  const bool forward = workload.pass == Pass::forward;
  int dim = *std::ranges::lower_bound(kHeadDims, max(shape.head_dim, shape.value_dim));
  // Hopper's dQ comes in squares of 64, and the sm80 backward pass has one code for dK and dV.
  if (dim == 96 && hopper && !forward) dim = 128;
  const bool narrow_values = dim == 192 && shape.value_dim <= 128 && (hopper || forward);
  return {.family = workload.family, .head_dim = dim, .value_dim = narrow_values ? 128 : dim, .terms = workload.terms};
}

std::optional<TileShape> tile_that_terms_force(const Workload& workload, const Sweep& sweep) {
  const Terms& terms = workload.terms;
  const scores::Kinds& kinds = terms.kinds;
  // Unless it comes in 16-bit pairs, a bias takes as many registers as the scores. A sequence's may do so in one batch
  // and not in another, and another width rounds differently.
  const bool per_element = kinds.bias == scores::Bias::per_element;
  const bool is_bulky = per_element && (terms.wide_bias || terms.bias_path == BiasPath::elements);
  if (is_bulky || (kinds.bias != scores::Bias::none && workload.deterministic)) return TileShape{128, 64};
  // The other terms fit beside the wide tile of head dim 128.
  const bool are_light = !per_element && kinds.gate == scores::Gate::none && !kinds.dropout;
  if (!has_tile_terms(kinds) || (are_light && sweep.head_dim == 128)) return std::nullopt;
  return TileShape{128, sweep.value_dim <= 128 ? 128 : 64};
}

// Softmax takes longer than these products, so a third warpgroup pays wherever there are registers for one.
TileShape float8_tile(const Workload& workload, const Sweep& sweep) {
  const scores::Kinds& kinds = workload.terms.kinds;
  // As above, a sequence's bias may be per element in one batch and not in another.
  const bool is_bulky =
      workload.deterministic ? kinds.bias != scores::Bias::none : kinds.bias == scores::Bias::per_element;
  if (has_tile_terms(kinds)) return {128, is_bulky || sweep.value_dim > 128 ? 64 : 128};
  if (workload.band_width < 2048 || workload.shape.queries <= 128 || workload.packed || workload.cached)
    return {128, 128};
  if (sweep.value_dim == 64 || sweep.value_dim == 128) return {192, 128};
  // P V then fits the registers of the scores in one piece. Another width rounds differently.
  if (sweep.value_dim == 256 || workload.deterministic) return {128, 128};
  return {sweep.value_dim == 96 ? 192 : 128, sweep.value_dim};
}

// Masks in general get tiles that divide the usual blocks of 128 x 128. Others pay only under a wide band.
TileShape hopper_forward_tile(const Workload& workload, const Sweep& sweep) {
  if (const auto tile = tile_that_terms_force(workload, sweep)) return *tile;
  // Packed or cached sequences may all be short, and their room must not decide which kernel is compiled.
  const int band_width = workload.packed || workload.cached ? 0 : workload.band_width;
  // At small head dims softmax takes as long as the products, and a third warpgroup keeps the tensor cores busy.
  const bool three_groups = workload.shape.queries > 128 && band_width >= 2048;
  if (sweep.head_dim == 64) return {three_groups ? 192 : 128, 128};
  // Another width rounds differently, and a packed sequence would not get it.
  const auto has_band = [&](int width) { return band_width >= width && !workload.deterministic; };
  if (sweep.head_dim == 96) return three_groups && !workload.deterministic ? TileShape{192, 112} : TileShape{128, 128};
  if (sweep.value_dim == 256) return {128, has_band(1024) ? 80 : 64};
  if (sweep.value_dim == 192) return {128, has_band(1024) ? 112 : 64};
  return {128, sweep.head_dim == 128 && has_band(8192) ? 176 : 128};
}

std::vector<Sweep> hopper_sweeps(const Workload& workload, Sweep sweep) {
  sweep.stages = 2;
  if (workload.pass == Pass::forward) {
    sweep.tile = (sweep.multiplies_float8() ? float8_tile : hopper_forward_tile)(workload, sweep);
    sweep.warps = sweep.tile.queries / kWarpRows;
    apply(workload.config, sweep);
    return {sweep};
  }
  sweep.tile = {sweep.head_dim == 64 ? 128 : 64, 128};
  sweep.warps = sweep.tile.keys / kWarpRows;
  if (sweep.head_dim <= 128) return {sweep};

  Sweep dv = sweep;
  dv.sums_dk = dv.ordered = false;
  sweep.sums_dv = false;
  if (sweep.head_dim == 256) sweep.stages = 1;
  return {dv, sweep};
}

struct Choice {
  int head_dim;  // it serves this and smaller ones
  TileShape tile;
  int warps, stages, resident_blocks;

  tuning::Config config() const { return {tile.queries, tile.keys, warps, stages, resident_blocks}; }
};

// A forward warp has 32 rows where its registers allow. Two small blocks fill each other's gaps better than one large.
constexpr std::array<Choice, 3> kSm80Forward{{
    {64, {128, 128}, 4, 1, 2},
    {128, {128, 64}, 4, 1, 2},
    {256, {128, 64}, 8, 1, 1},
}};
constexpr std::array<Choice, 4> kSm86Forward{{
    {64, {128, 64}, 4, 1, 2},
    {128, {128, 32}, 4, 1, 2},
    {192, {128, 64}, 8, 1, 1},
    {256, {128, 32}, 8, 1, 1},
}};

// Backward, the traffic of dQ falls as the keys rise.
constexpr std::array<Choice, 4> kSm80Backward{{
    {64, {128, 128}, 8, 2, 1},
    {128, {64, 128}, 8, 2, 1},
    {192, {64, 64}, 8, 2, 1},
    {256, {64, 64}, 8, 1, 1},
}};
constexpr std::array<Choice, 4> kSm86Backward{{
    {64, {64, 128}, 8, 2, 1},
    {128, {32, 128}, 8, 1, 1},
    {192, {32, 64}, 8, 1, 1},
    {256, {32, 32}, 4, 1, 1},
}};

// Score terms take registers and shared memory, so a warp has 16 rows.
constexpr std::array<Choice, 3> kSm80ForwardWithTerms{{
    {64, {128, 64}, 8, 1, 1},
    {128, {64, 64}, 4, 1, 2},
    {256, {64, 32}, 4, 1, 1},
}};
constexpr std::array<Choice, 2> kSm86ForwardWithTerms{{
    {128, {128, 64}, 8, 1, 1},
    {256, {64, 32}, 4, 1, 1},
}};
constexpr std::array<Choice, 2> kSm80BackwardWithTerms{{
    {128, {64, 64}, 8, 2, 1},
    {256, {64, 64}, 8, 1, 1},
}};
constexpr std::array<Choice, 3> kSm86BackwardWithTerms{{
    {64, {64, 64}, 8, 2, 1},
    {192, {32, 64}, 8, 1, 1},
    {256, {32, 32}, 4, 1, 1},
}};

std::span<const Choice> choices_for(Family family, Pass pass, bool has_terms) {
  using Choices = std::span<const Choice>;
  const bool is_sm80 = family == Family::sm80;
  if (pass == Pass::forward) {
    if (has_terms) return is_sm80 ? Choices(kSm80ForwardWithTerms) : kSm86ForwardWithTerms;
    return is_sm80 ? Choices(kSm80Forward) : kSm86Forward;
  }
  if (has_terms) return is_sm80 ? Choices(kSm80BackwardWithTerms) : kSm86BackwardWithTerms;
  return is_sm80 ? kSm80Backward : kSm86Backward;
}

// The largest power of two that divides it.
int alignment_of(int size) { return size & -size; }

std::vector<Sweep> sweeps_by_head(const Workload& workload) {
  Sweep sweep = with_head_dims(workload);
  sweep.sums_dk = sweep.sums_dv = workload.pass == Pass::backward;
  sweep.ordered = sweep.sums_dk && workload.deterministic;
  sweep.terms.bias_path = path_in(sweep);
  sweep.types = types_by_head(workload);
  if (sweep.is_hopper()) {
    std::vector<Sweep> sweeps = hopper_sweeps(workload, sweep);
    for (Sweep& each : sweeps) {
      each.box_keys = workload.page_size > 0 ? min(alignment_of(workload.page_size), each.tile.keys) : each.tile.keys;
    }
    return sweeps;
  }

  const auto choices = choices_for(workload.family, workload.pass, has_tile_terms(workload.terms.kinds));
  apply(std::ranges::lower_bound(choices, sweep.head_dim, {}, &Choice::head_dim)->config(), sweep);
  apply(workload.config, sweep);
  return {sweep};
}

int tile_bytes(int rows, int columns) { return rows * ceil_div(columns, kPanelColumns) * kPanelRowBytes; }

int key_tile_bytes(const Sweep& sweep, int dim) { return tile_bytes(sweep.tile.keys, words_of(dim, sweep.types.keys)); }

int grouped_bytes(const Sweep& sweep) {
  return tile_bytes(sweep.tile.queries, sweep.head_dim) + key_tile_bytes(sweep, sweep.head_dim) +
         key_tile_bytes(sweep, sweep.values_in_keys ? sweep.head_dim : sweep.value_dim);
}

// For sequences of about this many queries.
Sweep grouped_sweep(const Workload& workload, int queries) {
  Sweep sweep = with_head_dims(workload);
  sweep.terms = {.kinds = workload.terms.kinds};
  // Each lane reads its own elements of any bias.
  if (sweep.terms.kinds.bias != scores::Bias::none) sweep.terms.kinds.bias = scores::Bias::per_element;
  sweep.types = workload.types;
  if (is_float8(sweep.types.keys)) sweep.types.element = FloatType::float16;
  sweep.grouped = true;
  sweep.indexed = workload.indexed;
  sweep.values_in_keys = workload.values_in_keys && workload.is_latent();
  sweep.fixed_splits = workload.deterministic;
  sweep.deals_itself = !workload.packed && (workload.indexed || workload.band_width > 0) &&
                       workload.shape.queries <= mask::TileMap::kFewQueries &&
                       workload.shape.batch <= GroupList::kMostSelfDealt;

  // Larger blocks keep fewer loads in flight. Beyond 64 rows only a group's single read of K and V is worth that.
  const int group = workload.shape.group();
  const int most_rows = workload.is_latent() ? (workload.family == Family::sm86 ? 16 : 64) : group > 64 ? 128 : 64;
  const i64 rows = i64{group} * (workload.indices_per_query ? 1 : queries);
  sweep.tile = {static_cast<int>(std::bit_ceil(static_cast<u32>(clamp<i64>(rows, kWarpRows, most_rows)))),
                sweep.head_dim <= 128 ? 64 : 32};
  if (workload.config.tile_queries == 0 && workload.config.tile_keys > 0) sweep.tile.keys = workload.config.tile_keys;
  sweep.warps = sweep.tile.queries / kWarpRows * value_shares_of(sweep.value_dim);

  constexpr int kWarpsInRegisters = 8;
  const int blocks_in_memory =
      (shared_bytes_of(sweep.family) + kReservedBytes) / (grouped_bytes(sweep) + kReservedBytes);
  sweep.resident_blocks = min(blocks_in_memory, kWarpsInRegisters / sweep.warps);
  return sweep;
}

// Whether many queries need a grouped sweep too.
bool needs_groups(const Workload& workload) {
  if (workload.indexed || workload.is_latent()) return true;
  if (workload.cached && is_float8(workload.types.keys)) {
    // Only this loop widens a cache in place. Hopper's needs none of that, but room for all of V, transposed.
    return workload.family != Family::sm90 || !is_float8(workload.types.q) || workload.has_sparse_cache ||
           workload.deterministic;
  }
  // The sm80 loop for one head has no registers for pages. Deterministic, a cache rounds alike in any layout.
  return workload.cached && workload.family != Family::sm90 &&
         (workload.page_size > 0 || workload.packed || workload.deterministic);
}

// Whether few queries get one.
bool prefers_groups(const Workload& workload) {
  // Without a cache, a deterministic sequence rounds as it would if packed. Few keys are not worth three launches.
  constexpr int kLeastKeys = 256;
  return workload.cached || needs_groups(workload) ||
         (!workload.packed && !workload.deterministic && !workload.terms.kinds.dropout &&
          workload.shape.keys >= kLeastKeys);
}

std::vector<Sweep> forward_sweeps(const Workload& workload) {
  constexpr int kFew = mask::TileMap::kFewQueries;
  const int queries = workload.shape.queries;
  if (workload.indices_per_query) return {grouped_sweep(workload, 1)};

  std::vector<Sweep> sweeps;
  if (queries > kFew || !prefers_groups(workload)) {
    sweeps = needs_groups(workload) ? std::vector{grouped_sweep(workload, kMaxLength)} : sweeps_by_head(workload);
    if (!workload.packed || !prefers_groups(workload)) return sweeps;
    sweeps.front().served.begin = kFew + 1;
  }
  // Packed sequences that could all have as many queries probably do. Among others, most have one.
  const int sequences = workload.packed ? max(1, workload.sequences) : 1;
  const bool seem_alike = queries % sequences == 0 && queries / sequences <= kFew;
  sweeps.push_back(grouped_sweep(workload, seem_alike ? queries / sequences : 1));
  sweeps.back().served.end = kFew + 1;
  return sweeps;
}

}  // namespace

int Sweep::shared_bytes() const {
  if (is_hopper()) return shared_bytes_of(family);
  if (grouped) return grouped_bytes(*this);
  constexpr int kWalkBytes = 256;
  const int keys_and_values = tile_bytes(tile.keys, head_dim) + tile_bytes(tile.keys, value_dim);
  const int terms_bytes = tile_terms_bytes(terms.kinds, tile.queries, tile.keys);
  if (!is_backward()) {
    const int bitmaps = warps * round_up(tile.queries / warps, mask::kWordBits) * tile.keys / 8;
    return tile_bytes(tile.queries, head_dim) + keys_and_values + bitmaps +
           round_up(kWalkBytes + terms_bytes, kPanelRowBytes);
  }
  const int slot = 2 * tile_bytes(tile.queries, head_dim) +
                   (terms.kinds.softcap ? 2 : 1) * tile_bytes(tile.keys, tile.queries) +
                   round_up(row_terms_bytes(tile.queries, false) + terms_bytes + warps / 2, kPanelRowBytes);
  return keys_and_values + stages * slot + kWalkBytes;
}

int Sweep::shares() const {
  return (is_backward() ? tile.keys : tile.queries) / kWarpRows * (sums_dk && sums_dv ? 2 : 1);
}

int Sweep::part_bytes() const {
  constexpr int kSoftmaxFloats = 4 * kWarp;
  const int floats = kWarpRows * (sums_dk ? head_dim : value_dim) + (is_backward() ? 0 : kSoftmaxFloats);
  return shares() * floats * static_cast<int>(sizeof(float));
}

int Sweep::dq_sum_floats() const { return (head_dim + query_sums_of(terms.kinds) * warps) * tile.queries; }

std::vector<Sweep> sweeps_for(const Workload& workload) {
  return workload.pass == Pass::forward ? forward_sweeps(workload) : sweeps_by_head(workload);
}

std::vector<tuning::Config> sm80_choices(const Workload& workload, int head_dim) {
  std::vector<tuning::Config> configs;
  for (const Family family : {Family::sm80, Family::sm86}) {
    for (const bool has_terms : {false, true}) {
      if (!has_terms && has_tile_terms(workload.terms.kinds)) continue;
      for (const Choice& choice : choices_for(family, workload.pass, has_terms)) {
        if (choice.head_dim >= head_dim) configs.push_back(choice.config());
      }
    }
  }
  return configs;
}

void apply(const tuning::Config& config, Sweep& sweep) {
  if (config.tile_queries == 0) return;
  sweep.tile = {config.tile_queries, config.tile_keys};
  sweep.warps = config.warps;
  sweep.stages = config.stages;
  sweep.resident_blocks = config.blocks;
}

TileShape plan_tile(const std::vector<Sweep>& sweeps) {
  const Sweep& first = sweeps.front();
  if (!first.grouped) return first.tile;
  return {max(first.tile.queries, mask::TileMap::kFewQueries), first.tile.keys};
}

}  // namespace tilewise::cuda
