#include "case.h"

namespace tilewise {

Experiment::Experiment(const Case& setup) : c(setup) {
  std::mt19937 random(1);
  std::normal_distribution<double> normal;
  for (Array* input : {&q, &k, &v, &d_out, &d_lse, &bias, &delta}) input->fill([&](Index) { return normal(random); });
  alpha.fill([&](Index) { return 2 * normal(random); });
  slopes.fill([&](Index) { return std::abs(normal(random)) / 32; });
  sinks.fill([&](Index) { return 3 + normal(random); });
  if (c.indices) draw_indices(*c.indices, random);
  if (c.terms.bias_has_holes) make_holes_in_bias(random);
  if (c.has_cache()) spoil_unused_slots();
  if (c.v_is_view_of_k) v.fill([&, keys = k.values()](Index at) { return keys[k.position(at)]; });
  if (c.is_paged()) deal_pages(random);
}

std::vector<int> Experiment::keys_seen(int b, int h, int i) const {
  const Place place = place_of(c, b, i);
  std::vector<int> seen;
  for (int j = place.first_key; j < place.end_key; ++j) {
    if (c.indices && !indices.row_has(broadcast_index(c, *c.indices, {place.sequence, h, i, 0}), j - place.first_key))
      continue;
    if (c.visible(b, h, i, j)) seen.push_back(j);
  }
  return seen;
}

void Experiment::for_each_score(const std::function<void(Index)>& visit) const {
  for (int row = 0; row < c.batch * c.heads * c.queries; ++row) {
    const int b = row / c.queries / c.heads, h = row / c.queries % c.heads, i = row % c.queries;
    const int key_batch = place_of(c, b, i).key_batch;
    for (const int j : keys_seen(b, h, i)) visit({key_batch, h, i, j});
  }
}

void Experiment::draw_indices(Index shape, std::mt19937& random) {
  const auto [entries, heads, queries, count] = shape;
  for (int row = 0; row < entries * heads * queries; ++row) {
    const int entry = row / queries / heads;
    const int length = queries == 1 ? c.length(entry) : place_of(c, entry, row % queries).end_key;
    const int outside = 1 + count / 8;
    const std::vector<int> drawn = shuffled(-outside, std::max(length, count) + outside, random);
    std::copy_n(drawn.begin(), count, indices.values.begin() + row * count);
  }
}

void Experiment::spoil_unused_slots() {
  for (Array* input : {&k, &v, &delta}) {
    input->fill(
        [&, old = input->values()](Index at) { return at[1] < c.length(at[0]) ? old[input->position(at)] : kNan; });
  }
}

// Only the pages that some query sees get a number. The first and the last page of the cache stay unused.
void Experiment::deal_pages(std::mt19937& random) {
  const int size = c.cache.page_size, width = c.keys / size;
  std::vector<bool> seen(page_table.values.size());
  for_each_score([&](Index at) { seen[at[0] * width + at[3] / size] = true; });
  const std::vector<int> numbers = shuffled(1, static_cast<int>(seen.size()) + 1, random);
  entry_of_page.assign(seen.size() + 2, -1);
  for (int entry = 0; entry < std::ssize(seen); ++entry) {
    const bool past_length = entry % width * size >= c.length(entry / width);
    page_table.values[entry] = seen[entry] ? numbers[entry] : past_length ? static_cast<int>(random()) : -1;
    if (seen[entry]) entry_of_page[numbers[entry]] = entry;
  }
}

void Experiment::copy_to_pages(const Array& from, Array& pages) const {
  const int size = c.cache.page_size, width = c.keys / size;
  pages.fill([&, values = from.values()](Index at) {
    const int entry = entry_of_page[at[0]];
    return entry < 0 ? kNan : values[from.position({entry / width, entry % width * size + at[1], at[2], at[3]})];
  });
}

void Experiment::make_holes_in_bias(std::mt19937& random) {
  std::vector<double> values = bias.values();
  std::vector<bool> seen(values.size());
  for_each_score([&](Index at) { seen[bias.position(broadcast_index(c, bias.shape(), at))] = true; });
  bias.fill([&](Index at) {
    return !seen[bias.position(at)] ? kNan : at[2] == 5 || random() % 16 == 0 ? -kInfinity : values[bias.position(at)];
  });
}

ScoreTerms Experiment::score_terms() const {
  const TermChoice& choice = c.terms;
  ScoreTerms terms{.softcap = choice.softcap, .skip_threshold = choice.skip_threshold};
  if (choice.bias) terms.bias = bias.tensor();
  if (choice.sinks) terms.sinks = sinks.with_rank(1);
  if (choice.gate) terms.gate = Gate{alpha.rows(), (c.is_paged() ? delta_pages : delta).rows(), *choice.gate};
  if (choice.alibi != TermChoice::Slopes::none) {
    terms.alibi_slopes = slopes.with_rank(choice.alibi == TermChoice::Slopes::per_head ? 1 : 2);
  }
  if (choice.dropout > 0) {
    terms.dropout = Dropout{choice.dropout, Tensor::contiguous(seed.get(), DType::int64, {1}, c.device)};
  }
  return terms;
}

Gradients Experiment::gradients() const {
  Gradients all{d_out.tensor(), d_lse.rows(), dq.tensor(), dk.tensor(), dv.tensor()};
  if (c.terms.bias && c.terms.d_bias) all.d_bias = d_bias.tensor();
  if (c.terms.sinks && c.terms.d_sinks) all.d_sinks = d_sinks.with_rank(1);
  if (c.terms.gate && c.terms.d_alpha) all.d_alpha = d_alpha.rows();
  if (c.terms.gate && c.terms.d_delta) all.d_delta = d_delta.rows();
  return all;
}

Layout Experiment::layout() const {
  Layout layout = on(c.device, c.layout);
  if (c.indices) layout.indices = indices.tensor(c.device);
  if (!c.has_cache()) return layout;
  Cache& cache = layout.cache.emplace();
  if (!c.cache.lengths.empty()) cache.lengths = lengths.tensor(c.device);
  if (c.is_paged()) cache.page_table = page_table.tensor(c.device);
  if (c.packs_queries_over_cache()) cache.cu_seqlens_q = query_origins.tensor(c.device);
  return layout;
}

Problem Experiment::problem() const {
  const Tensor& keys = (c.is_paged() ? k_pages : k).tensor();
  Tensor values = c.v_is_view_of_k ? keys : (c.is_paged() ? v_pages : v).tensor();
  values.shape[3] = c.value_dim;
  return {q.tensor(),
          keys,
          values,
          {.mask = on(c.device, c.mask),
           .scale = c.scale,
           .layout = layout(),
           .deterministic = c.deterministic,
           .terms = score_terms(),
           .precision = {c.precision.out_dtype, q_descale.factor(), k_descale.factor(), v_descale.factor(),
                         out_scale.factor()}}};
}

void Experiment::run(int threads) {
  if (c.is_paged()) {
    copy_to_pages(k, k_pages);
    copy_to_pages(v, v_pages);
    copy_to_pages(delta, delta_pages);
  }
  const Problem problem = this->problem();
  Outputs outputs{out.tensor(), lse.rows()};
  if (c.has_backward()) outputs.normalizers = normalizers.tensor();
  if (c.terms.skip_threshold) outputs.tile_counts = Tensor::contiguous(&counts, DType::int64, {4}, c.device);
  const Gradients gradients = this->gradients();
  forward(problem, outputs, Workspace(forward_workspace_bytes(problem, outputs, threads)).resources(threads));
  if (!c.has_backward()) return;
  backward(problem, outputs, gradients,
           Workspace(backward_workspace_bytes(problem, outputs, gradients, threads)).resources(threads));
}

}  // namespace tilewise
