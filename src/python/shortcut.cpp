#include "python/shortcut.h"

#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <span>

#include "configs.h"
#include "python/convert.h"
#include "python/dlpack.h"
#include "python/running.h"

namespace nb = nanobind;

namespace tilewise::python {
namespace {

// These throw for anything else.
Tensor plain(nb::handle tensor) {
  if (const auto view = view_by_dlpack(tensor); view && !is_negated(tensor)) return *view;
  throw TypeError("not a plain tensor");
}

std::optional<Tensor> plain_or_none(nb::handle tensor) {
  return tensor.is_none() ? std::nullopt : std::optional(plain(tensor));
}

std::optional<Tensor> constant_or_none(nb::handle tensor, bool tracks_gradients) {
  const std::optional<Tensor> view = plain_or_none(tensor);
  if (view && tracks_gradients && requires_gradient(tensor)) throw ValueError("not a constant");
  return view;
}

bool is_number(nb::handle value) { return PyFloat_CheckExact(value.ptr()) || PyLong_CheckExact(value.ptr()); }

std::optional<double> number_or_none(nb::handle number) {
  if (number.is_none()) return std::nullopt;
  if (!is_number(number)) throw TypeError("not a plain number");
  return nb::cast<double>(number);
}

Precision plain_precision(nb::handle given, bool tracks_gradients) {
  const auto factor_or_none = [&](nb::handle factor) -> std::optional<Factor> {
    if (is_number(factor)) return number_or_none(factor);
    return constant_or_none(factor, tracks_gradients);
  };
  if (given.is_none()) return {};
  const auto arguments = nb::borrow<nb::tuple>(given);
  Precision precision{.out_scale = factor_or_none(arguments[2])};
  if (const nb::handle dtype = arguments[1]; !dtype.is_none()) precision.out_dtype = to_dtype("out_dtype", dtype);
  if (const nb::handle descale = arguments[0]; !descale.is_none()) {
    const bool is_sequence = PyTuple_CheckExact(descale.ptr()) || PyList_CheckExact(descale.ptr());
    if (!is_sequence || nb::len(descale) != 3) throw ValueError("descale has three entries");
    precision.q_descale = factor_or_none(descale[0]);
    precision.k_descale = factor_or_none(descale[1]);
    precision.v_descale = factor_or_none(descale[2]);
  }
  return precision;
}

Tensor as_one_entry(Tensor packed) {
  if (packed.rank != 3) throw ValueError("packed queries have three dims");
  std::ranges::rotate(packed.shape, packed.shape.end() - 1);
  std::ranges::rotate(packed.strides, packed.strides.end() - 1);
  packed.shape[0] = 1;
  packed.strides[0] = packed.shape[1] * packed.strides[1];
  packed.rank = 4;
  return packed;
}

// Whatever is wrong, the general route words it.
std::optional<Problem> problem_if_plain(nb::handle q, nb::handle k, nb::handle v, nb::handle mask,
                                        const nb::tuple& layout, const nb::tuple& terms, const nb::tuple& numbers,
                                        nb::handle precision, bool tracks_gradients, bool deterministic) try {
  Options options{.scale = number_or_none(numbers[0]),
                  .layout = {.indices = plain_or_none(layout[3])},
                  .deterministic = deterministic,
                  .terms = {.bias = constant_or_none(terms[0], tracks_gradients),
                            .softcap = number_or_none(numbers[1]),
                            .alibi_slopes = constant_or_none(terms[1], tracks_gradients),
                            .sinks = constant_or_none(terms[2], tracks_gradients),
                            .skip_threshold = number_or_none(numbers[2])},
                  .precision = plain_precision(precision, tracks_gradients)};
  const Cache cache{plain_or_none(layout[1]), plain_or_none(layout[2]), plain_or_none(layout[0])};
  if (cache.lengths || cache.page_table) options.layout.cache = cache;
  if (cache.cu_seqlens_q && !options.layout.cache) return std::nullopt;
  const Tensor queries = cache.cu_seqlens_q ? as_one_entry(plain(q)) : plain(q);
  const Tensor keys = plain(k);
  options.mask = to_mask(mask, queries, keys, options.layout);
  return std::optional<Problem>(std::in_place, queries, keys, plain(v), std::move(options));
} catch (const std::exception&) {
  return std::nullopt;
}

bool is_set(const char* variable) {
  const std::string_view value = setting(variable);
  return !value.empty() && value != "0";
}

bool asks_for_kernels_of(Device device, std::string_view backend) {
  if (const std::string_view named = setting("TILEWISE_BACKEND"); backend == "auto" && !named.empty()) backend = named;
  return backend == "auto" || backend == (device.kind == Device::Kind::cuda ? "cuda" : "cpu");
}

nb::object attend(nb::handle q, nb::handle k, nb::handle v, nb::handle mask, const nb::tuple& layout,
                  const nb::tuple& terms, const nb::tuple& numbers, nb::handle precision, bool tracks_gradients,
                  bool returns_lse, bool deterministic, std::string_view backend, std::uintptr_t stream, int threads) {
  if (is_set("TILEWISE_CHECK")) return nb::none();
  const std::optional<Problem> problem =
      problem_if_plain(q, k, v, mask, layout, terms, numbers, precision, tracks_gradients, deterministic);
  if (!problem || !asks_for_kernels_of(problem->device(), backend) || refusal(*problem)) return nb::none();
  const std::optional<tuning::Config> tuned = tuned_config(*problem, Pass::forward);
  if (!tuned && is_set("TILEWISE_AUTOTUNE")) return nb::none();

  const Shape& shape = problem->shape();
  Outputs outputs{
      Tensor::contiguous(nullptr, problem->out_dtype(), {shape.batch, shape.queries, shape.heads, shape.value_dim},
                         problem->device()),
      Tensor::contiguous(nullptr, DType::float32, {shape.batch, shape.heads, shape.queries}, problem->device())};
  const auto allocate = [&](Tensor& view) {
    // Naming the dtype costs time.
    const auto dtype = view.dtype == problem->dtype() ? std::nullopt : std::optional(view.dtype);
    const bool lacks_batch = problem->layout().cu_seqlens_q() != nullptr;
    nb::object tensor = new_empty(q, std::span(view.shape).first(view.rank).subspan(lacks_batch ? 1 : 0), dtype);
    view.data = address_of(tensor);
    return tensor;
  };
  const nb::object out = allocate(outputs.out);
  const nb::object lse = returns_lse ? allocate(outputs.lse) : nb::none();

  // An lse that nobody wants follows the workspace, which saves an allocation.
  const Call call{*problem, outputs, nullptr, tuned.value_or(tuning::Config{})};
  const std::size_t bytes = workspace_bytes(call, threads);
  const Workspace workspace(q, bytes + (returns_lse ? 0 : outputs.lse.elements() * sizeof(float)), stream, threads,
                            problem->dtype());
  if (!returns_lse) outputs.lse.data = static_cast<std::byte*>(workspace.resources.workspace) + bytes;
  run_unlocked([&] { run_sized(call, workspace.resources); });
  return returns_lse ? nb::make_tuple(out, lse) : out;
}

}  // namespace

void define_shortcut(nb::module_& module) {
  using namespace nb::literals;
  module.def("attend", attend, "q"_a, "k"_a, "v"_a, "mask"_a.none(), "layout"_a, "terms"_a, "numbers"_a,
             "precision"_a.none(), "tracks_gradients"_a, "return_lse"_a, "deterministic"_a, "backend"_a, "stream"_a,
             "threads"_a);
}

}  // namespace tilewise::python
