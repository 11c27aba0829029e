add_library(gpuslice_entry STATIC apptainer.cc cdi.cc container.cc enclosing.cc entry.cc library.cc)
target_link_libraries(gpuslice_entry PUBLIC gpuslice_protocol PRIVATE gpuslice_ledger nlohmann_json::nlohmann_json)

# A container's /etc/ld.so.preload.
configure_file(ld.so.preload ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/gpuslice/ld.so.preload COPYONLY)
install(FILES ld.so.preload DESTINATION lib/gpuslice)
