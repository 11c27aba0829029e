# The agent and the scheduler's hooks run as root and parse what any user sends them. These options
# apply to the targets that are defined after this file is included, in that directory and below.
# tests/package/test_hardening.py checks the result.

# Level 3 also checks buffers whose size is known only at run time. It came with GCC 12.
set(fortify_level $<IF:$<VERSION_GREATER_EQUAL:${CMAKE_CXX_COMPILER_VERSION},12>,3,2>)
# glibc fortifies only optimised code, and would hide the calls that a sanitizer watches.
if(NOT (CMAKE_BUILD_TYPE STREQUAL Debug OR GPUSLICE_SANITIZE OR GPUSLICE_COVERAGE))
  add_compile_options(-U_FORTIFY_SOURCE -D_FORTIFY_SOURCE=${fortify_level})
endif()
add_compile_options(
  -D_GLIBCXX_ASSERTIONS -fstack-protector-strong -fstack-clash-protection
  $<$<STREQUAL:${CMAKE_SYSTEM_PROCESSOR},x86_64>:-fcf-protection=full>
  $<$<STREQUAL:${CMAKE_SYSTEM_PROCESSOR},aarch64>:-mbranch-protection=standard>)
add_link_options(
  LINKER:-z,relro,-z,now,-z,noexecstack $<$<STREQUAL:$<TARGET_PROPERTY:TYPE>,EXECUTABLE>:-pie>)
