# cuda.h and nvrtc.h come from NVIDIA's wheels or a toolkit. The libraries themselves are opened at run time.
list(TRANSFORM python_path APPEND /nvidia/cu13/include OUTPUT_VARIABLE wheel_includes)
foreach(header IN ITEMS cuda nvrtc)
  find_path(${header}_include ${header}.h NO_CACHE REQUIRED
    HINTS ${wheel_includes} $ENV{CUDA_HOME}/include PATHS /usr/local/cuda/include)
  target_include_directories(tilewise SYSTEM PRIVATE ${${header}_include})
endforeach()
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

target_sources(tilewise PRIVATE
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
target_link_libraries(tilewise PRIVATE ${CMAKE_DL_LIBS})
