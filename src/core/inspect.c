#include "tutti_inspect.h"

#include <errno.h>
#include <string.h>

#include "core/monitor/monitor.h"
#include "utils/host/fold.h"
#include "utils/text.h"

tutti_status_t tutti_inspect_libs(void (*visit)(const tutti_lib_report_t *report, void *arg),
                                  void *arg)
{
    settings_t settings;
    lib_names_t names;
    tutti_status_t status = settings_load(&settings, NULL);
    if (status == TUTTI_OK)
        status = modules_list(setting_text(&settings, SETTING_PLUGIN_PATH), &names);
    for (int i = 0; status == TUTTI_OK && i < names.count; i++) {
        const module_t *module =
            modules_load(names.names[i], setting_text(&settings, SETTING_PLUGIN_PATH));
        if (!module) {
            status = error_no_memory();
            break;
        }
        const tutti_team_lib_t *table = module->table;
        visit(&(tutti_lib_report_t){module->name, table && table->summary ? table->summary : "",
                                    module->origin, module->usable ? NULL : module->reason.text,
                                    table ? table->algorithms : NULL, table && table->transport},
              arg);
    }
    settings_free(&settings);
    return status;
}

tutti_status_t
tutti_inspect_settings(void (*visit)(const tutti_setting_report_t *report, void *arg), void *arg)
{
    settings_t settings;
    tutti_status_t status = settings_load(&settings, NULL);
    for (int i = 0; status == TUTTI_OK && i < SETTING_COUNT; i++) {
        const setting_info_t *info = &setting_infos[i];
        const value_t *value = &settings.values[i];
        visit(&(tutti_setting_report_t){info->name, info->help, info->fallback,
                                        i == SETTING_JOB_KEY && *value->text ? "(secret)"
                                                                             : value->text,
                                        value->origin},
              arg);
    }
    settings_free(&settings);
    return status;
}

static void ask_for_dump(const char *name, int length, void (*visit)(const char *path, void *arg),
                         void *arg)
{
    endpoint_t endpoint = endpoint_from_name("%.*s", length, name);
    char path[sizeof(((context_t *)NULL)->dump_path)];
    int fd = socket_connect(&endpoint);
    if (fd < 0 || socket_peer_is_same_user(fd)) {
        bool answered =
            fd >= 0 && socket_receive(fd, path, sizeof(path), NULL, clock_seconds() + 2) == 0;
        path[sizeof(path) - 1] = '\0';
        visit(answered ? path : NULL, arg);
    }
    socket_close(&fd);
}

tutti_status_t tutti_inspect_job(const char *job_id, void (*visit)(const char *path, void *arg),
                                 void *arg)
{
    char prefix[80] = "@";
    monitor_dump_socket_prefix(job_id, prefix + 1, sizeof(prefix) - 1);
    buffer_t sockets = {0};
    int error = buffer_read_file(&sockets, "/proc/net/unix", 256 * MIB);
    int found = 0;
    for (const char *name = error ? NULL : strstr(sockets.data, prefix); name;
         name = strstr(name + 1, prefix)) {
        /* A connection that waits to be accepted shows under the same name. */
        size_t length = strcspn(name, "\n");
        if (memmem(sockets.data, (size_t)(name - sockets.data), name, length))
            continue;
        ask_for_dump(name + 1, (int)length - 1, visit, arg);
        found++;
    }
    buffer_free(&sockets);
    if (error)
        return error_system(error, "cannot list this host's sockets");
    return found ? TUTTI_OK
                 : error_set(TUTTI_ERR_ARGUMENT,
                             "no job \"%.200s\" of yours is running on this host", job_id);
}

const tutti_memory_ops_t *tutti_inspect_memory(tutti_memory_t kind)
{
    return modules_memory(kind);
}

const char *tutti_inspect_reductions(void)
{
    return fold_set(0)->name;
}
