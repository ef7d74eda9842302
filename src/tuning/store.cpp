#include "tuning/store.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "core/text.h"
#include "tuning/cache_files.h"

namespace tilewise::tuning {
namespace {

namespace fs = std::filesystem;

struct Memory {
  std::mutex mutex;
  std::map<std::string, std::map<Key, std::optional<Config>>> by_folder;
};

Memory& memory() {
  static Memory instance;
  return instance;
}

fs::path store_folder() {
  const fs::path root = cache_folder();
  return root.empty() ? root : root / "tuned";
}

std::string safe_name(std::string_view name) {
  constexpr std::size_t kLongest = 80;
  std::string safe;
  for (const char c : name.substr(0, kLongest)) {
    const bool is_safe = (c >= '0' && c <= '9') || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '-';
    if (is_safe || !safe.ends_with('_')) safe += is_safe ? c : '_';
  }
  return safe.empty() ? "_" : safe;
}

std::vector<fs::path> contents_of(const fs::path& folder) {
  if (!fs::is_directory(folder)) return {};
  std::vector<fs::path> paths(fs::directory_iterator(folder), {});
  std::ranges::sort(paths);
  return paths;
}

StoredFile read(const fs::path& path) try {
  const std::optional<std::string> text = read_file(path, kMostEntryBytes);
  if (!text) throw ValueError(concat("it is not a readable file of at most ", kMostEntryBytes, " bytes"));
  Entry entry = from_json(*text);
  if (path_of(entry.key) != path) throw ValueError("its key belongs in another file");
  return {path, std::move(entry), ""};
} catch (const ValueError& error) {
  return {path, std::nullopt, error.what()};
}

}  // namespace

fs::path path_of(const Key& key) {
  const fs::path folder = store_folder();
  if (folder.empty()) return {};
  const auto& [device, kernels] = key.kernels;
  const std::string hash = hash_of(concat(device, "\n", kernels, "\n", key.pass, "\n", key.dtypes, "\n", key.head_dim,
                                          "\n", key.value_dim, "\n", key.group, "\n", key.mask, "\n", key.features,
                                          "\n", key.matrices, "\n", key.queries, "\n", key.keys));
  return folder / safe_name(device) / concat(safe_name(concat(key.pass, "-", kernels)), "-", hash, kEntrySuffix);
}

std::optional<Config> find(const Key& key) {
  const std::scoped_lock lock(memory().mutex);
  const auto [known, is_new] = memory().by_folder[cache_folder()].try_emplace(key);
  if (is_new) {
    if (const auto entry = read(path_of(key)).entry; entry && entry->key == key) known->second = entry->config;
  }
  return known->second;
}

void store(const Entry& entry) {
  publish_file(path_of(entry.key), to_json(entry));
  const std::scoped_lock lock(memory().mutex);
  memory().by_folder[cache_folder()][entry.key] = entry.config;
}

std::vector<StoredFile> stored_files() {
  std::vector<StoredFile> files;
  for (const fs::path& device : contents_of(store_folder())) {
    for (const fs::path& path : contents_of(device)) {
      if (path.extension() == ".json") files.push_back(read(path));
    }
  }
  return files;
}

int clear_store() {
  const std::scoped_lock lock(memory().mutex);
  memory().by_folder.erase(cache_folder());
  int removed = 0;
  for (const fs::path& device : contents_of(store_folder())) removed += remove_files(device, ".json");
  return removed;
}

}  // namespace tilewise::tuning
