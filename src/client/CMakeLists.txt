add_library(gpuslice_client STATIC client.cc connection.cc reach.cc visibility.cc)
target_link_libraries(gpuslice_client PUBLIC gpuslice_entry gpuslice_mps)
