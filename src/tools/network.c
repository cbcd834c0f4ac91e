#include "tools/network.h"

#include <stdlib.h>
#include <string.h>

#include "plan/link.h"

/* ---- A running job ---- */

static bool list_has(const char *list, const char *separator, const char *item)
{
    size_t length = strlen(item);
    for (const char *at = list;; at += strlen(separator)) {
        if (strncmp(at, item, length) == 0 &&
            (!at[length] || strncmp(at + length, separator, strlen(separator)) == 0))
            return true;
        if (!(at = strstr(at, separator)))
            return false;
    }
}

static void list_add(char *list, size_t capacity, const char *separator, const char *item)
{
    if (item && *item && !list_has(list, separator, item))
        text_append(list, capacity, "%s%s", *list ? separator : "", item);
}

void network_look(tutti_team_t *team, network_view_t *view)
{
    *view = (network_view_t){0};
    view->is_used = tutti_inspect_network(team, &view->report);
    if (!view->is_used)
        return;
    /* Each rank has the devices that are nearest to it. */
    size_t count = tutti_rank(team) == 0 ? (size_t)tutti_size(team) : 0;
    tutti_wire_t *wires = must_allocate(count, sizeof(*wires));
    must(tutti_gather(team, &view->report.wire, wires, sizeof(*wires), TUTTI_UINT8, 0, NULL));
    for (tutti_wire_t *wire = wires; wire < wires + count; wire++) {
        for (char *rest = wire->carriers; rest;)
            list_add(view->carriers, sizeof(view->carriers), ", ", text_trim(strsep(&rest, ",")));
        list_add(view->large_messages, sizeof(view->large_messages), "; ", wire->large_messages);
    }
    free(wires);
}

void network_print_transport(buffer_t *out, const network_view_t *view, bool json)
{
    const char *library = view->is_used ? view->report.library : "shm";
    const char *carriers = view->is_used ? view->carriers : "shared memory";
    if (json) {
        buffer_json(out, ",\n \"transport\": {\"library\": ", library);
        buffer_json(out, ", \"carriers\": ", carriers);
        buffer_json(out, ", \"large_messages\": ", view->large_messages);
        buffer_print(out, "}");
        return;
    }
    buffer_print(out, "# Transport: %s%s%s\n", library, *carriers ? " over " : "", carriers);
    if (*view->large_messages)
        buffer_print(out, "# Large messages: %s\n", view->large_messages);
}

static void describe_origin(const tutti_network_report_t *report, char *text, size_t capacity)
{
    *text = '\0';
    bool is_mixed = report->given && report->given != LINK_ALL_FIGURES;
    for (link_figure_t figure = 0; is_mixed && figure < LINK_FIGURES; figure++)
        if (report->given >> figure & 1)
            list_add(text, capacity, ", ", link_figure_names[figure]);
    if (report->given)
        text_append(text, capacity, "%sfrom TUTTI_NET_LINK (%s)%s", is_mixed ? " " : "",
                    report->given_origin, is_mixed ? ", and the rest " : "");
    if (report->given != LINK_ALL_FIGURES)
        text_append(text, capacity, "as %s estimates it from the devices", report->library);
}

void network_print_link(buffer_t *out, const network_view_t *view, bool json)
{
    if (!view->is_used) {
        buffer_print(out, "%s", json ? ",\n \"link\": null" : "");
        return;
    }
    const tutti_link_t *link = &view->report.link;
    char origin[800];
    char figures[LINK_TEXT_BYTES];
    describe_origin(&view->report, origin, sizeof(origin));
    link_format(link, figures);
    if (!json) {
        buffer_print(out, "# Link: %s, %s\n", figures, origin);
        return;
    }
    buffer_print(out,
                 ",\n \"link\": {\"latency_us\": %.6g, \"bytes_per_second\": %.6g, "
                 "\"per_message_us\": %.6g, "
                 "\"capacity\": %d",
                 link->latency * 1e6, 1 / link->per_byte, link->per_message * 1e6, link->capacity);
    buffer_json(out, ", \"origin\": ", origin);
    buffer_print(out, "}");
}

/* ---- Without a job ---- */

static int gather_alone(const void *mine, void *all, size_t bytes, void *arg)
{
    (void)arg;
    memmove(all, mine, bytes);
    return 0;
}

void network_try_ucx(char *text, size_t capacity)
{
    /* The environment beats all other settings. This job is to leave no traces. */
    static const char *const settings[][2] = {
        {"TUTTI_TEAM_LIBS", "ucx"}, {"TUTTI_TUNE", ""},           {"TUTTI_EVENT_LOG", ""},
        {"TUTTI_TRACE_DIR", ""},    {"TUTTI_RECORDER_SIZE", "0"}, {"TUTTI_LOG_LEVEL", "error"},
        {"TUTTI_RANK", ""},         {"TUTTI_SIZE", ""},           {"TUTTI_ROOT", ""}};
    for (size_t i = 0; i < COUNT_OF(settings); i++)
        setenv(settings[i][0], settings[i][1], true);
    tutti_team_t *world;
    tutti_network_report_t report = {0};
    if (tutti_init(TUTTI_OPTIONS(.allgather = gather_alone, .rank = 0, .size = 1), &world) !=
        TUTTI_OK) {
        text_format(text, capacity, "unknown, because %s", tutti_last_error());
        return;
    }
    tutti_inspect_network(world, &report);
    text_format(text, capacity, "%s", report.wire.large_messages);
    must(tutti_team_destroy(world));
}
