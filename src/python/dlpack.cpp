#include "python/dlpack.h"

#include <nanobind/ndarray.h>

#include <algorithm>

namespace nb = nanobind;

namespace tilewise::python {
namespace {

// The start of DLPackExchangeAPI, in version 1.
struct ExchangeTable {
  std::uint32_t major_version, minor_version;
  const void* older_table;
  const void* owning_functions[3];
  int (*view)(void* tensor, nb::dlpack::dltensor* into);
};

// These live as long as the interpreter.
struct Producer {
  nb::handle type, parameter_type;
  const ExchangeTable* table = nullptr;
};

Producer find_producer() {
  const nb::module_ torch = nb::module_::import_("torch");
  const nb::object type = torch.attr("Tensor");
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  constexpr const char* kName = "dlpack_exchange_api";
  if (PyCapsule_IsValid(capsule.ptr(), kName) == 0) return {};
  const auto* table = static_cast<const ExchangeTable*>(PyCapsule_GetPointer(capsule.ptr(), kName));
  return table->major_version == 1 && table->view != nullptr ? Producer{type, torch.attr("nn").attr("Parameter"), table}
                                                             : Producer{};
}

std::optional<DType> dtype_named_by(nb::dlpack::dtype given) {
  using enum nb::dlpack::dtype_code;
  // Older versions of nanobind have no names for these.
  constexpr auto kE4m3 = static_cast<nb::dlpack::dtype_code>(10);
  constexpr auto kE5m2 = static_cast<nb::dlpack::dtype_code>(12);
  struct Name {
    nb::dlpack::dtype_code code;
    int bits;
    DType dtype;
  };
  static constexpr Name kNames[] = {{Bfloat, 16, DType::bfloat16},    {Float, 16, DType::float16},
                                    {Float, 32, DType::float32},      {Float, 64, DType::float64},
                                    {Int, 32, DType::int32},          {Int, 64, DType::int64},
                                    {UInt, 8, DType::uint8},          {Bool, 8, DType::boolean},
                                    {kE4m3, 8, DType::float8_e4m3fn}, {kE5m2, 8, DType::float8_e5m2}};
  for (const auto [code, bits, dtype] : kNames) {
    if (given.code == static_cast<std::uint8_t>(code) && given.bits == bits && given.lanes == 1) return dtype;
  }
  return std::nullopt;
}

}  // namespace

std::optional<Tensor> view_by_dlpack(nb::handle tensor) {
  static const Producer producer = find_producer();
  if (!tensor.type().is(producer.type) && !tensor.type().is(producer.parameter_type)) return std::nullopt;
  nb::dlpack::dltensor given;
  if (producer.table->view(tensor.ptr(), &given) != 0) {
    PyErr_Clear();
    return std::nullopt;
  }
  const bool is_cuda = given.device.device_type == nb::device::cuda::value;
  const bool is_known = is_cuda || given.device.device_type == nb::device::cpu::value;
  const std::optional<DType> dtype = dtype_named_by(given.dtype);
  if (!is_known || !dtype || given.ndim > Tensor::kMaxRank || given.data == nullptr || given.strides == nullptr) {
    return std::nullopt;
  }
  Tensor view{.data = static_cast<std::byte*>(given.data) + given.byte_offset,
              .dtype = *dtype,
              .device = is_cuda ? Device{Device::Kind::cuda, given.device.device_id} : Device{},
              .rank = given.ndim};
  std::copy_n(given.shape, view.rank, view.shape.begin());
  std::copy_n(given.strides, view.rank, view.strides.begin());
  return view;
}

}  // namespace tilewise::python
