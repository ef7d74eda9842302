# Runs the GPU kernels on the host. The library's own code opens the stand-ins for the driver and NVRTC, which the test
# executable has already loaded.
include_directories(. ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
include_directories(SYSTEM ${TILEWISE_CUDA_INCLUDES})

# It checks for itself what it touches, and every lane of every instruction passes through it.
add_library(tilewise_emulator_objects OBJECT
  runtime/block.cpp
  runtime/fiber.cpp
  runtime/launch.cpp
  runtime/module.cpp
  runtime/numbers.cpp
  runtime/shared.cpp
  runtime/threads.cpp
  runtime/warp.cpp)
build_without_sanitizers(tilewise_emulator_objects)
target_compile_options(tilewise_emulator_objects PRIVATE -O3 -fopenmp-simd -fno-semantic-interposition)

add_library(tilewise_emulator SHARED)
build_without_sanitizers(tilewise_emulator)
target_link_libraries(tilewise_emulator PRIVATE tilewise_emulator_objects ${CMAKE_DL_LIBS})

add_library(tilewise_stand_in_driver SHARED stand_ins/driver.cpp)
set_target_properties(tilewise_stand_in_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
build_without_sanitizers(tilewise_stand_in_driver)
target_link_libraries(tilewise_stand_in_driver PRIVATE tilewise_emulator)

set(kernel_options -std=c++20 -Og -g1 -fPIC -fvisibility=hidden -fno-strict-aliasing -fno-exceptions
  -include ${CMAKE_CURRENT_SOURCE_DIR}/overrides/builtins.cuh)
set(kernel_compiler ${CMAKE_CXX_COMPILER} ${kernel_options} -shared
  -I${CMAKE_CURRENT_SOURCE_DIR}/overrides -I${CMAKE_CURRENT_SOURCE_DIR})
if(TILEWISE_SANITIZE)
  list(APPEND kernel_compiler -fsanitize=address,undefined -fno-sanitize-recover=all)
endif()
list(JOIN kernel_compiler "' '" kernel_compiler)

add_library(tilewise_stand_in_nvrtc SHARED stand_ins/nvrtc.cpp)
set_target_properties(tilewise_stand_in_nvrtc PROPERTIES OUTPUT_NAME nvrtc SOVERSION 13)
build_without_sanitizers(tilewise_stand_in_nvrtc)
target_compile_definitions(tilewise_stand_in_nvrtc PRIVATE TILEWISE_KERNEL_COMPILER="'${kernel_compiler}'")

# The cache's key knows nothing of what the stand-in adds to a kernel, so each version of that gets its own folder.
file(GLOB_RECURSE kernel_inputs CONFIGURE_DEPENDS overrides/*.cuh)
set(version "${kernel_compiler} ${CMAKE_CXX_COMPILER_VERSION}")
foreach(name IN ITEMS runtime/instructions.h runtime/kernel.h stand_ins/cubin.h stand_ins/nvrtc.cpp)
  list(APPEND kernel_inputs ${CMAKE_CURRENT_SOURCE_DIR}/${name})
endforeach()
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${kernel_inputs})
foreach(input IN LISTS kernel_inputs)
  file(READ ${input} text)
  string(SHA1 version "${version}${text}")
endforeach()
set_source_files_properties(tests/main.cpp PROPERTIES
  COMPILE_DEFINITIONS TILEWISE_EMULATOR_CACHE="${CMAKE_CURRENT_BINARY_DIR}/cache/${version}")

file(GLOB emulated_tests CONFIGURE_DEPENDS tests/*_test.cpp)
add_executable(tilewise_emulated_tests tests/main.cpp ${emulated_tests})
target_compile_definitions(tilewise_emulated_tests PRIVATE TILEWISE_SANITIZE=$<BOOL:${TILEWISE_SANITIZE}>)
# No symbol of the stand-ins is linked to. As RPATH and not RUNPATH, this folder also precedes LD_LIBRARY_PATH.
target_link_options(tilewise_emulated_tests PRIVATE LINKER:--no-as-needed LINKER:--disable-new-dtags)
target_link_libraries(tilewise_emulated_tests PRIVATE
  tilewise_test_support tilewise_emulator tilewise_stand_in_driver tilewise_stand_in_nvrtc)
gtest_discover_tests(tilewise_emulated_tests NO_PRETTY_VALUES)

add_subdirectory(probe)
