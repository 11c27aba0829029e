find_package(PkgConfig REQUIRED)
pkg_check_modules(GRPC REQUIRED IMPORTED_TARGET grpc++ protobuf)
pkg_check_modules(CURL REQUIRED IMPORTED_TARGET libcurl)
find_program(PROTOC protoc REQUIRED)
find_program(GRPC_CPP_PLUGIN grpc_cpp_plugin REQUIRED)

set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated})
add_library(kubelet_api STATIC)
foreach(proto plugin/device_plugin plugin/pod_resources dra/dra_plugin dra/registration)
  cmake_path(GET proto PARENT_PATH folder)
  cmake_path(GET proto FILENAME api)
  set(outputs ${api}.pb.cc ${api}.pb.h ${api}.grpc.pb.cc ${api}.grpc.pb.h)
  list(TRANSFORM outputs PREPEND ${generated}/)
  add_custom_command(OUTPUT ${outputs} DEPENDS ${proto}.proto
    COMMAND ${PROTOC} -I ${CMAKE_CURRENT_SOURCE_DIR}/${folder} --cpp_out=${generated}
            --grpc_out=${generated} --plugin=protoc-gen-grpc=${GRPC_CPP_PLUGIN} ${api}.proto)
  target_sources(kubelet_api PRIVATE ${outputs})
  # Each file of messages has the same private names, so only the services can share a unit.
  set_source_files_properties(${generated}/${api}.grpc.pb.cc PROPERTIES UNITY_GROUP services)
endforeach()
# Nearly all of its time would go to parsing gRPC's headers again, and to optimising unused code.
set_target_properties(kubelet_api PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
target_compile_options(kubelet_api PRIVATE -O0 -w)
target_include_directories(kubelet_api SYSTEM PUBLIC ${generated})
target_link_libraries(kubelet_api PUBLIC PkgConfig::GRPC)

# What is offered, and what a container gets for it. No I/O.
add_library(gpuslice_offers STATIC
  common/offering.cc dra/claim.cc dra/offers.cc dra/resource_slice.cc
  plugin/booking.cc plugin/catalogue.cc plugin/inventory.cc)
target_link_libraries(gpuslice_offers
  PUBLIC gpuslice_config gpuslice_policy PRIVATE nlohmann_json::nlohmann_json)

add_executable(gpuslice-kubernetes main.cc
  common/gpu_devices.cc common/leases.cc common/node.cc
  dra/api_server.cc dra/driver.cc dra/kubelet.cc dra/prepared_claims.cc dra/publisher.cc
  keeper/keeper.cc
  plugin/container.cc plugin/kubelet.cc plugin/plugin.cc plugin/registry.cc)
target_link_libraries(gpuslice-kubernetes PRIVATE
  gpuslice_client gpuslice_nvidia gpuslice_offers gpuslice_ui kubelet_api
  nlohmann_json::nlohmann_json PkgConfig::CURL)
target_include_directories(gpuslice-kubernetes SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
target_link_options(gpuslice-kubernetes PRIVATE LINKER:--as-needed,--gc-sections)
add_dependencies(gpuslice-kubernetes gpuslice-quota)
install(TARGETS gpuslice-kubernetes DESTINATION bin)
