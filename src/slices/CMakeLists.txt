add_library(gpuslice_slices STATIC request.cc)
target_link_libraries(gpuslice_slices PUBLIC gpuslice_base)
