find_package(GTest REQUIRED)

# What the sanitizers' presets build, and run by label. "host" is every unit test but the quota
# library's. "threaded" is those of the agent, and of the MPS code that its threads run.
add_custom_target(host-tests)
add_custom_target(threaded-tests)

# add_unit_test(NAME SOURCES file... [LIBRARIES target...]): a GoogleTest program that ctest runs.
function(add_unit_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  add_executable(${name} ${arg_SOURCES})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_compile_options(${name} PRIVATE -O0) # They take far longer to optimise than to run.
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES} GTest::gtest_main)
  add_test(NAME ${name} COMMAND ${name})
  if(NOT quota_core IN_LIST arg_LIBRARIES)
    add_dependencies(host-tests ${name})
    set_property(TEST ${name} APPEND PROPERTY LABELS host)
  endif()
  if(arg_LIBRARIES MATCHES "gpuslice_(agent|mps)")
    add_dependencies(threaded-tests ${name})
    set_property(TEST ${name} APPEND PROPERTY LABELS threaded)
  endif()
endfunction()

file(GLOB suites CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(suite IN LISTS suites)
  cmake_path(GET suite PARENT_PATH directory)
  add_subdirectory(${directory})
endforeach()
