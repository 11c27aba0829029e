add_executable(gpuslice-slurm
  allocation.cc
  facts.cc
  leases.cc
  main.cc
  node_hooks.cc
  scontrol.cc
  steps.cc
  task_prolog.cc)
target_link_libraries(gpuslice-slurm PRIVATE
  gpuslice_client gpuslice_ui gpuslice_slurm_conf static_runtime)
install(TARGETS gpuslice-slurm DESTINATION bin)
