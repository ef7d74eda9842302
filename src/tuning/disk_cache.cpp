// A file is: "tilewise-cache 1\n", a checksum of the rest as 16 hex digits, "\n", the key, a zero byte, the value.
#include "tuning/disk_cache.h"

#include "core/text.h"
#include "tuning/cache_files.h"

namespace tilewise {
namespace {

constexpr std::string_view kFormat = "tilewise-cache 1\n";
constexpr std::string_view kExtension = ".bin";
constexpr std::size_t kHeaderBytes = kFormat.size() + 16 + 1;
constexpr std::uintmax_t kMaxFileBytes = 64 << 20;

std::string encode(std::string_view key, std::string_view value) {
  const std::string body = concat(key, std::string_view("\0", 1), value);
  return concat(kFormat, hash_of(body), "\n", body);
}

}  // namespace

DiskCache DiskCache::standard(std::string_view subfolder) {
  const std::filesystem::path root = cache_folder();
  return DiskCache(root.empty() ? root : root / subfolder);
}

std::filesystem::path DiskCache::path_of(std::string_view key) const {
  return folder_.empty() ? folder_ : folder_ / concat(hash_of(key), kExtension);
}

std::optional<std::string> DiskCache::load(std::string_view key) const {
  const std::optional<std::string> contents = read_file(path_of(key), kMaxFileBytes);
  const std::size_t value_offset = kHeaderBytes + key.size() + 1;
  if (!contents || contents->size() < value_offset) return std::nullopt;
  std::string value = contents->substr(value_offset);
  if (*contents != encode(key, value)) return std::nullopt;
  return value;
}

void DiskCache::store(std::string_view key, std::string_view value) const {
  publish_file(path_of(key), encode(key, value));
}

DiskCache::Usage DiskCache::usage() const {
  Usage usage;
  if (!std::filesystem::is_directory(folder_)) return usage;
  for (const auto& file : std::filesystem::directory_iterator(folder_)) {
    std::error_code gone;
    if (const std::uintmax_t bytes = file.file_size(gone); !gone && file.path().extension() == kExtension) {
      usage = {usage.values + 1, usage.bytes + bytes};
    }
  }
  return usage;
}

int DiskCache::clear() const { return remove_files(folder_, kExtension); }

}  // namespace tilewise
