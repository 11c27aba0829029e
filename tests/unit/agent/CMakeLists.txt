# The rig is optimised, unlike the tests, since the model spends much of its time there.
add_library(agent_rig OBJECT
  rig/child.cc
  rig/cuda_process.cc
  rig/fake_gpus.cc
  rig/fake_mps.cc
  rig/job.cc
  rig/machine.cc
  rig/promises.cc
  rig/system_calls.cc
  rig/transcript.cc
  rig/virtual_loop.cc)
target_include_directories(agent_rig PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(agent_rig PUBLIC gpuslice_agent gpuslice_client GTest::gtest)
foreach(call IN ITEMS
    bind fstatat ftruncate lchown mkdir open pread pwrite rename socket stat unlink unlinkat write)
  target_link_options(agent_rig PUBLIC LINKER:--wrap=${call})
endforeach()

add_unit_test(agent_test
  SOURCES calls_test.cc cgroups_test.cc files_test.cc gpu_health_test.cc memory_test.cc mps_test.cc
          restart_test.cc service_test.cc shortage_test.cc suspend_test.cc threads_test.cc
  LIBRARIES agent_rig gpuslice_agent gpuslice_asio_loop)
target_compile_definitions(agent_test PRIVATE
  FORMATS_DIRECTORY="${CMAKE_CURRENT_SOURCE_DIR}/../formats")
if(GPUSLICE_SANITIZE STREQUAL thread) # The rest have one thread.
  set_tests_properties(agent_test PROPERTIES ENVIRONMENT GTEST_FILTER=RealLoop.*)
endif()

add_unit_test(agent_model_test
  SOURCES model/model.cc model/model_test.cc model/steps.cc
  LIBRARIES agent_rig)
if(GPUSLICE_SANITIZE OR GPUSLICE_COVERAGE)
  set_tests_properties(agent_model_test PROPERTIES ENVIRONMENT MODEL_SEEDS=1-2)
endif()
