/* The protocol's safeguards, each of which is marked in its source, and the runs that show why it
 * has them. */
#ifndef SIMULATOR_SAFEGUARDS_H
#define SIMULATOR_SAFEGUARDS_H

#include "utils/buffer.h"

/* Appends the name of each one in the source, with a zero after it. */
void safeguards_list(buffer_t *names);
/* From now on. NULL puts it back. */
void safeguards_take_out(const char *name);
/* Whether some run passes with it and fails without. `account` says which, or why there is none. */
bool safeguard_is_caught(const char *name, char *account, size_t capacity);

#endif
