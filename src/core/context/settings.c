/* Reads the settings from their sources: the options, a file and the environment. */
#include "core/context/settings.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "utils/buffer.h"
#include "utils/text.h"

#define MAX_SETTINGS_BYTES MIB
#define MAX_RULES_BYTES (64 * KIB)
#define FORMAT_MARK "# tutti-settings "
enum { FORMAT_VERSION = 1 };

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

tutti_status_t settings_set_int(settings_t *settings, setting_t setting, int number,
                                const char *origin)
{
    char text[16];
    text_format(text, sizeof(text), "%d", number);
    return settings_set(settings, setting, text, origin);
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
            (has_stray_quote(value) || euidaccess(value, F_OK) == 0));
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
    if (text_begins_any_case(name, SETTING_PREFIX))
        name += strlen(SETTING_PREFIX);
    int setting = 0;
    while (setting < SETTING_COUNT && !text_equals_any_case(name, setting_infos[setting].name))
        setting++;
    bool known = setting < SETTING_COUNT;
    if (only_file && setting != SETTING_CONFIG_FILE)
        return TUTTI_OK;
    if (!known) {
        log_line(&settings->logger, TUTTI_LOG_WARN,
                 SETTING_PREFIX "%.80s (from %s) is not a setting; the nearest is " SETTING_PREFIX
                                "%s",
                 strstr(name, TICKET_PREFIX) ? "(secret)" : name, origin, nearest_name(name));
        return TUTTI_OK;
    }
    const char *value = !from_lines && keeps_wrapping(&setting_infos[setting], equals + 1)
                            ? equals + 1
                            : unwrap(equals + 1, from_lines);
    if (!value)
        return error_set(TUTTI_ERR_CONFIG,
                         SETTING_PREFIX "%s (from %s): the quotes do not enclose the value",
                         setting_infos[setting].name, origin);
    if (!setting_infos[setting].is_secret &&
        strncmp(value, TICKET_PREFIX, strlen(TICKET_PREFIX)) == 0)
        return error_set(TUTTI_ERR_CONFIG,
                         SETTING_PREFIX
                         "%s (from %s) holds a ticket, which belongs in " SETTING_PREFIX "TICKET",
                         setting_infos[setting].name, origin);
    if (adds && setting != SETTING_TUNE)
        return error_set(TUTTI_ERR_CONFIG, "%s: only " SETTING_PREFIX "TUNE takes +=", origin);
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
        if (strncmp(*variable, SETTING_PREFIX, strlen(SETTING_PREFIX)) != 0)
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
        status = error_set(TUTTI_ERR_CONFIG, SETTING_PREFIX "CONFIG_FILE=%s (from %s): %s", path,
                           file->origin,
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
