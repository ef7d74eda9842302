// A tuned configuration, and its form as JSON; docs/tuning.md describes that.
#pragma once

#include <string_view>

#include "tuning/config.h"
#include "tuning/key.h"

namespace tilewise::tuning {

// A later format needs a migration from this one, and another suffix, so that releases can share a folder.
constexpr int kEntryFormat = 1;
constexpr std::string_view kEntrySuffix = ".v1.json";
constexpr std::size_t kMostEntryBytes = 16 << 10;

struct Entry {
  Key key;
  Config config;  // all zeros if nothing beat the built-in one, which a later release may then improve
  double seconds = 0, built_in_seconds = 0;
  int candidates = 0;  // that were timed, beside the built-in one
};

std::string to_json(const Entry& entry);

// Throws ValueError with the cause.
Entry from_json(std::string_view text);

}  // namespace tilewise::tuning
