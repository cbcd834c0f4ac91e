#include "tools/diagnose/archive.h"

#include <dirent.h>
#include <limits.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "tools/json.h"

enum { KNOWN_MAJOR_VERSION = 1, MAX_RANKS = 1 << 20 };

/* Of times and sequence numbers, so that their sums and differences do not overflow. */
#define MAX_NUMBER (INT64_MAX / 2)

/* Enough for the largest recorder. */
#define MAX_DUMP_BYTES (1024 * MIB)

void archive_note(archive_t *archive, const char *format, ...)
{
    char text[PATH_MAX + 256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof(text), format, arguments);
    va_end(arguments);
    buffer_add(&archive->notes, text, strlen(text) + 1);
}

const char *archive_next_note(const archive_t *archive, const char *note)
{
    size_t next = note ? (size_t)(note - archive->notes.data) + strlen(note) + 1 : 0;
    return next < archive->notes.bytes ? archive->notes.data + next : NULL;
}

/* -1 for a number that is missing or out of range, where it could index an array or overflow a
 * difference. */
static int64_t bounded(const json_t *object, const char *key, int64_t most)
{
    int64_t number = json_number(object, key, -1);
    return number >= 0 && number <= most ? number : -1;
}

static void read_teams(dump_t *dump, const json_t *item)
{
    dump->teams = must_allocate(json_count(item), sizeof(dumped_team_t));
    for (; item && item->complete; item = item->next) {
        const json_t *rank = json_items(item, "ranks");
        dumped_team_t *team = &dump->teams[dump->team_count++];
        *team = (dumped_team_t){.id = item->key,
                                .name = json_text(item, "name"),
                                .description = json_text(item, "desc"),
                                .status = json_text(item, "status"),
                                .error = json_text(item, "error"),
                                .posted = bounded(item, "posted", MAX_NUMBER),
                                .completed = bounded(item, "completed", MAX_NUMBER),
                                .agreeing_in = json_text(item, "agreeing_in"),
                                .agreeing_for_ns = bounded(item, "agreeing_for_ns", MAX_NUMBER),
                                .ranks = must_allocate(json_count(rank), sizeof(int))};
        team->last_sequence = team->posted;
        for (; rank; rank = rank->next)
            if (rank->number >= 0 && rank->number < dump->size)
                team->ranks[team->size++] = (int)rank->number;
    }
    qsort(dump->teams, dump->team_count, sizeof(dumped_team_t), teams_compare);
}

static void read_entries(dump_t *dump, const json_t *item)
{
    dump->entries = must_allocate(json_count(item), sizeof(entry_t));
    for (; item && item->complete; item = item->next) {
        entry_t entry = {.dump = dump,
                         .team = dump_team(dump, json_text(item, "team")),
                         .collective = json_text(item, "collective"),
                         .call = json_text(item, "call"),
                         .type = json_text(item, "type"),
                         .label = json_text(item, "label"),
                         .stack = json_text(item, "stack"),
                         .state = json_text(item, "state"),
                         .algorithm = json_text(item, "algorithm"),
                         .sequence = json_number(item, "sequence", 0),
                         .src_bytes = json_number(item, "src_bytes", 0),
                         .dst_bytes = json_number(item, "dst_bytes", 0),
                         .posted_ns = bounded(item, "posted_ns", MAX_NUMBER),
                         .ended_ns = bounded(item, "ended_ns", MAX_NUMBER),
                         .peer = (int)bounded(item, "peer", dump->size - 1),
                         .tag = (int)bounded(item, "tag", INT_MAX)};
        if (!entry.team || entry.sequence < 0 || entry.sequence > MAX_NUMBER)
            continue;
        dump->entries[dump->entry_count++] = entry;
        dumped_team_t *team = &dump->teams[entry.team - dump->teams];
        if (entry.sequence > team->last_sequence)
            team->last_sequence = entry.sequence;
    }
}

static void find_what_is_stuck(dump_t *dump)
{
    for (size_t i = 0; i < dump->entry_count && !dump->stuck_call; i++)
        if (entry_is_stuck(&dump->entries[i]))
            dump->stuck_call = &dump->entries[i];
    for (size_t i = 0; i < dump->team_count && !dump->stuck_agreement; i++)
        if (team_is_stuck_agreeing(&dump->teams[i]))
            dump->stuck_agreement = &dump->teams[i];
}

static present_stack_t read_present_stack(const json_t *object, int size)
{
    int rank = (int)bounded(object, "rank", size - 1);
    return (present_stack_t){rank, (int)bounded(object, "pid", INT_MAX), json_text(object, "host"),
                             rank < 0 ? "" : json_text(object, "present_stack")};
}

/* Returns why it cannot be used, or NULL. */
static const char *read_head(dump_t *dump, const json_document_t *document)
{
    const json_t *root = document->root;
    if (strcmp(json_text(root, "format"), "tutti-dump") != 0)
        return document->problem ? document->problem : "it is not a dump of Tutti's";
    if (strtol(json_text(root, "version"), NULL, 10) > KNOWN_MAJOR_VERSION)
        return "its format is newer than version 1; read it with the Tutti that wrote it";
    dump->job_id = json_text(root, "job_id");
    dump->context = json_text(root, "context");
    dump->host = json_text(root, "host");
    dump->size = (int)bounded(root, "size", MAX_RANKS);
    dump->rank = (int)bounded(root, "rank", dump->size - 1);
    dump->pid = (int)bounded(root, "pid", INT_MAX);
    dump->time_ns = bounded(root, "time_ns", MAX_NUMBER);
    dump->whole = !document->problem;
    dump->stack = read_present_stack(root, dump->size);
    dump->held_up_by = read_present_stack(json_get(root, "held_up_by"), dump->size);
    if (dump->rank < 0)
        return document->problem ? document->problem : "it has no valid rank and size";
    return NULL;
}

static void read_file(archive_t *archive, const char *path)
{
    dump_t *dump = must_allocate(1, sizeof(*dump));
    int error = buffer_read_file(&dump->text, path, MAX_DUMP_BYTES);
    json_document_t document =
        error ? (json_document_t){0} : json_parse(dump->text.data, dump->text.bytes);
    const char *problem = error ? text_errno(error) : read_head(dump, &document);
    if (problem) {
        archive_note(archive, "%s was skipped: %s", path, problem);
        buffer_free(&dump->text);
        free(dump);
    } else {
        read_teams(dump, json_items(document.root, "pg_config"));
        read_entries(dump, json_items(document.root, "entries"));
        find_what_is_stuck(dump);
        if (!dump->whole)
            archive_note(archive, "%s was read only up to byte %zu: %s", path, document.stopped_at,
                         document.problem);
        dump->next = archive->dumps;
        archive->dumps = dump;
    }
    json_free(&document);
}

static bool ends_in(const char *name, const char *ending)
{
    return strlen(name) >= strlen(ending) &&
           strcmp(name + strlen(name) - strlen(ending), ending) == 0;
}

bool archive_is_name_of_dump(const char *path)
{
    return ends_in(path, ".json") && !ends_in(path, ".trace.json");
}

/* NOLINTNEXTLINE(misc-no-recursion): two levels */
static void read_path(archive_t *archive, const char *path, int depth)
{
    struct stat file;
    bool folder = stat(path, &file) == 0 && S_ISDIR(file.st_mode);
    if (!folder && (depth == 0 || archive_is_name_of_dump(path)))
        read_file(archive, path);
    struct dirent **names = NULL;
    int count = folder && depth < 2 ? scandir(path, &names, NULL, versionsort) : 0;
    if (count < 0)
        archive_note(archive, "%s was skipped: the folder cannot be read", path);
    for (int i = 0; i < count; i++) {
        char inner[PATH_MAX];
        text_format(inner, sizeof(inner), "%s/%s", path, names[i]->d_name);
        if (names[i]->d_name[0] != '.')
            read_path(archive, inner, depth + 1);
        free(names[i]);
    }
    free(names);
}

void archive_read(archive_t *archive, const char *path)
{
    read_path(archive, path, 0);
}

/* Of two dumps of one rank, the later counts. */
static void file_under_job(archive_t *archive, const dump_t *dump)
{
    job_t **place = &archive->jobs;
    while (*place &&
           ((*place)->size != dump->size || strcmp((*place)->latest->context, dump->context) != 0))
        place = &(*place)->next;
    job_t *job = *place;
    if (job) {
        *place = job->next;
    } else {
        job = must_allocate(1, sizeof(*job));
        *job = (job_t){.latest = dump,
                       .size = dump->size,
                       .dumps = must_allocate((size_t)dump->size, sizeof(dump_t *))};
    }
    if (!job->dumps[dump->rank] || job->dumps[dump->rank]->time_ns < dump->time_ns)
        job->dumps[dump->rank] = dump;
    job->latest = job->latest->time_ns < dump->time_ns ? dump : job->latest;
    for (place = &archive->jobs; *place && (*place)->latest->time_ns > job->latest->time_ns;)
        place = &(*place)->next;
    job->next = *place;
    *place = job;
}

void archive_examine(archive_t *archive)
{
    for (const dump_t *dump = archive->dumps; dump; dump = dump->next)
        file_under_job(archive, dump);
    for (job_t *job = archive->jobs; job; job = job->next)
        job->findings = findings_of(job);
}

void archive_free(archive_t *archive)
{
    for (dump_t *dump; (dump = archive->dumps) != NULL; free(dump)) {
        archive->dumps = dump->next;
        for (size_t i = 0; i < dump->team_count; i++)
            free(dump->teams[i].ranks);
        free(dump->teams);
        free(dump->entries);
        buffer_free(&dump->text);
    }
    for (job_t *job; (job = archive->jobs) != NULL; free(job)) {
        archive->jobs = job->next;
        findings_free(job->findings);
        free(job->dumps);
    }
    buffer_free(&archive->notes);
}
