/* The loader answers a request for NCCL by its name with the drop-in, once that is loaded. So the
 * real one is then opened by its path, in the folders where the loader would have looked. */
#include "team_lib/nccl/search.h"

#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <stdlib.h>
#include <string.h>

#include "utils/buffer.h"
#include "utils/text.h"

/* contrib/nccl exports this. */
#define DROP_IN_MARK "tutti_nccl_drop_in"

bool nccl_is_drop_in(void *library)
{
    return dlsym(library, DROP_IN_MARK) != NULL;
}

static void *open_if_real(const char *path)
{
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library || !nccl_is_drop_in(library))
        return library;
    dlclose(library);
    return NULL;
}

/* Where the loader looks on behalf of that loaded file, or for NULL the program. The caller frees
 * the result, which is NULL if that cannot be told. */
static Dl_serinfo *folders_of(const char *file)
{
    void *object = dlopen(file, RTLD_LAZY | RTLD_NOLOAD);
    if (!object)
        return NULL;
    Dl_serinfo size;
    Dl_serinfo *folders =
        dlinfo(object, RTLD_DI_SERINFOSIZE, &size) == 0 ? malloc(size.dls_size) : NULL;
    if (folders) {
        folders->dls_size = size.dls_size;
        folders->dls_cnt = size.dls_cnt;
        dlinfo(object, RTLD_DI_SERINFO, folders);
    }
    dlclose(object);
    return folders;
}

static bool has_folder(const Dl_serinfo *folders, const char *folder)
{
    for (unsigned i = 0; folders && i < folders->dls_cnt; i++)
        if (strcmp(folders->dls_serpath[i].dls_name, folder) == 0)
            return true;
    return false;
}

static void *open_within(const Dl_serinfo *folders, const Dl_serinfo *skipped)
{
    void *library = NULL;
    for (unsigned i = 0; folders && !library && i < folders->dls_cnt; i++) {
        const char *folder = folders->dls_serpath[i].dls_name;
        char path[PATH_MAX];
        text_format(path, sizeof(path), "%s/" NCCL_SONAME, folder);
        library = has_folder(skipped, folder) ? NULL : open_if_real(path);
    }
    return library;
}

/* The loader must not be called from here. */
static int add_file(struct dl_phdr_info *info, size_t bytes, void *files)
{
    (void)bytes;
    if (strchr(info->dlpi_name, '/'))
        buffer_add(files, info->dlpi_name, strlen(info->dlpi_name) + 1);
    return 0;
}

/* One that is loaded already comes first. Then come the run paths of the loaded libraries, by which
 * PyTorch and JAX find the NCCL that was installed with them, and then the program's own folders.
 */
static void *search_folders(void)
{
    buffer_t files = {0};
    dl_iterate_phdr(add_file, &files);
    void *library = NULL;
    for (size_t at = 0; !library && at < files.bytes; at += strlen(files.data + at) + 1)
        if (strstr(files.data + at, "/libnccl.so"))
            library = open_if_real(files.data + at);
    Dl_serinfo *common = folders_of(NULL);
    for (size_t at = 0; !library && at < files.bytes; at += strlen(files.data + at) + 1) {
        Dl_serinfo *folders = folders_of(files.data + at);
        library = open_within(folders, common);
        free(folders);
    }
    library = library ? library : open_within(common, NULL);
    free(common);
    buffer_free(&files);
    return library;
}

/* A program that has loaded an NCCL of its own, as PyTorch does, shares it. */
void *nccl_search(void)
{
    void *library = open_if_real(NCCL_SONAME);
    library = library ? library : search_folders();
    return library ? library : open_if_real(NCCL_FOLDER "/" NCCL_SONAME);
}
