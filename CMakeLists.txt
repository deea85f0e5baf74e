cmake_minimum_required(VERSION 3.18)
project(moonlet LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(WARNING "No C++ compiler: moonlet will run on its slow reference kernels.")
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
  add_kernels(avx2 -mavx2 -mfma -mf16c)
  add_kernels(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
endif()
