// tilewise allocates nothing on a device, so a program brings its own memory.
#pragma once

#include <tilewise/attention.h>

#include <cstdlib>
#include <cstring>
#include <memory>
#include <new>
#include <stdexcept>
#include <vector>

#ifdef HAS_CUDA_RUNTIME
#include <cuda_runtime_api.h>

inline void check_cuda(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}
#endif

// Owns all that it hands out.
class DeviceMemory {
 public:
  explicit DeviceMemory(tilewise::Device device) : device_(device) {}

  void* allocate(std::size_t bytes) {
    constexpr std::size_t kAlignment = tilewise::Resources::kAlignment;
#ifdef HAS_CUDA_RUNTIME
    if (is_gpu()) {
      void* block = nullptr;
      check_cuda(cudaSetDevice(device_.index));
      check_cuda(cudaMalloc(&block, bytes));
      return blocks_.emplace_back(block, [](void* used) { cudaFree(used); }).get();
    }
#endif
    void* const block = std::aligned_alloc(kAlignment, (bytes / kAlignment + 1) * kAlignment);
    if (block == nullptr) throw std::bad_alloc();
    return blocks_.emplace_back(block, std::free).get();
  }

  tilewise::Tensor empty(tilewise::DType dtype, std::initializer_list<std::int64_t> shape) {
    auto tensor = tilewise::Tensor::contiguous(nullptr, dtype, shape, device_);
    tensor.data = allocate(tensor.elements() * size_of(dtype));
    return tensor;
  }

  template <class T>
  tilewise::Tensor filled(tilewise::Tensor tensor, const std::vector<T>& values) const {
    copy(tensor.data, values.data(), values.size() * sizeof(T));
    return tensor;
  }

  // Waits for the GPU's default stream.
  template <class T>
  std::vector<T> read(const tilewise::Tensor& tensor) const {
    std::vector<T> values(tensor.elements());
    copy(values.data(), tensor.data, values.size() * sizeof(T));
    return values;
  }

 private:
  bool is_gpu() const { return device_.kind == tilewise::Device::Kind::cuda; }

  void copy(void* to, const void* from, std::size_t bytes) const {
#ifdef HAS_CUDA_RUNTIME
    if (is_gpu()) return check_cuda(cudaMemcpy(to, from, bytes, cudaMemcpyDefault));
#endif
    std::memcpy(to, from, bytes);
  }

  tilewise::Device device_;
  std::vector<std::shared_ptr<void>> blocks_;
};
