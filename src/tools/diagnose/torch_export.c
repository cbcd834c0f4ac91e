#include "tools/diagnose/torch_export.h"

#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "coll/traits.h"
#include "tools/diagnose/torch_scope.h"
#include "utils/types.h"

/* torchfrtrace reads a folder's own files before those of the folders in it. */
#define ODD_RANKS_FOLDER "minority"

/* The opcodes of pickle protocol 2 that are needed. Items follow a mark, and are closed together.
 */
#define DICT "}("
#define END_DICT "u"
#define LIST "]("
#define END_LIST "e"
#define TUPLE "("
#define END_TUPLE "t"

/* torchfrtrace knows only NCCL's calls, and wants their shapes to agree on all ranks. */
static const struct {
    const char *name;
    bool shaped;
} torch_calls[TUTTI_COLLECTIVE_COUNT] = {
    [TUTTI_BARRIER] = {"all_reduce_barrier", false},
    [TUTTI_BROADCAST] = {"broadcast", true},
    [TUTTI_ALLREDUCE] = {"all_reduce", true},
    [TUTTI_REDUCE] = {"reduce", true},
    [TUTTI_SCAN] = {"all_reduce", true},
    [TUTTI_EXSCAN] = {"all_reduce", true},
    [TUTTI_REDUCE_SCATTER] = {"_reduce_scatter_base", true},
    [TUTTI_ALLGATHER] = {"_all_gather_base", true},
    [TUTTI_ALLTOALL] = {"all_to_all", true},
    [TUTTI_GATHER] = {"gather", true},
    [TUTTI_SCATTER] = {"scatter", true},
    [TUTTI_REDUCE_SCATTERV] = {"reduce_scatter", false},
    [TUTTI_ALLGATHERV] = {"all_gather", false},
    [TUTTI_ALLTOALLV] = {"all_to_all", true},
    [TUTTI_GATHERV] = {"gather", false},
    [TUTTI_SCATTERV] = {"scatter", false},
    [TUTTI_SEND] = {"send", true},
    [TUTTI_RECV] = {"recv", true},
};

static const char *const torch_types[TYPE_COUNT] = {
    "Char",  "Byte",   "Short",         "UInt16",        "Int",  "UInt32",
    "Long",  "UInt64", "Float8_e4m3fn", "Float8_e5m2",   "Half", "BFloat16",
    "Float", "Double", "ComplexFloat",  "ComplexDouble", "Bool"};

static void put(buffer_t *out, const char *opcodes)
{
    buffer_add(out, opcodes, strlen(opcodes));
}

static void put_bytes_of(buffer_t *out, uint64_t value, int count)
{
    for (int i = 0; i < count; i++)
        buffer_add(out, &(char){(char)(value >> 8 * i)}, 1);
}

static void put_text(buffer_t *out, const char *text)
{
    put(out, "X");
    put_bytes_of(out, strlen(text), 4);
    put(out, text);
}

static void put_number(buffer_t *out, int64_t number)
{
    put(out, "\x8a\x08");
    put_bytes_of(out, (uint64_t)number, 8);
}

static void put_text_field(buffer_t *out, const char *key, const char *text)
{
    put_text(out, key);
    put_text(out, text);
}

static void put_number_field(buffer_t *out, const char *key, int64_t number)
{
    put_text(out, key);
    put_number(out, number);
}

/* The ranks whose records of a call the tool is to compare. For a message, `ranks` points at
 * `pair`, so a group is never copied. */
typedef struct {
    const dumped_team_t *team;
    char name[TUTTI_MAX_LABEL_BYTES + 64];
    int size;
    const int *ranks;
    int pair[2];
} group_t;

/* Teams may share a name, and groups may not. */
static void group_of_team(group_t *group, const dumped_team_t *team)
{
    *group = (group_t){team, .size = team->size, .ranks = team->ranks};
    text_abridge(group->name, TUTTI_MAX_LABEL_BYTES + 1, team->name);
    text_append(group->name, sizeof(group->name), "-%.6s", team->id);
}

/* The tool expects all of a group in each call, and would blame the ranks that have no part in a
 * message, or that a mismatch has overtaken. Returns whether the group is not the whole team. */
static bool group_of_call(group_t *group, const torch_scope_t *scope, const entry_t *entry)
{
    const team_scope_t *team = torch_scope_team(scope, entry->team);
    int own = entry->dump->rank;
    group_of_team(group, entry->team);
    if (!entry->sequence) {
        text_append(group->name, sizeof(group->name), "-from-%d-to-%d",
                    entry_is_send(entry) ? own : entry->peer,
                    entry_is_send(entry) ? entry->peer : own);
        group->pair[0] = min_int(own, entry->peer);
        group->pair[1] = max_int(own, entry->peer);
        group->size = own == entry->peer ? 1 : 2;
        group->ranks = group->pair;
        return true;
    }
    if (entry->sequence != team->mismatch || team->caller_count == group->size)
        return false;
    text_append(group->name, sizeof(group->name), "-at-%" PRId64, team->mismatch);
    group->size = team->caller_count;
    group->ranks = team->callers;
    return true;
}

/* The tool wants one description of a group, and some ranks may not have got to setting theirs. */
static const char *description_of(const job_t *job, const dumped_team_t *team)
{
    for (int i = 0; i < team->size; i++) {
        const dumped_team_t *theirs = dump_team(job->dumps[team->ranks[i]], team->id);
        if (theirs && *theirs->description)
            return theirs->description;
    }
    return "";
}

static void put_frames(buffer_t *out, const char *stack)
{
    put_text(out, "frames");
    put(out, LIST);
    for (size_t length; *stack; stack += length + (stack[length] != '\0')) {
        char line[1024];
        length = strcspn(stack, "\n");
        text_format(line, sizeof(line), "%.*s", (int)length, stack);
        char *function = strstr(line, ": ");
        char *number = function ? memrchr(line, ':', (size_t)(function - line)) : NULL;
        if (!number)
            continue;
        *number = '\0';
        put(out, DICT);
        put_text_field(out, "name", function + 2);
        put_text_field(out, "filename", line);
        put_number_field(out, "line", strtol(number + 1, NULL, 10));
        put(out, END_DICT);
    }
    put(out, END_LIST);
}

static void put_group(buffer_t *out, const job_t *job, const group_t *group)
{
    buffer_t ranks = {0};
    for (int i = 0; i < group->size; i++)
        buffer_print(&ranks, "%s%d", i ? ", " : "[", group->ranks[i]);
    buffer_print(&ranks, group->size ? "]" : "[]");
    put_text(out, group->name);
    put(out, DICT);
    put_text_field(out, "name", group->name);
    put_text_field(out, "desc", description_of(job, group->team));
    put_text_field(out, "ranks", ranks.failed ? "" : ranks.data);
    put(out, END_DICT);
    out->failed |= ranks.failed;
    buffer_free(&ranks);
}

/* A key that comes twice counts once. */
static void put_groups(buffer_t *out, const job_t *job, const torch_scope_t *scope,
                       const dump_t *dump)
{
    group_t group;
    put_text(out, "pg_config");
    put(out, DICT);
    for (const dumped_team_t *team = dump->teams; team < dump->teams + dump->team_count; team++) {
        group_of_team(&group, team);
        put_group(out, job, &group);
    }
    for (const entry_t *entry = dump->entries; entry < dump->entries + dump->entry_count; entry++)
        if (torch_scope_has(scope, entry) && group_of_call(&group, scope, entry))
            put_group(out, job, &group);
    put(out, END_DICT);
}

static void put_tensor(buffer_t *out, const char *side, int64_t bytes, int type, const char *dtype)
{
    char key[32];
    text_format(key, sizeof(key), "%s_sizes", side);
    put_text(out, key);
    put(out, LIST LIST);
    put_number(out, bytes / (int64_t)type_infos[type].size);
    put(out, END_LIST END_LIST);
    text_format(key, sizeof(key), "%s_dtypes", side);
    put_text(out, key);
    put(out, LIST);
    put_text(out, dtype);
    put(out, END_LIST);
}

static void put_call(buffer_t *out, const entry_t *entry, bool is_mismatch)
{
    char name[128];
    int collective = collective_by_name(entry->collective);
    collective = collective < 0 ? TUTTI_BARRIER : collective;
    bool message = collective_traits[collective].point_to_point;
    if (message) /* by their ranks in the pair */
        text_format(name, sizeof(name), "nccl:%s %d%s%d", torch_calls[collective].name,
                    entry->dump->rank > entry->peer, collective == TUTTI_SEND ? "->" : "<-",
                    entry->peer > entry->dump->rank);
    else
        text_format(name, sizeof(name), "nccl:%s tutti", torch_calls[collective].name);
    put_text_field(out, "profiling_name", name);
    /* Only a reduction's ranks must agree on the type. */
    int type = TYPE_COUNT - 1;
    while (type > 0 && strcmp(type_infos[type].name, entry->type) != 0)
        type--;
    type = collective_traits[collective].reduces ? type : TUTTI_UINT8;
    /* The tool has no field for an op or a root, but compares and prints any dtype. */
    char dtype[160];
    text_format(dtype, sizeof(dtype), "%s%s%s", torch_types[type], is_mismatch ? " in " : "",
                is_mismatch ? entry->call : "");
    int64_t larger = entry->src_bytes > entry->dst_bytes ? entry->src_bytes : entry->dst_bytes;
    put_tensor(out, "input", torch_calls[collective].shaped * (message ? larger : entry->src_bytes),
               type, dtype);
    put_tensor(out, "output",
               torch_calls[collective].shaped * (message ? larger : entry->dst_bytes), type, dtype);
}

static const char *state_of(const entry_t *entry)
{
    if (strcmp(entry->state, "posted") == 0 || strcmp(entry->state, "enqueued") == 0)
        return "scheduled";
    return entry_is_completed(entry) ? "completed" : "started";
}

/* The number of a message among those of its team, direction and peer that the export has. */
static int64_t number_message(const torch_scope_t *scope, const entry_t *entry)
{
    int64_t number = 1;
    for (const entry_t *other = entry->dump->entries; other < entry; other++)
        number += !other->sequence && other->team == entry->team && other->peer == entry->peer &&
                  torch_scope_has(scope, other) && entry_is_send(other) == entry_is_send(entry);
    return number;
}

static void put_entry(buffer_t *out, const job_t *job, const torch_scope_t *scope,
                      const entry_t *entry, int64_t id)
{
    group_t group;
    group_of_call(&group, scope, entry);
    bool is_mismatch =
        entry->sequence && entry->sequence == torch_scope_team(scope, entry->team)->mismatch;
    int64_t number = entry->sequence ? entry->sequence : number_message(scope, entry);
    put(out, DICT);
    put_number_field(out, "record_id", id);
    put_text(out, "process_group");
    put(out, TUPLE);
    put_text(out, group.name);
    put_text(out, description_of(job, entry->team));
    put(out, END_TUPLE);
    put_number_field(out, "collective_seq_id", number);
    put_number_field(out, "p2p_seq_id", entry->sequence ? 0 : number);
    put_text(out, "is_p2p");
    put(out, entry->sequence ? "\x89" : "\x88");
    put_call(out, entry, is_mismatch);
    put_frames(out, entry->stack);
    put_number_field(out, "time_created_ns", entry->posted_ns);
    put_text_field(out, "state", is_mismatch ? "started" : state_of(entry));
    put(out, END_DICT);
}

/* All ranks count their records from 0, or the tool would cut some off to align them. */
static void put_entries(buffer_t *out, const job_t *job, const torch_scope_t *scope,
                        const dump_t *dump)
{
    int64_t count = 0;
    put_text(out, "entries");
    put(out, LIST);
    for (const entry_t *entry = dump->entries; entry < dump->entries + dump->entry_count; entry++)
        if (torch_scope_has(scope, entry))
            put_entry(out, job, scope, entry, count++);
    put(out, END_LIST);
}

/* An earlier export may have put the rank's file in the other place. */
static int write_trace(const buffer_t *out, const char *folder, int rank, bool is_odd)
{
    char inner[PATH_MAX];
    char path[PATH_MAX];
    text_format(inner, sizeof(inner), "%s/" ODD_RANKS_FOLDER, folder);
    text_format(path, sizeof(path), "%s/trace_%d", is_odd ? folder : inner, rank);
    if (unlink(path) != 0 && errno != ENOENT && errno != ENOTDIR)
        return errno;
    int error = make_folders(is_odd ? inner : folder, 0777);
    text_format(path, sizeof(path), "%s/trace_%d", is_odd ? inner : folder, rank);
    return error ? error : buffer_replace_file(out, path);
}

void torch_export(const job_t *job, const char *folder)
{
    torch_scope_t scope = torch_scope_of(job);
    bool has_majority = false;
    for (int rank = 0; rank < job->size; rank++)
        has_majority |= job->dumps[rank] && !scope.is_odd[rank];
    int error = 0;
    for (int rank = 0; rank < job->size && !error; rank++) {
        if (!job->dumps[rank])
            continue;
        buffer_t out = {0};
        put(&out, "\x80\x02" DICT);
        put_text_field(&out, "version", "2.10");
        put_groups(&out, job, &scope, job->dumps[rank]);
        put_entries(&out, job, &scope, job->dumps[rank]);
        put(&out, END_DICT ".");
        error = write_trace(&out, folder, rank, has_majority && scope.is_odd[rank]);
        buffer_free(&out);
    }
    torch_scope_free(&scope);
    if (error)
        fatal("cannot write to %s: %s", folder, text_errno(error));
}
