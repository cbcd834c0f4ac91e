/* Calls that the core and the team libraries make on behalf of another. All with context->lock. */
#ifndef CORE_REQUEST_NESTED_H
#define CORE_REQUEST_NESTED_H

#include "core/request/request.h"

/* The services `nested`, `delegate`, `delegate_on_stream`, `set_scale` and `finish`. */
tutti_status_t nested_post(tutti_team_t *team, tutti_task_t *outer, const tutti_args_t *args,
                           tutti_request_t **request);
tutti_status_t nested_delegate(tutti_task_t *task, char *src, char *dst, tutti_request_t **request);
tutti_status_t nested_delegate_on_stream(tutti_task_t *task, void *stream,
                                         tutti_request_t **request);
void nested_set_scale(tutti_task_t *task, const void *element);
tutti_status_t nested_finish(tutti_request_t *request);

/* For requests_t.run_for. */
tutti_status_t nested_run_for(tutti_task_t *outer, const tutti_args_t *args,
                              const score_entry_t *entry, tutti_request_t **request);

/* One of the core's own allgathers, in place and over the team's first transport. */
typedef struct {
    int code;                           /* SIGNATURE_SPLIT or SIGNATURE_CREATE */
    const tutti_signature_t *signature; /* in place of one with that code, or NULL */
    void *all;
    size_t bytes; /* of each rank's part */
    double timeout;
    /* It is a collective of the team, with a number and a record. Otherwise it counts as part of
     * the first one, by which the team was made. */
    bool is_numbered;
} exchange_t;

/* NULL for lack of memory. */
tutti_request_t *nested_exchange(tutti_team_t *team, tutti_task_t *outer,
                                 const exchange_t *exchange);

#endif
