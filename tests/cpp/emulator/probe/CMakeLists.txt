# Checks the emulator against a GPU. The executable and the emulated probes beside it may be copied to another machine,
# so they link to nothing else of this build. CUDA does not start under AddressSanitizer.
add_library(tilewise_emulated_probes MODULE probes.cuh)
set_source_files_properties(probes.cuh PROPERTIES LANGUAGE CXX)
target_include_directories(tilewise_emulated_probes BEFORE PRIVATE ../overrides)
target_compile_options(tilewise_emulated_probes PRIVATE ${kernel_options})
build_without_sanitizers(tilewise_emulated_probes)

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS probes.cuh)
file(READ probes.cuh probes_text)
configure_file(probes_text.cpp.in probes_text.cpp @ONLY)

add_executable(tilewise_instruction_tests probe_test.cpp ${CMAKE_CURRENT_BINARY_DIR}/probes_text.cpp
  ${PROJECT_SOURCE_DIR}/src/core/tensor.cpp ${PROJECT_SOURCE_DIR}/src/cuda/driver.cpp)
set_target_properties(tilewise_instruction_tests PROPERTIES ENABLE_EXPORTS ON)
target_compile_definitions(tilewise_instruction_tests PRIVATE
  TILEWISE_EMULATED_PROBES="$<TARGET_FILE_NAME:tilewise_emulated_probes>")
build_without_sanitizers(tilewise_instruction_tests)
target_link_libraries(tilewise_instruction_tests PRIVATE tilewise_emulator_objects tilewise_nvrtc_caller GTest::gtest_main)
add_dependencies(tilewise_instruction_tests tilewise_emulated_probes)
# NVRTC may lie in a wheel. RPATH, unlike RUNPATH, also serves NVRTC's own search for libnvrtc-builtins.
set_target_properties(tilewise_instruction_tests PROPERTIES BUILD_RPATH ${TILEWISE_NVRTC_PREFIX}/lib)
target_link_options(tilewise_instruction_tests PRIVATE LINKER:--disable-new-dtags)
gtest_discover_tests(tilewise_instruction_tests NO_PRETTY_VALUES)
