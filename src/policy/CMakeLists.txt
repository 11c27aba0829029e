add_library(gpuslice_policy STATIC
  capacity.cc eviction.cc growth.cc offer.cc placement.cc queue.cc reservations.cc residue.cc selection.cc
  time_shares.cc user_limits.cc)
target_link_libraries(gpuslice_policy PUBLIC gpuslice_slices)
