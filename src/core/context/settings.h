/* The settings: one table, read from defaults, a file, tutti_options_t and the environment. */
#ifndef CORE_CONTEXT_SETTINGS_H
#define CORE_CONTEXT_SETTINGS_H

#include "core/context/error.h"
#include "utils/socket.h"

enum { MAX_RANKS = 1 << 20 };

#define SETTING_PREFIX "TUTTI_"
/* Every ticket begins with this. */
#define TICKET_PREFIX "tutti-ticket-"

typedef enum {
    SETTING_RANK,
    SETTING_SIZE,
    SETTING_ROOT,
    SETTING_JOB_ID,
    SETTING_JOB_KEY,
    SETTING_TICKET,
    SETTING_TEAM_LIBS,
    SETTING_TUNE,
    SETTING_TIMEOUT,
    SETTING_REPRODUCIBLE,
    SETTING_COMPRESSION,
    SETTING_PROGRESS,
    SETTING_HOST_ID,
    SETTING_HOST_COPY,
    SETTING_GPU_ID,
    SETTING_NET_DEVICES,
    SETTING_PORT_RANGE,
    SETTING_NET_LINK,
    SETTING_CUDA_STREAM_PRIORITY,
    SETTING_CUDA_DIRECT,
    SETTING_CUDA_CONNECT,
    SETTING_NCCL_LIBRARY,
    SETTING_LOG_LEVEL,
    SETTING_EVENT_LOG,
    SETTING_RECORDER_SIZE,
    SETTING_DUMP_DIR,
    SETTING_TRACE_DIR,
    SETTING_CONFIG_FILE,
    SETTING_PLUGIN_PATH,
    SETTING_COUNT
} setting_t;

typedef enum {
    VALUE_TEXT,
    VALUE_NUMBER,
    VALUE_SECONDS,
    VALUE_ORDER, /* yes, no or tree; the value is a tutti_order_t */
    VALUE_CHOICE
} value_kind_t;

/* What becomes of quotes and outer white space in a value from the environment. */
typedef enum {
    WRAPPING_REMOVED,
    WRAPPING_KEPT,   /* any character may be part of a name or a secret */
    WRAPPING_OF_PATH /* kept if the path exists with it, or if the quotes do not enclose it */
} wrapping_t;

typedef struct {
    const char *name;
    value_kind_t kind;
    const char *fallback;
    const char *help;
    const char *choices; /* "a or b"; the value is the index */
    int least, most;     /* a text has at most that many bytes, unless it is 0 */
    wrapping_t wrapping;
    bool is_secret; /* its value is never shown */
} setting_info_t;

extern const setting_info_t setting_infos[SETTING_COUNT];

/* The choices of SETTING_PROGRESS. */
enum { PROGRESS_BY_CALLER, PROGRESS_BY_THREAD, PROGRESS_ON_STANDBY };

typedef struct {
    char *text;   /* never NULL; empty means unset */
    char *origin; /* "the environment", "job.conf, line 3" */
    double number;
} value_t;

typedef struct {
    value_t values[SETTING_COUNT];
    logger_t logger;
} settings_t;

/* `options` may be NULL. Call settings_free whatever it returns. */
tutti_status_t settings_load(settings_t *settings, const tutti_options_t *options);
void settings_free(settings_t *settings);

/* Each sets one value. Errors and `tutti info --settings` show `origin` as where it came from. */
tutti_status_t settings_set(settings_t *settings, setting_t setting, const char *text,
                            const char *origin);
tutti_status_t settings_set_int(settings_t *settings, setting_t setting, int number,
                                const char *origin);

/* The numeric value of `text` for a setting, or an error that says what it takes. */
tutti_status_t setting_parse(setting_t setting, const char *text, const char *origin,
                             double *number);

/* PORT_RANGE, or zeros. */
port_range_t setting_ports(const settings_t *settings);

static inline const char *setting_text(const settings_t *settings, setting_t setting)
{
    return settings->values[setting].text;
}

static inline int setting_int(const settings_t *settings, setting_t setting)
{
    return (int)settings->values[setting].number;
}

#endif
