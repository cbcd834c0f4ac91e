/* Makes Tutti's own allocations and system calls fail, one at a time, by redirecting the entries
 * through which its libraries call the C library. What UCX and hwloc call is left alone. */
#ifndef TEST_SUPPORT_FAULTS_H
#define TEST_SUPPORT_FAULTS_H

/* From now on, the first call that has not had its turn yet fails. A call is known by its stack and
 * by how often that has come up since this function, up to a few times. */
void faults_arm(void);
/* Returns the name of the function that failed, or NULL if none was left. */
const char *faults_disarm(void);

#endif
