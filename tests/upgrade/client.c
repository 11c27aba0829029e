// A program of the release's time: test_clients.py builds it on that header, and runs it on today's
// library.
#include <gpuslice.h>
#include <stdio.h>

static int fail(const char* step) {
  fprintf(stderr, "%s: %s\n", step, gpuslice_last_error());
  return 1;
}

int main(void) {
  char* status = NULL;
  if (gpuslice_status(0, &status) != GPUSLICE_OK) return fail("status");
  fputs(status, stdout);
  gpuslice_free(status);
  if (gpuslice_stop("job") != GPUSLICE_OK) return fail("stop");
  if (gpuslice_stop("nobody's") != GPUSLICE_NOT_FOUND) return fail("stop of no job");

  const gpuslice_mps_options options = {.size = sizeof options, .thread_percentage = 50};
  gpuslice_mps_rank* rank = NULL;
  if (gpuslice_mps_enter(&options, &rank) != GPUSLICE_OK) return fail("enter");
  for (const char* const* entry = gpuslice_mps_variables(rank); *entry != NULL; ++entry) {
    puts(*entry);
  }
  return gpuslice_mps_leave(rank) == GPUSLICE_OK ? 0 : fail("leave");
}
