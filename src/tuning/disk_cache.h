#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace tilewise {

// A folder of values that are costly to make. A file that is damaged or foreign is a miss.
class DiskCache {
 public:
  struct Usage {
    int values = 0;
    std::uintmax_t bytes = 0;
  };

  // A subfolder of `cache_folder`.
  static DiskCache standard(std::string_view subfolder);
  static DiskCache of_kernels() { return standard("kernels"); }

  explicit DiskCache(std::filesystem::path folder) : folder_(std::move(folder)) {}

  std::optional<std::string> load(std::string_view key) const;

  // It does not throw; see `publish_file`.
  void store(std::string_view key, std::string_view value) const;

  Usage usage() const;

  // Returns how many values it removed.
  int clear() const;

 private:
  std::filesystem::path path_of(std::string_view key) const;

  std::filesystem::path folder_;  // empty if there is no place for one
};

}  // namespace tilewise
