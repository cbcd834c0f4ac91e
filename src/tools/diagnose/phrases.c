#include "tools/diagnose/phrases.h"

#include <inttypes.h>
#include <string.h>

/* Of the first present stack in a finding, and of each further one. */
enum { FIRST_STACK_LINES = 12, LATER_STACK_LINES = 2 };

void say_ranks(finding_t *finding, const job_t *job, const bool *ranks)
{
    text_append_ranks(finding->text, sizeof(finding->text), ranks, job->size);
}

void say_team(finding_t *finding, const dumped_team_t *team)
{
    SAY(finding, "team \"%s\"", team->name);
    if (*team->description)
        SAY(finding, " (%s)", team->description);
}

static void say_label(finding_t *finding, const entry_t *entry)
{
    if (*entry->label)
        SAY(finding, " \"%s\"", entry->label);
}

static void say_origin(finding_t *finding, const entry_t *entry)
{
    if (*entry->stack)
        SAY(finding, " at %.*s", (int)strcspn(entry->stack, "\n"), entry->stack);
}

void say_call(finding_t *finding, const entry_t *entry)
{
    SAY(finding, "%s", entry_describe(entry).text);
    if (entry->sequence)
        SAY(finding, " #%" PRId64, entry->sequence);
    say_label(finding, entry);
    SAY(finding, " on ");
    say_team(finding, entry->team);
    say_origin(finding, entry);
}

void say_arguments(finding_t *finding, const entry_t *entry)
{
    SAY(finding, "%s", entry->call);
    say_label(finding, entry);
    say_origin(finding, entry);
}

void say_present_stack(finding_t *finding, const present_stack_t *stack)
{
    if (!*stack->text || finding->stack_count == MAX_NAMED)
        return;
    int most = finding->stack_count == 0 ? FIRST_STACK_LINES : LATER_STACK_LINES;
    finding->stacks[finding->stack_count++] = stack;
    const char *line = stack->text;
    for (int shown = 0; *line && *line != '\n' && shown < most; shown++) {
        size_t length = strcspn(line, "\n");
        SAY(finding, "\n    %s %.*s", shown ? "  from" : "now at", (int)length, line);
        line += length + (line[length] != '\0');
    }
}
