add_unit_test(core_test
  SOURCES fuzz_test.cc json_formats_test.cc placement_test.cc queue_test.cc units_test.cc
  LIBRARIES gpuslice_ledger gpuslice_policy gpuslice_protocol)
target_compile_definitions(core_test PRIVATE FORMATS_DIRECTORY="${CMAKE_CURRENT_SOURCE_DIR}/formats")

add_unit_test(shared_formats_test SOURCES shared_formats_test.cc
  LIBRARIES gpuslice_base gpuslice_ledger quota_core)
target_compile_definitions(shared_formats_test PRIVATE
  FORMATS_DIRECTORY="${CMAKE_CURRENT_SOURCE_DIR}/formats")

add_unit_test(text_test SOURCES utf8_test.cc LIBRARIES gpuslice_ui)

add_unit_test(policy_test
  SOURCES capacity_test.cc eviction_test.cc growth_test.cc residue_test.cc sharing_test.cc
  LIBRARIES gpuslice_policy)

add_subdirectory(agent)
