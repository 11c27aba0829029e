# libgpuslice-quota.so. runtime.h has the rules that its code follows.

# All of it but the dlsym entry, so that tests can also link it into a program.
add_library(quota_core OBJECT
  ../ledger/account.cc ../ledger/layout.cc ../ledger/pulse.cc ../ledger/view.cc
  allocations.cc environment.cc gpu.cc hami.cc identity.cc listing.cc process.cc log.cc mps.cc
  mps_commands.cc own_mps.cc real.cc shown.cc source.cc start.cc
  hooks/arrays.cc hooks/code.cc hooks/contexts.cc hooks/graphs.cc hooks/launches.cc
  hooks/launch_timings.cc hooks/lookup.cc hooks/memory.cc hooks/nvml.cc hooks/nvml_processes.cc
  hooks/pools.cc hooks/virtual_memory.cc hooks/ways_out.cc)
target_compile_options(quota_core PRIVATE
  -fno-exceptions $<$<COMPILE_LANGUAGE:CXX>:-fno-rtti> -fno-plt -fno-semantic-interposition -fno-stack-protector
  -U_FORTIFY_SOURCE -U_GLIBCXX_ASSERTIONS -D_GLIBCXX_NO_ASSERTIONS
  $<$<STREQUAL:${CMAKE_SYSTEM_PROCESSOR},aarch64>:-mno-outline-atomics>)
# Its files are quick to compile, and its speed was measured with each on its own.
set_target_properties(quota_core PROPERTIES UNITY_BUILD OFF)
add_subdirectory(pace)
add_subdirectory(suspend)

include(link_stubs.cmake)
file(GLOB import_lists CONFIGURE_DEPENDS imports.txt */imports.txt)
add_link_stubs(stubs ${import_lists})
add_custom_target(quota_link_stubs DEPENDS ${stubs})

add_library(gpuslice-quota SHARED hooks/dlsym.S hooks/sanitizer.c)
add_dependencies(gpuslice-quota quota_link_stubs)
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(gpuslice-quota PROPERTIES
  LINKER_LANGUAGE CXX LINK_DEPENDS "${exports};${stubs}")
# The stubs go in as options: as libraries, CMake would turn them into -lc and find the real one.
target_link_options(gpuslice-quota PRIVATE
  -nodefaultlibs "LINKER:-z,defs,-z,now,-z,nodelete,-Bsymbolic,--gc-sections,--no-as-needed"
  "LINKER:--version-script=${exports}" ${stubs})
target_link_libraries(gpuslice-quota PRIVATE quota_core -l:libc_nonshared.a -lgcc)
install(TARGETS gpuslice-quota DESTINATION lib)
