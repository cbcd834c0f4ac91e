/* Which links a rank keeps. The ranks that are present stand in a ring, and each has a link to one
 * of those about 1, 2, 4 ... places after it. "About" is within a factor of 1.5, so that a loss or
 * a newcomer, which shifts all places, costs few new links. If the next rank does not respond, a
 * *detour* goes round it until it does, so the ranks that run stay connected however many are
 * stopped. */
#include <math.h>
#include <stdlib.h>

#include "core/control/protocol/internal.h"

/* Long enough for a few lost packets. */
#define CONNECT_SECONDS 8.0
/* The last try for a host that has been silent for the whole limit. */
#define LAST_CONNECT_SECONDS 1.0

/* Connects to stopped ranks stay under way, and must leave room for the others. */
enum { MAX_DETOURS = 32 };
/* Links beyond this many for each power of two are retired. */
enum { LINKS_PER_STEP = 4 };

/* ---- Connects ---- */

connect_t *ring_find_connect(const control_t *control, int rank)
{
    LIST_FOR_EACH (connect, &control->connects, connect_t, link)
        if (connect->rank == rank)
            return connect;
    return NULL;
}

connect_t *ring_add_connect(control_t *control, int rank)
{
    connect_t *connect = ring_find_connect(control, rank);
    if (connect || !(connect = allocation_new(sizeof(*connect))))
        return connect;
    *connect = (connect_t){.rank = rank, .began_at = control->now, .suspect_since = INFINITY};
    list_append(&control->connects, &connect->link);
    return connect;
}

void ring_forget_connect(control_t *control, int rank)
{
    connect_t *connect = ring_find_connect(control, rank);
    if (connect)
        list_remove(&connect->link);
    free(connect);
}

/* One that has failed is tried again at the next tick. */
void ring_start_connects(control_t *control, bool is_tick)
{
    LIST_FOR_EACH (connect, &control->connects, connect_t, link) {
        if (!rank_set_has(control->present, connect->rank)) {
            ring_forget_connect(control, connect->rank);
        } else if (!connect->is_under_way && (is_tick || !connect->was_tried)) {
            connect->was_tried = true;
            connect->tried_at = control->now;
            double left = connect->suspect_since + control->silence_limit - control->now;
            connect->is_under_way = control->port->connect(
                control->arg, connect->rank,
                max_double(min_double(left, CONNECT_SECONDS), LAST_CONNECT_SECONDS));
        }
    }
}

void ring_free(control_t *control)
{
    LIST_FOR_EACH (connect, &control->connects, connect_t, link)
        free(connect);
}

/* ---- Repairs ---- */

typedef struct {
    control_t *control;
    int size, position; /* of the ring, and this rank's in it */
} ring_t;

static int distance_to(const ring_t *ring, int rank)
{
    return (rank_set_position(ring->control->present, rank) - ring->position + ring->size) %
           ring->size;
}

/* The power of two that a distance is about. */
static int step_of(int distance)
{
    int step = 1;
    while (2 * distance >= 3 * step)
        step *= 2;
    return step;
}

static bool is_hopeful(const control_t *control, const connect_t *connect)
{
    return control->now < connect->began_at + UNRESPONSIVE_SECONDS;
}

/* Returns a bit for each step that has a link to keep, or is about to. */
static unsigned find_steps(const ring_t *ring)
{
    const control_t *control = ring->control;
    unsigned steps = 0;
    FOR_EACH_LINK (link, control)
        if (link_is_open(link) && !link->is_detour && rank_set_has(control->present, link->rank))
            steps |= (unsigned)step_of(distance_to(ring, link->rank));
    LIST_FOR_EACH (connect, &control->connects, connect_t, link)
        if (!connect->is_detour && rank_set_has(control->present, connect->rank))
            steps |= (unsigned)step_of(distance_to(ring, connect->rank));
    return steps;
}

static int count_connects(const control_t *control)
{
    int count = 0;
    LIST_FOR_EACH (connect, &control->connects, connect_t, link)
        count++;
    return count;
}

static int rank_at(const ring_t *ring, int distance)
{
    return rank_set_at(ring->control->present, (ring->position + distance) % ring->size);
}

static void fill_step(const ring_t *ring, int step)
{
    control_link_t *link = links_to(ring->control, rank_at(ring, step));
    connect_t *connect = link ? NULL : ring_add_connect(ring->control, rank_at(ring, step));
    if (link)
        link->is_detour = false;
    if (connect)
        connect->is_detour = false;
}

/* Links to the next rank that responds, and returns its distance; or the ring's size, while there
 * is no link to it yet. */
static int go_round(const ring_t *ring)
{
    control_t *control = ring->control;
    for (int distance = 1; distance < ring->size; distance++) {
        int rank = rank_at(ring, distance);
        const control_link_t *link = links_to(control, rank);
        connect_t *connect = ring_find_connect(control, rank);
        if (link && link_is_responsive(control, link))
            return distance;
        if (link || (connect && !is_hopeful(control, connect)))
            continue;
        if (!connect && SAFEGUARD(DETOURS) && count_connects(control) < MAX_DETOURS &&
            (connect = ring_add_connect(control, rank)) != NULL)
            connect->is_detour = true;
        break;
    }
    return ring->size;
}

static bool is_power_of_two(int number)
{
    return (number & (number - 1)) == 0;
}

/* Both ends may connect at once. The older link may also be one that the peer has seen break. */
static bool has_newer_duplicate(const control_t *control, const control_link_t *link)
{
    FOR_EACH_LINK (other, control)
        if (other->rank == link->rank && other->id > link->id && link_is_open(other) &&
            !other->peer_owes_votes)
            return true;
    return false;
}

/* Each newcomer links to the ring's first ranks, which would otherwise collect them all. */
static void retire_spare_links(const ring_t *ring)
{
    control_t *control = ring->control;
    int spare = 0;
    FOR_EACH_LINK (link, control)
        spare += link_is_open(link);
    for (int step = 1; step < ring->size; step *= 2)
        spare -= LINKS_PER_STEP;
    FOR_EACH_LINK (link, control) {
        if (!link_is_open(link))
            continue;
        int distance = distance_to(ring, link->rank);
        bool is_regular = is_power_of_two(distance) || is_power_of_two(ring->size - distance);
        if ((spare > 0 && !is_regular) ||
            (control->rank < link->rank && has_newer_duplicate(control, link))) {
            link_retire(control, link, 0);
            spare--;
        }
    }
}

static bool all_respond(const control_t *control)
{
    FOR_EACH_LINK (link, control)
        if (!link_is_responsive(control, link) || link->is_detour ||
            control->now < link->opened_at + UNRESPONSIVE_SECONDS)
            return false;
    return list_empty(&control->connects);
}

void ring_repair(control_t *control)
{
    if (control->is_leaving || control->is_broken ||
        (!control->ring_has_changed && all_respond(control)))
        return;
    control->ring_has_changed = false;
    ring_t ring = {control, rank_set_size(control->present),
                   rank_set_position(control->present, control->rank)};
    if (ring.size < 2)
        return;
    retire_spare_links(&ring);
    unsigned steps = find_steps(&ring);
    for (int step = 1; step < ring.size; step *= 2)
        if (!(steps & (unsigned)step))
            fill_step(&ring, step);
    int nearest = go_round(&ring);
    FOR_EACH_LINK (link, control)
        if (link->is_detour && link_is_open(link) && distance_to(&ring, link->rank) > nearest)
            link_retire(control, link, 0);
}

/* ---- Letters ---- */

static int apart(int from, int to, int size)
{
    int distance = abs(to - from);
    return min_int(distance, size - distance);
}

control_link_t *ring_route(const control_t *control, int rank)
{
    control_link_t *best = NULL;
    int least = apart(control->rank, rank, control->size);
    FOR_EACH_LINK (link, control) {
        int distance = apart(link->rank, rank, control->size);
        if (distance < least && link_is_responsive(control, link)) {
            best = link;
            least = distance;
        }
    }
    return best;
}
