#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <optional>
#include <stdexcept>
#include <string>

namespace tilewise {

// An empty folder that is TILEWISE_CACHE_DIR while this lives. The process remembers nothing of it yet.
class CacheFolder {
 public:
  CacheFolder() {
    std::string pattern = testing::TempDir() + "tilewise-XXXXXX";
    if (mkdtemp(pattern.data()) == nullptr) throw std::runtime_error("cannot create " + pattern);
    path_ = pattern;
    if (const char* before = std::getenv(kVariable)) before_ = before;
    setenv(kVariable, path_.c_str(), 1);
  }

  ~CacheFolder() {
    before_ ? setenv(kVariable, before_->c_str(), 1) : unsetenv(kVariable);
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  CacheFolder(const CacheFolder&) = delete;
  CacheFolder& operator=(const CacheFolder&) = delete;

  const std::filesystem::path& path() const { return path_; }

  void write(const std::filesystem::path& name, const std::string& contents) const {
    std::filesystem::create_directories((path_ / name).parent_path());
    std::ofstream(path_ / name, std::ios::binary) << contents;
  }

 private:
  static constexpr const char* kVariable = "TILEWISE_CACHE_DIR";

  std::filesystem::path path_;
  std::optional<std::string> before_;
};

}  // namespace tilewise
