#include "memory.h"

#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's names */
void *__real_malloc(size_t bytes);
void *__real_calloc(size_t count, size_t bytes);
void *__real_realloc(void *memory, size_t bytes);
void __real_free(void *memory);
void *__wrap_malloc(size_t bytes);
void *__wrap_calloc(size_t count, size_t bytes);
void *__wrap_realloc(void *memory, size_t bytes);
void __wrap_free(void *memory);

typedef union block {
    union block *next;
    max_align_t alignment;
} block_t;

static account_t *charged;
static block_t *blocks;

static void *charge(void *memory, long sign)
{
    if (!charged || !memory)
        return memory;
    charged->bytes += sign * (long)malloc_usable_size(memory);
    if (charged->bytes > charged->peak)
        charged->peak = charged->bytes;
    return memory;
}

void *__wrap_malloc(size_t bytes)
{
    return charge(__real_malloc(bytes), 1);
}

void *__wrap_calloc(size_t count, size_t bytes)
{
    return charge(__real_calloc(count, bytes), 1);
}

void *__wrap_realloc(void *memory, size_t bytes)
{
    return charge(__real_realloc(charge(memory, -1), bytes), 1);
}

void __wrap_free(void *memory)
{
    __real_free(charge(memory, -1));
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

account_t *memory_charge(account_t *account)
{
    account_t *before = charged;
    charged = account;
    return before;
}

static void *checked(void *memory)
{
    if (!memory) {
        fputs("the simulator is out of memory\n", stderr);
        abort();
    }
    return memory;
}

void *own_new(size_t bytes)
{
    return checked(__real_calloc(1, bytes));
}

void *own_resize(void *memory, size_t bytes)
{
    return checked(__real_realloc(memory, bytes));
}

void own_free(void *memory)
{
    __real_free(memory);
}

void *run_new(size_t bytes)
{
    block_t *block = own_new(sizeof(*block) + bytes);
    block->next = blocks;
    blocks = block;
    return block + 1;
}

void memory_end_run(void)
{
    while (blocks) {
        block_t *block = blocks;
        blocks = block->next;
        own_free(block);
    }
}
