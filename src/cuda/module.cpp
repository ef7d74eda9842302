#include "cuda/module.h"

#include <map>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "cuda/compiler.h"

namespace tilewise::cuda {
namespace {

// Loading code is forbidden while a graph is being captured, unless the thread asks for the relaxed rules.
class RelaxedCapture {
 public:
  RelaxedCapture() { driver().exchange_capture_mode(&other_mode_); }
  ~RelaxedCapture() { driver().exchange_capture_mode(&other_mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  CUstreamCaptureMode other_mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

}  // namespace

// Never unloaded: a captured graph may still name its kernels.
struct Module::Loaded {
  struct Kernel {
    CUfunction function = nullptr;
    int shared_bytes = 0;  // that it may be launched with
  };

  std::mutex mutex;  // its own, so that one compile does not hold up calls to other kernels
  CUmodule module = nullptr;
  std::map<std::string, Kernel, std::less<>> kernels;
};

Module::Module(const Stream& stream, const std::string& source) : stream_(stream) {
  if (stream.rehearses()) {
    cached_cubin(source, stream.machine().capability);
    return;
  }
  static std::mutex mutex;
  static std::map<int, std::unordered_map<std::string, Loaded>> by_device;
  {
    const std::scoped_lock lock(mutex);
    loaded_ = &by_device[stream.device()][source];
  }
  const std::scoped_lock lock(loaded_->mutex);
  if (loaded_->module != nullptr) return;
  const std::string cubin = cached_cubin(source, stream.machine().capability);
  const RelaxedCapture relaxed;
  CUmodule module = nullptr;
  driver().check(driver().load_module(&module, cubin.data()), "loading a kernel");
  loaded_->module = module;
}

// Writing a variant's source takes a tenth of a short call's time, so each thread remembers where that led.
Module::Module(const Stream& stream, const Variant& variant) : stream_(stream) {
  struct Known {
    int device;
    Variant variant;
    Loaded* loaded;
  };
  thread_local std::vector<Known> known;
  for (const Known& each : known) {
    if (each.device != stream.device() || each.variant != variant) continue;
    loaded_ = each.loaded;
    return;
  }
  loaded_ = Module(stream, attention_source(variant)).loaded_;
  if (!stream.rehearses()) known.push_back({stream.device(), variant, loaded_});
}

void Module::launch_packed(const char* kernel, Grid grid, void** arguments) const {
  if (grid.blocks == 0 || stream_.rehearses()) return;
  const Driver& api = driver();
  CUfunction function = nullptr;
  {
    const std::scoped_lock lock(loaded_->mutex);
    auto known = loaded_->kernels.find(kernel);
    if (known == loaded_->kernels.end()) {
      const RelaxedCapture relaxed;
      api.check(api.module_function(&function, loaded_->module, kernel), "finding a kernel");
      known = loaded_->kernels.emplace(kernel, Loaded::Kernel{function}).first;
    }
    function = known->second.function;
    if (grid.shared_bytes > known->second.shared_bytes) {
      const RelaxedCapture relaxed;
      api.check(
          api.set_function_attribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, grid.shared_bytes),
          "reserving shared memory");
      known->second.shared_bytes = grid.shared_bytes;
    }
  }
  CUlaunchAttribute early{.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION};
  early.value.programmaticStreamSerializationAllowed = 1;
  const CUlaunchConfig config{.gridDimX = static_cast<u32>(grid.blocks),
                              .gridDimY = 1,
                              .gridDimZ = 1,
                              .blockDimX = static_cast<u32>(grid.threads),
                              .blockDimY = 1,
                              .blockDimZ = 1,
                              .sharedMemBytes = static_cast<u32>(grid.shared_bytes),
                              .hStream = stream_.handle(),
                              .attrs = &early,
                              .numAttrs = grid.starts_early && stream_.machine().capability >= 90 ? 1U : 0U};
  api.check(api.launch(&config, function, arguments, nullptr), "launching a kernel");
}

}  // namespace tilewise::cuda
