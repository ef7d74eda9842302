// The CUDA driver, and the devices that it finds.
#pragma once

#include <cuda.h>

#include <string_view>
#include <vector>

#include "cuda/family.h"
#include "cuda/library.h"

namespace tilewise::cuda {

struct Gpu {
  CUdevice handle;
  std::string name;
  Machine machine;
};

struct Driver : Library {
  Driver();

  // Throws std::runtime_error unless `result` is success.
  void check(CUresult result, std::string_view action) const;

  TILEWISE_IMPORT(init, cuInit);
  TILEWISE_IMPORT(get_version, cuDriverGetVersion);
  TILEWISE_IMPORT(error_string, cuGetErrorString);
  TILEWISE_IMPORT(device_count, cuDeviceGetCount);
  TILEWISE_IMPORT(device, cuDeviceGet);
  TILEWISE_IMPORT(device_name, cuDeviceGetName);
  TILEWISE_IMPORT(device_attribute, cuDeviceGetAttribute);
  TILEWISE_IMPORT(retain_primary_context, cuDevicePrimaryCtxRetain);
  TILEWISE_IMPORT(push_context, cuCtxPushCurrent);
  TILEWISE_IMPORT(pop_context, cuCtxPopCurrent);
  TILEWISE_IMPORT(exchange_capture_mode, cuThreadExchangeStreamCaptureMode);
  TILEWISE_IMPORT(load_module, cuModuleLoadData);
  TILEWISE_IMPORT(module_function, cuModuleGetFunction);
  TILEWISE_IMPORT(set_function_attribute, cuFuncSetAttribute);
  TILEWISE_IMPORT(launch, cuLaunchKernelEx);
  TILEWISE_IMPORT(set_bytes, cuMemsetD8Async);
  TILEWISE_IMPORT(encode_tensor_map, cuTensorMapEncodeTiled);

  int cuda_major = 0;  // the newest CUDA whose code it loads
  std::vector<Gpu> gpus;
};

const Driver& driver();

// A stream to enqueue on. Its device's primary context is current while this lives, since a new thread has none.
class Stream {
 public:
  Stream(int device, void* handle);

  // One that only has kernels compiled for such a GPU, and never opens the driver.
  explicit Stream(Machine machine) : machine_(machine) {}

  ~Stream();
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  int device() const { return device_; }
  bool rehearses() const { return device_ < 0; }
  Machine machine() const { return machine_; }
  CUstream handle() const { return handle_; }

  void zero(void* data, std::size_t bytes) const;

 private:
  int device_ = -1;
  Machine machine_;
  CUstream handle_ = nullptr;
};

}  // namespace tilewise::cuda
