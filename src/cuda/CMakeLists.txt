# cuda.h and nvrtc.h come from NVIDIA's wheels or a toolkit. The libraries themselves are opened at run time.
list(TRANSFORM python_path APPEND /nvidia/cu13/include OUTPUT_VARIABLE wheel_includes)
find_program(nvcc nvcc NO_CACHE)
cmake_path(GET nvcc PARENT_PATH nvcc_folder)
foreach(header IN ITEMS cuda nvrtc)
  find_path(${header}_include ${header}.h NO_CACHE
    HINTS ${wheel_includes} $ENV{CUDA_HOME}/include PATHS /usr/local/cuda/include ${nvcc_folder}/../include)
  if(NOT ${header}_include)
    message(FATAL_ERROR "tilewise found no ${header}.h. Set the environment variable CUDA_HOME to a CUDA toolkit, or "
      "leave the cuda back end out with -DTILEWISE_CUDA=OFF.")
  endif()
endforeach()
set(cuda_includes ${cuda_include} ${nvrtc_include})
set(TILEWISE_CUDA_INCLUDES ${cuda_includes} PARENT_SCOPE)
set(TILEWISE_NVRTC_PREFIX ${nvrtc_include}/.. PARENT_SCOPE)

# Everything that NVRTC may include is embedded in the library, with a digest that keys the kernel cache.
set(root ${PROJECT_SOURCE_DIR}/src)
file(GLOB_RECURSE device_files RELATIVE ${root} CONFIGURE_DEPENDS device/*.cuh device/*.h ${root}/mask/leaves/*.h)
set(shared_files
  cache/writes.h core/float_types.h core/portable.h precision/scales.h
  mask/chunks.h mask/evictions.h mask/gate.h mask/geometry.h mask/integers.h mask/pages.h
  mask/program.h mask/sequences.h mask/tile_lists.h mask/tile_map.h scores/floats.h scores/inputs.h scores/terms.h)
set(EMBEDDED_FILES "")
foreach(name IN LISTS device_files shared_files)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${root}/${name})
  file(READ ${root}/${name} text)
  string(APPEND EMBEDDED_FILES "{\"${name}\", R\"embedded(${text})embedded\"},\n")
endforeach()
string(SHA256 EMBEDDED_DIGEST "${EMBEDDED_FILES}")
configure_file(embedded.cpp.in embedded.cpp @ONLY)

# A target of its own, so that the other objects are the same with and without CUDA.
add_library(tilewise_cuda OBJECT
  backend.cpp
  candidates.cpp
  compiler.cpp
  config.cpp
  driver.cpp
  family.cpp
  module.cpp
  passes.cpp
  planning.cpp
  schedule.cpp
  staging.cpp
  term_sums.cpp
  variant.cpp
  workload.cpp
  writing.cpp
  ${CMAKE_CURRENT_BINARY_DIR}/embedded.cpp)
target_include_directories(tilewise_cuda PRIVATE ${root} ${PROJECT_SOURCE_DIR}/include)
target_include_directories(tilewise_cuda SYSTEM PRIVATE ${cuda_includes})
target_sources(tilewise PRIVATE $<TARGET_OBJECTS:tilewise_cuda>)
target_link_libraries(tilewise PRIVATE ${CMAKE_DL_LIBS})
