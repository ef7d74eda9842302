// tilewise._core; python/tilewise/_core.pyi describes it.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <utility>

#include "configs.h"
#include "python/choosing.h"
#include "python/convert.h"
#include "python/running.h"
#include "python/shortcut.h"
#include "python/tile_lists.h"
#include "python/tuning.h"
#include "tilewise/cache.h"
#include "tilewise/survey.h"

namespace nb = nanobind;

namespace tilewise::python {
namespace {

Outputs to_outputs(const nb::tuple& outputs) {
  return {to_tensor("out", outputs[0]), to_tensor("lse", outputs[1]), to_optional_tensor("normalizers", outputs[2]),
          to_optional_tensor("tile_counts", outputs[3])};
}

Gradients to_gradients(const nb::tuple& gradients) {
  return {to_tensor("d_out", gradients[0]),
          to_optional_tensor("d_lse", gradients[1]),
          to_tensor("dq", gradients[2]),
          to_tensor("dk", gradients[3]),
          to_tensor("dv", gradients[4]),
          to_optional_tensor("d_bias", gradients[5]),
          to_optional_tensor("d_sinks", gradients[6]),
          to_optional_tensor("d_alpha", gradients[7]),
          to_optional_tensor("d_delta", gradients[8])};
}

void make_problem(Problem* self, nb::handle q, nb::handle k, nb::handle v, nb::handle mask, const nb::tuple& layout,
                  std::optional<double> scale, bool deterministic, nb::handle terms, nb::handle precision) {
  const std::array inputs{to_tensor("q", q), to_tensor("k", k), to_tensor("v", v)};
  Options options{.scale = scale,
                  .layout = to_layout(layout),
                  .deterministic = deterministic,
                  .terms = to_terms(terms),
                  .precision = to_precision(precision)};
  options.mask = to_mask(mask, inputs[0], inputs[1], options.layout);
  new (self) Problem{inputs[0], inputs[1], inputs[2], std::move(options)};
}

// Calls use(call) for the backward pass, or without gradients the forward one. None stands for the tuned configuration.
template <class Use>
void with_call(const Problem& problem, const nb::tuple& output_tensors, nb::handle gradient_tensors, nb::handle config,
               Use use) {
  const Outputs outputs = to_outputs(output_tensors);
  const bool is_backward = !gradient_tensors.is_none();
  const Gradients gradients = is_backward ? to_gradients(nb::borrow<nb::tuple>(gradient_tensors)) : Gradients{};
  Call call{problem, outputs, is_backward ? &gradients : nullptr};
  call.config = config.is_none() ? config_for(problem, call.pass()) : to_config(config);
  use(call);
}

void run_pass(const Problem& problem, const nb::tuple& outputs, nb::handle gradients, nb::handle config,
              nb::handle like, std::uintptr_t stream, int threads) {
  with_call(problem, outputs, gradients, config, [&](const Call& call) {
    const Workspace workspace(like, workspace_bytes(call, threads), stream, threads);
    run_unlocked([&] { run_sized(call, workspace.resources); });
  });
}

void compile_pass(const Problem& problem, const nb::tuple& outputs, nb::handle gradients, const nb::tuple& config,
                  std::optional<int> capability) {
  with_call(problem, outputs, gradients, config,
            [&](const Call& call) { run_unlocked([&] { compile(call, capability); }); });
}

nb::tuple run_plan(const Problem& problem, nb::handle like, std::uintptr_t stream, int threads) {
  const Workspace storage(like, plan_bytes(problem), stream, threads);
  Mask::Analysis analysis;
  run_unlocked([&] { analysis = plan(problem, storage.resources).analysis().value(); });
  const auto [forward, backward] = analysis.tiles;
  return nb::make_tuple(storage.tensor, nb::make_tuple(forward.queries, forward.keys, backward.queries, backward.keys));
}

Cache to_cache(const nb::tuple& layout) { return to_layout(layout).cache.value_or(Cache{}); }

// The addresses from a tensor's first element to its last. PyTorch has no negative strides.
class Footprint {
 public:
  explicit Footprint(const Tensor& tensor) : begin_(reinterpret_cast<std::uintptr_t>(tensor.data)), end_(begin_) {
    if (tensor.device.kind == Device::Kind::other || tensor.elements() == 0) return;
    std::int64_t last = 0;
    for (int axis = 0; axis < tensor.rank; ++axis) last += (tensor.shape[axis] - 1) * tensor.strides[axis];
    end_ += (last + 1) * size_of(tensor.dtype);
  }

  bool meets(const Footprint& other) const { return std::max(begin_, other.begin_) < std::min(end_, other.end_); }

 private:
  std::uintptr_t begin_, end_;
};

void run_append(nb::handle k_cache, nb::handle v_cache, nb::handle k, nb::handle v, const nb::tuple& layout,
                nb::handle k_descale, nb::handle v_descale, std::uintptr_t stream, int threads) {
  const std::array tensors{to_tensor("k_cache", k_cache), to_tensor("v_cache", v_cache), to_tensor("k", k),
                           to_tensor("v", v)};
  const Cache cache = to_cache(layout);
  const std::array descales{to_factor("descale: k", k_descale), to_factor("descale: v", v_descale)};
  const Footprint keys(tensors[0]), values(tensors[1]);
  const auto require_apart = [&](const Tensor* source) {
    if (source == nullptr) return;
    if (const Footprint read(*source); read.meets(keys) || read.meets(values)) {
      throw ViewError("append_kv may write to a tensor that it reads; expected a copy of that");
    }
  };
  for (const Tensor* tokens : {&tensors[2], &tensors[3]}) require_apart(tokens);
  for (const auto* index : {&cache.lengths, &cache.page_table, &cache.cu_seqlens_q})
    require_apart(*index ? &**index : nullptr);
  for (const auto& descale : descales) require_apart(descale ? std::get_if<Tensor>(&*descale) : nullptr);
  run_unlocked([&] {
    append_kv(tensors[0], tensors[1], tensors[2], tensors[3], cache, resources_of(stream, threads), descales[0],
              descales[1]);
  });
}

void check_append_values(nb::handle k_cache, nb::handle k, const nb::tuple& layout) {
  const Tensor room = to_tensor("k_cache", k_cache);
  const Tensor tokens = to_tensor("k", k);
  if (room.rank != 4 || tokens.rank != 4) return;  // append_kv reports that
  const auto size = [](const Tensor& tensor, int axis) { return static_cast<int>(tensor.shape.at(axis)); };
  check_append(
      to_cache(layout),
      {.batch = size(tokens, 0), .queries = size(tokens, 1), .pages = size(room, 0), .page_size = size(room, 1)});
}

void check_factor_on_host(std::string_view name, nb::handle factor, bool divides) {
  check_factor_values(name, to_tensor(name, factor), divides ? FactorUse::divides : FactorUse::multiplies);
}

// A mask without a call, with its tensors on the CPU.
struct HostMask {
  HostMask(nb::handle given_mask, nb::handle given_shape, const nb::tuple& given_layout)
      : shape(to_shape(given_shape)),
        layout(to_layout(given_layout)),
        mask(to_mask(given_mask, Extent::of(shape, layout))) {}

  // The fewest heads, dividing H, that one of the tensors has. With head windows it must be theirs.
  int implied_kv_heads() const {
    std::int64_t fewest = shape.heads;
    const auto divides = [&](std::int64_t count) { return count > 0 && shape.heads % count == 0; };
    const auto consider = [&](const Tensor& tensor) {
      if (tensor.shape[1] > 1 && divides(tensor.shape[1])) fewest = std::min(fewest, tensor.shape[1]);
    };
    for (const Mask::Term& term : mask.terms()) {
      if (const auto* leaf = std::get_if<Mask::HeadWindows>(&term); leaf != nullptr && divides(leaf->sizes.shape[0])) {
        return static_cast<int>(leaf->sizes.shape[0]);
      }
      if (const auto* leaf = std::get_if<Mask::ColumnRanges>(&term)) consider(leaf->bounds);
      if (const auto* leaf = std::get_if<Mask::Blocks>(&term)) consider(leaf->keep);
      if (const auto* leaf = std::get_if<Mask::Dense>(&term)) consider(leaf->keep);
    }
    return static_cast<int>(fewest);
  }

  void check(bool imply_kv_heads) const {
    Shape checked = shape;
    if (imply_kv_heads) checked.kv_heads = implied_kv_heads();
    check_mask(mask, checked, Device{}, layout);
  }

  double density() const { return tile_density(mask, shape, layout); }

  // As bytes, since a long sequence has millions.
  nb::bytes tiles(int batch, int head) const {
    std::vector<std::int32_t> rows;
    for (const VisitedTile& tile : visited_tiles(mask, shape, layout, batch, head)) {
      rows.insert(rows.end(), {tile.first_query, tile.queries, tile.first_key, tile.keys, tile.partial ? 1 : 0});
    }
    return nb::bytes(rows.data(), rows.size() * sizeof(std::int32_t));
  }

  nb::bytearray runs() const {
    const std::vector<VisitedRun> found = visited_runs(mask, shape, layout);
    return nb::bytearray(found.data(), found.size() * sizeof(VisitedRun));
  }

  Shape shape;
  Layout layout;
  Mask mask;
};

void translate_exception(const std::exception_ptr& exception, void* /*payload*/) {
  try {
    std::rethrow_exception(exception);
  } catch (const TypeError& error) {
    PyErr_SetString(PyExc_TypeError, error.what());
  }
}

void define(nb::module_& module) {
  set_warning_handler([](const std::string& message) { pending_warnings.push_back("tilewise: " + message); });
  nb::register_exception_translator(translate_exception);
  const nb::exception<UnsupportedError> unsupported(module, "UnsupportedError", PyExc_NotImplementedError);
  unsupported.attr("__module__") = "tilewise";
  const nb::exception<ViewError> view_error(module, "ViewError", PyExc_ValueError);

  nb::class_<Problem>(module, "Problem")
      .def("__init__", make_problem, nb::arg("q"), nb::arg("k"), nb::arg("v"), nb::arg("mask").none(),
           nb::arg("layout"), nb::arg("scale").none(), nb::arg("deterministic"), nb::arg("terms").none(),
           nb::arg("precision").none())
      .def_prop_ro("scale", &Problem::scale)
      .def_prop_ro("keys", [](const Problem& problem) { return problem.shape().keys; })
      .def("refusal", [](const Problem& problem) { return refusal(problem); })
      .def("backward_refusal", backward_refusal)
      .def("run", run_pass, nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg())
      .def("compile", compile_pass, nb::arg(), nb::arg().none(), nb::arg(), nb::arg().none())
      .def("plan", run_plan);

  // The mask and the layout own the tensors that it views.
  nb::class_<HostMask>(module, "HostMask")
      .def(nb::init<nb::handle, nb::handle, const nb::tuple&>(), nb::arg("mask").none(), nb::arg("shape"),
           nb::arg("layout"), nb::keep_alive<1, 2>(), nb::keep_alive<1, 4>())
      .def("check", &HostMask::check, nb::arg("imply_kv_heads") = false)
      .def("density", &HostMask::density)
      .def("tiles", &HostMask::tiles)
      .def("runs", &HostMask::runs);

  module.def("append_kv", run_append, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(),
             nb::arg().none(), nb::arg(), nb::arg());
  module.def("check_append", check_append_values);
  module.def("check_factor_values", check_factor_on_host);
  define_choosing(module);
  define_shortcut(module);
  define_tuning(module);
  define_tile_lists(module);
  // os.environ takes a microsecond to find that a name is absent.
  module.def("setting", setting);
  module.def("cuda_refusal", [](int index) { return refusal(Device{Device::Kind::cuda, index}); });
}

}  // namespace
}  // namespace tilewise::python

NB_MODULE(_core, module) { tilewise::python::define(module); }
