/* Shows each stage of a call to the flight recorder and to the observers. With context->lock. */
#ifndef CORE_DIAGNOSTICS_OBSERVERS_H
#define CORE_DIAGNOSTICS_OBSERVERS_H

#include <string.h>

#include "core/request/device.h"
#include "core/request/request.h"

void observers_tell(const tutti_request_t *request, tutti_stage_t stage, tutti_status_t status);
void observers_keep_stack(const tutti_request_t *request);
bool observers_add(recorder_t *recorder, tutti_observer_t *observer, void *arg, int limit);

/* NULL if the call has none, or the ring has gone round since. */
static inline record_t *observers_record_of(const tutti_request_t *request)
{
    const recorder_t *recorder = &request->team->context->recorder;
    return atomic_load_explicit(&recorder->count, memory_order_relaxed) - request->number <=
                   recorder->capacity
               ? request->record
               : NULL;
}

static inline void observers_see_post(tutti_request_t *request)
{
    const tutti_team_t *team = request->team;
    recorder_t *recorder = &team->context->recorder;
    request->record = NULL;
    request->number = atomic_load_explicit(&recorder->count, memory_order_relaxed);
    if (team->owner != team || request->delegated)
        return;
    if (recorder->capacity) {
        record_t *record = request->record = &recorder->records[recorder->next];
        recorder->next = recorder->next + 1 == recorder->capacity ? 0 : recorder->next + 1;
        record->team = team->group.id;
        record->sequence = request->ordered ? request_sequence(request) : request_p2p_wait(request);
        record->signature = request->call.signature;
        record->posted = record->ended = request->brief ? recorder->last_tick : recorder_ticks();
        record->algorithm = request->entry->name;
        record->start_delay = 0;
        record->state = request->call.enqueued ? RECORD_ENQUEUED : RECORD_POSTED;
        record->type = (uint8_t)request->call.type;
        record->lib = request->entry->lib;
        record->status = TUTTI_IN_PROGRESS;
        record->src_bytes = request->src_bytes;
        record->dst_bytes = request->dst_bytes;
        if ((*record->label = *request->label))
            memcpy(record->label, request->label, sizeof(record->label));
        if (UNLIKELY(request->stack))
            observers_keep_stack(request);
    }
    atomic_store_explicit(&recorder->count, request->number + 1, memory_order_release);
    if (UNLIKELY(recorder->observer_count))
        observers_tell(request, TUTTI_POSTED, TUTTI_IN_PROGRESS);
}

static inline void observers_see_start(const tutti_request_t *request)
{
    record_t *record = observers_record_of(request);
    if (record) {
        record->state = RECORD_STARTED;
        if (UNLIKELY(request->was_queued || request->engine == &device_engine))
            record->start_delay =
                (uint32_t)min_size((recorder_ticks() - record->posted) >> 10, UINT32_MAX);
    }
    if (UNLIKELY(request->team->context->recorder.observer_count))
        observers_tell(request, TUTTI_STARTED, TUTTI_IN_PROGRESS);
}

/* Reading the counter takes 10 to 20 ns. A brief call does so only once it has started, while its
 * flag is on the way to the peers, and after that now and then while it waits. */
static inline void observers_see_time(const tutti_request_t *request, bool first)
{
    record_t *record = observers_record_of(request);
    if (!record)
        return;
    record->ended = request->team->context->recorder.last_tick = recorder_ticks();
    if (first)
        record->posted = record->ended;
}

static inline void observers_see_end(const tutti_request_t *request, tutti_status_t status)
{
    record_t *record = observers_record_of(request);
    if (record) {
        if (!request->timed)
            record->ended = recorder_ticks();
        record->status = (int8_t)status;
        record->state = RECORD_ENDED;
    }
    if (UNLIKELY(request->team->context->recorder.observer_count))
        observers_tell(request, TUTTI_ENDED, status);
}

#endif
