add_library(gpuslice_policy STATIC
  capacity.cc
  offer.cc placement.cc queue.cc reservations.cc residue.cc selection.cc time_shares.cc)
target_link_libraries(gpuslice_policy PUBLIC gpuslice_slices)
