# pip cannot install the C++ libraries that the build needs, so name all that are missing at once.
set(missing "")
foreach(requirement IN ITEMS
    libasio-dev=asio.hpp libcli11-dev=CLI/CLI.hpp libfmt-dev=fmt/core.h libyaml-dev=yaml.h
    libsqlite3-dev=sqlite3.h libutf8proc-dev=utf8proc.h
    libxxhash-dev=xxhash.h nlohmann-json3-dev=nlohmann/json.hpp)
  string(REGEX MATCH "(.*)=(.*)" _ ${requirement})
  unset(directory)
  find_path(directory ${CMAKE_MATCH_2} NO_CACHE)
  if(NOT directory)
    string(APPEND missing " ${CMAKE_MATCH_1}")
  endif()
endforeach()

if(missing)
  message(FATAL_ERROR "gpuslice needs C++ libraries that are not installed. On Debian or Ubuntu:\n"
                      "  sudo apt-get install${missing}\n"
                      "Elsewhere, install their equivalents.")
endif()
