#include "process.h"

#include <math.h>
#include <stdio.h>

#include "checks.h"
#include "core/control/protocol/links.h"
#include "faults.h"
#include "ledger.h"
#include "newcomers.h"
#include "surveys.h"
#include "tracing.h"
#include "utils/text.h"

#define LEAVE_SECONDS 1.0
#define EXIT_SECONDS 0.05

job_t job;
static uint64_t job_id;

static process_t *owner_of(const socket_t *socket)
{
    return CONTAINER_OF(socket->owner, process_t, node);
}

/* ---- The port ---- */

static void port_send(void *arg, void *connection, const void *head, size_t head_bytes,
                      const void *body, size_t body_bytes)
{
    process_t *process = arg;
    socket_t *socket = connection;
    faults_before_send(process, socket);
    if (process->state != PROCESS_ALIVE)
        return;
    if (socket->is_closed)
        fail("rank %d sends on a link that it has closed", process->rank);
    socket->has_spoken = true;
    process->messages++;
    process->bytes += (long)(head_bytes + body_bytes);
    network_send(socket, PACKET_DATA, head, head_bytes, body, body_bytes);
    if (socket->peer->waiting_bytes > CONTROL_LINK_BYTES)
        fail("rank %d has %zu bytes waiting for rank %d, which would fill a socket", process->rank,
             socket->peer->waiting_bytes, socket->number);
}

static bool port_connect(void *arg, int rank, double seconds)
{
    process_t *process = arg, *target = job_process_of(rank);
    if (!target)
        return false;
    TRACE("rank %d connects to rank %d", process->rank, rank);
    socket_t *socket = network_connect(&process->node, &target->node, seconds);
    socket->number = rank;
    socket->peer->number = process->rank;
    return true;
}

static void port_close(void *arg, void *connection)
{
    const process_t *process = arg;
    socket_t *socket = connection;
    if (socket->is_closed && process->state == PROCESS_ALIVE)
        fail("rank %d closes its link to rank %d twice", process->rank, socket->number);
    network_close(socket);
}

static double port_quiet_seconds(void *arg, void *connection)
{
    (void)arg;
    return network_quiet_seconds(connection);
}

static uint64_t port_machine_of(void *arg, int rank)
{
    (void)arg;
    const process_t *process = job_process_of(rank);
    return process ? hash_mix(1, (uint64_t)process->node.host) : 0;
}

static rank_name_t port_name_of(void *arg, int rank)
{
    (void)arg;
    rank_name_t name;
    snprintf(name.text, sizeof(name.text), "rank %d", rank);
    return name;
}

static void port_peer_changed(void *arg, int rank, peer_state_t state)
{
    const process_t *process = arg;
    /* What a newcomer loads has been checked on its sponsor. */
    if (process->state == PROCESS_ALIVE && !process->is_loading)
        check_blame(process, rank, state);
}

static void port_fail_team(void *arg, team_state_t *team, tutti_status_t status, uint64_t incident,
                           const char *text)
{
    process_t *process = arg;
    member_t *member = CONTAINER_OF(team, member_t, state);
    if (process->state == PROCESS_ALIVE)
        check_failure(member, status, text);
    member->failed_at = now();
    member->has_spread_failure = incident == team->group.id;
    team->status = status;
    process->program_is_due = true;
}

static void port_team_changed(void *arg, team_state_t *team)
{
    (void)team;
    ((process_t *)arg)->program_is_due = true;
}

static void port_warn(void *arg, team_state_t *team, const char *text)
{
    TRACE("rank %d warns: %s", ((const process_t *)arg)->rank, text);
    CONTAINER_OF(team, member_t, state)->team->warnings++;
}

static void port_admitted(void *arg, const admission_t *admission)
{
    process_t *process = arg;
    if (process->state == PROCESS_ALIVE)
        newcomers_admitted(process, admission);
    process->program_is_due = true;
}

static void port_ignore(void *arg, int rank)
{
    (void)arg;
    (void)rank;
}

static bool port_has_stack(void *arg)
{
    (void)arg;
    return job.config.has_stacks;
}

static const control_port_t PORT = {.send = port_send,
                                    .connect = port_connect,
                                    .close = port_close,
                                    .quiet_seconds = port_quiet_seconds,
                                    .machine_of = port_machine_of,
                                    .name_of = port_name_of,
                                    .peer_changed = port_peer_changed,
                                    .fail_team = port_fail_team,
                                    .team_changed = port_team_changed,
                                    .warn = port_warn,
                                    .admitted = port_admitted,
                                    .card_changed = port_ignore,
                                    .dump_requested = port_ignore,
                                    .has_stack = port_has_stack,
                                    .report = surveys_report};

/* ---- The monitor's loop ---- */

static void add_link(process_t *process, socket_t *socket, link_origin_t origin)
{
    socket->patience = job.config.network.silence_limit;
    socket->has_spoken = origin == LINK_FROM_START_UP;
    socket->user = control_add_link(process->control, socket->number, socket, origin);
}

static void answer_hello(process_t *process, socket_t *socket)
{
    bool accepts = control_accepts(process->control, socket->number);
    network_send(socket, accepts ? PACKET_WELCOME : PACKET_REJECTION, NULL, 0, NULL, 0);
    /* One that has closed its links exits before it has finished the handshake. */
    if (accepts && process->exits_at)
        process->exits_at = process_clock(process);
    else if (accepts)
        add_link(process, socket, LINK_ACCEPTED);
    else
        network_close(socket);
}

static link_end_t end_of(const socket_t *socket, packet_kind_t kind)
{
    if (kind == PACKET_REJECTION)
        return END_REJECTED;
    if (kind == PACKET_TIMEOUT)
        return END_SILENT;
    if (socket->user)
        return kind == PACKET_FIN ? END_CLOSED : END_RESET;
    return network_is_local(socket) ? END_NO_SUCH : END_RESET;
}

static void handle_end(process_t *process, socket_t *socket, link_end_t end)
{
    static const char *const NAMES[] = {"closed", "reset", "silent", "no such process", "rejected"};
    TRACE("rank %d: its %s rank %d ends: %s", process->rank,
          socket->user ? "link to" : "connect to", socket->number, NAMES[end]);
    if (socket->user) {
        control_link_ended(process->control, socket->user, end);
        return;
    }
    network_close(socket);
    if (socket->is_connector)
        control_connect_failed(process->control, socket->number, end);
}

static void handle_packet(process_t *process, const packet_t *packet)
{
    socket_t *socket = packet->to;
    if (packet->kind == PACKET_DATA)
        control_receive(process->control, socket->user, packet->data, packet->bytes);
    else if (packet->kind == PACKET_HELLO)
        answer_hello(process, socket);
    else if (packet->kind == PACKET_WELCOME)
        add_link(process, socket, LINK_CONNECTED);
    else
        handle_end(process, socket, end_of(socket, packet->kind));
}

static void destroy_machine(process_t *process)
{
    if (!process->control)
        return;
    account_t *before = memory_charge(&process->memory);
    LIST_FOR_EACH (member, &process->members, member_t, link)
        member_destroy(member);
    control_destroy(process->control);
    process->control = NULL;
    memory_charge(before);
    if (process->memory.bytes)
        fail("the machine of rank %d has leaked %ld bytes", process->rank, process->memory.bytes);
}

static void restart_clock(process_t *process)
{
    process->paused += now() - process->stopped_at;
    process->steady_since = now();
    if (job.stopped_count-- > 1)
        job.many_stopped_at = now();
}

static void end_process(process_t *process, process_state_t state)
{
    if (process->node.is_stopped)
        restart_clock(process);
    process->state = state;
    process->ended_at = now();
    network_remove_node(&process->node);
    alarm_set(&process->alarm, now());
}

static double continue_leaving(process_t *process)
{
    double clock = process_clock(process);
    if (!process->exits_at) {
        if (!control_has_left(process->control) && clock < process->leaves_at)
            return process->leaves_at;
        TRACE("rank %d has left", process->rank);
        control_close_links(process->control);
        process->exits_at = clock + (job.config.has_no_faults ? EXIT_SECONDS : 0);
    }
    if (clock < process->exits_at)
        return process->exits_at;
    if (process_is_running(process))
        end_process(process, PROCESS_LEFT);
    return INFINITY;
}

static void tell_stack(const process_t *process)
{
    if (!control_wants_stack(process->control) || process->rank % 4 == 3)
        return;
    char stack[64];
    text_format(stack, sizeof(stack), "program.c:%d: main\n", process->rank);
    control_tell_stack(process->control, stack);
}

static double run_program(process_t *process)
{
    double due;
    tell_stack(process);
    do {
        process->program_is_due = false;
        if (!process->leaves_at)
            newcomers_serve(process);
        due = process->leaves_at ? INFINITY : process->program(process);
        due = min_double(due, control_advance(process->control));
    } while (process->program_is_due && process_is_running(process));
    if (process->leaves_at && process_is_running(process))
        due = min_double(due, continue_leaving(process));
    return due;
}

static void on_alarm(alarm_t *alarm)
{
    process_t *process = CONTAINER_OF(alarm, process_t, alarm);
    if (process->state != PROCESS_ALIVE)
        destroy_machine(process);
    if (!process_is_running(process))
        return;
    memory_charge(&process->memory);
    double clock = process_clock(process), due = INFINITY;
    control_set_time(process->control, clock);
    for (packet_t *packet; process_is_running(process) && (packet = network_read(&process->node));
         own_free(packet))
        handle_packet(process, packet);
    if (process_is_running(process))
        due = control_run(process->control);
    if (process_is_running(process))
        due = min_double(due, run_program(process));
    memory_charge(NULL);
    if (is_tracing)
        trace_facts(process);
    if (process_is_running(process))
        alarm_advance(alarm, now() + max_double(due - clock, 0) + 1e-6);
}

void process_wake(process_t *process)
{
    alarm_advance(&process->alarm, now() + random_between(0, job.config.lag));
}

static void wake_node(node_t *node)
{
    process_wake(CONTAINER_OF(node, process_t, node));
}

/* ---- A process's life ---- */

double process_clock(const process_t *process)
{
    return (process->node.is_stopped ? process->stopped_at : now()) - process->paused;
}

process_t *process_new(int host)
{
    process_t *process = run_new(sizeof(*process));
    /* No two clocks are alike. */
    *process = (process_t){.rank = -1,
                           .unblocked_at = -INFINITY,
                           .paused = -random_between(1, 1000),
                           .alarm.ring = on_alarm};
    network_add_node(&process->node, host, wake_node);
    list_init(&process->members);
    job.processes[job.process_count++] = process;
    job.host_count = max_int(job.host_count, host + 1);
    return process;
}

void process_start(process_t *process, const buffer_t *facts)
{
    control_config_t config = {.port = &PORT,
                               .arg = process,
                               .job_id = job_id,
                               .rank = process->rank,
                               .founders = job.config.founders,
                               .silence_limit = job.config.network.silence_limit};
    account_t *before = memory_charge(&process->memory);
    process->control = control_create(&config, process_clock(process));
    process->steady_since = now();
    process->is_loading = true;
    if (facts && !control_load(process->control, facts->data, facts->bytes))
        fail("rank %d cannot load its sponsor's facts", process->rank);
    process->is_loading = false;
    memory_charge(before);
    process_wake(process);
}

void process_leave(process_t *process)
{
    TRACE("rank %d leaves", process->rank);
    LIST_FOR_EACH (member, &process->members, member_t, link)
        member_destroy(member);
    process->is_idle = job.has_leavers = true;
    process->leaves_at = process_clock(process) + LEAVE_SECONDS;
    control_leave(process->control);
}

void process_kill(process_t *process)
{
    if (process->state != PROCESS_ALIVE)
        return;
    TRACE("KILL rank %d", process->rank);
    LIST_FOR_EACH (socket, &process->node.sockets, socket_t, link) {
        bool is_idle = !socket->unread && !socket->peer->waiting_bytes && !socket->has_ended;
        const control_link_t *theirs =
            owner_of(socket->peer)->control && !socket->peer->is_closed ? socket->peer->user : NULL;
        if (socket->has_spoken && theirs && !theirs->peer_owes_votes && !socket->is_closed &&
            is_idle)
            process->witnesses |= socket->number < 64 ? (uint64_t)1 << socket->number : 0;
    }
    end_process(process, PROCESS_KILLED);
}

void process_stop(process_t *process)
{
    if (process->state != PROCESS_ALIVE || process->node.is_stopped)
        return;
    TRACE("STOP rank %d", process->rank);
    process->stopped_at = now();
    process->node.is_stopped = true;
    job.stopped_count++;
}

void process_resume(process_t *process)
{
    if (!process->node.is_stopped)
        return;
    TRACE("RESUME rank %d", process->rank);
    restart_clock(process);
    network_resume_node(&process->node);
    process_wake(process);
}

/* ---- The job ---- */

process_t *job_process_of(int rank)
{
    return rank >= 0 && rank < job.rank_limit ? job.by_rank[rank] : NULL;
}

static void link_founders(process_t *first, process_t *second)
{
    socket_t *socket = network_join(&first->node, &second->node);
    socket->number = second->rank;
    socket->peer->number = first->rank;
    for (int side = 0; side < 2; side++, socket = socket->peer) {
        memory_charge(&owner_of(socket)->memory);
        add_link(owner_of(socket), socket, LINK_FROM_START_UP);
    }
    memory_charge(NULL);
}

static bool is_power_of_two(int number)
{
    return (number & (number - 1)) == 0;
}

void job_begin(const job_config_t *config)
{
    int size = config->founders;
    job_id = hash_mix(2, (uint64_t)random_below(INT32_MAX));
    /* A ballot that is not decided may use up world ranks. */
    job = (job_t){.config = *config,
                  .rank_limit = size + 64 * config->max_newcomers,
                  .many_stopped_at = -INFINITY};
    job.processes = run_new((size_t)(size + config->max_newcomers + 1) * sizeof(process_t *));
    job.by_rank = run_new((size_t)job.rank_limit * sizeof(process_t *));
    network_begin(&config->network);
    for (int rank = 0; rank < size; rank++) {
        job.by_rank[rank] = process_new(rank / config->ranks_per_host);
        job.by_rank[rank]->rank = rank;
    }
    FOR_EACH_PROCESS (process)
        process_start(process, NULL);
    for (int rank = 0; rank < size; rank++)
        for (int step = 1; step < size; step *= 2)
            if (!is_power_of_two(size - step) || rank + step < size)
                link_founders(job.by_rank[rank], job.by_rank[(rank + step) % size]);
}

void job_end(void)
{
    events_end();
    FOR_EACH_PROCESS (process)
        network_free_node(&process->node);
    FOR_EACH_PROCESS (process) {
        process->state = PROCESS_KILLED;
        process->node.is_gone = true;
    }
    FOR_EACH_PROCESS (process)
        destroy_machine(process);
}
