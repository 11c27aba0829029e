add_unit_test(pace_test
  SOURCES model.cc account_test.cc driver_test.cc shares_test.cc patterns_test.cc mishaps_test.cc
  LIBRARIES quota_core)
# The model runs millions of steps.
set_source_files_properties(model.cc PROPERTIES COMPILE_OPTIONS -O2)

add_library(pace-constructor MODULE constructor.c)
