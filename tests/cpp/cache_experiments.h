// Experiments on caches and indices, for the CPU and the emulated GPU alike. There each set of terms, form of mask,
// layout, padded head dim and number of rows (group x queries) costs a compile, so an experiment keeps to one or two.
#pragma once

#include <ostream>
#include <vector>

#include "layout_experiments.h"

namespace tilewise::caches {

struct Target {
  Device device;
  DType dtype;

  Case operator()(Case c) const {
    c.device = device;
    c.dtype = dtype;
    return c;
  }
};

// The case must have its cache. `sees` takes a query's place, its head and a key.
inline Case masked(Case c, const Mask& mask, const std::function<bool(const Place&, int, int)>& sees) {
  c.mask = mask;
  c.visible = [c, sees](int batch, int head, int i, int j) { return sees(place_of(c, batch, i), head, j); };
  return c;
}

inline Case windowed(const Case& c, int left) {
  return masked(c, window(left),
                [left](const Place& at, int, int j) { return at.aligned_key - left <= j && j <= at.aligned_key; });
}

class RandomBools {
 public:
  template <class... Sizes>
  explicit RandomBools(Sizes... sizes)
      : values_((sizes * ...)), tensor_(Tensor::contiguous(values_.data(), DType::boolean, {sizes...})) {
    std::mt19937 random(2);
    for (std::uint8_t& value : values_) value = random() % 3 != 0;
  }

  const Tensor& tensor() const { return tensor_; }

  bool at(Index index) const {
    return values_[std::inner_product(index.begin(), index.begin() + tensor_.rank, std::begin(tensor_.strides), 0L)] !=
           0;
  }

 private:
  std::vector<std::uint8_t> values_;
  Tensor tensor_;
};

inline void lengths(Target on) {
  for (const auto& [group, queries] : {std::pair{1, 1}, {3, 5}, {4, 2}}) {
    SCOPED_TRACE(testing::Message() << "group " << group);
    const Case c = on({.batch = 6,
                       .heads = 2 * group,
                       .kv_heads = 2,
                       .queries = queries,
                       .keys = 130,
                       .head_dim = 16,
                       .value_dim = 8,
                       .cache = {.lengths = {32, 64, 0, 130, 1, 97}}});
    check(group == 4 ? c : with_causal_mask(c));
  }
}

inline Case one_long_among_short(Target on, int page_size) {
  return on({.batch = 3,
             .heads = 3,
             .queries = 2,
             .keys = 1584,
             .head_dim = 8,
             .value_dim = 8,
             .cache = {.lengths = {13, 1571, 70}, .page_size = page_size}});
}

inline void split_keys(Target on) {
  check(with_causal_mask(one_long_among_short(on, 0)));
  check(on({.queries = 3, .keys = 700, .head_dim = 8, .value_dim = 8}));  // no cache
}

inline void pages(Target on) {
  for (const int page_size : {1, 3, 16}) {
    SCOPED_TRACE(testing::Message() << "pages of " << page_size);
    Case c = one_long_among_short(on, page_size);
    if (page_size == 16) c.inputs = Strides::heads_first;
    check(windowed(c, page_size == 3 ? 40 : 1100));
  }
  check(on({.batch = 2, .queries = 1, .keys = 200, .head_dim = 64, .value_dim = 64, .cache = {.page_size = 100}}));
}

inline Case mixed_chunks(Target on, int page_size) {
  return on(
      {.heads = 6,
       .kv_heads = 2,
       .queries = 120,
       .keys = 336,
       .head_dim = 16,
       .value_dim = 8,
       .cache = {
           .lengths = {333, 40, 5, 200, 0, 70, 33}, .page_size = page_size, .queries = {1, 0, 3, 45, 1, 32, 33}}});
}

inline void packed_queries(Target on) {
  check(with_causal_mask(mixed_chunks(on, 16)));
  check(windowed(mixed_chunks(on, 3), 20));
}

// The group's rows do not fit one block, and the masks are longer than the cache.
inline void masks_of_each_head(Target on) {
  const RandomBools elements(2, 20, 7, 210), tiles(1, 20, 2, 3);
  const Case c = on({.batch = 2,
                     .heads = 20,
                     .queries = 7,
                     .keys = 200,
                     .head_dim = 8,
                     .value_dim = 8,
                     .cache = {.lengths = {195, 66}},
                     .forward_only = true});
  check(masked(c, dense(elements.tensor()) & blocks(tiles.tensor(), 4, 70), [&](const Place& at, int h, int j) {
    return elements.at({at.sequence, h, at.position, j}) && tiles.at({0, h, at.position / 4, j / 70});
  }));
}

inline void windows_of_each_head(Target on) {
  const std::vector<int> sizes{4, 600, 0, 30, /**/ 0, 70, 600, 1};
  const Table table{sizes, Tensor::contiguous(nullptr, DType::int32, {2, 4})};
  const Case c = on({.batch = 2,
                     .heads = 8,
                     .kv_heads = 2,
                     .queries = 1,
                     .keys = 960,
                     .head_dim = 128,
                     .value_dim = 8,
                     .scale = 0.1,
                     .cache = {.lengths = {950, 45}, .page_size = 16}});
  check(masked(c, head_windows(table.tensor()), [&](const Place& at, int h, int j) {
    const int* own = &sizes[h / 4 * 4];
    const int d = at.aligned_key - j, sink = own[0], width = own[1], gap = own[2], near = own[3];
    return d >= 0 && (j < sink || d < near || (near + gap <= d && d < near + gap + width));
  }));
}

inline void speculative_tree(Target on) {
  const RandomBools keep(3, 7, 7);
  const Case c =
      on({.batch = 3, .heads = 4, .queries = 7, .keys = 320, .cache = {.lengths = {7, 131, 320}, .page_size = 16}});
  check(masked(c, tree(keep.tensor()), [&](const Place& at, int, int j) {
    const int draft = j - (at.end_key - 7);
    return draft < 0 || keep.at({at.sequence, at.position, draft});
  }));
}

inline Case indexed(Target on, Index indices) {
  return on({.batch = 2,
             .heads = 8,
             .kv_heads = 2,
             .queries = 3,
             .keys = 500,
             .head_dim = 16,
             .value_dim = 8,
             .terms = {.bias = Index{2, 8, 3, 500},
                       .bias_has_holes = true,
                       .alibi = TermChoice::Slopes::per_head,
                       .gate = Gate::Activation::logsigmoid,
                       .sinks = true},
             .cache = {.lengths = {490, 37}},
             .indices = indices});
}

inline void indices_with_terms(Target on) {
  for (const Index& indices : {Index{2, 1, 1, 301}, {2, 2, 3, 70}, {1, 2, 1, 1}}) {
    SCOPED_TRACE(testing::PrintToString(indices));
    check(windowed(indexed(on, indices), 400));
  }
}

inline Case indexed_chunks(Target on, Index indices) {
  Case c = mixed_chunks(on, 3);
  c.indices = indices;
  return with_causal_mask(c);
}

inline void indices_into_pages(Target on) {
  check(indexed_chunks(on, {7, 2, 1, 75}));
  check(indexed_chunks(on, {1, 1, 120, 9}));
}

inline void every_term(Target on) {
  check(with_causal_mask(on({.batch = 2,
                             .heads = 16,
                             .kv_heads = 2,
                             .queries = 5,
                             .keys = 456,
                             .head_dim = 16,
                             .value_dim = 8,
                             .terms = {.bias = Index{2, 16, 5, 451},  // shorter than the cache
                                       .bias_has_holes = true,
                                       .softcap = 2,
                                       .alibi = TermChoice::Slopes::per_sequence,
                                       .gate = Gate::Activation::logsigmoid,
                                       .sinks = true,
                                       .dropout = 0.25},
                             .cache = {.lengths = {3, 450}, .page_size = 24}})));
}

inline void skipping(Target on) { check_skipping(with_causal_mask(one_long_among_short(on, 16)), 128, 1500); }

inline void latent_attention(Target on) {
  check(with_causal_mask(on({.batch = 2,
                             .heads = 17,
                             .queries = 1,
                             .keys = 144,
                             .head_dim = 576,
                             .value_dim = 512,
                             .scale = 0.04,
                             .cache = {.lengths = {139, 5}, .page_size = 16},
                             .v_is_view_of_k = true})));
}

struct Named {
  const char* name;
  void (*run)(Target);

  friend void PrintTo(const Named& experiment, std::ostream* stream) { *stream << experiment.name; }
};

inline constexpr Named kExperiments[] = {{"Lengths", lengths},
                                         {"SplitKeys", split_keys},
                                         {"Pages", pages},
                                         {"PackedQueries", packed_queries},
                                         {"MasksOfEachHead", masks_of_each_head},
                                         {"WindowsOfEachHead", windows_of_each_head},
                                         {"SpeculativeTree", speculative_tree},
                                         {"IndicesWithTerms", indices_with_terms},
                                         {"IndicesIntoPages", indices_into_pages},
                                         {"EveryTerm", every_term},
                                         {"Skipping", skipping},
                                         {"LatentAttention", latent_attention}};

}  // namespace tilewise::caches
