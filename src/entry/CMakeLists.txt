add_library(gpuslice_entry STATIC cdi.cc container.cc enclosing.cc entry.cc library.cc)
target_link_libraries(gpuslice_entry PUBLIC gpuslice_protocol PRIVATE gpuslice_ledger nlohmann_json::nlohmann_json)
