#include "team_lib/ucx/setup/defaults.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "team_lib/ucx/setup/versions.h"
#include "utils/text.h"

/* ---- The user's values. Only UCX knows which files, and which of their sections, count. ---- */

#define UNSET "\1"

static int read_value(const char *text, void *to, const void *arg)
{
    user_value_t *value = to;
    (void)arg;
    value->is_set = strcmp(text, UNSET) != 0;
    text_format(value->text, sizeof(value->text), "%s", value->is_set ? text : "");
    return 1;
}

static void release_value(void *value, const void *arg)
{
    (void)value, (void)arg;
}

user_value_t defaults_user_value(const char *key)
{
    /* Zeros end the table, however long a field is in this UCX. */
    ucs_config_field_t fields[4] = {{.name = key,
                                     .dfl_value = UNSET,
                                     .doc = "",
                                     .parser = {.read = read_value, .release = release_value}}};
    user_value_t value = {0};
    version_read_fields(&value, fields);
    return value;
}

bool defaults_is_turned_off(const char *key)
{
    bool on = true;
    return text_to_bool(defaults_user_value(key).text, &on) && !on;
}

uint64_t defaults_segment_settings(void)
{
    user_value_t sent = defaults_user_value("TCP_TX_SEG_SIZE");
    user_value_t received = defaults_user_value("TCP_RX_SEG_SIZE");
    return hash_bytes(hash_bytes(0, sent.text, strlen(sent.text)), received.text,
                      strlen(received.text));
}

/* ---- Tutti's values ---- */

bool defaults_set(ucp_config_t *config, const char *key, const char *value)
{
    user_value_t user = defaults_user_value(key);
    if (user.is_set)
        return text_equals_any_case(user.text, value);
    return ucp_config_modify(config, version_key(key), value) == UCS_OK;
}

/* Most versions accept any key, so only their own list of lines "UCX_KEY=value" shows what they
 * know. The caller frees it. */
static char *list_keys(const ucp_config_t *config)
{
    char *list = NULL;
    size_t bytes;
    FILE *stream = open_memstream(&list, &bytes);
    if (stream) {
        fputc('\n', stream);
        ucp_config_print(config, stream, "", UCS_CONFIG_PRINT_CONFIG);
        fclose(stream);
    }
    return list;
}

static bool set_if_known(ucp_config_t *config, const char *known, const char *key,
                         const char *value)
{
    char line[80];
    text_format(line, sizeof(line), "\nUCX_%s=", key);
    return known && strstr(known, line) && defaults_set(config, key, value);
}

static void set_tcp(ucp_config_t *config)
{
    char segment[32];
    text_format(segment, sizeof(segment), "%zu", UCX_PAYLOAD_BYTES + KIB);
    defaults_set(config, "TCP_TX_SEG_SIZE", segment);
    defaults_set(config, "TCP_RX_SEG_SIZE", segment);
    /* A blocking connect would hold the rank for minutes if the host has gone. */
    defaults_set(config, "TCP_CONN_NB", "y");
    if (version_aborts_in_batches())
        defaults_set(config, "TCP_MAX_POLL", "1");
    if (version_skips_bridges())
        defaults_set(config, "TCP_BRIDGE_ENABLE", "y");
}

bool defaults_apply(ucp_config_t *config, const worker_setting_t *wished, bool has_rdma)
{
    char *known = list_keys(config);
    set_tcp(config);
    /* For a user who asks for UCX's shared memory, which handling peers' errors would rule out. */
    defaults_set(config, "MM_ERROR_HANDLING", "y");
    /* These would need the handshake that inbox.h avoids. The point-to-point layer has a rendezvous
     * of its own, and the monitor finds dead peers sooner than keepalives do. */
    defaults_set(config, "RNDV_THRESH", "inf");
    defaults_set(config, "KEEPALIVE_INTERVAL", "inf");
    defaults_set(config, "RESOLVE_REMOTE_EP_ID", "n");
    defaults_set(config, "TLS", "^sm");
    /* Left to itself, UCX registers even the shortest message for TCP, in 500 instructions. */
    defaults_set(config, "ZCOPY_THRESH", !has_rdma && version_aborts_in_zero_copy() ? "inf" : "8k");
    if (!has_rdma) /* see memory_hooks.c */
        defaults_set(config, "RCACHE_ENABLE", "n");
    /* Else its first rendezvous tries cuMemAlloc and cuMemFree, which wait for a gated stream. */
    set_if_known(config, known, "RNDV_FRAG_MEM_TYPES", "host");
    bool has_all = true;
    for (; wished && wished->key; wished++)
        has_all &= set_if_known(config, known, wished->key, wished->value);
    free(known);
    return has_all;
}
