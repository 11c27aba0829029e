add_unit_test(config_test SOURCES config_test.cc LIBRARIES gpuslice_config)
target_compile_definitions(config_test PRIVATE
  MANUAL="${PROJECT_SOURCE_DIR}/docs/reference/configuration.md")
