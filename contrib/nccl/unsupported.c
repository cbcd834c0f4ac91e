#include "unsupported.h"

#include <string.h>

#include "errors.h"

ncclResult_t unsupported(const char *function)
{
    static const struct {
        const char *word, *part;
    } parts[] = {{"Signal", "one-sided calls"},
                 {"Param", "parameters"},
                 {"Suspend", "memory management"},
                 {"Resume", "memory management"},
                 {"MemStats", "memory management"},
                 {"Encryption", "encryption"},
                 {"Dev", "device API"},
                 {"Team", "device API"},
                 {"Requirement", "device API"},
                 {"LLA2A", "device API"},
                 {"Properties", "device API"},
                 {"WinGet", "device API"}};
    const char *part = "function of that name";
    for (size_t i = 0; i < COUNT_OF(parts); i++)
        if (strstr(function, parts[i].word))
            part = parts[i].part;
    return error_set(ncclInvalidUsage,
                     "%s is not supported: this libnccl.so.2 is Tutti's, which lacks NCCL's %s",
                     function, part);
}

/* The build lists every name of the NCCL that it has found. These definitions are weak, and so give
 * way to those of the other files. */
#define NAME(name) EXPORT_AS(name, ncclResult_t, weak, return unsupported(#name);)
#include "nccl/names.def"
