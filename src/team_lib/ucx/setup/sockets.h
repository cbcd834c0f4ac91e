/* Stands between UCX and the kernel where UCX makes a TCP socket, which it does at any time and in
 * any thread. Left to itself, it closes its listener for good when one accept lacks a descriptor.
 */
#ifndef TEAM_LIB_UCX_SETUP_SOCKETS_H
#define TEAM_LIB_UCX_SETUP_SOCKETS_H

/* For the rest of the process's life. */
void sockets_intercept(void);

#endif
