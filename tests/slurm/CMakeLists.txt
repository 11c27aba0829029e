add_library(skip-ahead MODULE skip_ahead.c)

# For the linters. The tests build these as a site would, against the Slurm that they run.
add_library(spank-plugins OBJECT EXCLUDE_FROM_ALL
  pyxis_stand_in.c ${PROJECT_SOURCE_DIR}/src/slurm/spank_gpuslice.c)
set_target_properties(spank-plugins PROPERTIES UNITY_BUILD OFF)
target_include_directories(spank-plugins SYSTEM PRIVATE ${PROJECT_BINARY_DIR}/deps/spank/usr/include)
