#include "cache/transfer.h"

#include <cstdint>

#include "precision/lower.h"

namespace tilewise::cache {
namespace {

// The most elements, a power of two up to `widest`, that a tensor can move as one aligned unit.
i64 unit_elements(const Tensor& tensor, i64 widest) {
  if (tensor.strides[3] != 1) return 1;
  // The lowest bit of all these numbers is the greatest power of two that divides each.
  auto multiples = static_cast<u64>(widest | tensor.shape[3]);
  multiples |= reinterpret_cast<std::uintptr_t>(tensor.data) / size_of(tensor.dtype);
  for (int axis = 0; axis < 3; ++axis) multiples |= tensor.shape[axis] == 1 ? 0 : tensor.strides[axis];
  return static_cast<i64>(multiples & -multiples);
}

void read_strides(const Tensor& tensor, i64 unit_elements, i64* strides) {
  for (int axis = 0; axis < Tensor::kMaxRank; ++axis) {
    strides[axis] = tensor.shape[axis] == 1 ? 0 : tensor.strides[axis] * static_cast<i64>(size_of(tensor.dtype));
  }
  strides[3] *= unit_elements;
}

}  // namespace

Transfer transfer_of(const Tensor* from, const Tensor& to, const std::optional<Factor>& descale) {
  const auto element_bytes = static_cast<i64>(size_of(to.dtype));
  const bool quantizes = from != nullptr && from->dtype != to.dtype;
  i64 elements = unit_elements(to, quantizes ? Transfer::kQuantizedUnit : Transfer::kWidestUnit / element_bytes);
  if (from != nullptr) elements = unit_elements(*from, elements);
  if (quantizes && elements < Transfer::kQuantizedUnit) elements = 1;

  Transfer transfer{.from = from == nullptr ? nullptr : static_cast<const u8*>(from->data),
                    .to = static_cast<u8*>(to.data),
                    .heads = to.shape[3] == 0 ? 0 : static_cast<int>(to.shape[2]),
                    .units = static_cast<int>(max<i64>(1, to.shape[3] / elements)),
                    .unit_bytes = static_cast<int>(elements * element_bytes),
                    .quantizes = quantizes};
  read_strides(to, elements, transfer.to_stride);
  if (from != nullptr) read_strides(*from, elements, transfer.from_stride);
  if (quantizes) {
    transfer.from_type = precision::float_type_of(from->dtype);
    transfer.to_type = precision::float_type_of(to.dtype);
    transfer.descale = precision::multiplier_of(descale);
  }
  return transfer;
}

}  // namespace tilewise::cache
