// Processes that compile one kernel into one cache.
#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "cache_folder.h"
#include "cuda/compiler.h"
#include "cuda/variant.h"

namespace tilewise::cuda {
namespace {

namespace fs = std::filesystem;

class KernelCache : public testing::Test {
 protected:
  static constexpr int kWrongKernel = 100;

  // The process exits with the number of warnings that getting two kernels gave it.
  pid_t start_process(const fs::path& cache) const {
    const pid_t process = fork();
    if (process != 0) return process;
    setenv("TILEWISE_CACHE_DIR", cache.c_str(), 1);
    int warnings = 0;
    set_warning_handler([&](const std::string&) { ++warnings; });
    const bool right =
        cached_cubin(copy_source(), 90) == expected_ && cached_cubin(copy_source() + "\n", 90) == expected_;
    _exit(right ? warnings : kWrongKernel);
  }

  static int exit_code(pid_t process) {
    int status = 0;
    waitpid(process, &status, 0);
    return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
  }

  std::vector<fs::path> stored_kernels() const {
    std::vector<fs::path> files;
    for (const auto& entry : fs::directory_iterator(folder_ / "kernels")) {
      if (entry.path().extension() == ".bin") files.push_back(entry.path());
    }
    return files;
  }

  CacheFolder temporary_;
  fs::path folder_ = temporary_.path();
  const std::string expected_ = compile(copy_source(), 90).cubin;
};

TEST_F(KernelCache, EightProcessesShareAnEmptyCacheThoughOneIsKilled) {
  std::array<pid_t, 8> processes{};
  for (pid_t& process : processes) process = start_process(folder_);
  kill(processes.back(), SIGKILL);
  for (const pid_t process : processes) EXPECT_EQ(exit_code(process), process == processes.back() ? -1 : 0);
  EXPECT_EQ(stored_kernels().size(), 2U);
}

TEST_F(KernelCache, AStoredKernelIsNotCompiledAgain) {
  ASSERT_EQ(exit_code(start_process(folder_)), 0);
  const fs::path file = stored_kernels().at(0);
  const auto long_ago = fs::last_write_time(file) - std::chrono::hours(1);
  fs::last_write_time(file, long_ago);
  EXPECT_EQ(exit_code(start_process(folder_)), 0);
  EXPECT_EQ(fs::last_write_time(file), long_ago);
}

TEST_F(KernelCache, EachCapabilityHasItsOwnKernel) {
  EXPECT_NE(cached_cubin(copy_source(), 80), cached_cubin(copy_source(), 86));
  EXPECT_EQ(stored_kernels().size(), 2U);
}

TEST_F(KernelCache, AFileCutShortIsReplaced) {
  ASSERT_EQ(exit_code(start_process(folder_)), 0);
  const fs::path file = stored_kernels().at(0);
  const std::uintmax_t size = fs::file_size(file);
  fs::resize_file(file, size / 2);
  EXPECT_EQ(exit_code(start_process(folder_)), 0);
  EXPECT_EQ(fs::file_size(file), size);
}

// Root may write to a read-only folder, but not beneath a file.
TEST_F(KernelCache, AnUnwritableFolderCostsOneWarning) {
  std::ofstream(folder_ / "file").put('x');
  EXPECT_EQ(exit_code(start_process(folder_ / "file" / "cache")), 1);
}

}  // namespace
}  // namespace tilewise::cuda
