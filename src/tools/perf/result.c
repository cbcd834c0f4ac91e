#include "tools/perf/result.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>
#include <sys/utsname.h>
#include <time.h>
#include <unistd.h>

#include "coll/reduction.h"
#include "coll/traits.h"
#include "tools/perf/numerics.h"
#include "utils/types.h"

static void add_machine(buffer_t *out, const tutti_team_t *team)
{
    buffer_t about = {0};
    struct utsname system;
    char processor[128] = "";
    const char *model = buffer_read_file(&about, "/proc/cpuinfo", 16 * MIB) == 0
                            ? strstr(about.data, "model name")
                            : NULL;
    if (model && (model = strstr(model, ": ")) != NULL)
        text_format(processor, sizeof(processor), "%.*s", (int)strcspn(model + 2, "\n"), model + 2);
    buffer_free(&about);
    if (uname(&system) != 0)
        system = (struct utsname){.nodename = "unnamed", .release = "unknown"};
    buffer_json(out, ",\n \"machine\": {\"host\": ", system.nodename);
    buffer_json(out, ", \"processor\": ", processor);
    buffer_json(out, ", \"kernel\": ", system.release);
    buffer_json(out, ", \"reductions\": ", tutti_inspect_reductions());
    buffer_print(out, ", \"cores\": %ld, \"hosts\": %d}", sysconf(_SC_NPROCESSORS_ONLN),
                 count_hosts(team));
    buffer_json(out, ",\n \"versions\": {\"tutti\": ", tutti_version());
    buffer_json(out, ", \"ucx\": ", BUILD_UCX);
    buffer_json(out, ", \"hwloc\": ", BUILD_HWLOC);
    buffer_json(out, ", \"cuda\": ", BUILD_CUDA);
    buffer_json(out, ", \"compiler\": ", __VERSION__);
}

static void add_pair(buffer_t *out, const char *name, const char *value)
{
    buffer_json(out, out->data && out->data[out->bytes - 1] != '{' ? ", " : "", name);
    buffer_json(out, ": ", value);
}

/* Leaves out the settings that identify a job or a rank: they differ in every run, and two of them
 * are secrets. */
static void add_setting(const tutti_setting_report_t *setting, void *out)
{
    char name[64];
    text_format(name, sizeof(name), " %s ", setting->name);
    if (strstr(" RANK SIZE ROOT JOB_ID JOB_KEY TICKET HOST_ID ", name))
        return;
    text_format(name, sizeof(name), "TUTTI_%s", setting->name);
    add_pair(out, name, setting->value);
}

static void add_settings(buffer_t *out)
{
    buffer_print(out, "},\n \"settings\": {");
    must(tutti_inspect_settings(add_setting, out));
    for (char **variable = environ; *variable; variable++) {
        char name[128];
        text_format(name, sizeof(name), "%.*s", (int)strcspn(*variable, "="), *variable);
        if (strncmp(name, "UCX_", 4) == 0 && strchr(*variable, '='))
            add_pair(out, name, strchr(*variable, '=') + 1);
    }
}

/* JSON has no infinity. */
static void add_error(buffer_t *out, const char *name, double error)
{
    if (isfinite(error))
        buffer_print(out, ", \"%s\": %.4e", name, error);
    else
        buffer_print(out, ", \"%s\": null", name);
}

void result_print(const trial_t *trial, const char *collective, const char *memory,
                  const network_view_t *network, const point_t *points, size_t count)
{
    buffer_t out = {0};
    size_t wrong = 0;
    buffer_print(&out,
                 "{\"format\": \"tutti-perf\", \"version\": \"1.2\", \"time\": %lld, "
                 "\"collective\": \"%s\", \"ranks\": %d,\n"
                 " \"memory\": \"%s\", \"type\": \"%s\", \"op\": \"%s\", \"root\": %d, "
                 "\"in_place\": %s, \"reproducible\": %s",
                 (long long)time(NULL), collective, tutti_size(trial->team), memory,
                 type_infos[trial->type].name,
                 collective_traits[trial->collective].reduces ? op_name(trial->op) : "none",
                 trial->root, trial->in_place ? "true" : "false",
                 trial->flags & REPRODUCIBLE_FLAGS ? "true" : "false");
    buffer_json(&out, ",\n \"order\": ", order_name(trial_order(trial)));
    buffer_json(&out, ", \"compression\": ", compression_name(trial->compression));
    network_print_transport(&out, network, true);
    network_print_link(&out, network, true);
    add_machine(&out, trial->team);
    add_settings(&out);
    buffer_print(&out, "},\n \"results\": [");
    for (const point_t *point = points; point < points + count; point++) {
        const outcome_t *outcome = &point->outcome;
        double algbw = (double)outcome->bytes / outcome->median / 1e9;
        wrong += outcome->wrong;
        buffer_print(
            &out,
            "%s\n  {\"bytes\": %zu, \"count\": %zu, \"time_us\": %.4f, \"fastest_us\": %.4f, "
            "\"slowest_us\": %.4f, \"p99_us\": %.4f, \"algbw\": %.4f, \"busbw\": %.4f, \"wrong\": "
            "%zu",
            point == points ? "" : ",", outcome->bytes, outcome->count, outcome->median * 1e6,
            point->fastest * 1e6, point->slowest * 1e6, outcome->slow * 1e6, algbw,
            algbw * trial_bus_factor(trial), outcome->wrong);
        buffer_print(&out, ", \"copied_bytes\": %" PRIu64 ", \"read_bytes\": %" PRIu64,
                     outcome->traffic.copied, outcome->traffic.read);
        if (trial_compresses(trial)) {
            buffer_json(&out, ", \"compression\": ", outcome_format(trial, outcome));
            add_error(&out, "rms_error", outcome->accuracy.rms);
            add_error(&out, "max_error", outcome->accuracy.largest);
        }
        buffer_json(&out, ", \"algorithm\": ", outcome->algorithm);
        buffer_print(&out, "}");
    }
    buffer_print(&out, "\n], \"wrong\": %zu}\n", wrong);
    print_buffer(&out);
}
