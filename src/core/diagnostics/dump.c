#include "core/diagnostics/dump.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "coll/signature.h"
#include "core/context/clock.h"
#include "core/context/peers.h"
#include "core/diagnostics/event_log.h"
#include "core/diagnostics/present_stack.h"
#include "core/diagnostics/recorder.h"
#include "utils/buffer.h"
#include "utils/text.h"
#include "utils/types.h"

#define DUMP_VERSION "1.2"

/* For the stack writer after a failure: well within the time that tutti_last_error waits. */
#define FAILURE_PATIENCE_SECONDS 0.25

/* Turns ticks into nanoseconds since the epoch. */
typedef struct {
    uint64_t now_tick;
    int64_t now_ns;
    double ns_per_tick;
} timebase_t;

/* Its texts and ranks lie at these offsets in the dump's `pool`. */
typedef struct {
    uint64_t id, posted, completed;
    tutti_status_t status;
    bool is_live;
    const char *agreeing_in;
    double agreeing_for; /* in seconds */
    int size;
    size_t name, description, error, ranks;
} dumped_team_t;

struct dump {
    const char *reason;
    size_t job_id, host, error; /* in the pool */
    uint64_t context_id;
    int rank, size, pid;
    lib_names_t lib_names;
    timebase_t base;

    dumped_team_t *teams;
    size_t team_count;
    record_t *records;
    size_t (*texts)[RECORD_TEXTS]; /* beside the records: in the pool, or 0 */
    size_t record_count;
    uint64_t first_id;
    buffer_t pool;
    stack_order_t present_stack;
    struct {
        int rank, pid;
        size_t host, stack; /* in the pool, or 0 if there is none */
    } holdup;

    char path[DUMP_PATH_BYTES];
    int folder_length;  /* 0 if the path is too long */
    int private_length; /* of the part that names the user's own folder, or 0 */
    buffer_t text;
};

/* ---- Its place ---- */

void dump_job_file_name(const context_t *context, char *name, size_t capacity)
{
    text_format(name, capacity, "tutti-%.64s-%08" PRIx32, context->job_id,
                (uint32_t)(context->id >> 32));
    for (; *name; name++)
        if (!strchr(TEXT_LETTERS_AND_DIGITS "-", *name))
            *name = '_';
}

static void choose_path(dump_t *dump, const context_t *context)
{
    char job[128];
    char *path = dump->path;
    dump_job_file_name(context, job, sizeof(job));
    const char *folder = setting_text(&context->settings, SETTING_DUMP_DIR);
    if (*folder && *folder != '/' && getcwd(path, DUMP_PATH_BYTES))
        text_append(path, DUMP_PATH_BYTES, "/");
    text_append(path, DUMP_PATH_BYTES, "%s", folder);
    if (!*path) {
        const char *temporary = getenv("TMPDIR");
        text_format(path, DUMP_PATH_BYTES, "%s/tutti-%u",
                    temporary && *temporary ? temporary : "/tmp", geteuid());
        dump->private_length = (int)strlen(path);
        text_append(path, DUMP_PATH_BYTES, "/%s", job);
    }
    if (strlen(path) + sizeof(job) >= DUMP_PATH_BYTES)
        return;
    dump->folder_length = (int)strlen(path);
    text_append(path, DUMP_PATH_BYTES, "/%s-rank%d.json", job, context->job.rank);
}

const char *dump_path(const dump_t *dump)
{
    return dump->path;
}

/* Another user could have made a folder of that name first. */
static int make_private_folder(const char *folder)
{
    struct stat found;
    if ((mkdir(folder, 0700) != 0 && errno != EEXIST) || lstat(folder, &found) != 0)
        return errno;
    return S_ISDIR(found.st_mode) && found.st_uid == geteuid() && !(found.st_mode & 077) ? 0
                                                                                         : EACCES;
}

static int make_place(const dump_t *dump)
{
    char folder[DUMP_PATH_BYTES];
    if (dump->folder_length == 0)
        return ENAMETOOLONG;
    text_format(folder, sizeof(folder), "%.*s", dump->private_length, dump->path);
    int error = *folder ? make_private_folder(folder) : 0;
    text_format(folder, sizeof(folder), "%.*s", dump->folder_length, dump->path);
    return error ? error : make_folders(folder, 0777);
}

/* ---- Copying ---- */

static size_t keep(dump_t *dump, const void *data, size_t bytes)
{
    size_t offset = dump->pool.bytes;
    buffer_add(&dump->pool, data, bytes);
    return offset;
}

static size_t keep_text(dump_t *dump, const char *text)
{
    return keep(dump, text, strlen(text) + 1);
}

static timebase_t timebase_of(const recorder_t *recorder)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    uint64_t tick = recorder_ticks();
    return (timebase_t){tick, now.tv_sec * 1000000000 + now.tv_nsec,
                        recorder_ns_per_tick(recorder)};
}

/* `team` is NULL for one that is gone. */
static void copy_team(dump_t *dump, const rank_map_t *rank_map, const team_state_t *team)
{
    dumped_team_t *copy = &dump->teams[dump->team_count++];
    *copy = (dumped_team_t){.id = rank_map->id, .status = rank_map->status, .size = rank_map->size};
    copy->name = keep_text(dump, rank_map->name);
    copy->description = keep_text(dump, rank_map->description);
    copy->ranks = keep(dump, rank_map->ranks, (size_t)rank_map->size * sizeof(int));
    if (!team)
        return;
    copy->is_live = true;
    copy->posted = history_posted(&team->history);
    copy->completed = team->finished;
    copy->agreeing_in = team->agreeing_in;
    copy->agreeing_for =
        team->agreeing_in ? context_clock(team->context) - team->agreeing_since : 0;
    if (rank_map->status)
        copy->error = keep_text(dump, team->error);
}

static void copy_calls(dump_t *dump, context_t *context)
{
    const recorder_t *recorder = context->recorder;
    dump->record_count =
        recorder_snapshot(recorder, recorder->capacity, dump->records, &dump->first_id);
    dump->base = timebase_of(recorder);
    for (record_text_t kind = 0; kind < RECORD_TEXTS; kind++)
        for (size_t i = 0; recorder->texts[kind] && i < dump->record_count; i++) {
            const char *text = recorder_text_of(recorder, kind, dump->first_id + i);
            dump->texts[i][kind] = text ? keep_text(dump, text) : 0;
        }
    FOR_EACH_TEAM (team, context)
        copy_team(dump, team->rank_map, team);
    LIST_FOR_EACH (rank_map, &recorder->rank_maps, rank_map_t, link)
        if (rank_map->last_record > dump->first_id)
            copy_team(dump, rank_map, NULL);
}

static void copy_holdup(dump_t *dump, const dump_holdup_t *holdup)
{
    dump->holdup.rank = holdup->rank;
    dump->holdup.pid = holdup->pid;
    dump->holdup.host = keep_text(dump, holdup->host);
    dump->holdup.stack = keep_text(dump, holdup->stack);
}

dump_t *dump_take(context_t *context, const char *reason, const char *error,
                  const dump_holdup_t *holdup)
{
    ASSERT(lock_is_held(&context->watch));
    dump_t *dump = calloc(1, sizeof(*dump));
    if (!dump)
        return NULL;
    const process_info_t *own = peer_info(context, context->job.rank);
    dump->reason = reason;
    dump->job_id = keep_text(dump, context->job_id);
    dump->host = keep_text(dump, own->host_name);
    dump->error = keep_text(dump, error);
    dump->context_id = context->id;
    dump->rank = context->job.rank;
    dump->size = context->job.size;
    dump->pid = own->pid;
    dump->lib_names = context->lib_names;
    choose_path(dump, context);
    dump->present_stack = present_stack_order(context, -1);
    if (holdup)
        copy_holdup(dump, holdup);

    dump->teams = malloc((dump_team_count(context) + 1) * sizeof(*dump->teams));
    dump->records = malloc((context->recorder->capacity + 1) * sizeof(*dump->records));
    dump->texts = calloc(context->recorder->capacity + 1, sizeof(*dump->texts));
    bool has_room = dump->teams && dump->records && dump->texts;
    if (has_room)
        copy_calls(dump, context);
    if (has_room && !dump->pool.failed)
        return dump;
    dump_free(dump);
    return NULL;
}

void dump_free(dump_t *dump)
{
    if (!dump)
        return;
    stack_order_drop(&dump->present_stack);
    free(dump->teams);
    free(dump->records);
    free(dump->texts);
    buffer_free(&dump->pool);
    buffer_free(&dump->text);
    free(dump);
}

/* ---- Formatting ---- */

static void write_time(buffer_t *out, const char *name, const timebase_t *base, uint64_t tick)
{
    buffer_print(out, ", \"%s\": %" PRId64, name,
                 base->now_ns -
                     (int64_t)((double)(int64_t)(base->now_tick - tick) * base->ns_per_tick));
}

static void write_call(buffer_t *out, const record_t *record)
{
    int code = signature_code(record->signature) % SIGNATURE_CODES;
    const collective_traits_t *traits =
        &collective_traits[code < TUTTI_COLLECTIVE_COUNT ? code : TUTTI_BARRIER];
    buffer_json(out, ", \"collective\": ", signature_code_name(code));
    if (traits->point_to_point) {
        buffer_print(out, ", \"peer\": %d, \"tag\": %d", message_peer(record->sequence),
                     message_tag(record->sequence));
    } else {
        buffer_print(out, ", \"sequence\": %" PRIu64, record->sequence);
        buffer_json(out, ", \"call\": ", signature_describe(record->signature).text);
    }
    if (traits->rooted)
        buffer_print(out, ", \"root\": %d", signature_root(record->signature));
    if (traits->reduces)
        buffer_json(out, ", \"op\": ", op_name(signature_op(record->signature)));
    buffer_json(out, ", \"type\": ", type_infos[record->type % TYPE_COUNT].name);
    buffer_print(out, ", \"src_bytes\": %" PRIu64 ", \"dst_bytes\": %" PRIu64, record->src_bytes,
                 record->dst_bytes);
}

static void write_texts(buffer_t *out, const dump_t *dump, size_t index)
{
    const size_t *texts = dump->texts[index];
    char label[RECORD_LABEL_BYTES];
    text_abridge(label, sizeof(label), dump->records[index].label);
    buffer_json(out, ", \"label\": ",
                texts[RECORD_LONG_LABEL] ? dump->pool.data + texts[RECORD_LONG_LABEL] : label);
    if (texts[RECORD_STACK])
        buffer_json(out, ", \"stack\": ", dump->pool.data + texts[RECORD_STACK]);
}

static void write_entry(buffer_t *out, const dump_t *dump, size_t index)
{
    static const char *const states[] = {"posted", "enqueued", "started", "completed"};
    const timebase_t *base = &dump->base;
    const record_t *record = &dump->records[index];
    char algorithm[128];
    text_format(algorithm, sizeof(algorithm), "%s/%s",
                dump->lib_names.names[record->lib % MAX_LIBS], record->algorithm);
    buffer_print(out, "{\"id\": %" PRIu64 ", \"team\": \"%016" PRIx64 "\"", dump->first_id + index,
                 record->team);
    write_call(out, record);
    write_texts(out, dump, index);
    buffer_json(out, ", \"algorithm\": ", algorithm);
    buffer_json(out, ", \"state\": ",
                record->status < 0 ? "failed" : states[record->state % COUNT_OF(states)]);
    write_time(out, "posted_ns", base, record->posted);
    if (record->state >= RECORD_STARTED)
        write_time(out, "started_ns", base, record->posted + ((uint64_t)record->start_delay << 10));
    if (record->state == RECORD_ENDED)
        write_time(out, "ended_ns", base, record->ended);
    buffer_print(out, "}");
}

static void write_team(buffer_t *out, const char *pool, const dumped_team_t *team)
{
    buffer_print(out, "\"%016" PRIx64 "\": ", team->id);
    buffer_json(out, "{\"name\": ", pool + team->name);
    buffer_json(out, ", \"desc\": ", pool + team->description);
    const char *healthy = team->is_live ? "ok" : "destroyed";
    buffer_json(out, ", \"status\": ", team->status ? event_of(team->status) : healthy);
    if (team->is_live)
        buffer_print(out, ", \"posted\": %" PRIu64 ", \"completed\": %" PRIu64, team->posted,
                     team->completed);
    if (team->agreeing_in)
        buffer_print(out, ", \"agreeing_in\": \"%s\", \"agreeing_for_ns\": %" PRId64,
                     team->agreeing_in, (int64_t)(team->agreeing_for * 1e9));
    if (team->is_live && team->status)
        buffer_json(out, ", \"error\": ", pool + team->error);
    buffer_print(out, ", \"ranks\": [");
    for (int i = 0; i < team->size; i++) {
        int rank;
        memcpy(&rank, pool + team->ranks + (size_t)i * sizeof(rank), sizeof(rank));
        buffer_print(out, "%s%d", i ? ", " : "", rank);
    }
    buffer_print(out, "]}");
}

static void write_present_stack(buffer_t *out, const dump_t *dump)
{
    bool is_of_failure = dump->pool.data[dump->error] != '\0';
    buffer_t stack = {0};
    stack_order_collect(&dump->present_stack,
                        is_of_failure ? FAILURE_PATIENCE_SECONDS : STACK_PATIENCE_SECONDS, &stack);
    if (stack.bytes > 0)
        buffer_json(out, ",\n\"present_stack\": ", stack.data);
    buffer_free(&stack);
}

static void write_holdup(buffer_t *out, const dump_t *dump)
{
    buffer_print(out, ",\n\"held_up_by\": {\"rank\": %d", dump->holdup.rank);
    buffer_json(out, ", \"host\": ", dump->pool.data + dump->holdup.host);
    buffer_print(out, ", \"pid\": %d", dump->holdup.pid);
    buffer_json(out, ", \"present_stack\": ", dump->pool.data + dump->holdup.stack);
    buffer_print(out, "}");
}

/* What a reader needs most comes first, in case the file is cut off. */
void dump_format(dump_t *dump)
{
    buffer_t *out = &dump->text;
    const char *pool = dump->pool.data;
    buffer_print(
        out, "{\"format\": \"tutti-dump\", \"version\": \"" DUMP_VERSION "\", \"tutti\": \"%s\"",
        tutti_version());
    buffer_json(out, ",\n\"job_id\": ", pool + dump->job_id);
    buffer_print(out, ", \"context\": \"%016" PRIx64 "\", \"rank\": %d, \"size\": %d",
                 dump->context_id, dump->rank, dump->size);
    buffer_json(out, ", \"host\": ", pool + dump->host);
    buffer_print(out, ", \"pid\": %d, \"time_ns\": %" PRId64, dump->pid, dump->base.now_ns);
    buffer_json(out, ",\n\"reason\": ", dump->reason);
    buffer_json(out, ", \"error\": ", pool + dump->error);
    write_present_stack(out, dump);
    if (dump->holdup.stack)
        write_holdup(out, dump);
    buffer_print(out, ",\n\"pg_config\": {");
    for (size_t i = 0; i < dump->team_count; i++) {
        buffer_print(out, i ? ",\n" : "\n");
        write_team(out, pool, &dump->teams[i]);
    }
    buffer_print(out, "},\n\"entries\": [");
    for (size_t i = 0; i < dump->record_count; i++) {
        buffer_print(out, i ? ",\n" : "\n");
        write_entry(out, dump, i);
    }
    buffer_print(out, "\n]}\n");
}

int dump_write(const dump_t *dump, const char *path)
{
    int problem = path ? 0 : make_place(dump);
    return problem ? problem : buffer_replace_file(&dump->text, path ? path : dump->path);
}

bool dump_has_records(const context_t *context)
{
    return context->recorder && context->recorder->capacity > 0;
}

size_t dump_team_count(const context_t *context)
{
    ASSERT(lock_is_held(&context->watch));
    return context->teams_by_id.count + context->recorder->rank_map_count;
}
