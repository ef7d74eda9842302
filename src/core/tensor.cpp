#include "tilewise/tensor.h"

#include <algorithm>

#include "core/text.h"
#include "tilewise/error.h"

namespace tilewise {
namespace {

struct DTypeFacts {
  std::string_view name;
  std::size_t size;
};

// In the order of the enumeration.
constexpr DTypeFacts kDTypes[] = {{"float32", 4}, {"bfloat16", 2}, {"float16", 2},       {"float64", 8},
                                  {"bool", 1},    {"uint8", 1},    {"int8", 1},          {"int16", 2},
                                  {"int32", 4},   {"int64", 8},    {"float8_e4m3fn", 1}, {"float8_e5m2", 1}};

}  // namespace

std::size_t size_of(DType dtype) { return kDTypes[static_cast<int>(dtype)].size; }

std::string_view name_of(DType dtype) { return kDTypes[static_cast<int>(dtype)].name; }

std::string name_of(Device device) {
  if (device.kind == Device::Kind::cpu) return "cpu";
  if (device.kind == Device::Kind::cuda) return concat("cuda:", device.index);
  return "a device that is neither cpu nor cuda";
}

Tensor Tensor::contiguous(void* data, DType dtype, std::initializer_list<std::int64_t> shape, Device device) {
  if (shape.size() > kMaxRank) throw ValueError(concat("shape has ", shape.size(), " dims; expected at most 4"));
  Tensor tensor{.data = data, .dtype = dtype, .device = device, .rank = static_cast<int>(shape.size())};
  std::copy(shape.begin(), shape.end(), tensor.shape.begin());
  std::int64_t stride = 1;
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    tensor.strides[axis] = stride;
    stride *= tensor.shape[axis];
  }
  return tensor;
}

std::int64_t Tensor::elements() const {
  std::int64_t count = 1;
  for (int axis = 0; axis < rank; ++axis) count *= shape[axis];
  return count;
}

bool Tensor::is_contiguous() const {
  std::int64_t stride = 1;
  for (int axis = rank - 1; axis >= 0; --axis) {
    if (shape[axis] != 1 && strides[axis] != stride) return elements() == 0;
    stride *= shape[axis];
  }
  return true;
}

}  // namespace tilewise
