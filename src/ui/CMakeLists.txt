add_library(gpuslice_ui STATIC completions.cc manual.cc parser.cc remark.cc table.cc terminal.cc)
target_compile_definitions(gpuslice_ui PRIVATE GPUSLICE_VERSION="${PROJECT_VERSION}")
target_link_libraries(gpuslice_ui PUBLIC gpuslice_base PRIVATE CLI11::CLI11)
