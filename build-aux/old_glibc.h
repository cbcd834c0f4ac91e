/* The one function of glibc 2.30 that Tutti calls, for builds against an older glibc. This comes
 * before the first line of every file, so it must include nothing of glibc's. */
#include <asm/unistd.h>

#define gettid() ((pid_t)syscall(__NR_gettid))
