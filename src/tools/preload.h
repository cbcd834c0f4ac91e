/* What `tutti mpirun` and `tutti nccl` share: each runs a program with a library preloaded, and
 * says so if the program never reached that. */
#ifndef TOOLS_PRELOAD_H
#define TOOLS_PRELOAD_H

#include <limits.h>

#include "utils/buffer.h"

/* Gives the path of that file in the folder of Tutti's modules, or ends the command. `what` and
 * `option` are for the message: the file's title, and the option of configure that builds it. */
void preload_find(const char *file, const char *what, const char *option, char path[PATH_MAX]);

/* Returns the absolute path of a new file that only this user can read, or NULL with errno set. It
 * is removed when the command ends. */
const char *preload_write_temporary_file(const buffer_t *content);

/* Switches the library's report on, unless the user has set its variable to no. Each process that
 * reaches the library then appends a byte to the marker. Returns NULL if there is none. */
const char *preload_make_marker(const char *report_variable, const char *marker_variable);

/* Ends the command like the program, whose status from waitpid is `how`. */
_Noreturn void preload_end(int how, const char *marker, const char *if_unreached);

#endif
