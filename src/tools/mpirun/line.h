/* A launcher's command line, or a file in the same form, split into app contexts: the parts between
 * colons, each with options, a program and its arguments. Nothing here is freed. */
#ifndef TOOLS_MPIRUN_LINE_H
#define TOOLS_MPIRUN_LINE_H

#include "tools/mpirun/launcher.h"
#include "utils/buffer.h"

typedef struct {
    const char **items; /* followed by NULL */
    size_t count;
} words_t;

typedef struct {
    const char *word;      /* as it was written */
    const char *values[2]; /* NULL for those that it lacks */
} line_option_t;

typedef struct {
    words_t added; /* put first, where they cannot become arguments of the program */
    line_option_t *options;
    size_t option_count;
    words_t program;
    const char *separator; /* that follows it: ":", in a file "\n", or NULL at the end */
} app_context_t;

typedef struct {
    app_context_t *contexts;
    size_t count;
} line_t;

void words_add(words_t *words, const char *word);
char *word_format(const char *format, ...) PRINTF_LIKE(1, 2);

line_t line_parse(const mpi_launcher_t *launcher, const words_t *words);
/* A file that cannot be read gives no contexts, and is left for the launcher to complain about. */
line_t line_read(const mpi_launcher_t *launcher, const char *path);
void line_add_words(const line_t *line, words_t *words);

/* Whether the option has one of these names, which have no dashes in front. */
bool line_option_is(const line_option_t *option, const char *names);
/* The first option with one of these names, or NULL. */
line_option_t *line_find(const line_t *line, const char *names);

#endif
