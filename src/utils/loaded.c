#include "utils/loaded.h"

#include <link.h>
#include <pthread.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* NOLINTBEGIN(performance-no-int-to-ptr): the loader gives addresses as integers */

typedef struct {
    uintptr_t inside, base;
    const Elf64_Phdr *segments;
    int segment_count;
} library_t;

static int match_library(struct dl_phdr_info *info, size_t bytes, void *arg)
{
    library_t *library = arg;
    (void)bytes;
    for (int i = 0; i < info->dlpi_phnum; i++) {
        const Elf64_Phdr *segment = &info->dlpi_phdr[i];
        if (segment->p_type == PT_LOAD &&
            library->inside - info->dlpi_addr - segment->p_vaddr < segment->p_memsz) {
            *library = (library_t){0, info->dlpi_addr, info->dlpi_phdr, info->dlpi_phnum};
            return 1;
        }
    }
    return 0;
}

/* It has no segments if there is none. */
static library_t find_library(const void *inside)
{
    library_t library = {.inside = (uintptr_t)inside};
    dl_iterate_phdr(match_library, &library);
    return library;
}

static const Elf64_Phdr *find_segment(const library_t *library, uint32_t type)
{
    for (int i = 0; i < library->segment_count; i++)
        if (library->segments[i].p_type == type)
            return &library->segments[i];
    return NULL;
}

bool loaded_has_text(const void *inside, const char *text)
{
    library_t library = find_library(inside);
    for (int i = 0; i < library.segment_count; i++) {
        const Elf64_Phdr *segment = &library.segments[i];
        if (segment->p_type == PT_LOAD && (segment->p_flags & (PF_R | PF_W)) == PF_R &&
            memmem((const void *)(library.base + segment->p_vaddr), segment->p_filesz, text,
                   strlen(text)))
            return true;
    }
    return false;
}

/* The loader has made the whole pages of the RELRO segment read-only, and they become so again. */
static bool write_slot(const library_t *library, uintptr_t slot, loaded_function_t *function)
{
    uintptr_t page_bytes = (uintptr_t)sysconf(_SC_PAGESIZE);
    uintptr_t page = slot & -page_bytes;
    const Elf64_Phdr *relro = find_segment(library, PT_GNU_RELRO);
    bool is_protected = relro && page >= ((library->base + relro->p_vaddr) & -page_bytes) &&
                        page < ((library->base + relro->p_vaddr + relro->p_memsz) & -page_bytes);
    if (is_protected && mprotect((void *)page, page_bytes, PROT_READ | PROT_WRITE) != 0)
        return false;
    __atomic_store_n((loaded_function_t **)slot, function, __ATOMIC_RELEASE);
    if (is_protected) /* the page is only less safe if this fails */
        (void)mprotect((void *)page, page_bytes, PROT_READ);
    return true;
}

/* glibc has added the library's base to these addresses, and other loaders have not. */
static const void *table_at(const library_t *library, uintptr_t address)
{
    return (const void *)(address < library->base ? library->base + address : address);
}

/* Which of a library's calls to redirect, and how that has gone. */
typedef struct {
    const char *name;
    loaded_function_t
        *replacement; /* if NULL, the name is a prefix of the library's own functions */
    int written, failed;
} redirection_t;

/* NULL if calls of that symbol stay as they are. */
static loaded_function_t *target_of(const library_t *library, const redirection_t *redirection,
                                    const Elf64_Sym *symbol, const char *name)
{
    if (redirection->replacement)
        return strcmp(name, redirection->name) == 0 ? redirection->replacement : NULL;
    bool is_own = symbol->st_shndx != SHN_UNDEF && ELF64_ST_TYPE(symbol->st_info) == STT_FUNC &&
                  strncmp(name, redirection->name, strlen(redirection->name)) == 0;
    return is_own ? (loaded_function_t *)(library->base + symbol->st_value) : NULL;
}

/* A library that was compiled with -fno-plt has its functions' slots among those of its data. */
static void rewrite_slots(const library_t *library, redirection_t *redirection)
{
    static const int tables[][2] = {{DT_JMPREL, DT_PLTRELSZ}, {DT_RELA, DT_RELASZ}};
    const Elf64_Phdr *dynamic = find_segment(library, PT_DYNAMIC);
    if (!dynamic)
        return;
    uintptr_t values[DT_NUM] = {0};
    for (const Elf64_Dyn *entry = (const void *)(library->base + dynamic->p_vaddr);
         entry->d_tag != DT_NULL; entry++)
        if (entry->d_tag < DT_NUM)
            values[entry->d_tag] = entry->d_un.d_ptr;
    const Elf64_Sym *symbols = table_at(library, values[DT_SYMTAB]);
    const char *names = table_at(library, values[DT_STRTAB]);
    for (int table = 0; table < 2; table++) {
        const Elf64_Rela *slots = table_at(library, values[tables[table][0]]);
        for (size_t i = 0; i < values[tables[table][1]] / sizeof(*slots); i++) {
            const Elf64_Sym *symbol = &symbols[ELF64_R_SYM(slots[i].r_info)];
            loaded_function_t *target =
                target_of(library, redirection, symbol, names + symbol->st_name);
            if (target && write_slot(library, library->base + slots[i].r_offset, target))
                redirection->written++;
            else if (target)
                redirection->failed++;
        }
    }
}

static redirection_t redirect(const void *inside, redirection_t redirection)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* of the pages' protection */
    library_t library = find_library(inside);
    pthread_mutex_lock(&lock);
    rewrite_slots(&library, &redirection);
    pthread_mutex_unlock(&lock);
    return redirection;
}

bool loaded_redirect(const void *inside, const char *name, loaded_function_t *replacement)
{
    return redirect(inside, (redirection_t){name, .replacement = replacement}).written > 0;
}

bool loaded_bind_to_itself(const void *inside, const char *prefix)
{
    return redirect(inside, (redirection_t){.name = prefix}).failed == 0;
}

/* NOLINTEND(performance-no-int-to-ptr) */
