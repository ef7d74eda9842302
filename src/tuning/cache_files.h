// The files under the cache folder. Threads and processes share them without locks, since each appears whole.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace tilewise {

// TILEWISE_CACHE_DIR, else $XDG_CACHE_HOME/tilewise, else ~/.cache/tilewise; empty if there is no home folder.
std::string cache_folder();

// 16 hex digits, the same in every release.
std::string hash_of(std::string_view bytes);

// Nothing unless it is a regular file of at most that size.
std::optional<std::string> read_file(const std::filesystem::path& path, std::uintmax_t most_bytes);

// Failing to write loses only time, so it warns, once in a process, and does not throw. An empty path fails.
void publish_file(const std::filesystem::path& path, std::string_view contents);

// Removes a folder's files with this extension, and what writers that died have left of others. Returns how many of
// the former.
int remove_files(const std::filesystem::path& folder, std::string_view extension);

}  // namespace tilewise
