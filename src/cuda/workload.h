// What the choices of kernel, tile and work order need to know of a call.
#pragma once

#include "cuda/device/params.h"
#include "cuda/family.h"
#include "mask/plan.h"
#include "tuning/config.h"

namespace tilewise::cuda {

constexpr int kMaxHeadDim = 256;
constexpr int kLatentHeadDim = 576, kLatentValueDim = 512;  // MLA's; forward only

// A pass's score terms, and how it gets at a bias with a value for each element.
struct Terms {
  static Terms of(const Problem& problem, const Gradients* gradients);
  bool operator==(const Terms&) const = default;

  scores::Kinds kinds;
  bool wide_bias = false;                   // float32
  BiasPath bias_path = BiasPath::elements;  // the best that its layout allows; in a Sweep, the one taken
  bool bias_spans_batch = false, bias_spans_kv_heads = false;  // whether several of those share one entry
  bool stores_bias_gradient = false;  // each 16-bit element has a single term, and needs no fp32 sum
};

struct Workload {
  static Workload of(const Problem& problem, Pass pass, Family family, const Gradients* gradients = nullptr);

  Shape shape;
  Pass pass;
  Family family = Family::sm90;
  bool deterministic = false;
  int band_width = 0;  // how many keys a query may see, if the mask is one band; else 0
  bool packed = false;
  Terms terms;

  bool unmasked = false;
  int sequences = 0;  // packed ones
  bool cached = false;
  int page_size = 0;                                // 0 without a page table
  bool indexed = false, indices_per_query = false;  // forward only
  bool values_in_keys = false;                      // whether v is the first columns of k
  bool has_sparse_cache = false;                    // whether its sequences could span far more keys than it holds
  Types types;                                      // of the caller's tensors
  tuning::Config config;

  bool is_latent() const { return max(shape.head_dim, shape.value_dim) > kMaxHeadDim; }
};

}  // namespace tilewise::cuda
