add_library(gpuslice_entry STATIC container.cc enclosing.cc entry.cc library.cc)
target_link_libraries(gpuslice_entry PUBLIC gpuslice_protocol PRIVATE gpuslice_ledger)
