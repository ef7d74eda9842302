#include "cuda/driver.h"

#include <map>
#include <mutex>
#include <stdexcept>

namespace tilewise::cuda {
namespace {

// Made on first use, since a context takes GPU memory, and then kept, since loaded modules live in it.
CUcontext primary_context(int device) {
  static std::mutex mutex;
  static std::map<int, CUcontext> contexts;
  const std::scoped_lock lock(mutex);
  CUcontext& context = contexts[device];
  if (context == nullptr) {
    driver().check(driver().retain_primary_context(&context, driver().gpus[device].handle), "opening the GPU");
  }
  return context;
}

}  // namespace

Driver::Driver() : Library({"libcuda.so.1"}, "install the NVIDIA driver, and in a container pass the GPU in") {
  if (!failure().empty()) return;
  try {
    int count = 0;
    check(init(0), "starting the driver");
    check(get_version(&cuda_major), "reading the driver's version");
    cuda_major /= 1000;
    check(device_count(&count), "counting GPUs");
    for (int index = 0; index < count; ++index) {
      CUdevice handle = 0;
      check(device(&handle, index), "finding a GPU");
      const auto attribute = [&](CUdevice_attribute which) {
        int value = 0;
        check(device_attribute(&value, which, handle), "reading a GPU's properties");
        return value;
      };
      char name[256] = {};
      check(device_name(name, sizeof name - 1, handle), "reading a GPU's name");
      gpus.push_back({.handle = handle,
                      .name = name,
                      .machine = {.capability = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                                                attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
                                  .multiprocessors = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
                                  .l2_bytes = attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE),
                                  .shared_bytes = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)}});
    }
  } catch (const std::runtime_error& error) {
    fail(concat(error.what(), "; check that nvidia-smi shows a GPU, and that CUDA_VISIBLE_DEVICES does not hide it"));
  }
}

void Driver::check(CUresult result, std::string_view action) const {
  if (result == CUDA_SUCCESS) return;
  const char* reason = nullptr;
  error_string(result, &reason);
  throw std::runtime_error(concat("CUDA error ", static_cast<int>(result), " while ", action, ": ",
                                  reason == nullptr ? "unknown error" : reason));
}

const Driver& driver() {
  static const Driver instance;
  return instance;
}

Stream::Stream(int device, void* handle)
    : device_(device), machine_(driver().gpus[device].machine), handle_(static_cast<CUstream>(handle)) {
  driver().check(driver().push_context(primary_context(device)), "selecting the GPU");
}

Stream::~Stream() {
  CUcontext popped = nullptr;
  if (!rehearses()) driver().pop_context(&popped);
}

void Stream::zero(void* data, std::size_t bytes) const {
  if (bytes > 0 && !rehearses())
    driver().check(driver().set_bytes(reinterpret_cast<CUdeviceptr>(data), 0, bytes, handle_), "clearing memory");
}

}  // namespace tilewise::cuda
