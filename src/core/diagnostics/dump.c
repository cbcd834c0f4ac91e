#include "core/diagnostics/dump.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "coll/signature.h"
#include "core/context/peers.h"
#include "core/diagnostics/event_log.h"
#include "core/diagnostics/recorder.h"
#include "utils/buffer.h"
#include "utils/text.h"
#include "utils/types.h"

#define DUMP_VERSION "1.0"

/* Turns ticks into nanoseconds since the epoch. */
typedef struct {
    uint64_t now_tick;
    int64_t now_ns;
    double ns_per_tick;
} timebase_t;

static timebase_t timebase_of(const recorder_t *recorder)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    uint64_t tick = recorder_ticks();
    return (timebase_t){tick, now.tv_sec * 1000000000 + now.tv_nsec,
                        (clock_seconds() - recorder->first_seconds) * 1e9 /
                            max_double((double)(tick - recorder->first_tick), 1)};
}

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

static void write_entry(buffer_t *out, const context_t *context, record_t *record, uint64_t id,
                        const timebase_t *base)
{
    static const char *const states[] = {"posted", "enqueued", "started", "completed"};
    char algorithm[128];
    text_format(algorithm, sizeof(algorithm), "%s/%s",
                context->lib_names.names[record->lib % MAX_LIBS], record->algorithm);
    record->label[sizeof(record->label) - 1] = '\0';
    buffer_print(out, "{\"id\": %" PRIu64 ", \"team\": \"%016" PRIx64 "\"", id, record->team);
    write_call(out, record);
    buffer_json(out, ", \"label\": ", record->label);
    if (recorder_stack_of(context->recorder, id))
        buffer_json(out, ", \"stack\": ", recorder_stack_of(context->recorder, id));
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

static void write_team(buffer_t *out, const rank_map_t *rank_map, const team_state_t *team,
                       bool *first)
{
    buffer_print(out, "%s\n\"%016" PRIx64 "\": ", *first ? "" : ",", rank_map->id);
    *first = false;
    buffer_json(out, "{\"name\": ", rank_map->name);
    buffer_json(out, ", \"desc\": ", rank_map->description);
    const char *healthy = team ? "ok" : "destroyed";
    buffer_json(out, ", \"status\": ", rank_map->status ? event_of(rank_map->status) : healthy);
    if (team)
        buffer_print(out, ", \"posted\": %" PRIu64 ", \"completed\": %" PRIu64,
                     history_posted(&team->history), (uint64_t)team->finished);
    if (team && rank_map->status)
        buffer_json(out, ", \"error\": ", team->error);
    buffer_print(out, ", \"ranks\": [");
    for (int rank = 0; rank < rank_map->size; rank++)
        buffer_print(out, "%s%d", rank ? ", " : "", rank_map->ranks[rank]);
    buffer_print(out, "]}");
}

/* What a reader needs most comes first, in case the file is cut off. */
static void compose(buffer_t *out, context_t *context, const char *reason, const char *error)
{
    const recorder_t *recorder = context->recorder;
    record_t *records = malloc((recorder->capacity + 1) * sizeof(*records));
    uint64_t first_id = 0;
    size_t count = records ? recorder_snapshot(recorder, records, &first_id) : 0;
    const process_info_t *own = peer_info(context, context->job.rank);
    timebase_t base = timebase_of(recorder);
    buffer_print(
        out, "{\"format\": \"tutti-dump\", \"version\": \"" DUMP_VERSION "\", \"tutti\": \"%s\"",
        tutti_version());
    buffer_json(out, ",\n\"job_id\": ", context->job_id);
    buffer_print(out, ", \"context\": \"%016" PRIx64 "\", \"rank\": %d, \"size\": %d", context->id,
                 context->job.rank, context->job.size);
    buffer_json(out, ", \"host\": ", own->host_name);
    buffer_print(out, ", \"pid\": %d, \"time_ns\": %" PRId64, own->pid, base.now_ns);
    buffer_json(out, ",\n\"reason\": ", reason);
    buffer_json(out, ", \"error\": ", error);
    buffer_print(out, ",\n\"pg_config\": {");
    bool first = true;
    FOR_EACH_TEAM (team, context)
        write_team(out, team->rank_map, team, &first);
    LIST_FOR_EACH (rank_map, &recorder->rank_maps, rank_map_t, link)
        if (rank_map->last_record > first_id)
            write_team(out, rank_map, NULL, &first);
    buffer_print(out, "},\n\"entries\": [");
    for (size_t i = 0; i < count; i++) {
        buffer_print(out, i ? ",\n" : "\n");
        write_entry(out, context, &records[i], first_id + i, &base);
    }
    buffer_print(out, "\n]}\n");
    out->failed |= !records;
    free(records);
}

void dump_job_file_name(const context_t *context, char *name, size_t capacity)
{
    text_format(name, capacity, "tutti-%.64s-%08" PRIx32, context->job_id,
                (uint32_t)(context->id >> 32));
    for (; *name; name++)
        if (!isalnum((unsigned char)*name) && *name != '-')
            *name = '_';
}

/* Another user could have made a folder of that name first. */
static int make_private_folder(char *folder, size_t capacity)
{
    const char *temporary = getenv("TMPDIR");
    text_format(folder, capacity, "%s/tutti-%u", temporary && *temporary ? temporary : "/tmp",
                geteuid());
    struct stat found;
    if ((mkdir(folder, 0700) != 0 && errno != EEXIST) || lstat(folder, &found) != 0)
        return errno;
    return S_ISDIR(found.st_mode) && found.st_uid == geteuid() && !(found.st_mode & 077) ? 0
                                                                                         : EACCES;
}

static int choose_path(const context_t *context, char *path, size_t capacity)
{
    char job[128];
    dump_job_file_name(context, job, sizeof(job));
    const char *folder = setting_text(&context->settings, SETTING_DUMP_DIR);
    *path = '\0';
    if (*folder && *folder != '/' && getcwd(path, capacity))
        text_append(path, capacity, "/");
    text_append(path, capacity, "%s", folder);
    if (!*path) {
        int error = make_private_folder(path, capacity);
        if (error)
            return error;
        text_append(path, capacity, "/%s", job);
    }
    if (strlen(path) + sizeof(job) >= capacity)
        return ENAMETOOLONG;
    int error = make_folders(path, 0777);
    text_append(path, capacity, "/%s-rank%d.json", job, context->job.rank);
    return error;
}

int dump_write(context_t *context, const char *path, const char *reason, const char *error)
{
    ASSERT(lock_is_held(&context->watch));
    int problem = path ? 0 : choose_path(context, context->dump_path, sizeof(context->dump_path));
    buffer_t out = {0};
    compose(&out, context, reason, error);
    if (!problem)
        problem = buffer_replace_file(&out, path ? path : context->dump_path);
    buffer_free(&out);
    if (problem && !path)
        log_line(&context->settings.logger, TUTTI_LOG_WARN,
                 "cannot write the dump %s: %s; see TUTTI_DUMP_DIR", context->dump_path,
                 text_errno(problem));
    return problem;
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
