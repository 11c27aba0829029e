add_unit_test(ledger_test SOURCES ledger_test.cc LIBRARIES gpuslice_ledger quota_core)
add_unit_test(quota_parts_test SOURCES parts_test.cc LIBRARIES quota_core)

add_executable(quota-agent-side agent_side.cc)
target_link_libraries(quota-agent-side PRIVATE gpuslice_ledger static_runtime)

add_executable(quota-lookup-probe lookup_probe.c)
add_executable(quota-dlsym-probe dlsym_probe.c)
add_executable(quota-dlsym-probe-asan dlsym_probe.c)
target_compile_options(quota-dlsym-probe-asan PRIVATE -fsanitize=address)
target_link_options(quota-dlsym-probe-asan PRIVATE -fsanitize=address)
add_executable(quota-old-glibc EXCLUDE_FROM_ALL old_glibc.c) # For the linters; a test builds it.
add_library(quota-dlsym-plugin MODULE dlsym_probe.c)
target_compile_definitions(quota-dlsym-plugin PRIVATE PLUGIN)

# add_driver_client(NAME SOURCE...): a program that is linked to libcuda and NVML in the usual way.
function(add_driver_client name)
  add_executable(${name} ${ARGN})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/tests/quota)
  # By exact name: CMake would turn the path of a file that is yet to be built into -lcuda.
  target_link_directories(${name} PRIVATE ${PROJECT_BINARY_DIR}/lib/gpuslice-sim)
  target_link_libraries(${name} PRIVATE
    -l:libcuda.so.1 -l:libnvidia-ml.so.1 Threads::Threads ${CMAKE_DL_LIBS})
  add_dependencies(${name} sim_cuda sim_nvml)
endfunction()

add_driver_client(quota-ordeal ordeal.cc)
add_driver_client(quota-workout workout.cc)

# A sanitizer's runtime must start before anything that it instruments, and it calls dlsym as it
# starts. So these have the library's code linked in, without the dlsym entry.
get_target_property(core_sources quota_core SOURCES)
list(TRANSFORM core_sources PREPEND ${PROJECT_SOURCE_DIR}/src/quota/ REGEX "^[^/]")
set(apart ${core_sources})
list(FILTER apart INCLUDE REGEX /pace/)
set_source_files_properties(workout.cc ${apart} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
foreach(sanitizers IN ITEMS thread address,undefined)
  string(REGEX REPLACE ",.*" "" name quota-workout-${sanitizers})
  add_driver_client(${name} workout.cc ${core_sources})
  target_compile_options(${name} PRIVATE -O0 -g1 -fsanitize=${sanitizers} -fno-sanitize-recover=all
    $<$<CXX_COMPILER_ID:GNU>:-Wno-tsan>)
  target_link_options(${name} PRIVATE -fsanitize=${sanitizers})
  # As one file the sources compile several times faster. The linters have seen them already.
  set_target_properties(${name} PROPERTIES
    UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0 EXPORT_COMPILE_COMMANDS OFF)
endforeach()
