add_library(gpuslice_slurm_conf STATIC conf.cc hostlist.cc node.cc)
target_link_libraries(gpuslice_slurm_conf PUBLIC gpuslice_base)
