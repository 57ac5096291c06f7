// For LD_PRELOAD. While the file STALL_FLAG exists, a sync creates the file STALL_MARK and does not return.
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

static void stall(void) {
  const char *flag = getenv("STALL_FLAG"), *mark = getenv("STALL_MARK");
  if (!flag || !mark || access(flag, F_OK) != 0) return;
  close(open(mark, O_CREAT | O_WRONLY | O_CLOEXEC, 0600));
  while (access(flag, F_OK) == 0) usleep(5000);
}

int fsync(int file) {
  stall();
  return syscall(SYS_fsync, file);
}

int fdatasync(int file) {
  stall();
  return syscall(SYS_fdatasync, file);
}
