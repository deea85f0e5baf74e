cmake_minimum_required(VERSION 3.19)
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

include(CheckCXXCompilerFlag)
file(READ src/moonlet/instruction_sets.json sets)
string(JSON count LENGTH ${sets})
math(EXPR last "${count} - 1")
foreach(index RANGE ${last})
  foreach(key name processor flags)
    string(JSON ${key} GET ${sets} ${index} ${key})
  endforeach()
  if(CMAKE_SYSTEM_PROCESSOR MATCHES ${processor})
    check_cxx_compiler_flag("${flags}" compiles_${name}) # an older compiler lacks the newest
    if(compiles_${name})
      separate_arguments(flags)
      add_kernels(${name} ${flags})
    endif()
  endif()
endforeach()
