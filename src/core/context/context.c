#include "core/context/context.h"

#include <stdlib.h>

#include "core/context/quarantine.h"
#include "utils/writer.h"

/* A waiting dump holds a copy of the recorder, and a line some hundred bytes. */
enum { MAX_WAITING_DUMPS = 4, MAX_WAITING_LINES = 16384 };

unsigned process_fork_count;
_Thread_local const context_t *context_held;

context_t *context_new(const context_hooks_t *hooks)
{
    context_t *context = calloc(1, sizeof(*context));
    if (!context)
        return NULL;
    context->dump_writer = writer_create("tutti-dumps", MAX_WAITING_DUMPS);
    context->log_writer = writer_create("tutti-events", MAX_WAITING_LINES);
    if (!context->dump_writer || !context->log_writer) {
        writer_destroy(context->dump_writer);
        writer_destroy(context->log_writer);
        free(context);
        return NULL;
    }
    pthread_mutex_init(&context->lock.mutex, NULL);
    pthread_mutex_init(&context->watch.mutex, NULL);
    list_init(&context->teams);
    list_init(&context->changed_teams);
    list_init(&context->process_link);
    context->hooks = hooks;
    context->fork_count = process_fork_count;
    context->references = 1;
    return context;
}

void context_free(context_t *context)
{
    ASSERT(list_empty(&context->teams));
    writer_destroy(context->dump_writer);
    writer_destroy(context->log_writer);
    hash_table_free(&context->teams_by_id);
    settings_free(&context->settings);
    quarantine_free(context);
}

/* A thread that raced the last team's end may still take the lock, and must not free it again. */
void context_exit_unused(context_t *context)
{
    context->references = -1;
    context_unlock(context);
    context->hooks->destroy(context);
}

/* A waiting thread holds the lock nearly all the time, and would take it again before a sleeper had
 * woken. So whoever wants the lock says so, and spins for a moment. */
void context_contend(context_t *context)
{
    enum { TRIES = 200 };
    context->contenders++;
    int tries = 0;
    for (; tries < TRIES && !lock_try(&context->lock); tries++)
        cpu_relax();
    if (tries == TRIES)
        lock_take(&context->lock);
    context->contenders--;
}

tutti_status_t context_refuse_child(void)
{
    return error_set(TUTTI_ERR_ARGUMENT, "this team belongs to the process from which this one was "
                                         "forked; a child must call tutti_init itself");
}

tutti_status_t context_refuse_reentry(void)
{
    return error_set(TUTTI_ERR_ABORTED,
                     "this thread is in the middle of another call on the job, which a signal "
                     "handler or an observer has interrupted");
}
