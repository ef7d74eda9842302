// The tuned configurations in the cache folder: a folder for each device, and in it a file for each entry, so that
// writers of different entries never meet.
#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "tuning/entry.h"

namespace tilewise::tuning {

// A process reads each key's file once, and remembers a miss too. Whatever is wrong with a file makes a miss; whether
// the configuration can run is for its back end to say.
std::optional<Config> find(const Key& key);

// Replaces the key's entry. If the folder cannot be written, it serves this process only.
void store(const Entry& entry);

// Empty if there is no cache folder.
std::filesystem::path path_of(const Key& key);

struct StoredFile {
  std::filesystem::path path;
  std::optional<Entry> entry;
  std::string fault;  // why it has none
};

// Those of all devices, by path.
std::vector<StoredFile> stored_files();

// Removes them, also from this process's memory, and returns how many there were.
int clear_store();

}  // namespace tilewise::tuning
