#include "tuning/entry.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/text.h"

namespace tilewise::tuning {
namespace {

using Json = nlohmann::ordered_json;

constexpr std::array<std::pair<const char*, int Config::*>, 6> kSettings{{{"tile_queries", &Config::tile_queries},
                                                                          {"tile_keys", &Config::tile_keys},
                                                                          {"warps", &Config::warps},
                                                                          {"stages", &Config::stages},
                                                                          {"blocks", &Config::blocks},
                                                                          {"splits", &Config::splits}}};

template <class SomeKey, class Visit>
void for_each_field(SomeKey& key, Visit visit) {
  visit("device", key.kernels.device);
  visit("kernels", key.kernels.name);
  visit("pass", key.pass);
  visit("dtypes", key.dtypes);
  visit("head_dim", key.head_dim);
  visit("value_dim", key.value_dim);
  visit("group", key.group);
  visit("mask", key.mask);
  visit("features", key.features);
  visit("matrices", key.matrices);
  visit("queries", key.queries);
  visit("keys", key.keys);
}

// The library would convert a fraction, or a number that is too large, without a word.
template <class T>
T field_of(const Json& object, const char* name) {
  const Json& value = object.at(name);
  if constexpr (std::is_integral_v<T>) {
    if (!value.is_number_unsigned() || !std::in_range<T>(value.get<std::uint64_t>())) {
      throw ValueError(concat("its ", name, " is not a count"));
    }
  }
  return value.get<T>();
}

Config config_from(const Json& object) {
  if (!object.is_object()) throw ValueError("its config is not an object");
  Config config;
  for (const auto& item : object.items()) {
    const auto* setting = std::ranges::find_if(kSettings, [&](const auto& each) { return item.key() == each.first; });
    if (setting == kSettings.end()) throw ValueError("its config has a setting that this release does not know");
    config.*setting->second = field_of<int>(object, setting->first);
  }
  return config;
}

// The library copies by recursion, which a deep value would take past the end of the stack.
bool require_shallow(int depth, Json::parse_event_t /*event*/, Json& /*value*/) {
  if (depth > 4) throw ValueError("it is nested too deeply");
  return true;
}

}  // namespace

std::string to_json(const Entry& entry) {
  Json key, config = Json::object();
  for_each_field(entry.key, [&](const char* name, const auto& value) { key[name] = value; });
  for (const auto& [name, setting] : kSettings) {
    if (entry.config.*setting != 0) config[name] = entry.config.*setting;
  }
  const auto microseconds = [](double seconds) { return std::round(seconds * 1e8) / 1e2; };
  const Json json{{"format", kEntryFormat},
                  {"key", key},
                  {"config", config},
                  {"microseconds", microseconds(entry.seconds)},
                  {"built_in_microseconds", microseconds(entry.built_in_seconds)},
                  {"candidates", entry.candidates}};
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

Entry from_json(std::string_view text) try {
  const Json json = Json::parse(text, require_shallow);
  if (const int format = field_of<int>(json, "format"); format != kEntryFormat) {
    throw ValueError(concat("it has format ", format, ", and this release reads ", kEntryFormat));
  }
  Entry entry{.config = config_from(json.at("config")),
              .seconds = field_of<double>(json, "microseconds") / 1e6,
              .built_in_seconds = field_of<double>(json, "built_in_microseconds") / 1e6,
              .candidates = field_of<int>(json, "candidates")};
  for_each_field(entry.key, [&]<class T>(const char* name, T& value) { value = field_of<T>(json.at("key"), name); });
  return entry;
} catch (const Json::parse_error& error) {
  // Its message quotes the bytes, which may not be text.
  throw ValueError(concat("it is not JSON in UTF-8 at byte ", error.byte));
} catch (const Json::exception& error) {
  throw ValueError(concat("it is not an entry: ", error.what()));
}

}  // namespace tilewise::tuning
