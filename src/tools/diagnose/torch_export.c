#include "tools/diagnose/torch_export.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "coll/traits.h"
#include "utils/types.h"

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

/* Teams may share a name, and groups may not. */
static void put_group_name(buffer_t *out, const dumped_team_t *team)
{
    char name[TUTTI_MAX_LABEL_BYTES + sizeof("-123456")];
    text_abridge(name, TUTTI_MAX_LABEL_BYTES + 1, team->name);
    text_append(name, sizeof(name), "-%.6s", team->id);
    put_text(out, name);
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

static void put_groups(buffer_t *out, const job_t *job, const dump_t *dump)
{
    put_text(out, "pg_config");
    put(out, DICT);
    for (const dumped_team_t *team = dump->teams; team < dump->teams + dump->team_count; team++) {
        buffer_t ranks = {0};
        for (int i = 0; i < team->size; i++)
            buffer_print(&ranks, "%s%d", i ? ", " : "[", team->ranks[i]);
        buffer_print(&ranks, team->size ? "]" : "[]");
        put_group_name(out, team);
        put(out, DICT);
        put_text(out, "name");
        put_group_name(out, team);
        put_text_field(out, "desc", description_of(job, team));
        put_text_field(out, "ranks", ranks.failed ? "" : ranks.data);
        put(out, END_DICT);
        out->failed |= ranks.failed;
        buffer_free(&ranks);
    }
    put(out, END_DICT);
}

static void put_tensor(buffer_t *out, const char *side, int64_t bytes, int type)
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
    put_text(out, torch_types[type]);
    put(out, END_LIST);
}

static int rank_in(const dumped_team_t *team, int world_rank)
{
    for (int rank = 0; rank < team->size; rank++)
        if (team->ranks[rank] == world_rank)
            return rank;
    return -1;
}

static void put_call(buffer_t *out, const entry_t *entry, int collective)
{
    char name[128];
    bool message = collective_traits[collective].point_to_point;
    if (message)
        text_format(name, sizeof(name), "nccl:%s %d%s%d", torch_calls[collective].name,
                    rank_in(entry->team, entry->dump->rank), collective == TUTTI_SEND ? "->" : "<-",
                    rank_in(entry->team, entry->peer));
    else
        text_format(name, sizeof(name), "nccl:%s tutti", torch_calls[collective].name);
    put_text_field(out, "profiling_name", name);
    /* Only a reduction's ranks must agree on the type. */
    int type = TYPE_COUNT - 1;
    while (type > 0 && strcmp(type_infos[type].name, entry->type) != 0)
        type--;
    type = collective_traits[collective].reduces ? type : TUTTI_UINT8;
    int64_t larger = entry->src_bytes > entry->dst_bytes ? entry->src_bytes : entry->dst_bytes;
    put_tensor(out, "input", torch_calls[collective].shaped * (message ? larger : entry->src_bytes),
               type);
    put_tensor(out, "output",
               torch_calls[collective].shaped * (message ? larger : entry->dst_bytes), type);
}

static void put_entries(buffer_t *out, const job_t *job, const dump_t *dump)
{
    int64_t *messages = must_allocate(dump->team_count, sizeof(int64_t));
    put_text(out, "entries");
    put(out, LIST);
    for (const entry_t *entry = dump->entries; entry < dump->entries + dump->entry_count; entry++) {
        int collective = collective_by_name(entry->collective);
        if (!entry->sequence && entry->peer < 0)
            continue; /* it has no way to say "from any rank" */
        put(out, DICT);
        put_number_field(out, "record_id", entry->id);
        put_text(out, "process_group");
        put(out, TUPLE);
        put_group_name(out, entry->team);
        put_text(out, description_of(job, entry->team));
        put(out, END_TUPLE);
        put_number_field(out, "collective_seq_id", entry->sequence);
        put_number_field(out, "p2p_seq_id",
                         messages[entry->team - dump->teams] += !entry->sequence);
        put_text(out, "is_p2p");
        put(out, entry->sequence ? "\x89" : "\x88");
        put_call(out, entry, collective < 0 ? TUTTI_BARRIER : collective);
        put_frames(out, entry->stack);
        put_number_field(out, "time_created_ns", entry->posted_ns);
        put_text_field(out, "state",
                       strcmp(entry->state, "posted") == 0 || strcmp(entry->state, "enqueued") == 0
                           ? "scheduled"
                       : strcmp(entry->state, "completed") == 0 ? "completed"
                                                                : "started");
        put(out, END_DICT);
    }
    put(out, END_LIST);
    free(messages);
}

void torch_export(const job_t *job, const char *folder)
{
    int error = make_folders(folder, 0777);
    for (int rank = 0; rank < job->size && !error; rank++) {
        if (!job->dumps[rank])
            continue;
        buffer_t out = {0};
        char path[PATH_MAX];
        put(&out, "\x80\x02" DICT);
        put_text_field(&out, "version", "2.10");
        put_groups(&out, job, job->dumps[rank]);
        put_entries(&out, job, job->dumps[rank]);
        put(&out, END_DICT ".");
        text_format(path, sizeof(path), "%s/trace_%d", folder, rank);
        error = buffer_replace_file(&out, path);
        buffer_free(&out);
    }
    if (error)
        fatal("cannot write to %s: %s", folder, text_errno(error));
}
