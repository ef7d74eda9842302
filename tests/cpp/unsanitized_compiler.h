// Compiles a kernel in a process without sanitizers. Under AddressSanitizer's allocator NVRTC takes half as long again.
#pragma once

#include <gtest/gtest.h>
#include <unistd.h>

#include <cstdio>
#include <filesystem>
#include <fstream>
#include <stdexcept>
#include <string>

#include "core/text.h"
#include "cuda/compiler.h"

namespace tilewise::cuda {

inline Compiled compile_unsanitized(const std::string& source, int capability) {
  const std::string path = concat(testing::TempDir(), "tilewise-kernel-", getpid(), ".cu");
  std::ofstream(path) << source;
  const std::string command = concat("'", TILEWISE_UNSANITIZED_COMPILER, "' ", capability, " 2>&1 <'", path, "'");
  std::FILE* const pipe = popen(command.c_str(), "r");  // NOLINT(bugprone-command-processor)
  if (pipe == nullptr) throw std::runtime_error(concat("cannot start ", command));
  std::string output;
  for (int byte = 0; (byte = std::fgetc(pipe)) != EOF;) output += static_cast<char>(byte);
  const int status = pclose(pipe);
  std::filesystem::remove(path);
  if (status != 0) throw std::runtime_error(concat(command, " failed: ", output));
  const std::size_t end_of_report = output.find('\0');
  return {.cubin = output.substr(end_of_report + 1), .report = output.substr(0, end_of_report)};
}

}  // namespace tilewise::cuda
