# The agent's side. The job's side is compiled into the quota library, with that library's flags.
add_library(gpuslice_ledger STATIC agent_side.cc layout.cc)
target_include_directories(gpuslice_ledger PUBLIC ${PROJECT_SOURCE_DIR}/src)
