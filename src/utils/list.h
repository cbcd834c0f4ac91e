/* A circular, doubly linked list whose links live inside its items. */
#ifndef UTILS_LIST_H
#define UTILS_LIST_H

#include <stdbool.h>

#include "utils/basics.h"

typedef struct list {
    struct list *next, *previous;
} list_t;

static inline void list_init(list_t *list)
{
    list->next = list->previous = list;
}

static inline bool list_empty(const list_t *list)
{
    return list->next == list;
}

static inline void list_append(list_t *list, list_t *link)
{
    link->next = list;
    link->previous = list->previous;
    list->previous->next = link;
    list->previous = link;
}

/* Harmless on a link that was initialised or removed before. */
static inline void list_remove(list_t *link)
{
    link->previous->next = link->next;
    link->next->previous = link->previous;
    list_init(link);
}

/* Ahead of a list_remove. */
static inline void list_prefetch_neighbours(const list_t *link)
{
    __builtin_prefetch(link->previous, 1);
    __builtin_prefetch(link->next, 1);
}

/* All of `from`, which becomes empty. */
static inline void list_move_to_front(list_t *to, list_t *from)
{
    if (list_empty(from))
        return;
    from->previous->next = to->next;
    to->next->previous = from->previous;
    to->next = from->next;
    from->next->previous = to;
    list_init(from);
}

#define LIST_FIRST(list, type, member) CONTAINER_OF((list)->next, type, member)

/* The body may remove or free `item`, but no other. */
/* NOLINTBEGIN(bugprone-macro-parentheses): `type` and `item` declare variables */
#define LIST_FOR_EACH(item, list, type, member)                                                    \
    for (type *item = LIST_FIRST(list, type, member), *item##_next = NULL;                         \
         &item->member != (list) && (item##_next = LIST_FIRST(&item->member, type, member), true); \
         item = item##_next)
/* NOLINTEND(bugprone-macro-parentheses) */

#endif
