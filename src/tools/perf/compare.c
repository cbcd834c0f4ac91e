/* tutti perf --compare. A difference counts only if every round of one result shows it against
 * every round of the other. */
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "tools/json.h"
#include "tools/perf/numerics.h"
#include "tools/perf/result.h"

enum { MAX_RESULT_BYTES = 4 << 20, MAX_ITEMS = 5000 };

/* A size is slower if it takes this much longer than it did. */
#define SLOWER 1.1
/* A size is a dip if it takes this much longer than a larger size. */
#define DIP 1.15
/* Reading the clock takes this long. */
#define RESOLUTION_US 0.05

typedef struct {
    double bytes, time, fastest, slowest;
    const char *algorithm;
} row_t;

typedef struct {
    buffer_t text;
    json_document_t document;
    row_t *rows;
    size_t count;
} saved_t;

typedef struct {
    buffer_t out;
    bool json;
    int findings;
} report_t;

static double real_of(const json_t *object, const char *key)
{
    const json_t *item = json_get(object, key);
    return item && item->is_number ? item->real : -1;
}

static const char *const sections[] = {"machine", "versions", "settings", "transport"};

static bool is_short(const char *path, const json_t *object, const char *key)
{
    return json_count(json_items(object, key)) <= MAX_ITEMS ||
           refuse("%s: \"%s\" has more than %d items", path, key, MAX_ITEMS);
}

static bool read_rows(saved_t *saved, const char *path, const json_t *item)
{
    saved->rows = must_allocate(json_count(item), sizeof(row_t));
    for (; item; item = item->next) {
        row_t row = {real_of(item, "bytes"), real_of(item, "time_us"), real_of(item, "fastest_us"),
                     real_of(item, "slowest_us"), json_text(item, "algorithm")};
        if (row.bytes < 0 ||
            !(row.fastest > 0 && row.fastest <= row.time && row.time <= row.slowest))
            return refuse("%s: result %zu lacks its size or its times", path, saved->count + 1);
        saved->rows[saved->count++] = row;
    }
    return true;
}

static bool read_saved(saved_t *saved, const char *path)
{
    int error = buffer_read_file(&saved->text, path, MAX_RESULT_BYTES);
    if (error)
        return refuse("cannot read %s, which may have 4 MiB at most: %s", path, text_errno(error));
    saved->document = json_parse(saved->text.data, saved->text.bytes);
    const json_t *root = saved->document.root;
    if (saved->document.problem || strcmp(json_text(root, "format"), "tutti-perf") != 0)
        return refuse("%s is not a result of `tutti perf --json`: %s", path,
                      saved->document.problem ? saved->document.problem : "its format is another");
    if (strtol(json_text(root, "version"), NULL, 10) != 1)
        return refuse("%s has another format than version 1; read it with the Tutti that wrote it",
                      path);
    for (size_t i = 0; i < COUNT_OF(sections); i++)
        if (!is_short(path, root, sections[i]))
            return false;
    return is_short(path, root, "results") && read_rows(saved, path, json_items(root, "results"));
}

PRINTF_LIKE(4, 5)
static void add(report_t *report, const char *kind, double bytes, const char *format, ...)
{
    char text[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof(text), format, arguments);
    va_end(arguments);
    for (char *at = text; !report->json && *at; at++)
        *at = (unsigned char)*at < ' ' ? '?' : *at;
    if (!report->json) {
        buffer_print(&report->out, "%-8s %s\n", kind, text);
        return;
    }
    buffer_print(&report->out, "%s\n  {\"kind\": \"%s\", \"bytes\": %.0f",
                 report->findings++ ? "," : "", kind, bytes);
    buffer_json(&report->out, ", \"text\": ", text);
    buffer_print(&report->out, "}");
}

static void compare_field(report_t *report, const json_t *old, const json_t *new, const char *key)
{
    char values[2][400];
    for (int i = 0; i < 2; i++) {
        const json_t *item = json_get(i ? new : old, key);
        if (item && item->is_number)
            text_format(values[i], sizeof(values[i]), "%.17g", item->real);
        else
            text_format(values[i], sizeof(values[i]), "\"%.390s\"", json_text(i ? new : old, key));
    }
    if (strcmp(values[0], values[1]) != 0 || strcmp(json_text(old, key), json_text(new, key)) != 0)
        add(report, "differs", 0, "%.100s was %s and is %s", key, values[0], values[1]);
}

/* Before version 1.2, `reproducible` told only of the option, and not of the setting. */
static const char *order_of(const json_t *result)
{
    if (json_get(result, "order"))
        return json_text(result, "order");
    int collective = collective_by_name(json_text(result, "collective"));
    const char *asked = json_number(result, "reproducible", 0)
                            ? "y"
                            : json_text(json_get(result, "settings"), "TUTTI_REPRODUCIBLE");
    return order_name(collective < 0 ? TUTTI_ORDER_ANY
                                     : order_of_setting(asked, (tutti_collective_t)collective));
}

static const char *compression_of(const json_t *result)
{
    return json_get(result, "compression") ? json_text(result, "compression") : "none";
}

static void compare_words(report_t *report, const char *key, const char *old, const char *new)
{
    if (strcmp(old, new) != 0)
        add(report, "differs", 0, "%s was \"%.390s\" and is \"%.390s\"", key, old, new);
}

static void compare_setups(report_t *report, const json_t *old, const json_t *new)
{
    static const char *const fields[] = {"collective", "ranks", "memory",  "type",
                                         "op",         "root",  "in_place"};
    for (size_t i = 0; i < COUNT_OF(fields); i++)
        compare_field(report, old, new, fields[i]);
    compare_words(report, "order", order_of(old), order_of(new));
    compare_words(report, "compression", compression_of(old), compression_of(new));
    for (size_t i = 0; i < COUNT_OF(sections); i++) {
        const json_t *before = json_get(old, sections[i]);
        const json_t *after = json_get(new, sections[i]);
        if (!before || !after) /* version 1.0 has no transport */
            continue;
        for (const json_t *item = json_items(old, sections[i]); item; item = item->next)
            compare_field(report, before, after, item->key);
        for (const json_t *item = json_items(new, sections[i]); item; item = item->next)
            if (!json_get(before, item->key))
                compare_field(report, before, after, item->key);
    }
}

static bool exceeds(const row_t *row, const row_t *other, double factor)
{
    return row->fastest > factor * other->slowest + RESOLUTION_US;
}

static void find_dips(report_t *report, const saved_t *saved)
{
    for (const row_t *row = saved->rows; row < saved->rows + saved->count; row++) {
        const row_t *larger = saved->rows;
        while (larger < saved->rows + saved->count &&
               !(larger->bytes > row->bytes && exceeds(row, larger, DIP)))
            larger++;
        if (larger < saved->rows + saved->count)
            add(report, "dip", row->bytes,
                "%.0f B takes %.2f us (%s), and %.0f B only %.2f us (%s)", row->bytes, row->time,
                row->algorithm, larger->bytes, larger->time, larger->algorithm);
    }
}

/* A result may have a size in several rows, or in none. */
static const row_t *slowest_of_size(const saved_t *saved, double bytes)
{
    const row_t *slowest = NULL;
    for (const row_t *row = saved->rows; row < saved->rows + saved->count; row++)
        if (row->bytes == bytes && (!slowest || row->slowest > slowest->slowest))
            slowest = row;
    return slowest;
}

static int compare(const saved_t *old, const saved_t *new, bool json)
{
    report_t report = {.json = json};
    buffer_print(&report.out, "%s", json ? "{\"findings\": [" : "");
    compare_setups(&report, old->document.root, new->document.root);
    int common = 0;
    int slower = 0;
    for (const row_t *row = new->rows; row < new->rows + new->count; row++) {
        const row_t *before = slowest_of_size(old, row->bytes);
        if (!before)
            continue;
        common++;
        slower += exceeds(row, before, SLOWER);
        if (exceeds(row, before, SLOWER))
            add(&report, "slower", row->bytes,
                "%.0f B took %.2f us (%s) and takes %.2f us (%s): %.2f times as long", row->bytes,
                before->time, before->algorithm, row->time, row->algorithm,
                row->time / before->time);
    }
    if (!common) {
        buffer_free(&report.out);
        refuse("the two results have no size in common");
        return EXIT_USAGE;
    }
    find_dips(&report, new);
    buffer_print(&report.out,
                 json ? "\n], \"slower\": %d, \"sizes\": %d}\n"
                      : "%d of %d sizes got slower beyond the noise.\n",
                 slower, common);
    print_buffer(&report.out);
    return slower ? EXIT_FAULT : EXIT_SUCCESS;
}

int results_compare(const char *old_path, const char *new_path, bool json)
{
    saved_t both[2] = {0};
    int status = read_saved(&both[0], old_path) && read_saved(&both[1], new_path)
                     ? compare(&both[0], &both[1], json)
                     : EXIT_USAGE;
    for (size_t i = 0; i < COUNT_OF(both); i++) {
        json_free(&both[i].document);
        buffer_free(&both[i].text);
        free(both[i].rows);
    }
    return status;
}
