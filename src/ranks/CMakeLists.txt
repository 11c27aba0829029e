# One MPS daemon for the ranks of a job, with no agent. rank.h has the overview.
add_library(gpuslice_ranks STATIC gpus.cc origin.cc rank.cc roster.cc watcher.cc)
target_link_libraries(gpuslice_ranks PUBLIC gpuslice_client gpuslice_policy)
