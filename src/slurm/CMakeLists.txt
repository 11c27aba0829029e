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
# A plugin loads only in the release of Slurm that it was built for, so each site builds its own.
install(FILES spank_gpuslice.c DESTINATION share/gpuslice)
