find_path(ASIO_INCLUDE_DIR asio.hpp REQUIRED)
# Static where the system has it so, which leaves the agent needing only glibc.
find_path(SQLITE_INCLUDE_DIR sqlite3.h REQUIRED)
find_library(SQLITE_LIBRARY NAMES libsqlite3.a sqlite3 REQUIRED)

# All that decides. The program adds the real loop and the real GPUs.
add_library(gpuslice_agent STATIC
  agent.cc
  configurator.cc
  journal.cc
  state_files.cc
  accounts/accounts.cc
  accounts/database.cc
  admit/admission.cc
  admit/admission_pass.cc
  admit/admission_returns.cc
  admit/places.cc
  enforce/quota.cc
  enforce/cgroup/cap_steps.cc
  enforce/cgroup/cgroups.cc
  enforce/cgroup/driver_cap.cc
  enforce/mps/drain.cc
  enforce/mps/pool.cc
  enforce/mps/pool_view.cc
  enforce/mps/steps.cc
  lifecycle/history.cc
  lifecycle/members.cc
  lifecycle/resizer.cc
  lifecycle/running_slice.cc
  lifecycle/running_slices.cc
  lifecycle/stop.cc
  lifecycle/stopper.cc
  lifecycle/suspender.cc
  lifecycle/suspender_returns.cc
  lifecycle/vacancies.cc
  observe/drains.cc
  observe/host_memory.cc
  observe/monitored_gpu.cc
  observe/probe.cc
  observe/survey.cc
  observe/unlisted.cc
  observe/users.cc
  serve/calls.cc
  serve/listener.cc
  serve/report.cc
  serve/server.cc)
target_link_libraries(gpuslice_agent PUBLIC
  gpuslice_config gpuslice_ledger gpuslice_mps gpuslice_nvidia gpuslice_policy gpuslice_protocol)
target_include_directories(gpuslice_agent SYSTEM PUBLIC ${SQLITE_INCLUDE_DIR})
target_link_libraries(gpuslice_agent PUBLIC ${SQLITE_LIBRARY})

add_library(gpuslice_asio_loop STATIC asio_loop.cc)
target_include_directories(gpuslice_asio_loop SYSTEM PRIVATE ${ASIO_INCLUDE_DIR})
target_link_libraries(gpuslice_asio_loop PUBLIC gpuslice_base)

add_executable(gpusliced main.cc observe/nvml_source.cc)
target_link_libraries(gpusliced PRIVATE
  gpuslice_agent gpuslice_asio_loop gpuslice_client gpuslice_ui static_runtime)
install(TARGETS gpusliced DESTINATION bin)
