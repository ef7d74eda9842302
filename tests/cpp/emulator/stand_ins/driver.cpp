// Stands in for libcuda.so.1. Device memory is the host's, and a launch has ended when it returns.
#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstdio>
#include <cstring>
#include <list>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "core/text.h"
#include "runtime/launch.h"
#include "runtime/module.h"
#include "stand_ins/cubin.h"
#include "stand_ins/gpus.h"

using namespace tilewise::emulator;

struct CUctx_st {
  Gpu gpu;
};

struct CUfunc_st {
  CUmodule module;
  std::string name;
  const Kernel* kernel;
  int most_shared_bytes = 48 << 10;
};

struct CUmod_st {
  CUcontext context;
  Module code;
  std::map<std::string, CUfunc_st> functions;
};

namespace {

constexpr int kL2Bytes = 1 << 20;

std::mutex mutex;
std::map<CUdevice, CUctx_st> contexts;
std::list<CUmod_st> modules;
thread_local std::vector<CUcontext> context_stack;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

bool exists(CUdevice device) { return device >= 0 && device < std::ssize(kGpus); }

// The file stays open, so that its path stays unique and the sanitizers can read its line numbers.
std::string path_to_copy_of(const char* bytes, std::size_t count) {
  const int file = memfd_create("cubin", MFD_CLOEXEC);
  if (std::cmp_not_equal(write(file, bytes, count), count)) throw std::runtime_error(std::strerror(errno));
  return tilewise::concat("/proc/", getpid(), "/fd/", file);
}

}  // namespace

CUresult cuInit(unsigned /*flags*/) { return CUDA_SUCCESS; }

CUresult cuDriverGetVersion(int* driverVersion) {
  *driverVersion = 13000;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char** pStr) {
  switch (error) {
    case CUDA_ERROR_INVALID_VALUE: *pStr = "invalid argument"; break;
    case CUDA_ERROR_INVALID_DEVICE: *pStr = "invalid device ordinal"; break;
    case CUDA_ERROR_INVALID_CONTEXT: *pStr = "invalid device context"; break;
    case CUDA_ERROR_INVALID_IMAGE: *pStr = "device kernel image is invalid"; break;
    case CUDA_ERROR_NO_BINARY_FOR_GPU: *pStr = "no kernel image is available for execution on the device"; break;
    case CUDA_ERROR_NOT_FOUND: *pStr = "named symbol not found"; break;
    case CUDA_ERROR_NOT_SUPPORTED: *pStr = "operation not supported by the emulator"; break;
    default: *pStr = nullptr; return CUDA_ERROR_INVALID_VALUE;
  }
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  *count = kGpus.size();
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return exists(ordinal) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetName(char* name, int len, CUdevice dev) {
  if (!exists(dev)) return CUDA_ERROR_INVALID_DEVICE;
  std::snprintf(name, len, "Emulated GPU %d", dev);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* pi, CUdevice_attribute attrib, CUdevice dev) {
  if (!exists(dev)) return CUDA_ERROR_INVALID_DEVICE;
  const Gpu& gpu = kGpus[dev];
  switch (attrib) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *pi = gpu.capability / 10; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *pi = gpu.capability % 10; break;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *pi = gpu.multiprocessors; break;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: *pi = kL2Bytes; break;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *pi = gpu.shared_bytes; break;
    default: return CUDA_ERROR_NOT_SUPPORTED;
  }
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* pctx, CUdevice dev) {
  if (!exists(dev)) return CUDA_ERROR_INVALID_DEVICE;
  const std::scoped_lock lock(mutex);
  *pctx = &contexts.try_emplace(dev, CUctx_st{kGpus[dev]}).first->second;
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext ctx) {
  context_stack.push_back(ctx);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* pctx) {
  if (context_stack.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  *pctx = context_stack.back();
  context_stack.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  if (context_stack.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  CubinHeader header{};
  std::memcpy(&header, image, sizeof header);
  const std::size_t capability = context_stack.back()->gpu.capability;
  if (header.capability / 10 != capability / 10 || header.capability > capability) return CUDA_ERROR_NO_BINARY_FOR_GPU;
  const std::scoped_lock lock(mutex);
  try {
    const Module code(path_to_copy_of(static_cast<const char*>(image) + sizeof header, header.bytes));
    *module = &modules.emplace_back(CUmod_st{context_stack.back(), code});
  } catch (const std::runtime_error& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return CUDA_ERROR_INVALID_IMAGE;
  }
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* hfunc, CUmodule hmod, const char* name) {
  const Kernel* const kernel = hmod->code.kernel(name);
  if (kernel == nullptr) return CUDA_ERROR_NOT_FOUND;
  const std::scoped_lock lock(mutex);
  *hfunc = &hmod->functions.try_emplace(name, CUfunc_st{hmod, name, kernel}).first->second;
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction hfunc, CUfunction_attribute attrib, int value) {
  if (attrib != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_ERROR_NOT_SUPPORTED;
  if (value < 0 || value > hfunc->module->context->gpu.shared_bytes) return CUDA_ERROR_INVALID_VALUE;
  const std::scoped_lock lock(mutex);
  hfunc->most_shared_bytes = value;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction f, void** kernelParams, void** extra) {
  const auto [gridDimX, gridDimY, gridDimZ, blockDimX, blockDimY, blockDimZ, sharedMemBytes, stream, attrs, numAttrs] =
      *config;
  const std::scoped_lock lock(mutex);
  if (context_stack.empty() || context_stack.back() != f->module->context) return CUDA_ERROR_INVALID_CONTEXT;
  if (gridDimX == 0 || !std::in_range<int>(gridDimX) || blockDimX == 0 ||
      std::cmp_greater(blockDimX, f->kernel->most_threads) || std::cmp_greater(sharedMemBytes, f->most_shared_bytes)) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  if (gridDimY != 1 || gridDimZ != 1 || blockDimY != 1 || blockDimZ != 1 || blockDimX % 32 != 0 || extra != nullptr) {
    return CUDA_ERROR_NOT_SUPPORTED;
  }
  run({.name = f->name,
       .kernel = f->kernel,
       .arguments = kernelParams,
       .blocks = gridDimX,
       .threads = static_cast<int>(blockDimX),
       .shared_bytes = static_cast<int>(sharedMemBytes),
       .shared_variables = f->module->code.shared_variables(),
       .resident_blocks = f->module->context->gpu.multiprocessors});
  return CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr dstDevice, unsigned char uc, std::size_t N, CUstream /*stream*/) {
  if (context_stack.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  std::fill_n(std::bit_cast<unsigned char*>(dstDevice), N, uc);
  return CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap*, CUtensorMapDataType, cuuint32_t, void*, const cuuint64_t*,
                                const cuuint64_t*, const cuuint32_t*, const cuuint32_t*, CUtensorMapInterleave,
                                CUtensorMapSwizzle, CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  return CUDA_ERROR_NOT_SUPPORTED;
}
