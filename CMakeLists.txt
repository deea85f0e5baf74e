cmake_minimum_required(VERSION 3.18)
project(moonlet LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  set(LOSS "No C++ compiler: on a CPU, moonlet will run on its slow reference kernels. GPUs lose nothing.")
  message(WARNING ${LOSS})
  execute_process(COMMAND sh -c "echo '${LOSS}' >/dev/tty" ERROR_QUIET) # pip hides the output of a build that succeeds
  return()
endif()
enable_language(CXX)

# Linking libgomp by name shares torch's thread pool. A second pool would fight it for the cores.
find_package(OpenMP)

# One library per instruction set, chosen at run time. Separate libraries, because a linker that
# merged their inline functions could hand wide instructions to a processor that lacks them.
function(add_kernels name)
  add_library(${name} MODULE src/moonlet/kernels/cpu/native/library.cpp)
  set_target_properties(${name} PROPERTIES PREFIX "lib" SUFFIX ".so" CXX_VISIBILITY_PRESET hidden)
  target_compile_features(${name} PRIVATE cxx_std_17)
  target_compile_options(${name} PRIVATE -O3 -ffp-contract=off -fno-math-errno -Wall -Wno-psabi ${ARGN})
  if(OpenMP_CXX_FOUND)
    target_link_libraries(${name} PRIVATE OpenMP::OpenMP_CXX)
  endif()
  install(TARGETS ${name} DESTINATION moonlet/kernels/cpu)
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(AVX2 -mavx2 -mfma -mf16c)
  set(AVX512 ${AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_kernels(avx2 ${AVX2})
  add_kernels(avx512 ${AVX512})
  add_kernels(avx512_vnni ${AVX512} -mavx512vnni)
  include(CheckCXXCompilerFlag)
  check_cxx_compiler_flag(-mavxvnni HAS_AVX_VNNI) # from GCC 11 and Clang 12
  if(HAS_AVX_VNNI)
    add_kernels(avx2_vnni ${AVX2} -mavxvnni)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(neon_dot -march=armv8.2-a+dotprod)
endif()
