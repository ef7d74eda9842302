#include "cache/transfer.h"

#include <cstdint>

namespace tilewise::cache {

Transfer transfer_of(const Tensor* from, const Tensor& to) {
  const auto element_bytes = static_cast<i64>(size_of(to.dtype));
  const i64 row_bytes = to.shape[3] * element_bytes;
  Transfer transfer{.from = from == nullptr ? nullptr : static_cast<const u8*>(from->data),
                    .to = static_cast<u8*>(to.data),
                    .heads = row_bytes == 0 ? 0 : static_cast<int>(to.shape[2])};

  // The lowest bit of all these numbers is the widest unit that divides each.
  auto multiples = static_cast<u64>(Transfer::kWidestUnit | row_bytes);
  const auto read_strides = [&](const Tensor& tensor, i64* strides) {
    multiples |= reinterpret_cast<std::uintptr_t>(tensor.data);
    for (int axis = 0; axis < Tensor::kMaxRank; ++axis) {
      strides[axis] = tensor.shape[axis] == 1 ? 0 : tensor.strides[axis] * element_bytes;
      if (axis < 3) multiples |= static_cast<u64>(strides[axis]);
    }
    if (tensor.strides[3] != 1) multiples |= static_cast<u64>(element_bytes);
  };
  read_strides(to, transfer.to_stride);
  if (from != nullptr) read_strides(*from, transfer.from_stride);

  const i64 unit_bytes = max(static_cast<i64>(multiples & -multiples), element_bytes);
  transfer.unit_bytes = static_cast<int>(unit_bytes);
  transfer.units = static_cast<int>(max<i64>(1, row_bytes / unit_bytes));
  transfer.to_stride[3] *= unit_bytes / element_bytes;
  transfer.from_stride[3] *= unit_bytes / element_bytes;
  return transfer;
}

}  // namespace tilewise::cache
