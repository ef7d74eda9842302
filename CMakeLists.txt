cmake_minimum_required(VERSION 3.25)
project(tilewise VERSION 0.1.0 LANGUAGES CXX)

option(TILEWISE_CUDA "Build the cuda back end, which needs cuda.h and nvrtc.h" ON)
option(TILEWISE_BUILD_TESTS "Build the C++ tests, with warnings as errors" OFF)
option(TILEWISE_SANITIZE "Build with the address and undefined-behaviour sanitizers" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers $<$<BOOL:${TILEWISE_BUILD_TESTS}>:-Werror>)
if(TILEWISE_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all)
  # With its checks as calls and not inline, GCC generates code in less than half the time.
  add_compile_options($<$<CXX_COMPILER_ID:GNU>:--param=asan-instrumentation-with-call-threshold=0>)
  add_link_options(-fsanitize=address,undefined)
endif()

if(SKBUILD)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
endif()

add_library(tilewise STATIC
  src/attention.cpp
  src/cache/append.cpp
  src/cache/spare_keys.cpp
  src/cache/transfer.cpp
  src/configs.cpp
  src/core/checks.cpp
  src/core/parallel.cpp
  src/core/tensor.cpp
  src/core/text.cpp
  src/mask/check.cpp
  src/mask/check_keys.cpp
  src/mask/check_values.cpp
  src/mask/lower.cpp
  src/mask/mask.cpp
  src/mask/plan.cpp
  src/mask/survey.cpp
  src/precision/check.cpp
  src/precision/lower.cpp
  src/scores/check.cpp
  src/scores/lower.cpp
  src/tuning/cache_files.cpp
  src/tuning/disk_cache.cpp
  src/tuning/entry.cpp
  src/tuning/key.cpp
  src/tuning/store.cpp
  src/tuning/tuner.cpp)
add_library(tilewise::tilewise ALIAS tilewise)
target_include_directories(tilewise PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> PRIVATE src)
target_compile_features(tilewise PUBLIC cxx_std_20)

find_package(Threads REQUIRED)
target_link_libraries(tilewise PRIVATE Threads::Threads)
find_package(OpenMP)
if(OpenMP_CXX_FOUND)
  target_link_libraries(tilewise PRIVATE OpenMP::OpenMP_CXX)
else()
  message(WARNING "This compiler has no OpenMP, so tilewise's CPU kernels will use one thread")
endif()

# Headers that the system lacks come from wheels, which lie in these folders.
if(Python_EXECUTABLE)
  execute_process(COMMAND ${Python_EXECUTABLE} -c "import sys; print(*filter(None, sys.path), sep=';', end='')"
    OUTPUT_VARIABLE python_path)
endif()

list(TRANSFORM python_path APPEND /nlohmann_json/include OUTPUT_VARIABLE json_wheels)
find_path(json_include nlohmann/json.hpp NO_CACHE PATHS ${json_wheels})
if(NOT json_include)
  message(FATAL_ERROR "tilewise needs nlohmann/json. Install nlohmann-json3-dev (Debian, Ubuntu) or json-devel "
    "(Fedora), or add its prefix to CMAKE_PREFIX_PATH.")
endif()
target_include_directories(tilewise SYSTEM PRIVATE ${json_include})

add_subdirectory(src/cpu)
if(TILEWISE_CUDA)
  add_subdirectory(src/cuda)
else()
  target_sources(tilewise PRIVATE src/cuda/absent.cpp)
  set_source_files_properties(src/cuda/absent.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
endif()

if(SKBUILD)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_core STABLE_ABI NB_SUPPRESS_WARNINGS
    src/python/choosing.cpp src/python/convert.cpp src/python/dlpack.cpp src/python/module.cpp
    src/python/shortcut.cpp src/python/tile_lists.cpp src/python/tuning.cpp)
  target_include_directories(_core PRIVATE src)
  target_link_libraries(_core PRIVATE tilewise)
  install(TARGETS _core LIBRARY DESTINATION tilewise)
elseif(PROJECT_IS_TOP_LEVEL)
  include(cmake/install.cmake)
endif()

if(TILEWISE_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
