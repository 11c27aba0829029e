# Sanitizers and coverage, as CMakePresets.json sets them.
#
# Everything in src/ but the quota library is built on gpuslice_base or gpuslice_ledger, and so are
# its tests. The options spread from those two. The quota library cannot link to an instrument's
# runtime, so tests/quota sanitizes it in a way of its own.
if(GPUSLICE_SANITIZE)
  set(instruments -fsanitize=${GPUSLICE_SANITIZE} -fno-sanitize-recover=all)
endif()
if(GPUSLICE_COVERAGE)
  list(APPEND instruments --coverage -fprofile-update=atomic)
  target_sources(gpuslice_base PRIVATE ${PROJECT_SOURCE_DIR}/tests/support/coverage_at_exit.c)
  target_link_options(gpuslice_base PUBLIC LINKER:--wrap=_exit,--undefined=__wrap__exit)
endif()

foreach(library IN ITEMS gpuslice_base gpuslice_ledger)
  target_compile_options(${library} PUBLIC -O0 -g1 ${instruments})
  target_link_options(${library} PUBLIC ${instruments})
endforeach()
