/* Runs another program in the command's stead. These end the command if the system refuses. */
#ifndef TOOLS_CHILD_H
#define TOOLS_CHILD_H

#include <sys/types.h>

enum { EXIT_CANNOT_RUN = 127 };

pid_t child_fork(void);
void child_connect(int ends[2]);
_Noreturn void child_become(char **command);
void child_reap(pid_t pid);

/* Runs the command to its end, passing signals on, and returns its status as waitpid gives it.
 * `own_arguments` are those of this process. `find_target`, unless it is NULL, names the process
 * that is to get a signal. The signals stay blocked. */
int child_run(char **command, char **own_arguments, pid_t (*find_target)(pid_t child));

/* Ends this process as the child ended: with the same status, or by the same signal. */
_Noreturn void child_end_alike(int how);

#endif
