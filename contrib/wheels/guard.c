/* The entry of both packages' extensions, which refuses a libtutti that is too old for them.
 *
 * A process has one libtutti.so.0: that of the package that was imported first. The loader would
 * reject an older one with "undefined symbol", or not notice. So extension.py compiles every file
 * with weak.h, which makes the references to Tutti's functions weak and renames the module's own
 * entry, and it lists in needs.c what the library must have. */
#include <Python.h>

#include <dlfcn.h>
#include <string.h>

#include "tutti.h"

#undef PyInit__C

extern const char guard_package[], guard_version[];
extern const char *const guard_functions[];
__attribute__((visibility("hidden"))) PyObject *guard_init_module(void);

static const char *find_missing_function(void)
{
    const char *const *name = guard_functions;
    /* The default scope is the caller's, and so has the extension's own dependencies. */
    while (*name && dlsym(RTLD_DEFAULT, *name))
        name++;
    return *name;
}

PyMODINIT_FUNC PyInit__C(void) /* NOLINT(bugprone-reserved-identifier): Python's name for it */
{
    const char *missing = find_missing_function();
    if (!missing && strverscmp(tutti_version(), guard_version) >= 0)
        return guard_init_module();
    Dl_info library;
    return PyErr_Format(
        PyExc_ImportError,
        "this process has loaded Tutti %s from %s, which is too old for %s %s%s%s. "
        "Install tutti and torch_tutti from the same release, and keep other "
        "copies of libtutti out of LD_LIBRARY_PATH.",
        tutti_version(), dladdr(tutti_version(), &library) ? library.dli_fname : "elsewhere",
        guard_package, guard_version, missing ? ": it lacks " : "", missing ? missing : "");
}
