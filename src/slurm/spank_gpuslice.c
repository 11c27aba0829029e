// A SPANK plugin that runs gpuslice-slurm, in place of slurm.conf's Prolog, Epilog and TaskProlog.
// It is for sites with Pyxis, in whose containers Slurm cannot find a TaskProlog.
//
// Build it against the Slurm that you run, and again after each major upgrade:
//
//     cc -shared -fPIC -o /usr/local/lib/spank_gpuslice.so spank_gpuslice.c
//
// Name it in plugstack.conf, before Pyxis, with the program's path:
//
//     required /usr/local/lib/spank_gpuslice.so /usr/bin/gpuslice-slurm
//
// All decisions are the program's, so this file stays the same from one gpuslice to the next.

#define _GNU_SOURCE  // NOLINT(bugprone-reserved-identifier)
#include <errno.h>
#include <signal.h>
#include <slurm/spank.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

SPANK_PLUGIN(gpuslice, 1)

// What the program said for this step, in the words of a TaskProlog, and how it ended.
static char* step_lines;
static int step_status = -1;

static char* program_in(int count, char** arguments) {
  return count > 0 ? arguments[0] : "/usr/bin/gpuslice-slurm";
}

// slurmstepd's descriptors are root's.
static void close_all_but_stdio(void) {
  enum { kCloseRange = 436 };
  if (syscall(kCloseRange, STDERR_FILENO + 1, ~0U, 0) == 0) return;
  for (long fd = sysconf(_SC_OPEN_MAX) - 1; fd > STDERR_FILENO; --fd) close((int)fd);
}

// Runs the program as the effective user and no other, and returns its exit status.
static int run(char* program, char** environment, int input, int output) {
  const pid_t child = fork();
  if (child == 0) {
    sigset_t none;
    sigemptyset(&none);
    pthread_sigmask(SIG_SETMASK, &none, NULL);
    const uid_t uid = geteuid();
    const gid_t gid = getegid();
    if (dup2(input, STDIN_FILENO) >= 0 && dup2(output, STDOUT_FILENO) >= 0 &&
        dup2(output, STDERR_FILENO) >= 0 && setresgid(gid, gid, gid) == 0 &&
        setresuid(uid, uid, uid) == 0) {
      close_all_but_stdio();
      execve(program, (char*[]){program, NULL}, environment);
    }
    _exit(127);
  }
  int status = 0;
  if (child < 0 || TEMP_FAILURE_RETRY(waitpid(child, &status, 0)) != child) return 1;
  return WIFEXITED(status) ? WEXITSTATUS(status) : 1;
}

// The same, with the strings of `input` on its stdin. What it says is for the caller to free.
static int converse(char* program, char** environment, char** const* input, char** said) {
  const int in = memfd_create("gpuslice-in", MFD_CLOEXEC);
  const int out = memfd_create("gpuslice-out", MFD_CLOEXEC);
  int is_ready = in >= 0 && out >= 0;
  for (; *input != NULL; ++input) {
    for (char** entry = *input; is_ready && *entry != NULL; ++entry) {
      const size_t size = strlen(*entry) + 1;
      is_ready = write(in, *entry, size) == (ssize_t)size;
    }
  }
  const int status =
      is_ready && lseek(in, 0, SEEK_SET) == 0 ? run(program, environment, in, out) : 1;
  const off_t size = out >= 0 ? lseek(out, 0, SEEK_END) : -1;
  *said = size >= 0 ? calloc(size + 1, 1) : NULL;
  const int is_heard = *said != NULL && pread(out, *said, size, 0) == size;
  close(in);
  close(out);
  if (status == 127) slurm_error("gpuslice: cannot run %s", program);
  return is_heard ? status : 1;
}

// A Prolog's or an Epilog's variables are those of this process, which lasts for just that call.
static int run_node_hook(const char* context, char* program) {
  char* said = NULL;
  const int status = setenv("SLURM_SCRIPT_CONTEXT", context, 1) == 0
                         ? converse(program, environ, (char**[]){NULL}, &said)
                         : 1;
  for (char *rest = said, *line; (line = strsep(&rest, "\n")) != NULL;) {
    if (*line != '\0') (status != 0 ? slurm_error : slurm_info)("gpuslice: %s", line);
  }
  free(said);
  return status == 0 ? ESPANK_SUCCESS : -1;
}

int slurm_spank_job_prolog(spank_t spank, int count, char** arguments) {
  (void)spank;
  return run_node_hook("prolog_slurmd", program_in(count, arguments));
}

int slurm_spank_job_epilog(spank_t spank, int count, char** arguments) {
  (void)spank;
  return run_node_hook("epilog_slurmd", program_in(count, arguments));
}

// Returns whether every variable could be set. Lines for the user go to `user`, if there is one.
static int apply_step_lines(spank_t spank, FILE* user) {
  char* copy = step_lines != NULL ? strdup(step_lines) : NULL;
  int is_applied = copy != NULL;
  for (char *rest = copy, *text; (text = strsep(&rest, "\n")) != NULL;) {
    const char* verb = strsep(&text, " ");
    if (text == NULL) continue;
    if (strcmp(verb, "export") == 0) {
      const char* name = strsep(&text, "=");
      is_applied &= text != NULL && spank_setenv(spank, name, text, 1) == ESPANK_SUCCESS;
    } else if (strcmp(verb, "unset") == 0) {
      spank_unsetenv(spank, text);
    } else if (user != NULL) {
      fprintf(user, "%s%s%s\n", strcmp(verb, "print") == 0 ? "" : verb,
              strcmp(verb, "print") == 0 ? "" : " ", text);
    }
  }
  free(copy);
  return is_applied;
}

// Once for each step on a node, as its user. Pyxis copies the step's variables here, for Enroot.
// The program gets them on stdin, so that the user's LD_PRELOAD runs in nothing but the tasks.
int slurm_spank_user_init(spank_t spank, int count, char** arguments) {
  char** variables = NULL;
  uint32_t tasks = 1;
  if (spank_get_item(spank, S_JOB_ENV, &variables) != ESPANK_SUCCESS) return ESPANK_SUCCESS;
  spank_get_item(spank, S_JOB_LOCAL_TASK_COUNT, &tasks);
  char task_count[48];
  snprintf(task_count, sizeof task_count, "GPUSLICE_STEP_TASKS=%u", tasks);
  step_status = converse(program_in(count, arguments),
                         (char*[]){"SLURM_SCRIPT_CONTEXT=gpuslice_spank_step", NULL},
                         (char**[]){variables, (char*[]){task_count, NULL}, NULL}, &step_lines);
  apply_step_lines(spank, NULL);
  return ESPANK_SUCCESS;  // Slurm would not fail the job for an error here, so each task does.
}

// In each task, after Slurm has set its GPU variables afresh. The program is not run again, since
// the task may be in a container by now.
int slurm_spank_task_init(spank_t spank, int count, char** arguments) {
  if (apply_step_lines(spank, stderr) && step_status == 0) return ESPANK_SUCCESS;
  if (step_lines == NULL || *step_lines == '\0') {
    fprintf(stderr, "gpuslice: %s did not run, so no limit would hold\n",
            program_in(count, arguments));
  }
  fflush(stderr);
  _exit(1);
}
