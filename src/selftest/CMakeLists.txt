add_library(gpuslice_selftest STATIC checks.cc load.cc measurements.cc report.cc)
set_source_files_properties(report.cc PROPERTIES
  COMPILE_DEFINITIONS GPUSLICE_VERSION="${PROJECT_VERSION}")
target_link_libraries(gpuslice_selftest
  PUBLIC gpuslice_client PRIVATE gpuslice_config gpuslice_mps gpuslice_nvidia
  nlohmann_json::nlohmann_json)
