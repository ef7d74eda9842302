#include "tuning/cache_files.h"

#include <atomic>
#include <cerrno>
#include <cstdio>
#include <fstream>
#include <random>

#include "core/environment.h"
#include "core/portable.h"
#include "core/text.h"

namespace tilewise {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kDraft = ".draft";

std::string hex(u64 value) {
  char digits[17];
  std::snprintf(digits, sizeof digits, "%016llx", value);
  return digits;
}

std::error_code write_and_rename(const fs::path& path, std::string_view contents) {
  std::error_code error;
  fs::create_directories(path.parent_path(), error);
  if (error) return error;

  // Random, since containers that share a folder may also share process ids.
  std::random_device random;
  const fs::path draft = concat(path.string(), ".", hex(u64{random()} << 32 | random()), kDraft);
  std::ofstream file(draft, std::ios::binary);
  file << contents;
  file.close();
  if (file) {
    fs::rename(draft, path, error);
  } else {
    error.assign(errno == 0 ? EIO : errno, std::generic_category());
  }
  std::error_code ignored;
  if (error) fs::remove(draft, ignored);
  return error;
}

}  // namespace

std::string cache_folder() {
  if (const auto chosen = environment("TILEWISE_CACHE_DIR"); !chosen.empty()) return std::string(chosen);
  if (const auto caches = environment("XDG_CACHE_HOME"); !caches.empty()) return concat(caches, "/tilewise");
  const std::string_view home = environment("HOME");
  return home.empty() ? "" : concat(home, "/.cache/tilewise");
}

// FNV-1a. Files hold their whole key, so two keys with one hash evict each other and do no other harm.
std::string hash_of(std::string_view bytes) {
  u64 hash = 0xcbf29ce484222325;
  for (const char byte : bytes) hash = (hash ^ static_cast<u8>(byte)) * 0x100000001b3;
  return hex(hash);
}

std::optional<std::string> read_file(const fs::path& path, std::uintmax_t most_bytes) {
  std::error_code error;
  // Opening a pipe would block.
  if (!fs::is_regular_file(path, error)) return std::nullopt;
  // The size is that of the file that was opened, which another process may replace at any time.
  std::ifstream file(path, std::ios::binary | std::ios::ate);
  const std::streamoff size = file.tellg();
  if (size < 0 || static_cast<std::uintmax_t>(size) > most_bytes) return std::nullopt;
  std::string contents(size, '\0');
  return file.seekg(0).read(contents.data(), size) ? std::optional(std::move(contents)) : std::nullopt;
}

void publish_file(const fs::path& path, std::string_view contents) {
  std::string failure = "there is no home folder";
  if (!path.empty()) {
    const std::error_code error = write_and_rename(path, contents);
    if (!error) return;
    failure = concat(path.parent_path().string(), ": ", error.message());
  }
  static std::atomic<bool> warned = false;
  if (warned.exchange(true)) return;
  warn(concat("cannot write the cache (", failure,
              "), so what this process compiles or tunes ends with it; set TILEWISE_CACHE_DIR to a writable folder"));
}

int remove_files(const fs::path& folder, std::string_view extension) {
  if (!fs::is_directory(folder)) return 0;
  int removed = 0;
  for (const fs::directory_entry& file : fs::directory_iterator(folder)) {
    if (file.is_directory()) continue;
    if (file.path().extension() == extension) removed += fs::remove(file) ? 1 : 0;
    if (file.path().extension() == kDraft) fs::remove(file);
  }
  return removed;
}

}  // namespace tilewise
