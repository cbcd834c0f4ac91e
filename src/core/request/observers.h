/* Shows each stage of a call to the flight recorder, the meter and the observers. With
 * context->lock. */
#ifndef CORE_REQUEST_OBSERVERS_H
#define CORE_REQUEST_OBSERVERS_H

#include <string.h>

#include "core/request/request.h"

void observers_tell(tutti_request_t *request, tutti_stage_t stage, tutti_status_t status);
void observers_keep_text(const tutti_request_t *request, record_text_t kind, const char *text);

static inline recorder_t *observers_recorder(const tutti_request_t *request)
{
    return request->team->context->recorder;
}

/* NULL if the call has none, or the ring has gone round since. */
static inline record_t *observers_record_of(const tutti_request_t *request)
{
    const recorder_t *recorder = observers_recorder(request);
    uint64_t age =
        atomic_load_explicit(&recorder->count, memory_order_relaxed) - request->record_id;
    return age <= recorder->capacity ? request->record : NULL;
}

ALWAYS_INLINE void observers_fill_record(const tutti_request_t *request, record_t *record,
                                         bool alone)
{
    bool is_message = !alone && request->kind == REQUEST_MESSAGE;
    record->team = request->team->group.id;
    record->sequence = is_message ? request_message_id(request) : request_sequence(request);
    record->signature = request->signature;
    record->posted = record->ended =
        request->brief ? observers_recorder(request)->last_tick : recorder_ticks();
    record->algorithm = request->entry->name;
    record->start_delay = 0;
    record->state = !alone && request->task.enqueued ? RECORD_ENQUEUED : RECORD_POSTED;
    record->type = (uint8_t)request->args.type;
    record->lib = request->entry->lib;
    record->status = TUTTI_IN_PROGRESS;
    record->src_bytes = request->src_bytes;
    record->dst_bytes = request->dst_bytes;
    if ((*record->label = *request->label) &&
        !memccpy(record->label, request->label, '\0', sizeof(record->label)))
        observers_keep_text(request, RECORD_LONG_LABEL, request->label);
    if (UNLIKELY(request->stack))
        observers_keep_text(request, RECORD_STACK, request->stack);
}

ALWAYS_INLINE void observers_see_post(tutti_request_t *request, bool alone)
{
    recorder_t *recorder = observers_recorder(request);
    request->record = NULL;
    request->record_id = atomic_load_explicit(&recorder->count, memory_order_relaxed);
    if (!alone && request->nested)
        return;
    if (alone || request->mode != MODE_INTERNAL)
        request->team->last_entry = request->entry;
    if (recorder->capacity) {
        request->record = &recorder->records[recorder->next];
        recorder->next = recorder->next + 1 == recorder->capacity ? 0 : recorder->next + 1;
        observers_fill_record(request, request->record, alone);
    }
    atomic_store_explicit(&recorder->count, request->record_id + 1, memory_order_release);
    if (UNLIKELY(recorder_audience(recorder)))
        observers_tell(request, TUTTI_POSTED, TUTTI_IN_PROGRESS);
}

static inline void observers_see_start(tutti_request_t *request, bool has_waited)
{
    record_t *record = observers_record_of(request);
    if (record) {
        record->state = RECORD_STARTED;
        if (has_waited)
            record->start_delay =
                (uint32_t)min_size((recorder_ticks() - record->posted) >> 10, UINT32_MAX);
    }
    if (UNLIKELY(recorder_audience(observers_recorder(request))))
        observers_tell(request, TUTTI_STARTED, TUTTI_IN_PROGRESS);
}

/* Reading the counter takes 10 to 20 ns. A brief call does so only once it has started, while its
 * flag is on the way to the peers, and after that now and then while it waits. */
static inline void observers_see_time(const tutti_request_t *request, bool first)
{
    record_t *record = observers_record_of(request);
    if (!record)
        return;
    record->ended = observers_recorder(request)->last_tick = recorder_ticks();
    if (first)
        record->posted = record->ended;
}

static inline void observers_see_end(tutti_request_t *request, tutti_status_t status)
{
    record_t *record = observers_record_of(request);
    if (record) {
        if (!request->timed)
            record->ended = recorder_ticks();
        record->status = (int8_t)status;
        record->state = RECORD_ENDED;
    }
    if (UNLIKELY(recorder_audience(observers_recorder(request))))
        observers_tell(request, TUTTI_ENDED, status);
}

#endif
