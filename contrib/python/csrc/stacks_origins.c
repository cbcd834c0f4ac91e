/* Whether a source file is the user's, a library's or Python's, and so which frame a stack leads
 * with. */
#include "stacks_internal.h"

#include <limits.h>
#include <stdatomic.h>
#include <string.h>

/* A folder is written once, with the GIL, and its length then publishes it to the stack writer. */
static struct {
    const char *module;
    origin_t origin;
    _Atomic size_t length;
    char path[PATH_MAX];
} folders[] = {{.module = "torch", .origin = FROM_TORCH_OR_TUTTI},
               {.module = "torch_tutti", .origin = FROM_TORCH_OR_TUTTI},
               {.module = "tutti", .origin = FROM_TORCH_OR_TUTTI},
               {.module = "os", .origin = FROM_PYTHON}};

void find_folders(void)
{
    for (size_t i = 0; i < COUNT_OF(folders); i++) {
        if (folders[i].length > 0)
            continue;
        PyObject *module = PyDict_GetItemString(PyImport_GetModuleDict(), folders[i].module);
        PyObject *file = module ? PyModule_GetFilenameObject(module) : NULL;
        const char *path = file ? PyUnicode_AsUTF8AndSize(file, NULL) : NULL;
        const char *slash = path ? strrchr(path, '/') : NULL;
        if (slash && slash - path < PATH_MAX) {
            memcpy(folders[i].path, path, (size_t)(slash + 1 - path));
            folders[i].length = (size_t)(slash + 1 - path);
        }
        Py_XDECREF(file);
        PyErr_Clear();
    }
}

static bool begins_with(const char *text, const char *beginning)
{
    return strncmp(text, beginning, strlen(beginning)) == 0;
}

static origin_t origin_of_folder(const char *file)
{
    for (size_t i = 0; i < COUNT_OF(folders); i++) {
        size_t length = folders[i].length;
        if (length > 0 && strncmp(file, folders[i].path, length) == 0)
            return folders[i].origin;
    }
    return FROM_USER;
}

/* The script that pip writes for an installed program, such as bin/accelerate. */
static bool is_entry_point(const char *file)
{
    const char *name = strrchr(file, '/');
    return name && name - file >= 4 && begins_with(name - 4, "/bin") && !strstr(name, ".py");
}

static origin_t origin_of(const search_t *search, const char *file)
{
    origin_t folder = origin_of_folder(file);
    if (folder == FROM_TORCH_OR_TUTTI || begins_with(file, "<eval_with_key>") ||
        strstr(file, "/torchinductor_"))
        return FROM_TORCH_OR_TUTTI; /* the last two are what torch.fx and torch.compile generate */
    if (strstr(file, "/site-packages/") || strstr(file, "/dist-packages/"))
        return FROM_LIBRARY;
    /* multiprocessing starts its children with `python -c`. */
    if (begins_with(file, "<frozen ") || is_entry_point(file) ||
        (search->is_in_multiprocessing && strcmp(file, "<string>") == 0))
        return FROM_PYTHON;
    return folder;
}

bool search_takes(search_t *search, const char *file)
{
    origin_t origin = origin_of(search, file);
    search->is_in_multiprocessing = origin == FROM_PYTHON && strstr(file, "/multiprocessing/");
    if (origin <= search->best)
        return false;
    search->best = origin;
    return true;
}
