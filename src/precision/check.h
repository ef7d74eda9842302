#pragma once

#include "tilewise/attention.h"

namespace tilewise::precision {

// The dtypes of q, k, v and the output against the table in tilewise/precision.h.
void check_dtypes(const Tensor& q, const Tensor& k, const Tensor& v, std::optional<DType> out_dtype);

// The descales and out_scale of a problem whose dtypes and layout are checked.
void check_factors(const Problem& problem);

// What a factor's tensor must fit. `owner` is the argument whose device it shares.
struct FactorPlace {
  int sequences, kv_heads;
  Device device;
  std::string_view owner;
};

void check_factor(std::string_view name, const Factor& factor, FactorUse use, const FactorPlace& place);

}  // namespace tilewise::precision
