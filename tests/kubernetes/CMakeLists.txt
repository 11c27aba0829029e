if(GPUSLICE_KUBERNETES)
  add_unit_test(offers_test SOURCES dra_test.cc inventory_test.cc
    LIBRARIES gpuslice_offers gpuslice_config nlohmann_json::nlohmann_json)
  target_compile_definitions(offers_test PRIVATE
    FORMATS_DIRECTORY="${PROJECT_SOURCE_DIR}/tests/unit/formats")
endif()
