find_package(GTest REQUIRED)
include(GoogleTest)

function(build_without_sanitizers target)
  target_compile_options(${target} PRIVATE -fno-sanitize=all)
  target_link_options(${target} PRIVATE -fno-sanitize=all)
endfunction()

# Only for the linters. scripts/check-cpp-package runs it.
add_subdirectory(${PROJECT_SOURCE_DIR}/examples/cpp example EXCLUDE_FROM_ALL)

# The tests' own arithmetic, which under the sanitizers would take longer than the kernels that it checks.
add_library(tilewise_test_support STATIC array.cpp case.cpp experiment.cpp oracle.cpp)
build_without_sanitizers(tilewise_test_support)
target_include_directories(tilewise_test_support PUBLIC . ${PROJECT_SOURCE_DIR}/src)
target_compile_options(tilewise_test_support PRIVATE -O2)
target_link_libraries(tilewise_test_support PUBLIC tilewise GTest::gmock)
# The tests themselves take longer to optimize than to run.
target_compile_options(tilewise_test_support INTERFACE -Og)

file(GLOB test_sources CONFIGURE_DEPENDS *_test.cpp)
if(NOT TILEWISE_CUDA)
  foreach(source IN LISTS test_sources)
    file(STRINGS ${source} cuda_headers REGEX "^#include \"cuda/")
    if(cuda_headers)
      list(REMOVE_ITEM test_sources ${source})
    endif()
  endforeach()
endif()
add_executable(tilewise_tests ${test_sources})
target_link_libraries(tilewise_tests PRIVATE tilewise_test_support GTest::gtest_main)
if(NOT TILEWISE_CUDA)
  gtest_discover_tests(tilewise_tests)
  return()
endif()

# The part of the library that calls NVRTC, for programs without sanitizers.
set(nvrtc_caller_sources core/text.cpp cuda/compiler.cpp tuning/cache_files.cpp tuning/disk_cache.cpp)
list(TRANSFORM nvrtc_caller_sources PREPEND ${PROJECT_SOURCE_DIR}/src/)
add_library(tilewise_nvrtc_caller OBJECT ${nvrtc_caller_sources} ${PROJECT_BINARY_DIR}/src/cuda/embedded.cpp)
build_without_sanitizers(tilewise_nvrtc_caller)
target_include_directories(tilewise_nvrtc_caller PUBLIC ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
target_include_directories(tilewise_nvrtc_caller SYSTEM PRIVATE ${TILEWISE_CUDA_INCLUDES})
target_link_libraries(tilewise_nvrtc_caller PUBLIC ${CMAKE_DL_LIBS})

add_executable(tilewise_unsanitized_compiler unsanitized_compiler.cpp)
build_without_sanitizers(tilewise_unsanitized_compiler)
target_link_libraries(tilewise_unsanitized_compiler PRIVATE tilewise_nvrtc_caller)

target_compile_definitions(tilewise_tests PRIVATE
  TILEWISE_UNSANITIZED_COMPILER="$<TARGET_FILE:tilewise_unsanitized_compiler>")
add_dependencies(tilewise_tests tilewise_unsanitized_compiler)
# NVRTC is opened by name, and may lie in a wheel.
gtest_discover_tests(tilewise_tests PROPERTIES ENVIRONMENT_MODIFICATION
  LD_LIBRARY_PATH=path_list_prepend:${TILEWISE_NVRTC_PREFIX}/lib)

add_subdirectory(emulator)
