add_library(gpuslice_mps STATIC
  daemon.cc directory.cc keeper.cc lifecycle.cc logs.cc members.cc protocol2.cc site.cc)
target_link_libraries(gpuslice_mps PUBLIC gpuslice_base PRIVATE gpuslice_entry)
