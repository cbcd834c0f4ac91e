#include "tools/mpirun/line.h"

#include <stdlib.h>
#include <string.h>

#include "tools/tool.h"

/* To tell options from the program and its arguments, one must know how many values each takes.
 * An option that is not named here takes one. */
typedef struct {
    const char *without_value, *with_two_values;
    const char *assignments; /* these take NAME=VALUE, or NAME and VALUE */
} syntax_t;

static const syntax_t open_mpi_syntax = {
    .without_value =
        "V allow-run-as-root bind-to-core bind-to-socket bycore bynode byslot continuous d "
        "daemonize debug debug-daemons debug-daemons-file debug-devel disable-recovery "
        "display-allocation display-devel-allocation display-devel-map display-diffable-map "
        "display-map display-topo do-not-launch do-not-resolve enable-instant-on-support "
        "enable-recovery fwd-mpirun-port get-stack-traces hetero-nodes index-argv-by-rank "
        "leave-session-attached merge-stderr-to-stdout no-app-prefix no-ready-msg nolocal "
        "nooversubscribe noprefix novm output-proctable oversubscribe pernode preload-binary q "
        "quiet report-bindings report-child-jobs-separately report-state-on-timeout s "
        "set-cwd-to-session-dir set-sid show-progress stop-in-app stop-in-init stop-on-exec "
        "system-server tag-output timestamp-output tv use-hwthread-cpus use-regexp v verbose "
        "version xml",
    .with_two_values = "append-env gmca gomca gpmixmca mca omca pmixmca prepend-env prtemca",
    .assignments = "",
};

static const syntax_t hydra_syntax = {
    .without_value =
        "V aps check_mpi disable-auto-cleanup disable-hostname-propagation disable-x "
        "enable-auto-cleanup enable-hostname-propagation enable-x envall envnone gdb gdb-ia "
        "genvall genvnone hybrid-hosts ilp64 info l mps noconf nolocal ordered-output pmi-port "
        "prepend-rank prepend-timestamp print-all-exitcodes print-rank-map profile prot "
        "report-bindings rr silent-abort skip-launch-node trace trace-collectives "
        "trace-imbalance trace-pt2pt tv v verbose version",
    .with_two_values = "",
    .assignments = "env genv",
};

void words_add(words_t *words, const char *word)
{
    words->items = reallocarray(words->items, words->count + 2, sizeof(*words->items));
    if (!words->items)
        fatal("out of memory");
    words->items[words->count++] = word;
    words->items[words->count] = NULL;
}

char *word_format(const char *format, ...)
{
    char *word;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&word, format, arguments);
    va_end(arguments);
    if (length < 0)
        fatal("out of memory");
    return word;
}

bool line_option_is(const line_option_t *option, const char *names)
{
    return text_lists(names, option->word + strspn(option->word, "-"));
}

line_option_t *line_find(const line_t *line, const char *names)
{
    for (size_t c = 0; c < line->count; c++)
        for (size_t i = 0; i < line->contexts[c].option_count; i++)
            if (line_option_is(&line->contexts[c].options[i], names))
                return &line->contexts[c].options[i];
    return NULL;
}

static bool ends_context(const char *word)
{
    return !word || strcmp(word, ":") == 0 || strcmp(word, "\n") == 0;
}

static const char *take_value(const char *const **next)
{
    return **next && strcmp(**next, "\n") != 0 ? *(*next)++ : NULL;
}

/* Options that pass variables come out in one form, however they were written. */
static line_option_t parse_option(const syntax_t *syntax, const char *const **next)
{
    line_option_t option = {.word = *(*next)++};
    const char *equals = strchr(option.word, '=');
    if (equals) {
        line_option_t split = {word_format("%.*s", (int)(equals - option.word), option.word),
                               {equals + 1}};
        if (!line_option_is(&split, "x app tune configfile env genv envlist genvlist"))
            return option;
        option = split;
    } else if (line_option_is(&option, syntax->with_two_values)) {
        option.values[0] = take_value(next);
        option.values[1] = take_value(next);
    } else if (!line_option_is(&option, syntax->without_value) && !ends_context(**next) &&
               ***next != '-') {
        option.values[0] = take_value(next);
    }
    if (line_option_is(&option, syntax->assignments) && option.values[0] &&
        !strchr(option.values[0], '='))
        option.values[1] = take_value(next);
    return option;
}

line_t line_parse(const mpi_launcher_t *launcher, const words_t *words)
{
    const syntax_t *syntax = launcher_is_open_mpi(launcher) ? &open_mpi_syntax : &hydra_syntax;
    line_t line = {.contexts = must_allocate(words->count, sizeof(app_context_t))};
    line_option_t *options = must_allocate(words->count, sizeof(line_option_t));
    for (const char *const *next = words->items; next && *next;) {
        app_context_t *context = &line.contexts[line.count++];
        context->options = options;
        for (; *next && **next == '-' && strcmp(*next, "--") != 0; context->option_count++)
            *options++ = parse_option(syntax, &next);
        while (!ends_context(*next))
            words_add(&context->program, *next++);
        if (*next)
            context->separator = *next++;
    }
    return line;
}

line_t line_read(const mpi_launcher_t *launcher, const char *path)
{
    buffer_t text = {0};
    words_t words = {0};
    char *rest = buffer_read_file(&text, path, 64 * MIB) == 0 ? text.data : NULL;
    for (char *row; (row = strsep(&rest, "\n")) != NULL;) {
        /* Launchers differ on a comment that ends a row, so that stays for them to read. */
        row = text_trim(row);
        if (!*row || *row == '#' || strncmp(row, "//", 2) == 0)
            continue;
        for (char *word; (word = strsep(&row, " \t")) != NULL;)
            if (*word)
                words_add(&words, word);
        words_add(&words, "\n");
    }
    return line_parse(launcher, &words);
}

static void add_all(words_t *words, const words_t *more)
{
    for (size_t i = 0; i < more->count; i++)
        words_add(words, more->items[i]);
}

void line_add_words(const line_t *line, words_t *words)
{
    for (size_t c = 0; c < line->count; c++) {
        const app_context_t *context = &line->contexts[c];
        add_all(words, &context->added);
        for (size_t i = 0; i < context->option_count; i++) {
            const line_option_t *option = &context->options[i];
            words_add(words, option->word);
            for (size_t v = 0; v < COUNT_OF(option->values) && option->values[v]; v++)
                words_add(words, option->values[v]);
        }
        add_all(words, &context->program);
        if (context->separator)
            words_add(words, context->separator);
    }
}
