/* The shared heap: memory of this process that other ranks of the host can map.
 *
 * It is one sparse file with no name, which peers attach during start-up. The file is cut into the
 * windows of windows.h, and an allocation lies within one. An offset therefore names a whole buffer
 * to any peer, and no mapping is ever stale: it shows whatever the file holds now. Allocating and
 * freeing cost the same however many buffers there are, and involve no other process. */
#ifndef MEMORY_HOST_HEAP_H
#define MEMORY_HOST_HEAP_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Functions that return int return 0 or an errno value. */

/* This process's file, which stays the heap's, and the id under which peers attach it. */
int heap_identity(int *fd, uint64_t *id);

/* `fd` is a peer's file, and the caller may close it afterwards. Attachments are counted. */
int heap_attach(uint64_t id, int fd);
void heap_retain(uint64_t id); /* attaches an attached file once more */
void heap_detach(uint64_t id);

/* Zeroed and page-aligned. Only the first `committed` bytes may be touched before heap_commit:
 * committing is what turns a lack of memory into an error instead of a signal. */
int heap_allocate(size_t bytes, size_t committed, void **buffer);
int heap_commit(void *address, size_t bytes);
/* Before committing. It does nothing for -1, or where the kernel refuses. */
void heap_prefer_node(void *address, size_t bytes, int node);

/* False if `buffer` is no live allocation. If `users` is given, the memory is kept until that
 * counter, which lies inside it, is zero and a later allocation or free has noticed. The counter
 * may instead be the first word of another live allocation, and the two are then kept as one. */
bool heap_free(void *buffer, const uint32_t *users);

/* These two take no lock once a window is mapped. */
bool heap_locate(const void *address, size_t bytes, uint64_t *id, uint64_t *offset);
void *heap_map(uint64_t id, uint64_t offset);

#endif
