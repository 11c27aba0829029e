add_unit_test(core_test
  SOURCES fuzz_test.cc placement_test.cc queue_test.cc units_test.cc
  LIBRARIES gpuslice_ledger gpuslice_policy gpuslice_protocol)
target_compile_definitions(core_test PRIVATE FORMATS_DIRECTORY="${CMAKE_CURRENT_SOURCE_DIR}/formats")
