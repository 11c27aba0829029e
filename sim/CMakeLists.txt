# The simulator shares no code with the product: nothing here may include from src/.
include_directories(${CMAKE_CURRENT_SOURCE_DIR})
set(driver_directory ${PROJECT_BINARY_DIR}/lib/gpuslice-sim)

add_library(sim_machine STATIC
  machine/cgroups.cc machine/identity.cc machine/knobs.cc machine/machine.cc machine/mig.cc
  machine/mps_protocol.cc machine/schedule.cc machine/system.cc)
target_link_libraries(sim_machine PUBLIC static_runtime Threads::Threads ${CMAKE_DL_LIBS})

add_executable(gpuslice-sim
  launcher/inspect.cc launcher/kernel_module.cc launcher/main.cc launcher/run.cc
  launcher/settings.cc)
target_link_libraries(gpuslice-sim PRIVATE
  sim_machine CLI11::CLI11 fmt::fmt-header-only nlohmann_json::nlohmann_json)
# These spend longer being optimised than they ever will running.
set_source_files_properties(launcher/inspect.cc launcher/main.cc PROPERTIES COMPILE_OPTIONS -O0)
install(TARGETS gpuslice-sim DESTINATION bin)

function(add_driver_library target file exports)
  add_library(${target} MODULE ${ARGN})
  cmake_path(GET file FILENAME soname)
  cmake_path(GET file PARENT_PATH subdirectory)
  set_target_properties(${target} PROPERTIES
    PREFIX "" SUFFIX "" OUTPUT_NAME ${soname}
    LIBRARY_OUTPUT_DIRECTORY ${driver_directory}/${subdirectory}
    LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/${exports})
  target_link_libraries(${target} PRIVATE sim_machine)
  target_link_options(${target} PRIVATE
    LINKER:-soname,${soname},-z,defs,-z,nodelete,--exclude-libs,ALL
    LINKER:--version-script,${CMAKE_CURRENT_SOURCE_DIR}/${exports})
  add_dependencies(gpuslice-sim ${target})
  install(TARGETS ${target} DESTINATION lib/gpuslice-sim/${subdirectory})
endfunction()

add_library(sim_cuda_objects OBJECT
  cuda/array.cc cuda/capture.cc cuda/checkpoint.cc cuda/contents.cc cuda/context.cc cuda/device.cc
  cuda/engine.cc cuda/event.cc cuda/executable_graph.cc cuda/function.cc cuda/graph.cc cuda/heap.cc
  cuda/host_memory.cc cuda/kernel.cc cuda/lookup.cc cuda/memory.cc cuda/module.cc cuda/pointer.cc
  cuda/pool.cc cuda/process.cc cuda/stream.cc cuda/transfer.cc
  cuda/virtual_memory.cc)
add_driver_library(sim_cuda libcuda.so.1 cuda/exports.map
  $<TARGET_OBJECTS:sim_cuda_objects> cuda/unsimulated.cc)
add_driver_library(sim_old_cuda old/libcuda.so.1 cuda/old_exports.map
  $<TARGET_OBJECTS:sim_cuda_objects>)
# In NVIDIA's libcuda, but not in its NVML, calls from one export to another bypass a preload.
foreach(library sim_cuda sim_old_cuda)
  target_link_options(${library} PRIVATE LINKER:-Bsymbolic)
endforeach()
add_driver_library(sim_nvml libnvidia-ml.so.1 nvml/exports.map
  nvml/activity.cc nvml/devices.cc nvml/limits.cc nvml/links.cc nvml/mig.cc nvml/pids.cc
  nvml/processes.cc)

add_executable(nvidia-cuda-mps-control mps/commands.cc mps/control.cc mps/daemon.cc)
add_executable(nvidia-cuda-mps-server mps/server.cc)
foreach(program nvidia-cuda-mps-control nvidia-cuda-mps-server)
  set_target_properties(${program} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${driver_directory})
  target_compile_options(${program} PRIVATE -O0)
  target_link_libraries(${program} PRIVATE sim_machine fmt::fmt-header-only)
  add_dependencies(gpuslice-sim ${program})
  install(TARGETS ${program} DESTINATION lib/gpuslice-sim)
endforeach()
