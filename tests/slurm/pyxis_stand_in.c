// Stands in for Pyxis, which Debian does not have. A step that has CONTAINER=ROOT among its
// variables runs in that directory. The plugin's argument is the path of Enroot's stand-in.
//
// As Pyxis does, it copies the step's variables for Enroot in user_init, without LD_PRELOAD, and
// enters the container in task_init, which is before Slurm runs a TaskProlog.

#define _GNU_SOURCE  // NOLINT(bugprone-reserved-identifier)
#include <sched.h>
#include <slurm/spank.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

SPANK_PLUGIN(pyxis, 1)

enum { kMostVariables = 1024 };
static char* variables[kMostVariables];
static char root[4096];

int slurm_spank_user_init(spank_t spank, int count, char** arguments) {
  char** all = NULL;
  spank_getenv(spank, "CONTAINER", root, sizeof root);
  spank_get_item(spank, S_JOB_ENV, &all);
  for (int kept = 0; *all != NULL && kept + 1 < kMostVariables; ++all) {
    if (strncmp(*all, "LD_PRELOAD=", strlen("LD_PRELOAD=")) != 0) variables[kept++] = strdup(*all);
  }
  return count == 1 && arguments != NULL ? 0 : -1;
}

static int write_to(const char* path, const char* format, unsigned id) {
  FILE* file = fopen(path, "w");
  if (file == NULL) return 0;
  fprintf(file, format, id);
  return fclose(file) == 0;
}

int slurm_spank_task_init(spank_t spank, int count, char** arguments) {
  (void)spank, (void)count;
  if (root[0] == '\0') return 0;
  const unsigned uid = getuid(), gid = getgid();
  if (prctl(PR_SET_DUMPABLE, 1) != 0 || unshare(CLONE_NEWUSER | CLONE_NEWNS) != 0 ||
      !write_to("/proc/self/setgroups", "deny", 0) ||
      !write_to("/proc/self/uid_map", "0 %u 1", uid) ||
      !write_to("/proc/self/gid_map", "0 %u 1", gid)) {
    return -1;
  }
  const pid_t enroot = fork();
  if (enroot == 0) _exit(execve(arguments[0], (char*[]){"enroot", "start", root, NULL}, variables));
  int status = 1;
  waitpid(enroot, &status, 0);
  return status == 0 && chroot(root) == 0 && chdir("/") == 0 ? 0 : -1;
}
