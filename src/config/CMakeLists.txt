find_library(YAML_LIBRARY NAMES libyaml.a yaml REQUIRED)
find_path(YAML_INCLUDE_DIR yaml.h REQUIRED)
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)

add_library(gpuslice_config STATIC config.cc field.cc nvidia_plugin.cc wrapper.cc yaml.cc)
target_include_directories(gpuslice_config SYSTEM PRIVATE ${YAML_INCLUDE_DIR} ${XXHASH_INCLUDE_DIR})
target_link_libraries(gpuslice_config PUBLIC gpuslice_base PRIVATE ${YAML_LIBRARY})
