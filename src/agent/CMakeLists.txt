find_path(ASIO_INCLUDE_DIR asio.hpp REQUIRED)

add_executable(gpusliced
  agent.cc
  configurator.cc
  event_loop.cc
  main.cc
  admit/admission.cc
  admit/admission_pass.cc
  admit/users.cc
  enforce/mps/pool.cc
  enforce/mps/pool_view.cc
  enforce/mps/steps.cc
  lifecycle/history.cc
  lifecycle/resize.cc
  lifecycle/running_slice.cc
  lifecycle/running_slices.cc
  lifecycle/stop.cc
  observe/monitored_gpu.cc
  observe/probe.cc
  observe/survey.cc
  serve/calls.cc
  serve/report.cc
  serve/server.cc)
target_include_directories(gpusliced SYSTEM PRIVATE ${ASIO_INCLUDE_DIR})
target_link_libraries(gpusliced PRIVATE
  gpuslice_client gpuslice_config gpuslice_ledger gpuslice_nvidia gpuslice_policy gpuslice_ui
  static_runtime)
install(TARGETS gpusliced DESTINATION bin)
