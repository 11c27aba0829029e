cmake_minimum_required(VERSION 3.22)
project(gpuslice VERSION 0.1.0 LANGUAGES C CXX ASM)

option(GPUSLICE_TESTS "Build the tests and benchmarks" OFF)
option(GPUSLICE_KUBERNETES "Build the Kubernetes device plugin, which needs gRPC" ON)
option(GPUSLICE_COVERAGE "Count the lines that run" OFF)
# Most of a file's time goes to the templates that its neighbours use too. So a target is compiled
# as one unit, and a name that is private to a file has to be unique in its target.
option(CMAKE_UNITY_BUILD "Compile each target as one unit, which is several times faster" ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
set(GPUSLICE_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2")
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options(-Wall -Wextra -Wshadow -Wno-missing-field-initializers
                    -ffunction-sections -fdata-sections)
# GCC takes every file that a unit includes for a header.
add_compile_options($<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-subobject-linkage>)

# The build tree is laid out as an install prefix is: programs find their files through ../lib.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

find_package(Threads REQUIRED)
find_package(CLI11 REQUIRED)
find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)

# For whatever ships with a C++ runtime: a static one halves the time to start.
add_library(static_runtime INTERFACE)
target_link_options(static_runtime INTERFACE -static-libstdc++ -static-libgcc -Wl,--gc-sections)

add_subdirectory(src)
if(GPUSLICE_SANITIZE OR GPUSLICE_COVERAGE)
  include(cmake/instrumentation.cmake)
endif()
add_subdirectory(sim)
if(NOT SKBUILD)
  add_subdirectory(packaging)
endif()

# `make frameworks` fetches the headers, and then configures again.
if(EXISTS ${PROJECT_BINARY_DIR}/deps/cuda-headers)
  add_subdirectory(tests/frameworks/stand_ins EXCLUDE_FROM_ALL)
endif()

if(GPUSLICE_TESTS)
  enable_testing()
  set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  add_subdirectory(tests)
  add_subdirectory(bench)
endif()
