#include "python/tuning.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "configs.h"
#include "python/running.h"
#include "tuning/cache_files.h"
#include "tuning/disk_cache.h"
#include "tuning/store.h"
#include "tuning/tuner.h"

namespace nb = nanobind;

namespace tilewise::python {
namespace {

using tuning::Config;

Pass pass_of(bool backward) { return backward ? Pass::backward : Pass::forward; }

nb::object from_config(const std::optional<Config>& config) {
  if (!config) return nb::none();
  const auto [tile_queries, tile_keys, warps, stages, blocks, splits] = *config;
  const nb::object type = nb::module_::import_("tilewise._config").attr("Config");
  return type(tile_queries, tile_keys, warps, stages, blocks, splits);
}

// A path need not be UTF-8.
nb::object from_path(const std::filesystem::path& path) { return nb::steal(PyUnicode_DecodeFSDefault(path.c_str())); }

// The tuner runs with the interpreter unlocked, so that its threads can compile at once.
class PythonTrials final : public tuning::Trials {
 public:
  explicit PythonTrials(nb::handle trials) : trials_(trials) {}

  void compile(const Config& config) override {
    const nb::gil_scoped_acquire locked;
    trials_.attr("compile")(from_config(config));
  }

  bool agrees(const Config& config) override {
    const nb::gil_scoped_acquire locked;
    return nb::cast<bool>(trials_.attr("agrees")(from_config(config)));
  }

  double seconds(const Config& config, int runs) override {
    const nb::gil_scoped_acquire locked;
    return nb::cast<double>(trials_.attr("seconds")(from_config(config), runs));
  }

  void report(int steps_done, int steps) override {
    const nb::gil_scoped_acquire locked;
    trials_.attr("report")(steps_done, steps);
  }

 private:
  nb::handle trials_;
};

nb::tuple run_tuner(const tuning::Key& key, const nb::list& candidates, nb::handle trials) {
  std::vector<Config> configs;
  for (const nb::handle candidate : candidates) configs.push_back(to_config(candidate));
  PythonTrials adapter(trials);
  tuning::Outcome outcome;
  run_unlocked([&] { outcome = tuning::tune(key, configs, adapter); });
  nb::dict rejections;
  for (const auto& [config, reason] : outcome.rejections) rejections[from_config(config)] = reason;
  return nb::make_tuple(outcome.entry, rejections);
}

nb::list candidates_of(const Problem& problem, bool backward) {
  nb::list configs;
  for (const Config& config : backend_of(problem.device()).candidates(problem, pass_of(backward))) {
    configs.append(from_config(config));
  }
  return configs;
}

nb::list list_store() {
  nb::list files;
  for (const auto& [path, entry, fault] : tuning::stored_files()) {
    files.append(nb::make_tuple(from_path(path), entry, fault));
  }
  return files;
}

void define_values(nb::module_& module) {
  using tuning::Entry;
  using tuning::Key;
  nb::class_<Key>(module, "TuningKey")
      .def("__init__",
           [](Key* self, const Problem& problem, bool backward, const std::string& device, const std::string& kernels) {
             new (self) Key(Key::of(problem, pass_of(backward), {device, kernels}));
           })
      .def_prop_ro("device", [](const Key& key) { return key.kernels.device; })
      .def_prop_ro("kernels", [](const Key& key) { return key.kernels.name; })
      .def_ro("pass_name", &Key::pass)
      .def_ro("dtypes", &Key::dtypes)
      .def_ro("head_dim", &Key::head_dim)
      .def_ro("value_dim", &Key::value_dim)
      .def_ro("group", &Key::group)
      .def_ro("mask", &Key::mask)
      .def_ro("features", &Key::features)
      .def_ro("matrices", &Key::matrices)
      .def_ro("queries", &Key::queries)
      .def_ro("keys", &Key::keys)
      .def("find", [](const Key& key) { return from_config(tuning::find(key)); });
  nb::class_<Entry>(module, "TuningEntry")
      .def_ro("key", &Entry::key)
      .def_prop_ro("config", [](const Entry& entry) { return from_config(entry.config); })
      .def_ro("seconds", &Entry::seconds)
      .def_ro("built_in_seconds", &Entry::built_in_seconds)
      .def_ro("candidates", &Entry::candidates);
}

}  // namespace

Config to_config(nb::handle config) {
  const auto field = [&](int index) { return nb::cast<int>(config[index]); };
  return {field(0), field(1), field(2), field(3), field(4), field(5)};
}

void define_tuning(nb::module_& module) {
  define_values(module);
  module.def("tune", run_tuner);
  module.def("tuning_key",
             [](const Problem& problem, bool backward) { return tuning_key(problem, pass_of(backward)); });
  module.def("candidates", candidates_of);
  module.def("tuned_config", [](const Problem& problem, bool backward) {
    return from_config(tuned_config(problem, pass_of(backward)));
  });
  module.def("config_in_effect", [](const Problem& problem, bool backward, nb::handle config) {
    return from_config(backend_of(problem.device()).in_effect(problem, pass_of(backward), to_config(config)));
  });

  module.def("compile_helpers", [](int capability) { run_unlocked([&] { cuda::compile_helpers(capability); }); });
  module.def("cache_folder", [] { return from_path(cache_folder()); });
  module.def("stored_configs", list_store);
  module.def("clear_configs", tuning::clear_store);
  module.def("stored_kernels", [] {
    const auto [values, bytes] = DiskCache::of_kernels().usage();
    return nb::make_tuple(values, bytes);
  });
  module.def("clear_kernels", [] { return DiskCache::of_kernels().clear(); });
}

}  // namespace tilewise::python
