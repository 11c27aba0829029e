// For coverage builds. The agent ends with _exit, which skips the handler that saves its counts.
// NOLINTBEGIN(bugprone-reserved-identifier): the names are the linker's and libgcov's.
void __gcov_dump(void);
_Noreturn void __real__exit(int status);

_Noreturn void __wrap__exit(int status) {
  __gcov_dump();
  __real__exit(status);
}
// NOLINTEND(bugprone-reserved-identifier)
