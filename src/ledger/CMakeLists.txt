# The agent's side. The job's side is compiled into the quota library, with that library's flags.
add_library(gpuslice_ledger STATIC agent_side.cc layout.cc)
target_include_directories(gpuslice_ledger PUBLIC ${PROJECT_SOURCE_DIR}/src)
# A test that links to both sides must be able to take agent_side.cc without layout.cc.
set_target_properties(gpuslice_ledger PROPERTIES UNITY_BUILD OFF)
