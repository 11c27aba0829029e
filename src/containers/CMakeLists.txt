add_library(gpuslice_containers STATIC
  command_line.cc engine_command.cc gpus.cc hook.cc launch.cc mounts.cc oci.cc options.cc setup.cc)
target_link_libraries(gpuslice_containers
  PUBLIC gpuslice_client gpuslice_entry PRIVATE nlohmann_json::nlohmann_json)
