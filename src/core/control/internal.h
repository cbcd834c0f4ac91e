/* Between the parts of the monitor. All of it expects context->watch. */
#ifndef CORE_CONTROL_INTERNAL_H
#define CORE_CONTROL_INTERNAL_H

#include "core/control/monitor.h"
#include "core/control/overlay.h"
#include "core/diagnostics/present_stack.h"
#include "utils/thread.h"

enum { MAX_WATCHERS = 8 };

typedef struct {
    int fd;
    double deadline;
    bool has_reply;
    buffer_t reply;
    size_t sent;
} watcher_t;

typedef struct monitor {
    context_t *context;
    control_t *control;
    parked_thread_t *parked; /* until monitor_start */
    pthread_t thread;
    bool running, stopping;
    int wake_fd;
    double wakes_at; /* while the thread sleeps, by context_clock; else 0 */
    list_t services;
    bool services_are_due;
    int dump_socket;
    double dump_asked_at;           /* the last request, by clock_seconds */
    double dump_socket_rests_until; /* it is not polled for a while after accept has failed */
    int dump_asker;          /* the socket of a request that waits for a stall query, or -1 */
    double dump_asker_since; /* by context_clock */
    watcher_t watchers[MAX_WATCHERS];
    int watcher_count;
    stack_order_t stack_order;
    bool has_warned_of_accepts;
    _Atomic bool is_asked_about_malloc; /* by monitor_is_blocked */
} monitor_t;

/* ---- dump_socket.c ---- */

/* Returns the listening socket, or -1. */
int dump_socket_open(const context_t *context);
void dump_socket_serve(monitor_t *monitor);
/* Goes on with the request of `dump_asker`. Returns whether there is one. */
bool dump_socket_advance(monitor_t *monitor);
/* `tutti diagnose` has asked that rank. */
void dump_socket_handle_request(monitor_t *monitor, int origin);

/* ---- report.c ---- */

/* The port's `report`. It starts the meter, or keeps it running. */
void report_write(void *monitor, rank_set_t missing, buffer_t *out);
/* The start of a JSON object about any rank: its number, host and pid. `info` may be NULL. */
void report_begin(int rank, const process_info_t *info, buffer_t *out);

/* ---- watchers.c ---- */

/* Takes over an accepted socket. */
void watchers_add(monitor_t *monitor, int fd);
/* While there are any, after control_run. Returns when the next turn is due, by context_clock. */
double watchers_serve(monitor_t *monitor);
void watchers_dismiss(monitor_t *monitor);

/* ---- port.c ---- */

/* Its `arg` is the monitor. */
extern const control_port_t monitor_port;

/* Makes the monitor the overlay's owner. */
void port_take_overlay(monitor_t *monitor);
/* Gives the control plane what overlay_poll has brought in. */
void port_serve_links(monitor_t *monitor);
/* Gives the control plane the present stack, once it wants that and the stack writer has ended.
 * Returns whether it has done so. */
bool port_serve_stack(monitor_t *monitor);

/* ---- monitor.c ---- */

/* Ends the thread's sleep. It needs no lock. */
void monitor_wake(const monitor_t *monitor);

/* A turn of the thread's loop, which tests also take without a thread. Returns when the next is
 * due, by context_clock. */
double monitor_serve(monitor_t *monitor);

#endif
