find_package(PkgConfig REQUIRED)
pkg_check_modules(GRPC REQUIRED IMPORTED_TARGET grpc++ protobuf)
find_program(PROTOC protoc REQUIRED)
find_program(GRPC_CPP_PLUGIN grpc_cpp_plugin REQUIRED)

set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated})
add_library(kubelet_api STATIC)
foreach(api device_plugin pod_resources)
  set(outputs ${api}.pb.cc ${api}.pb.h ${api}.grpc.pb.cc ${api}.grpc.pb.h)
  list(TRANSFORM outputs PREPEND ${generated}/)
  add_custom_command(OUTPUT ${outputs} DEPENDS plugin/${api}.proto
    COMMAND ${PROTOC} -I ${CMAKE_CURRENT_SOURCE_DIR}/plugin --cpp_out=${generated}
            --grpc_out=${generated} --plugin=protoc-gen-grpc=${GRPC_CPP_PLUGIN} ${api}.proto)
  target_sources(kubelet_api PRIVATE ${outputs})
  set_source_files_properties(${outputs} PROPERTIES UNITY_GROUP ${api})
endforeach()
# Nearly all of its time would go to parsing gRPC's headers again, and to optimising unused code.
set_target_properties(kubelet_api PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
target_compile_options(kubelet_api PRIVATE -O0 -w)
target_include_directories(kubelet_api SYSTEM PUBLIC ${generated})
target_link_libraries(kubelet_api PUBLIC PkgConfig::GRPC)

# What is offered, and what a container gets for it. No I/O.
add_library(gpuslice_offers STATIC plugin/booking.cc plugin/catalogue.cc plugin/inventory.cc)
target_link_libraries(gpuslice_offers PUBLIC gpuslice_config gpuslice_policy)

add_executable(gpuslice-kubernetes
  plugin/container.cc keeper/keeper.cc plugin/kubelet.cc main.cc
  common/node.cc plugin/plugin.cc plugin/registry.cc)
target_link_libraries(gpuslice-kubernetes PRIVATE
  gpuslice_client gpuslice_nvidia gpuslice_offers gpuslice_ui kubelet_api)
target_include_directories(gpuslice-kubernetes SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
target_link_options(gpuslice-kubernetes PRIVATE LINKER:--as-needed,--gc-sections)
add_dependencies(gpuslice-kubernetes gpuslice-quota)
install(TARGETS gpuslice-kubernetes DESTINATION bin)
