/* A table that one process fills, and that others of its host then map to read. It lies in a file
 * with no name, and so lasts as long as any of them maps it. */
#ifndef UTILS_SHARED_TABLE_H
#define UTILS_SHARED_TABLE_H

#include <stdbool.h>
#include <stddef.h>

/* Zero is no table. */
typedef struct {
    char *data;
    size_t bytes;
} shared_table_t;

/* Zeroed and writable; false for lack of memory. The caller closes *fd. Where memory cannot be
 * shared that is -1, and the table is private, as it is if `fd` is NULL. */
bool shared_table_create(shared_table_t *table, size_t bytes, int *fd);
/* Makes it read-only. */
void shared_table_seal(const shared_table_t *table);
/* Another process's, read-only. The caller may close `fd` afterwards. */
bool shared_table_map(shared_table_t *table, size_t bytes, int fd);
void shared_table_free(shared_table_t *table);

#endif
