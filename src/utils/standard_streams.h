/* Keeps Tutti's descriptors off the numbers 0 to 2, which a program may have closed and still print
 * to. */
#ifndef UTILS_STANDARD_STREAMS_H
#define UTILS_STANDARD_STREAMS_H

/* Before opening a descriptor: fills each closed one with a placeholder, on which reading and
 * writing fail just as before. dup2 and freopen replace it, and exec closes it. */
void hold_standard_streams(void);

#endif
