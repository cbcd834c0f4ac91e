#include "core/component/modules.h"

#include <dirent.h>
#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "core/component/services.h"
#include "core/context/memories.h"
#include "utils/shortage.h"
#include "utils/text.h"

/* The only place where the core names team libraries. One that was not built stays NULL. */
extern const tutti_team_lib_t shm_team_lib __attribute__((weak, visibility("hidden")));
extern const tutti_team_lib_t hier_team_lib __attribute__((weak, visibility("hidden")));

typedef struct {
    const char *name;
    const tutti_team_lib_t *linked;
    bool last_resort, brings_memory;
} builtin_t;

static const builtin_t builtins[] = {
    {"shm", .linked = &shm_team_lib},
    {"ucx", .last_resort = true},
    {"hier", .linked = &hier_team_lib},
    {"cuda", .brings_memory = true},
    {.name = "nccl"},
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static module_t *modules;

static const builtin_t *find_builtin(const char *name)
{
    for (size_t i = 0; i < COUNT_OF(builtins); i++)
        if (strcmp(builtins[i].name, name) == 0)
            return &builtins[i];
    return NULL;
}

bool module_is_last_resort(const char *name)
{
    return find_builtin(name) && find_builtin(name)->last_resort;
}

bool module_brings_memory(const char *name)
{
    return find_builtin(name) && find_builtin(name)->brings_memory;
}

/* ---- Finding files ---- */

/* Copies the first folder of a list and returns the rest, or NULL if there is none. */
static const char *next_folder(const char *list, char *folder)
{
    list += strspn(list, ":");
    size_t length = strcspn(list, ":");
    text_format(folder, PATH_MAX, "%.*s", (int)length, list);
    return length ? list + length : NULL;
}

/* "tutti_NAME.so", with or without the "lib" that some build systems put in front. */
static bool name_of_file(const char *file, char *name)
{
    file += strncmp(file, "lib", 3) == 0 ? 3 : 0;
    if (strncmp(file, "tutti_", 6) != 0)
        return false;
    size_t length = strspn(file += 6, TEXT_LETTERS_AND_DIGITS "_-");
    text_format(name, LIB_NAME_BYTES, "%.*s", (int)length, file);
    return length > 0 && length < LIB_NAME_BYTES && strcmp(file + length, ".so") == 0;
}

static bool add_name(lib_names_t *names, const char *name)
{
    for (int i = 0; i < names->count; i++)
        if (strcmp(names->names[i], name) == 0)
            return true;
    if (names->count == MAX_LIBS)
        return false;
    text_format(names->names[names->count++], LIB_NAME_BYTES, "%s", name);
    return true;
}

/* All ranks must number the libraries alike, and alphasort follows each one's locale. */
static int compare_file_names(const struct dirent **first, const struct dirent **second)
{
    return strcmp((*first)->d_name, (*second)->d_name);
}

tutti_status_t modules_list(const char *plugin_path, lib_names_t *names)
{
    memset(names, 0, sizeof(*names));
    for (size_t i = 0; i < COUNT_OF(builtins); i++)
        add_name(names, builtins[i].name);
    char folder[PATH_MAX];
    bool fit = true;
    for (const char *rest = plugin_path; (rest = next_folder(rest, folder)) != NULL;) {
        struct dirent **files;
        int count = scandir(folder, &files, NULL, compare_file_names);
        if (count < 0)
            return error_set(TUTTI_ERR_CONFIG,
                             "TUTTI_PLUGIN_PATH names %s, which is not a folder that can be read",
                             folder);
        for (int i = 0; i < count; i++) {
            char name[LIB_NAME_BYTES];
            fit &= !name_of_file(files[i]->d_name, name) || add_name(names, name);
            free(files[i]);
        }
        free(files);
    }
    return fit ? TUTTI_OK
               : error_set(TUTTI_ERR_CONFIG,
                           "TUTTI_PLUGIN_PATH=%s brings the team libraries past the limit of %d",
                           plugin_path, MAX_LIBS);
}

static bool find_in(const char *folders, const char *name, char *path)
{
    char folder[PATH_MAX];
    for (const char *rest = folders; (rest = next_folder(rest, folder)) != NULL;)
        for (int prefixed = 0; prefixed < 2; prefixed++) {
            text_format(path, PATH_MAX, "%s/%stutti_%s.so", folder, prefixed ? "lib" : "", name);
            if (euidaccess(path, F_OK) == 0)
                return true;
        }
    return false;
}

static char own_folder[PATH_MAX];

/* Tutti's modules lie in a folder beside the library, wherever that has been moved. The path may be
 * relative, so it is settled before the program can change its directory. */
__attribute__((constructor)) static void find_own_folder(void)
{
    Dl_info self;
    char library[PATH_MAX];
    if (dladdr(own_folder, &self) && realpath(self.dli_fname, library))
        text_format(own_folder, sizeof(own_folder), "%.*s/tutti",
                    (int)(strrchr(library, '/') - library), library);
}

/* ---- Loading ---- */

/* An MPI that has tried UCX and closed it leaves UCX's lower libraries loaded. The upper ones must
 * then be of that version, and not those that the module would find, as in a wheel. */
static void complete_loaded_ucx(void)
{
    static const char *const upper[] = {"libucs.so.0", "libuct.so.0", "libucp.so.0"};
    void *lowest = dlopen("libucm.so.0", RTLD_LAZY | RTLD_NOLOAD);
    struct link_map *map;
    if (!lowest || dlinfo(lowest, RTLD_DI_LINKMAP, &map) != 0)
        return;
    int folder_length = (int)(basename(map->l_name) - map->l_name);
    for (size_t i = 0; i < COUNT_OF(upper); i++) {
        char path[PATH_MAX];
        text_format(path, sizeof(path), "%.*s%s", folder_length, map->l_name, upper[i]);
        if (!dlopen(path, RTLD_NOW | RTLD_LOCAL))
            return; /* the module's own may fit, or loading it says what is wrong */
    }
}

/* UCX takes signals for itself as it is loaded. */
static void *open_keeping_signals(const module_t *module)
{
    struct sigaction before[32];
    bool is_known[32];
    stack_t stack;
    for (int signal = 1; signal < 32; signal++)
        is_known[signal] = sigaction(signal, NULL, &before[signal]) == 0;
    bool knows_stack = sigaltstack(NULL, &stack) == 0;
    if (strcmp(module->name, "ucx") == 0)
        complete_loaded_ucx();
    void *handle = dlopen(module->origin, RTLD_NOW | RTLD_LOCAL);
    /* What was refused here was refused to the module too. */
    for (int signal = 1; signal < 32; signal++) {
        struct sigaction after;
        if (is_known[signal] && sigaction(signal, NULL, &after) == 0 &&
            after.sa_handler != before[signal].sa_handler)
            (void)sigaction(signal, &before[signal], NULL);
    }
    if (knows_stack)
        (void)sigaltstack(&stack, NULL);
    return handle;
}

/* The loader blames a lack of descriptors or address space on whichever file it was at. */
static void explain_failed_load(char *reason, size_t capacity)
{
    text_format(reason, capacity, "%s", dlerror());
    const char *shortage = shortage_of_descriptors(1);
    if (shortage || (shortage = shortage_of_some_memory()) != NULL)
        text_format(reason, capacity, "it cannot be loaded; %s", shortage);
}

static const tutti_team_lib_t *read_table(module_t *module)
{
    char *reason = module->reason.text;
    size_t capacity = sizeof(module->reason.text);
    void *handle = open_keeping_signals(module);
    const tutti_team_lib_t *table = handle ? dlsym(handle, "tutti_team_lib") : NULL;
    if (!table)
        explain_failed_load(reason, capacity);
    else if (table->abi != TUTTI_TEAM_LIB_ABI)
        text_format(reason, capacity,
                    "it was built for team-library ABI %u, and this Tutti has ABI %d; rebuild it",
                    table->abi, TUTTI_TEAM_LIB_ABI);
    else if (!table->name || strcmp(table->name, module->name) != 0)
        text_format(reason, capacity, "its table must have the name \"%s\", like its file",
                    module->name);
    else if (table->small_slots > TUTTI_SMALL_SLOTS || table->small_slots < 0 ||
             table->small_slots & (table->small_slots - 1))
        text_format(reason, capacity, "its small_slots must be 0, or a power of two up to %d",
                    TUTTI_SMALL_SLOTS);
    else if (!table->cuda_memory != !table->cuda_executor)
        text_format(reason, capacity, "its cuda_memory and cuda_executor go together");
    else
        return table;
    return NULL;
}

static module_t *add_module(const char *name, const char *origin, const tutti_team_lib_t *linked,
                            bool found)
{
    module_t *module = calloc(1, sizeof(*module) + strlen(origin) + 1);
    if (!module)
        return NULL;
    text_format(module->name, sizeof(module->name), "%s", name);
    module->origin = memcpy(module + 1, origin, strlen(origin) + 1);
    locale_t own = text_enter_c_locale(); /* as in modules_open_job */
    module->table = linked || !found ? linked : read_table(module);
    if (!found)
        text_format(module->reason.text, sizeof(module->reason.text), "%s",
                    find_builtin(name)
                        ? "it is not part of this build, or its module is not installed"
                        : "it is not in TUTTI_PLUGIN_PATH");
    module->usable = module->table &&
                     (!module->table->load || module->table->load(&core_services, &module->reason));
    text_leave_c_locale(own);
    if (module->usable && module->table->cuda_memory)
        memories_cuda_lib = module->table;
    else if (module_brings_memory(name))
        memories_why_no_cuda = module->reason.text;
    module->next = modules;
    return modules = module;
}

const module_t *modules_load(const char *name, const char *plugin_path)
{
    const tutti_team_lib_t *linked = find_builtin(name) ? find_builtin(name)->linked : NULL;
    char path[PATH_MAX];
    bool found = linked || (find_builtin(name) && find_in(own_folder, name, path)) ||
                 find_in(plugin_path, name, path);
    const char *origin = linked ? "built in" : found ? path : "";
    pthread_mutex_lock(&lock);
    module_t *module = modules;
    while (module && (strcmp(module->name, name) != 0 || strcmp(module->origin, origin) != 0))
        module = module->next;
    if (!module)
        module = add_module(name, origin, linked, found);
    pthread_mutex_unlock(&lock);
    return module;
}

/* UCX reads even its built-in defaults with sscanf and strcasecmp, and so cannot start in a locale
 * with a decimal comma or with the Turkish I. */
bool modules_open_job(const tutti_team_lib_t *table, const tutti_job_t *job, void **state,
                      struct iovec *address, tutti_reason_t *reason)
{
    locale_t own = text_enter_c_locale();
    bool is_open = !table->job_open || table->job_open(job, state, address, reason);
    text_leave_c_locale(own);
    return is_open;
}
