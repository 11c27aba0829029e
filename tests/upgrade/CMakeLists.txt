# For the linters. A test builds it on the released header.
add_executable(upgrade-client EXCLUDE_FROM_ALL client.c)
target_link_libraries(upgrade-client PRIVATE gpuslice_capi)
