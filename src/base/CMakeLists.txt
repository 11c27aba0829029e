find_library(UTF8PROC_LIBRARY NAMES libutf8proc.a utf8proc REQUIRED)
find_path(UTF8PROC_INCLUDE_DIR utf8proc.h REQUIRED)

add_library(gpuslice_base STATIC
  environment.cc error.cc files.cc fmt_library.cc installation.cc log.cc process.cc socket.cc
  resource_limits.cc spawn.cc text.cc units.cc utf8.cc)
# On its own, so that the agent's unit tests can link a log of theirs in its place.
set_source_files_properties(log.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_include_directories(gpuslice_base PUBLIC
  ${PROJECT_SOURCE_DIR}/src $<TARGET_PROPERTY:fmt::fmt,INTERFACE_INCLUDE_DIRECTORIES>)
target_link_libraries(gpuslice_base PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

# Debian compiles the archive for programs, whose own symbols nothing can replace. That also holds
# in a shared library that does not export them.
target_include_directories(gpuslice_base SYSTEM PRIVATE ${UTF8PROC_INCLUDE_DIR})
target_link_libraries(gpuslice_base PRIVATE ${UTF8PROC_LIBRARY})
target_link_options(gpuslice_base INTERFACE LINKER:--exclude-libs,libutf8proc.a)
