/* What settings there are, and how the value of each is parsed. */
#include <math.h>
#include <string.h>

#include "coll/reduction.h"
#include "core/context/settings.h"
#include "utils/text.h"

const setting_info_t setting_infos[SETTING_COUNT] = {
    [SETTING_RANK] = {"RANK", VALUE_NUMBER, "",
                      "This process's rank in the job, from 0. If neither it nor the size is set, "
                      "both come from the launcher.",
                      .most = MAX_RANKS - 1},
    [SETTING_SIZE] = {"SIZE", VALUE_NUMBER, "",
                      "The number of ranks in the job. With 1 the process is a job by itself, "
                      "under any launcher.",
                      .least = 1, .most = MAX_RANKS},
    [SETTING_ROOT] = {"ROOT", VALUE_TEXT, "",
                      .help = "`host:port` or `[IPv6]:port` where rank 0 waits for the others."},
    [SETTING_JOB_ID] = {"JOB_ID", VALUE_TEXT, "",
                        .help = "The job's name in dumps and event logs, of up to 1,024 bytes. The "
                                "default is the scheduler's job id, or else a random one.",
                        .most = TUTTI_MAX_JOB_ID_BYTES, .wrapping = WRAPPING_KEPT},
    [SETTING_JOB_KEY] = {"JOB_KEY", VALUE_TEXT, "",
                         .help = "A secret that a rank must prove it knows in order to join.",
                         .is_secret = true, .wrapping = WRAPPING_KEPT},
    [SETTING_TICKET] = {"TICKET", VALUE_TEXT, "",
                        .help = "A secret from `tutti_ticket_create`, with which to join a running "
                                "job or meet for a new one. It wins over `ROOT` and launchers.",
                        .is_secret = true},
    [SETTING_TEAM_LIBS] = {"TEAM_LIBS", VALUE_TEXT, "",
                           .help = "The team libraries to use, such as `shm,ucx`, or `^shm` for "
                                   "all but that one. The default is all."},
    [SETTING_TUNE] = {"TUNE", VALUE_TEXT, "",
                      .help = "Rules that change the scores of algorithms, such as "
                              "`allreduce:4k-1m:ucx/ring=100; broadcast:shm=0`."},
    [SETTING_TIMEOUT] = {"TIMEOUT", VALUE_SECONDS, "600s",
                         .help = "How long a call or start-up may take, or `never`."},
    [SETTING_REPRODUCIBLE] =
        {"REPRODUCIBLE", VALUE_ORDER, "n",
         .help = "The order of reductions that have no flag of their own: `n` for the fastest, `y` "
                 "for rank order, or `tree` for a balanced tree over the ranks."},
    [SETTING_COMPRESSION] = {"COMPRESSION", VALUE_CHOICE, "none",
                             "The lossy format in which large sums and averages of floats travel "
                             "between hosts: `none`, `bfloat16`, `int8` or `mxfp8`.",
                             .choices = "none or bfloat16 or int8 or mxfp8"},
    [SETTING_PROGRESS] = {"PROGRESS", VALUE_CHOICE, "caller",
                          "Who advances non-blocking calls: the `caller`, when it tests, waits or "
                          "blocks; a `thread` as well; or a thread on `standby`, which steps in "
                          "after a millisecond without a test or wait.",
                          .choices = "caller or thread or standby"},
    [SETTING_HOST_ID] = {"HOST_ID", VALUE_TEXT, "",
                         .help =
                             "Ranks whose values differ share no memory, as if on different hosts.",
                         .wrapping = WRAPPING_KEPT},
    [SETTING_HOST_COPY] =
        {"HOST_COPY", VALUE_CHOICE, "auto",
         "How this rank's large data reaches the others of its host: `auto` (by timing), "
         "through shared memory with `cached` or `streaming` stores, or in a `single` copy by the "
         "kernel.",
         .choices = "auto or cached or streaming or single"},
    [SETTING_GPU_ID] = {"GPU_ID", VALUE_TEXT, "",
                        .help = "Ranks whose values differ act as if each had a GPU of its own, "
                                "with NVLink to the others. For threads on one GPU, in tests.",
                        .wrapping = WRAPPING_KEPT},
    [SETTING_NET_DEVICES] =
        {"NET_DEVICES", VALUE_TEXT, "",
         .help = "Interfaces and RDMA ports to use, such as `eth1,mlx5_0:1`. If unset, the "
                 "interfaces that are found to reach the peers, and the RDMA ports that are up."},
    [SETTING_PORT_RANGE] =
        {"PORT_RANGE", VALUE_TEXT, "",
         .help = "The TCP ports that ranks may listen on, such as `7701-7800`: "
                 "two for each rank of a host, and one more if it makes tickets. If unset, any."},
    [SETTING_NET_LINK] = {"NET_LINK", VALUE_TEXT, "",
                          .help = "Figures of the network for the cost model, such as `latency=2us "
                                  "bandwidth=50G`. If unset, what UCX and the devices report."},
    [SETTING_CUDA_STREAM_PRIORITY] =
        {"CUDA_STREAM_PRIORITY", VALUE_CHOICE, "high",
         "The priority of Tutti's own CUDA streams: `high` or `normal`.",
         .choices = "normal or high"},
    [SETTING_CUDA_DIRECT] = {"CUDA_DIRECT", VALUE_CHOICE, "auto",
                             "When a UCX with CUDA support gets CUDA memory directly: `auto` (with "
                             "GPUDirect RDMA), `always` or `never`.",
                             .choices = "auto or always or never"},
    [SETTING_CUDA_CONNECT] =
        {"CUDA_CONNECT", VALUE_CHOICE, "eager",
         "When a team sets up its GPU buffers and its NCCL communicator: `eager`, at its first "
         "CUDA collective, or `lazy`, at the first call that needs each.",
         .choices = "eager or lazy"},
    [SETTING_NCCL_LIBRARY] = {"NCCL_LIBRARY", VALUE_TEXT, "",
                              .help = "The NCCL library file that Tutti is to use. The default is "
                                      "the program's own NCCL, or else the system's.",
                              .wrapping = WRAPPING_OF_PATH},
    [SETTING_LOG_LEVEL] = {"LOG_LEVEL", VALUE_CHOICE, "warn",
                           "What goes to standard error: `error`, `warn`, `info` or `debug`.",
                           .choices = "error or warn or info or debug"},
    [SETTING_EVENT_LOG] =
        {"EVENT_LOG", VALUE_TEXT, "",
         .help = "A file, `stderr` or `syslog` that gets a line of JSON for each notable event.",
         .wrapping = WRAPPING_OF_PATH},
    [SETTING_RECORDER_SIZE] = {"RECORDER_SIZE", VALUE_NUMBER, "2000",
                               "How many of a rank's last calls the flight recorder keeps for "
                               "dumps. 0 turns it off, and with it the dumps on failure.",
                               .most = 1000000},
    [SETTING_DUMP_DIR] =
        {"DUMP_DIR", VALUE_TEXT, "",
         .help = "Where dumps go. If unset, a folder of the user's own under `$TMPDIR` or `/tmp`.",
         .wrapping = WRAPPING_OF_PATH},
    [SETTING_TRACE_DIR] = {"TRACE_DIR", VALUE_TEXT, "",
                           .help = "A folder that gets a timeline of all calls, for Perfetto.",
                           .wrapping = WRAPPING_OF_PATH},
    [SETTING_CONFIG_FILE] = {"CONFIG_FILE", VALUE_TEXT, "", .help = "A file of `NAME=value` lines.",
                             .wrapping = WRAPPING_OF_PATH},
    [SETTING_PLUGIN_PATH] =
        {"PLUGIN_PATH", VALUE_TEXT, "",
         .help = "Folders, separated by colons, with more team libraries named `tutti_NAME.so`.",
         .wrapping = WRAPPING_OF_PATH},
};

static bool parse_choice(const char *text, const char *choices, int *index)
{
    if (text_equals_any_case(text, "warning"))
        text = "warn";
    for (*index = 0;; ++*index) {
        size_t length = strcspn(choices, " ");
        if (strlen(text) == length && text_begins_any_case(choices, text))
            return true;
        if (!choices[length])
            return false;
        choices += length + strlen(" or ");
    }
}

static bool parse_ports(const char *text, port_range_t *ports)
{
    char first[16];
    size_t length = strcspn(text, "-:");
    text_format(first, sizeof(first), "%.*s", (int)min_size(length, sizeof(first)), text);
    const char *last = text[length] ? text + length + 1 : text;
    return text_to_int(text_trim(first), 1, UINT16_MAX, &ports->first) &&
           text_to_int(last + strspn(last, " "), ports->first, UINT16_MAX, &ports->last);
}

port_range_t setting_ports(const settings_t *settings)
{
    port_range_t ports = {0};
    return parse_ports(setting_text(settings, SETTING_PORT_RANGE), &ports) ? ports
                                                                           : (port_range_t){0};
}

tutti_status_t setting_parse(setting_t setting, const char *text, const char *origin,
                             double *number)
{
    const setting_info_t *info = &setting_infos[setting];
    if (info->kind == VALUE_TEXT && info->most && strlen(text) > (size_t)info->most)
        return error_set(TUTTI_ERR_CONFIG,
                         SETTING_PREFIX
                         "%s (from %s) has %zu bytes, and is limited to %d; set " SETTING_PREFIX
                         "%s to a shorter one",
                         info->name, origin, strlen(text), info->most, info->name);
    char expected[96];
    bool good = true;
    int whole = 0;
    if (info->kind == VALUE_NUMBER) {
        good = text_to_int(text, info->least, info->most, &whole);
        size_t scaled = 0;
        if (!good && setting == SETTING_RECORDER_SIZE && !strchr(text, '.') &&
            text_to_bytes(text, &scaled) && (good = scaled <= (size_t)info->most))
            whole = (int)scaled;
        text_format(expected, sizeof(expected), "a whole number from %d to %d", info->least,
                    info->most);
    } else if (info->kind == VALUE_ORDER) {
        tutti_order_t order = TUTTI_ORDER_ANY;
        good = order_parse(text, &order);
        whole = (int)order;
        text_format(expected, sizeof(expected), "y or n, or tree");
    } else if (info->kind == VALUE_CHOICE) {
        good = parse_choice(text, info->choices, &whole);
        text_format(expected, sizeof(expected), "%s", info->choices);
    } else if (setting == SETTING_PORT_RANGE) {
        good = parse_ports(text, &(port_range_t){0});
        text_format(expected, sizeof(expected),
                    "the first and the last port, from 1 to 65535, such as 7701-7800");
    }
    *number = whole;
    if (info->kind == VALUE_SECONDS) {
        *number = INFINITY;
        good =
            text_equals_any_case(text, "never") || (text_to_seconds(text, number) && *number > 0);
        text_format(expected, sizeof(expected),
                    "a time above zero, such as 30s, 500ms or 1.5m, or never");
    }
    return good ? TUTTI_OK
                : error_set(TUTTI_ERR_CONFIG, SETTING_PREFIX "%s=%.200s (from %s): expected %s",
                            info->name, text, origin, expected);
}
