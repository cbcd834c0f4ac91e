/* Python's stacks for Tutti's dumps and stall reports. Each extension compiles a copy of its own.
 * Both functions are called with the GIL, and leave Python's error indicator as it was. */
#ifndef TUTTI_PYTHON_STACKS_H
#define TUTTI_PYTHON_STACKS_H

#include <tutti.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Writes the calling thread's stack for tutti_call_t.stack, from the user's line outward, and
 * returns its length without the final zero. */
__attribute__((visibility("hidden"))) size_t tutti_python_caller_stack(char *text, size_t capacity);

/* Gives the job a stack writer that shows this process's Python threads. With an interpreter whose
 * frames it cannot read, it leaves the job without one and succeeds. */
__attribute__((visibility("hidden"))) tutti_status_t tutti_python_show_stacks(tutti_team_t *world);

#ifdef __cplusplus
}
#endif
#endif
