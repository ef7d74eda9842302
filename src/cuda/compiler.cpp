#include "cuda/compiler.h"

#include <nvrtc.h>

#include <algorithm>
#include <array>
#include <memory>
#include <stdexcept>
#include <vector>

#include "cuda/embedded.h"
#include "cuda/library.h"
#include "tuning/disk_cache.h"

namespace tilewise::cuda {
namespace {

std::array<std::string, 4> options_for(int capability) {
  // The suffix unlocks wgmma.
  return {concat("-arch=sm_", capability, capability == 90 ? "a" : ""), "-std=c++20", "-default-device",
          "--ptxas-options=-v"};
}

struct Nvrtc : Library {
  // Opened by name and not by path, or it would not find libnvrtc-builtins. PyTorch's CUDA builds load both.
  Nvrtc() : Library({"libnvrtc.so.13", "libnvrtc.so.12"}, "install a CUDA build of PyTorch, or the CUDA toolkit") {
    if (!failure().empty()) return;
    int minor = 0;
    get_version(&major, &minor);
    version = concat("NVRTC ", major, ".", minor);
    if (major == 12 && minor < 6) fail(concat(version, " is too old; install 12.6 or later"));
    int count = 0;
    count_capabilities(&count);
    capabilities.resize(count);
    get_capabilities(capabilities.data());
  }

  void check(nvrtcResult result) const {
    if (result != NVRTC_SUCCESS) throw std::runtime_error(concat(version, " failed: ", error_string(result)));
  }

  TILEWISE_IMPORT(get_version, nvrtcVersion);
  TILEWISE_IMPORT(count_capabilities, nvrtcGetNumSupportedArchs);
  TILEWISE_IMPORT(get_capabilities, nvrtcGetSupportedArchs);
  TILEWISE_IMPORT(error_string, nvrtcGetErrorString);
  TILEWISE_IMPORT(create_program, nvrtcCreateProgram);
  TILEWISE_IMPORT(destroy_program, nvrtcDestroyProgram);
  TILEWISE_IMPORT(compile_program, nvrtcCompileProgram);
  TILEWISE_IMPORT(log_size, nvrtcGetProgramLogSize);
  TILEWISE_IMPORT(log, nvrtcGetProgramLog);
  TILEWISE_IMPORT(cubin_size, nvrtcGetCUBINSize);
  TILEWISE_IMPORT(cubin, nvrtcGetCUBIN);

  int major = 0;
  std::string version;
  std::vector<int> capabilities;  // that it compiles for
};

const Nvrtc& nvrtc() {
  static const Nvrtc instance;
  return instance;
}

}  // namespace

std::optional<std::string> compiler_refusal(int capability, int driver_cuda_major) {
  const Nvrtc& api = nvrtc();
  if (!api.failure().empty()) return api.failure();
  if (std::ranges::find(api.capabilities, capability) == api.capabilities.end()) {
    return concat(api.version, " cannot compile for compute capability ", capability / 10, ".", capability % 10,
                  "; install a PyTorch built for a newer CUDA, or a newer CUDA toolkit");
  }
  if (driver_cuda_major < api.major) {
    return concat("the NVIDIA driver, which is for CUDA ", driver_cuda_major, ", cannot load what ", api.version,
                  " compiles; update the driver, or install a PyTorch built for CUDA ", driver_cuda_major);
  }
  return std::nullopt;
}

Compiled compile(const std::string& source, int capability) {
  const Nvrtc& api = nvrtc();
  if (!api.failure().empty()) throw std::runtime_error(api.failure());

  std::vector<const char*> names;
  std::vector<const char*> texts;
  for (const EmbeddedFile& file : embedded_files()) {
    names.push_back(file.name);
    texts.push_back(file.text);
  }
  nvrtcProgram program = nullptr;
  api.check(api.create_program(&program, source.c_str(), "variant.cu", static_cast<int>(names.size()), texts.data(),
                               names.data()));
  const std::unique_ptr<nvrtcProgram, decltype(api.destroy_program)> owner(&program, api.destroy_program);

  const auto read = [&](auto get_size, auto get) {
    std::size_t size = 0;
    api.check(get_size(program, &size));
    std::string bytes(size, '\0');
    api.check(get(program, bytes.data()));
    return bytes;
  };
  const auto options = options_for(capability);
  std::array<const char*, options.size()> option_texts{};
  std::ranges::transform(options, option_texts.begin(), &std::string::c_str);
  const nvrtcResult result = api.compile_program(program, option_texts.size(), option_texts.data());
  std::string report = read(api.log_size, api.log);
  report.resize(report.find('\0'));
  if (result != NVRTC_SUCCESS) {
    throw std::runtime_error(
        concat(api.version, " could not compile a kernel: ", api.error_string(result), "\n", report, "\nin\n", source));
  }
  return {read(api.cubin_size, api.cubin), report};
}

std::string cached_cubin(const std::string& source, int capability) {
  std::string key = concat(nvrtc().version, "\n", embedded_digest(), "\n", source);
  for (const std::string& option : options_for(capability)) key += concat(" ", option);

  const DiskCache cache = DiskCache::of_kernels();
  if (auto cubin = cache.load(key)) return *std::move(cubin);
  std::string cubin = compile(source, capability).cubin;
  cache.store(key, cubin);
  return cubin;
}

}  // namespace tilewise::cuda
