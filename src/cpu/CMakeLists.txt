target_sources(tilewise PRIVATE
  backend.cpp backward.cpp bias_sum.cpp dq_sum.cpp forward.cpp isa.cpp products.cpp splits.cpp term_gradients.cpp
  tile_mask.cpp tile_terms.cpp visits.cpp)
# The two passes give their helpers the same names.
set_source_files_properties(forward.cpp TARGET_DIRECTORY tilewise PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

# Builds the kernels into namespace `isa`, with the compiler options that follow it.
function(tilewise_add_cpu_kernels isa)
  set(target tilewise_cpu_${isa})
  add_library(${target} OBJECT simd/kernels.cpp)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_compile_definitions(${target} PRIVATE TILEWISE_ISA=${isa})
  target_compile_options(${target} PRIVATE -ffp-contract=off ${ARGN})
  target_sources(tilewise PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()

tilewise_add_cpu_kernels(baseline)

# The compiler knows the target better than CMAKE_SYSTEM_PROCESSOR does.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" TILEWISE_X86_KERNELS)
if(TILEWISE_X86_KERNELS)
  tilewise_add_cpu_kernels(avx2 -mavx2 -mfma -mf16c)
  tilewise_add_cpu_kernels(avx512 -mavx512f)
  target_compile_definitions(tilewise PRIVATE TILEWISE_X86_KERNELS)
endif()
