cmake_minimum_required(VERSION 3.19)
project(moonlet LANGUAGES NONE)

if(WIN32)
  message(FATAL_ERROR "moonlet does not run on Windows itself. Run `wsl --install`, and install it inside WSL.")
endif()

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
if(APPLE)
  # Apple's compiler knows the pragmas, but has no runtime and no header. The names are found on loading, in the
  # libomp that torch has brought by then. Homebrew's would be a second one, which libomp does not tolerate.
  file(WRITE ${CMAKE_BINARY_DIR}/openmp/omp.h "extern \"C\" int omp_get_thread_num(), omp_get_num_threads();\n")
  include_directories(${CMAKE_BINARY_DIR}/openmp)
  add_compile_options("SHELL:-Xclang -fopenmp")
  add_link_options("LINKER:-undefined,dynamic_lookup")
else()
  find_package(OpenMP)
endif()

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
  install(TARGETS ${name} DESTINATION moonlet/kernels/cpu OPTIONAL) # a build may name only some targets
endfunction()

include(CheckCXXCompilerFlag)
file(READ src/moonlet/config/instruction_sets.json sets)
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
