/* Stands between UCX and the kernel where its TCP opens a descriptor, which it does at any time and
 * in any thread. Left to itself, it closes its listener for good when one accept lacks a
 * descriptor, and it aborts the process if it cannot read the routes.
 */
#ifndef TEAM_LIB_UCX_SETUP_SOCKETS_H
#define TEAM_LIB_UCX_SETUP_SOCKETS_H

/* For the rest of the process's life. */
void sockets_intercept(void);

#endif
