#include "core/context/settings.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "coll/reduction.h"
#include "utils/buffer.h"
#include "utils/text.h"

#define PREFIX "TUTTI_"
#define MAX_SETTINGS_BYTES MIB
#define MAX_RULES_BYTES (64 * KIB)
#define FORMAT_MARK "# tutti-settings "
enum { FORMAT_VERSION = 1 };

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
                         PREFIX "%s (from %s) has %zu bytes, and is limited to %d; set " PREFIX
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
                : error_set(TUTTI_ERR_CONFIG, PREFIX "%s=%.200s (from %s): expected %s", info->name,
                            text, origin, expected);
}

tutti_status_t settings_set(settings_t *settings, setting_t setting, const char *text,
                            const char *origin)
{
    value_t value = {strdup(*text ? text : setting_infos[setting].fallback), strdup(origin), 0};
    double number = 0;
    tutti_status_t status = value.text && value.origin ? TUTTI_OK : error_no_memory();
    if (status == TUTTI_OK && *value.text)
        status = setting_parse(setting, value.text, origin, &number);
    value.number = number;
    value_t unwanted = status == TUTTI_OK ? settings->values[setting] : value;
    if (status == TUTTI_OK)
        settings->values[setting] = value;
    free(unwanted.text);
    free(unwanted.origin);
    settings->logger.level = settings->values[SETTING_LOG_LEVEL].text
                                 ? (tutti_log_level_t)setting_int(settings, SETTING_LOG_LEVEL)
                                 : TUTTI_LOG_WARN;
    return status;
}

static const char *skip_space(const char *text)
{
    while (text_is_space(*text))
        text++;
    return text;
}

/* Whether the value begins with a quote that is not closed at its end, or before a comment. */
static bool has_stray_quote(const char *value)
{
    value = skip_space(value);
    if (*value != '"' && *value != '\'')
        return false;
    const char *end = strchr(value + 1, *value);
    const char *rest = end ? skip_space(end + 1) : NULL;
    return !rest || (*rest && *rest != '#');
}

/* Quotes get into the environment from files that no shell reads, such as Docker's --env-file. */
static bool keeps_wrapping(const setting_info_t *info, const char *value)
{
    return info->wrapping == WRAPPING_KEPT ||
           (info->wrapping == WRAPPING_OF_PATH &&
            (has_stray_quote(value) || access(value, F_OK) == 0));
}

/* Takes off quotes, and in a file a comment behind the value. NULL if a quote is left open. */
static char *unwrap(char *value, bool comments)
{
    if (has_stray_quote(value))
        return NULL;
    value = text_trim(value);
    if (*value == '"' || *value == '\'') {
        *strchrnul(value + 1, *value) = '\0';
        return value + 1;
    }
    for (char *at = value; comments && *at; at++)
        if (*at == '#' && at > value && text_is_space(at[-1]))
            *at-- = '\0';
    return text_trim(value);
}

static const char *nearest_name(const char *name)
{
    int nearest = 0;
    for (int setting = 1; setting < SETTING_COUNT; setting++)
        if (text_distance(name, setting_infos[setting].name) <
            text_distance(name, setting_infos[nearest].name))
            nearest = setting;
    return setting_infos[nearest].name;
}

static tutti_status_t add_rules(settings_t *settings, const char *rules, const char *origin)
{
    const value_t *before = &settings->values[SETTING_TUNE];
    char first[512];
    const char *up_to = strstr(before->origin, " and on");
    text_format(first, sizeof(first), "%.*s and on",
                up_to ? (int)(up_to - before->origin) : (int)strlen(before->origin),
                before->origin);
    buffer_t all = {0};
    buffer_print(&all, "%s%s%s", before->text, *before->text ? "; " : "", rules);
    tutti_status_t status =
        all.failed ? error_no_memory()
        : all.bytes > MAX_RULES_BYTES
            ? error_set(TUTTI_ERR_CONFIG, "%s: the rules are limited to 64 KiB", origin)
            : settings_set(settings, SETTING_TUNE, all.data, *before->text ? first : origin);
    buffer_free(&all);
    return status;
}

/* A line that cannot be read is quoted in the error, unless it may hold a secret. */
static const char *quotable(const char *line)
{
    for (int setting = 0; setting < SETTING_COUNT; setting++)
        for (const char *at = line; setting_infos[setting].is_secret && *at; at++)
            if (text_begins_any_case(at, setting_infos[setting].name))
                return "(secret)";
    return line;
}

/* One NAME=value. With `only_file`, the first pass that looks for the settings file, all else
 * waits. */
static tutti_status_t assign(settings_t *settings, char *line, const char *origin, bool from_lines,
                             bool only_file)
{
    char *equals = strchr(line, '=');
    if (!equals)
        return only_file ? TUTTI_OK
                         : error_set(TUTTI_ERR_CONFIG, "%s: expected NAME=value, not \"%.80s\"",
                                     origin, quotable(line));
    bool adds = from_lines && equals > line && equals[-1] == '+';
    equals[-adds] = '\0';
    const char *name = text_trim(line);
    if (text_begins_any_case(name, PREFIX))
        name += strlen(PREFIX);
    int setting = 0;
    while (setting < SETTING_COUNT && !text_equals_any_case(name, setting_infos[setting].name))
        setting++;
    bool known = setting < SETTING_COUNT;
    if (only_file && setting != SETTING_CONFIG_FILE)
        return TUTTI_OK;
    if (!known) {
        log_line(&settings->logger, TUTTI_LOG_WARN,
                 PREFIX "%.80s (from %s) is not a setting; the nearest is " PREFIX "%s",
                 strstr(name, TICKET_PREFIX) ? "(secret)" : name, origin, nearest_name(name));
        return TUTTI_OK;
    }
    const char *value = !from_lines && keeps_wrapping(&setting_infos[setting], equals + 1)
                            ? equals + 1
                            : unwrap(equals + 1, from_lines);
    if (!value)
        return error_set(TUTTI_ERR_CONFIG,
                         PREFIX "%s (from %s): the quotes do not enclose the value",
                         setting_infos[setting].name, origin);
    if (!setting_infos[setting].is_secret &&
        strncmp(value, TICKET_PREFIX, strlen(TICKET_PREFIX)) == 0)
        return error_set(TUTTI_ERR_CONFIG,
                         PREFIX "%s (from %s) holds a ticket, which belongs in " PREFIX "TICKET",
                         setting_infos[setting].name, origin);
    if (adds && setting != SETTING_TUNE)
        return error_set(TUTTI_ERR_CONFIG, "%s: only " PREFIX "TUNE takes +=", origin);
    return adds ? add_rules(settings, value, origin)
                : settings_set(settings, (setting_t)setting, value, origin);
}

static tutti_status_t read_lines(settings_t *settings, const char *text, const char *source,
                                 bool only_file)
{
    if (strnlen(text, MAX_SETTINGS_BYTES + 1) > MAX_SETTINGS_BYTES)
        return error_set(TUTTI_ERR_CONFIG, "%s: settings are limited to 1 MiB", source);
    char *copy = strdup(strncmp(text, "\xef\xbb\xbf", 3) == 0 ? text + 3 : text);
    tutti_status_t status = copy ? TUTTI_OK : error_no_memory();
    char *rest = copy;
    for (int number = 1; status == TUTTI_OK && *rest; number++) {
        char *line = rest;
        char *end = line + strcspn(line, "\r\n");
        rest = end + (*end != '\0') + (end[0] == '\r' && end[1] == '\n');
        *end = '\0';
        line = text_trim(line);
        if (strncmp(line, "export", 6) == 0 && text_is_space(line[6]))
            line += 7;
        char origin[512];
        text_format(origin, sizeof(origin), "%s, line %d", source, number);
        if (strncmp(line, FORMAT_MARK, strlen(FORMAT_MARK)) == 0 &&
            strtol(line + strlen(FORMAT_MARK), NULL, 10) > FORMAT_VERSION)
            status = error_set(TUTTI_ERR_CONFIG,
                               "%s: the format is newer than version %d, which this Tutti reads",
                               origin, FORMAT_VERSION);
        else if (*line && *line != '#')
            status = assign(settings, line, origin, true, only_file);
    }
    free(copy);
    return status;
}

static tutti_status_t read_options_and_environment(settings_t *settings, const char *given,
                                                   bool only_file)
{
    tutti_status_t status =
        given ? read_lines(settings, given, "tutti_options_t.settings", only_file) : TUTTI_OK;
    for (char **variable = environ; status == TUTTI_OK && variable && *variable; variable++) {
        if (strncmp(*variable, PREFIX, strlen(PREFIX)) != 0)
            continue;
        char *copy = strdup(*variable);
        status =
            copy ? assign(settings, copy, "the environment", false, only_file) : error_no_memory();
        free(copy);
    }
    return status;
}

static tutti_status_t read_file(settings_t *settings)
{
    const value_t *file = &settings->values[SETTING_CONFIG_FILE];
    char path[400];
    text_format(path, sizeof(path), "%s", file->text); /* the file may set the setting again */
    buffer_t text = {0};
    int error = buffer_read_file(&text, file->text, MAX_SETTINGS_BYTES);
    tutti_status_t status;
    if (error)
        status =
            error_set(TUTTI_ERR_CONFIG, PREFIX "CONFIG_FILE=%s (from %s): %s", path, file->origin,
                      error == EFBIG ? "settings are limited to 1 MiB" : text_errno(error));
    else if (strlen(text.data) != text.bytes)
        status = error_set(TUTTI_ERR_CONFIG,
                           "%s holds zero bytes; if it is UTF-16 text, save it as UTF-8", path);
    else
        status = read_lines(settings, text.data, path, false);
    buffer_free(&text);
    return status;
}

tutti_status_t settings_load(settings_t *settings, const tutti_options_t *options)
{
    static const tutti_options_t none;
    options = options ? options : &none;
    const char *given = options->settings;
    *settings =
        (settings_t){.logger = {.rank = -1, .sink = options->on_log, .sink_arg = options->arg}};
    tutti_status_t status = TUTTI_OK;
    for (int setting = 0; status == TUTTI_OK && setting < SETTING_COUNT; setting++)
        status = settings_set(settings, (setting_t)setting, "", "default");
    if (status == TUTTI_OK && options->defaults)
        status = read_lines(settings, options->defaults, "tutti_options_t.defaults", false);
    if (status == TUTTI_OK)
        status = read_options_and_environment(settings, given, true);
    if (status == TUTTI_OK && *setting_text(settings, SETTING_CONFIG_FILE))
        status = read_file(settings);
    return status == TUTTI_OK ? read_options_and_environment(settings, given, false) : status;
}

void settings_free(settings_t *settings)
{
    for (int setting = 0; setting < SETTING_COUNT; setting++) {
        free(settings->values[setting].text);
        free(settings->values[setting].origin);
    }
    *settings = (settings_t){0};
}
