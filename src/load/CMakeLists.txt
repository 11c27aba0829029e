file(READ spin.ptx spin_ptx)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS spin.ptx)
file(CONFIGURE OUTPUT spin_ptx.inc CONTENT "R\"ptx(@spin_ptx@)ptx\"" @ONLY)

add_executable(gpuslice-load main.cc workload.cc)
target_include_directories(gpuslice-load PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(gpuslice-load PRIVATE gpuslice_base CLI11::CLI11 static_runtime)
# It is far quicker to build unoptimised, and glibc fortifies only optimised code.
set_source_files_properties(main.cc PROPERTIES COMPILE_OPTIONS "-O0;-U_FORTIFY_SOURCE")
install(TARGETS gpuslice-load DESTINATION bin)
