cmake_minimum_required(VERSION 3.25)
project(tilewise_example LANGUAGES CXX)

# The target already exists in a project that has called add_subdirectory on tilewise.
if(NOT TARGET tilewise::tilewise)
  find_package(tilewise 0.1 REQUIRED)
endif()

add_executable(packed_documents packed_documents.cpp)
target_link_libraries(packed_documents PRIVATE tilewise::tilewise)

# tilewise needs no CUDA runtime. This program does, to allocate and copy.
find_package(CUDAToolkit QUIET)
if(CUDAToolkit_FOUND)
  target_compile_definitions(packed_documents PRIVATE HAS_CUDA_RUNTIME)
  target_link_libraries(packed_documents PRIVATE CUDA::cudart_static)
  # tilewise opens NVRTC by name. RPATH, unlike RUNPATH, also serves NVRTC's own search for libnvrtc-builtins.
  set_target_properties(packed_documents PROPERTIES BUILD_RPATH ${CUDAToolkit_LIBRARY_DIR})
  target_link_options(packed_documents PRIVATE LINKER:--disable-new-dtags)
endif()
