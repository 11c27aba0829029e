add_executable(gpuslice
  batch/batch.cc
  batch/command.cc
  batch/file.cc
  batch/log_directory.cc
  batch/record.cc
  batch/report.cc
  batch/task.cc
  container_commands.cc
  detach.cc
  doctor/command.cc
  doctor/machine.cc
  doctor/slurm.cc
  drain_command.cc
  job_log.cc
  jupyter.cc
  ls_command.cc
  main.cc
  metrics_command.cc
  mps/command.cc
  mps/gpus.cc
  mps/report.cc
  rank_commands.cc
  ready_command.cc
  run_command.cc
  selftest_command.cc
  setup_command.cc
  slice_commands.cc
  slice_options.cc
  suggestions.cc
  top/command.cc
  top/screen.cc
  top/view.cc
  usage_command.cc)
target_link_libraries(gpuslice PRIVATE
  gpuslice_client gpuslice_config gpuslice_containers gpuslice_metrics gpuslice_nvidia
  gpuslice_policy gpuslice_ranks gpuslice_selftest gpuslice_slurm_conf gpuslice_ui static_runtime)
install(TARGETS gpuslice DESTINATION bin)
