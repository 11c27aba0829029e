# Each NAME.SECTION.in becomes a page. Its @SYNOPSIS@ and @OPTIONS@ are written by the program itself.
if(CMAKE_CROSSCOMPILING AND NOT CMAKE_CROSSCOMPILING_EMULATOR)
  return()
endif()

file(GLOB sources CONFIGURE_DEPENDS *.in)
foreach(source IN LISTS sources)
  string(REGEX MATCH "([^/]+)\\.([1-8])\\.in$" _ ${source})
  set(program ${CMAKE_MATCH_1})
  set(directory share/man/man${CMAKE_MATCH_2})
  set(page ${PROJECT_BINARY_DIR}/${directory}/${program}.${CMAKE_MATCH_2})
  if(TARGET ${program})
    set(command ${CMAKE_CROSSCOMPILING_EMULATOR} $<TARGET_FILE:${program}>)
    add_custom_command(OUTPUT ${page} DEPENDS ${program} ${source} fill.cmake VERBATIM
      COMMAND ${CMAKE_COMMAND} "-Dprogram=${command}" -Dsource=${source} -Dpage=${page}
              -DVERSION=${PROJECT_VERSION} -P ${CMAKE_CURRENT_SOURCE_DIR}/fill.cmake)
    list(APPEND pages ${page})
    install(FILES ${page} DESTINATION ${directory})
  endif()
endforeach()
add_custom_target(man ALL DEPENDS ${pages})
